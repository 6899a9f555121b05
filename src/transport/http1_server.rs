//! Serves HTTP/1.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::header::{CONTENT_LENGTH, EXPECT};
use http::{Method, Request, Response, StatusCode, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::oneshot;

use super::body::Source;
use super::headers::strip_hop_by_hop;
use super::socket::Lingering;
use super::{Body, Handler, Io, Server, upgrade};
use crate::envelope::names;

impl Server {
    /// Serves until the connection ends. Once `stop` is ready, an open call finishes and no new one starts.
    pub async fn http1(&self, io: Box<dyn Io>, handler: Handler, stop: impl Future<Output = ()>) {
        let service = hyper::service::service_fn(|request| answer(request, handler.clone()));
        let is_tunnel = Arc::new(AtomicBool::new(false));
        let mut connection = pin!(
            hyper::server::conn::http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(self.header_time)
                .max_headers(self.parser.count)
                .max_buf_size(self.parser.size)
                .title_case_headers(self.title_case)
                // The agent's response is passed on as it is.
                .auto_date_header(false)
                .serve_connection(TokioIo::new(Lingering::new(io, is_tunnel.clone())), service)
                .with_upgrades()
        );
        tokio::select! {
            biased;
            _ = &mut connection => {}
            () = stop => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
        // If anything still has the socket, it is an upgrade.
        is_tunnel.store(true, Relaxed);
    }
}

async fn answer(request: Request<Incoming>, handler: Handler) -> Result<Response<Body>, Infallible> {
    let (response, offer) = {
        let mut request = request.map(|body| Body::of(Source::Http1(body)));
        let may_upgrade = request.version() == Version::HTTP_11 && request.method() != Method::CONNECT;
        let protocol =
            upgrade::requested(request.headers()).filter(|_| may_upgrade && request.body().is_end_stream());
        strip_hop_by_hop(request.headers_mut());
        // hyper answers it when the body is first read.
        request.headers_mut().remove(EXPECT);
        let offer = protocol.map(|protocol| {
            let (give, input) = oneshot::channel();
            request.headers_mut().remove(CONTENT_LENGTH);
            request.headers_mut().insert(names::UPGRADE, protocol);
            *request.body_mut() = upgrade::deferred(async { input.await.ok() });
            (hyper::upgrade::on(&mut request), give)
        });
        (handler(request), offer)
    };
    let mut response = response.await;
    *response.version_mut() = Version::HTTP_11;
    if let Some((upgraded, give)) = offer
        && let Some(protocol) = response.headers_mut().remove(names::UPGRADE)
    {
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        upgrade::announce(response.headers_mut(), protocol);
        let output = std::mem::take(response.body_mut());
        tokio::spawn(async {
            let Ok((input, writer)) = upgraded.await.map(upgrade::split) else { return };
            let _ = give.send(input);
            upgrade::copy(output, writer).await;
        });
    }
    Ok(response)
}

//! Serves HTTP/2: to other sidecars over TLS, and to gRPC clients on loopback.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use h2::server::SendResponse;
use http::{Request, Response};
use http_body::Body as _;

use super::coalesce::Coalesced;
use super::http2::{self, MAX_STREAMS, PING_EVERY, Received, configure};
use super::{Body, Handler, Io, Server};

impl Server {
    /// Serves until the connection ends. Once `stop` is ready, open calls finish and no new one starts.
    pub async fn http2(&self, io: Box<dyn Io>, handler: Handler, stop: impl Future<Output = ()>) {
        let mut builder = configure!(h2::server::Builder::new(), self.parser);
        // Above what a sidecar opens, since it may count a stream as closed a moment before this side does.
        builder.max_concurrent_streams(5 * MAX_STREAMS as u32);
        // Each open stream holds a reference.
        let (io, streams) = (Coalesced::new(io), Arc::new(()));
        let serve = async {
            let handshake = tokio::time::timeout(self.header_time, builder.handshake(io.clone()));
            let Ok(Ok(mut connection)) = handshake.await else { return };
            let Some(mut pings) = connection.ping_pong() else { return };
            let mut dead = pin!(async {
                tokio::time::sleep(PING_EVERY).await;
                while http2::answers(&mut pings).await {
                    tokio::time::sleep(PING_EVERY).await;
                }
            });
            let (mut stop, mut stopping) = (pin!(stop), false);
            loop {
                tokio::select! {
                    biased;
                    accepted = connection.accept() => {
                        let Some(Ok((request, responder))) = accepted else { return };
                        tokio::spawn(answer(request, responder, handler.clone(), streams.clone()));
                    }
                    () = &mut stop, if !stopping => {
                        stopping = true;
                        connection.graceful_shutdown();
                    }
                    () = &mut dead => return,
                }
            }
        };
        // One reference is this function's, and one the greeting's, which stays open.
        io.drive(|| Arc::strong_count(&streams) > 3, serve).await;
    }
}

async fn answer(
    request: Request<h2::RecvStream>,
    mut responder: SendResponse<Bytes>,
    handler: Handler,
    _open: Arc<()>,
) {
    let (head, stream) = request.into_parts();
    let (body, is_head) = (Received::body(stream, &head.headers), head.method == http::Method::HEAD);
    let response = tokio::select! {
        biased;
        response = handler(Request::from_parts(head, body)) => response,
        // A caller that hangs up cancels the call.
        _ = std::future::poll_fn(|cx| responder.poll_reset(cx)) => return,
    };
    let (head, body): (_, Body) = response.into_parts();
    let is_empty = is_head || body.is_end_stream();
    if let Ok(stream) = responder.send_response(Response::from_parts(head, ()), is_empty)
        && !is_empty
    {
        http2::send_body(body, stream).await;
    }
}

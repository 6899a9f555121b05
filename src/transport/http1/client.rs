//! HTTP/1.1 connections to one address, kept briefly between calls.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::client::conn::http1::Builder;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::connection::{Connection, UploadProgress};
use super::upgrade;
use crate::envelope::names;
use crate::error::{Code, Delivered, Error, Result, with_sources};
use crate::panics;
use crate::transport::body::Source;
use crate::transport::headers::{ParserLimits, strip_hop_by_hop};
use crate::transport::outside::{Dialer, HTTP1};
use crate::transport::socket::EarlyResponseStream;
use crate::transport::{Body, Io};

/// Below gunicorn's 2 s, so the agent never closes first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A small server's accept queue overflows in a burst, and the kernel then retransmits after 1, 3 and 7 s.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Client {
    server: Server,
    builder: Builder,
    idle: Arc<Mutex<IdlePool>>,
}

enum Server {
    Plain(String),
    Outside(Dialer),
    /// For one request.
    Connected(Mutex<Option<TcpStream>>),
}

#[derive(Default)]
struct IdlePool {
    /// The most recently used is last.
    connections: VecDeque<(Connection, Instant)>,
    has_sweeper: bool,
}

impl Client {
    pub fn new(address: &str, limits: ParserLimits, title_case: bool) -> Self {
        Self::for_server(Server::Plain(address.to_owned()), limits, title_case)
    }

    pub fn outside(dialer: Dialer, limits: ParserLimits, title_case: bool) -> Self {
        Self::for_server(Server::Outside(dialer), limits, title_case)
    }

    pub fn connected(stream: TcpStream, limits: ParserLimits, title_case: bool) -> Self {
        Self::for_server(Server::Connected(Mutex::new(Some(stream))), limits, title_case)
    }

    fn for_server(server: Server, limits: ParserLimits, title_case: bool) -> Self {
        let mut builder = Builder::new();
        builder
            .max_headers(limits.count)
            .max_buf_size(limits.size)
            .max_header_size(limits.response_size())
            .title_case_headers(title_case)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true);
        Self { server, builder, idle: Arc::default() }
    }

    /// Sends a request and waits for the response to start. Dropping the future closes the connection.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>> {
        let tunnel = request.headers_mut().remove(names::UPGRADE).map(|protocol| {
            // Checked here too, since the peer that asks need not be a sidecar.
            if upgrade::is_allowed(&protocol) {
                upgrade::announce(request.headers_mut(), protocol);
            }
            std::mem::take(request.body_mut())
        });
        let has_body = !request.body().is_end_stream();
        // hyper would pass on a peer's wrong length, and the agent would read the next request as this one's body.
        if !has_body && let Some(length) = request.headers_mut().get_mut(CONTENT_LENGTH) {
            *length = HeaderValue::from_static("0");
        }
        if has_body
            && !request.headers().contains_key(CONTENT_LENGTH)
            && request.body().size_hint().exact().is_none()
        {
            // Without this header, hyper would send a GET without its body.
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        // A simple server leaves such a body unread, and would take it for the next request.
        let may_reuse = !has_body || matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);

        let upload = UploadProgress::of(request.body_mut());
        let (response, connection) = loop {
            let pooled = self.take_idle();
            let is_fresh = pooled.is_none();
            let mut connection = match pooled {
                Some(connection) => connection,
                None => Box::pin(self.connect()).await?,
            };
            match connection.send(request, &upload).await {
                Ok(response) => break (response, connection),
                Err(mut failed) => match failed.take_message() {
                    Some(unsent) if !is_fresh => request = unsent,
                    Some(_) => return Err(failure(&failed.into_error(), Delivered::No)),
                    None => return Err(failure(&failed.into_error(), Delivered::Maybe)),
                },
            }
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Box::pin(switch_protocols(response, tunnel)).await;
        }
        let (mut head, body) = response.into_parts();
        strip_hop_by_hop(&mut head.headers);
        let body = Body::from_source(Source::Http1(body, None)).buffer_if_ready();
        let pool = if may_reuse { Arc::downgrade(&self.idle) } else { Weak::new() };
        Ok(Response::from_parts(head, connection.into_body(body, |done| return_to_pool(pool, done))))
    }

    /// The server may have closed it meanwhile. Then it gives its next request back unsent.
    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let mut newest_first = std::iter::from_fn(|| idle.connections.pop_back());
        newest_first
            .find(|(connection, since)| connection.is_ready() && since.elapsed() < IDLE_TIMEOUT)
            .map(|(connection, _)| connection)
    }

    async fn connect(&self) -> Result<Connection> {
        match &self.server {
            Server::Plain(address) => self.start(EarlyResponseStream(connect(address).await?)).await,
            Server::Outside(dialer) => self.start(dialer.dial(&[HTTP1]).await?.0).await,
            Server::Connected(stream) => {
                let stream = stream
                    .lock()
                    .take()
                    .ok_or_else(|| Code::Unreachable.because("its connection is closed"))?;
                self.start(EarlyResponseStream(stream)).await
            }
        }
    }

    async fn start(&self, stream: impl Io) -> Result<Connection> {
        Connection::open(&self.builder, stream).await.map_err(|error| failure(&error, Delivered::No))
    }
}

/// Connects to a server that is not a sidecar.
pub async fn connect(address: &str) -> Result<TcpStream> {
    connect_with(crate::transport::connect(address)).await
}

/// Like `connect`, with another way to open the socket.
pub async fn connect_with(open: impl Future<Output = io::Result<TcpStream>>) -> Result<TcpStream> {
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, open).await;
    stream
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
        .map_err(crate::transport::connections::files::connect_error)
}

async fn switch_protocols(mut response: Response<Incoming>, tunnel: Option<Body>) -> Result<Response<Body>> {
    let (Some(output), Some(protocol)) =
        (tunnel, response.headers().get(UPGRADE).cloned().filter(upgrade::is_allowed))
    else {
        return Err(Code::Unreachable.because("it answered 101 to no upgrade").delivered(Delivered::Maybe));
    };
    let upgraded =
        hyper::upgrade::on(&mut response).await.map_err(|error| failure(&error, Delivered::Maybe))?;
    let (input, writer) = upgrade::split(upgraded);
    tokio::spawn(panics::contained(upgrade::copy(output, writer)));
    let (mut head, _) = response.into_parts();
    strip_hop_by_hop(&mut head.headers);
    head.headers.remove(CONTENT_LENGTH);
    head.headers.insert(names::UPGRADE, protocol);
    head.status = StatusCode::OK;
    Ok(Response::from_parts(head, input))
}

fn failure(error: &hyper::Error, delivered: Delivered) -> Error {
    if error.is_parse_too_large() {
        let cause = "the response's headers are past `limits.header_size`, or far past `limits.header_count`";
        return Code::TooLarge.because(cause).key("limits.header_size").delivered(delivered);
    }
    let code = if error.is_user() { Code::InvalidRequest } else { Code::Unreachable };
    code.because(with_sources(error)).delivered(delivered)
}

fn return_to_pool(pool: Weak<Mutex<IdlePool>>, connection: Connection) {
    let Some(idle) = pool.upgrade() else { return };
    let mut idle = idle.lock();
    idle.connections.push_back((connection, Instant::now()));
    if !std::mem::replace(&mut idle.has_sweeper, true) {
        tokio::spawn(sweep(pool));
    }
}

/// Closes connections as they expire, and ends when none is left.
async fn sweep(idle: Weak<Mutex<IdlePool>>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT / 4).await;
        let Some(idle) = idle.upgrade() else { return };
        let mut idle = idle.lock();
        idle.connections.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        if idle.connections.is_empty() {
            idle.has_sweeper = false;
            return;
        }
    }
}

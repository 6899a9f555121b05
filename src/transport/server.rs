//! Accepts connections, within a bound, and closes them gracefully.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::headers::ParserLimits;
use super::http2_server::Client;
use super::{Body, Io};
use crate::config::Limits;

/// No HTTP/1 method starts like the HTTP/2 preface.
const PREFACE: &[u8] = b"PRI ";
/// Out of descriptors, `accept` fails at once and would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub type Handler = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

pub fn handler<F>(answer: impl Fn(Request<Body>) -> F + Send + Sync + 'static) -> Handler
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    // With its room made first, the future is built in place. `Box::pin` would copy its kilobytes twice.
    Arc::new(move |request| Box::into_pin(Box::write(Box::new_uninit(), answer(request))) as BoxFuture<_>)
}

/// What all listeners of a process share.
#[derive(Clone)]
pub struct Server {
    pub(super) parser: ParserLimits,
    pub(super) header_time: Duration,
    pub(super) title_case: bool,
    max_connections: usize,
    stop: CancellationToken,
    connections: TaskTracker,
}

impl Server {
    pub fn new(limits: &Limits, title_case: bool) -> Self {
        Self {
            parser: limits.into(),
            header_time: limits.header_time.0,
            title_case,
            // Above the limit on calls, so that a caller past that one is told so.
            max_connections: limits.streams * 2 + 1024,
            stop: CancellationToken::new(),
            connections: TaskTracker::new(),
        }
    }

    /// Runs `serve` on each connection, until `close`.
    pub fn accept<F>(&self, listener: TcpListener, serve: impl Fn(TcpStream) -> F + Send + Sync + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (connections, places) =
            (self.connections.clone(), Arc::new(Semaphore::new(self.max_connections)));
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            while let Ok(place) = places.clone().acquire_owned().await {
                match listener.accept().await {
                    Ok((stream, _)) => {
                        let _ = stream.set_nodelay(true);
                        // Boxed, or the task would have room for it twice.
                        let served = Box::pin(serve(stream));
                        connections.spawn(async move { (served.await, place) });
                    }
                    Err(error) => {
                        tracing::warn!(cause = %error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        }));
    }

    /// Serves `handler` on each connection, without TLS.
    pub fn accept_plain(&self, listener: TcpListener, handler: Handler) {
        let server = self.clone();
        self.accept(listener, move |stream| server.clone().plain(stream, handler.clone()));
    }

    /// Serves HTTP/1, or HTTP/2 to a client that starts with it, as gRPC's do.
    pub async fn plain(self, io: impl Io, handler: Handler) {
        let mut io = BufReader::with_capacity(PREFACE.len(), io);
        let start = self.stop.run_until_cancelled(tokio::time::timeout(self.header_time, io.fill_buf()));
        let Some(Ok(Ok(start))) = start.await else { return };
        if start == PREFACE {
            Box::pin(self.http2_for(Client::Agent, Box::new(io), handler, self.stopping())).await;
        } else {
            self.http1(Box::new(io), handler, self.stopping()).await;
        }
    }

    /// Runs a connection that began inside another, and has `close` wait for it too.
    pub fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        self.connections.spawn(connection);
    }

    /// Ready once `close` is called.
    pub fn stopping(&self) -> impl Future<Output = ()> + use<> {
        // A token of its own, so that connections do not share one lock.
        self.stop.child_token().cancelled_owned()
    }

    /// Stops accepting, and waits until each connection has finished its open calls.
    pub async fn close(&self) {
        self.stop.cancel();
        self.connections.close();
        self.connections.wait().await;
    }
}

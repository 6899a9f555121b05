//! TCP, and two wrappers that let an early response survive a request that is still being sent.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};

/// A closing connection is read until it has been quiet for this long, but for no longer than `LINGER`.
const QUIET: Duration = Duration::from_millis(250);
const LINGER: Duration = Duration::from_secs(10);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub async fn connect(address: &str) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// For servers. Closing a socket with unread input resets it, and the client may lose the response, so
/// this discards input for a bounded time first.
pub(super) struct Lingering<T> {
    io: T,
    closing: Option<(Pin<Box<Sleep>>, Instant)>,
    /// Set once the connection is upgraded: a tunnel's input is wanted even after its output has ended.
    is_tunnel: Arc<AtomicBool>,
}

impl<T> Lingering<T> {
    pub fn new(io: T, is_tunnel: Arc<AtomicBool>) -> Self {
        Self { io, closing: None, is_tunnel }
    }
}

impl<T: Io> AsyncRead for Lingering<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: Io> Lingering<T> {
    /// Closes the sending side, then discards input. For a connection that HTTP is done with.
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.closing.is_none() {
            ready!(Pin::new(&mut self.io).poll_shutdown(cx))?;
        }
        let (quiet, end) = self
            .closing
            .get_or_insert_with(|| (Box::pin(tokio::time::sleep(QUIET)), Instant::now() + LINGER));
        let mut scrap = [0; 16 << 10];
        loop {
            let mut scrap = ReadBuf::new(&mut scrap);
            match Pin::new(&mut self.io).poll_read(cx, &mut scrap) {
                Poll::Ready(Ok(())) if !scrap.filled().is_empty() && Instant::now() < *end => {
                    quiet.as_mut().reset(Instant::now() + QUIET)
                }
                Poll::Ready(_) => return Poll::Ready(Ok(())),
                Poll::Pending => return quiet.as_mut().poll(cx).map(Ok),
            }
        }
    }
}

impl<T: Io> AsyncWrite for Lingering<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_tunnel.load(Relaxed) {
            Pin::new(&mut self.io).poll_shutdown(cx)
        } else {
            self.poll_close(cx)
        }
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }
}

/// For clients. A server that answers early and closes makes the next write fail, which would end the
/// exchange before its answer is read. This discards such writes, and the reading side decides.
pub(super) struct Listening(pub TcpStream);

fn discard_if_closed(written: Poll<io::Result<usize>>, length: usize) -> Poll<io::Result<usize>> {
    match ready!(written) {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
            Poll::Ready(Ok(length))
        }
        written => Poll::Ready(written),
    }
}

impl AsyncRead for Listening {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Listening {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        discard_if_closed(Pin::new(&mut self.0).poll_write(cx, buf), buf.len())
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        discard_if_closed(
            Pin::new(&mut self.0).poll_write_vectored(cx, bufs),
            bufs.iter().map(|buf| buf.len()).sum(),
        )
    }

    fn is_write_vectored(&self) -> bool {
        true
    }
}

/// Closes a connection so that what was last written to it still arrives.
pub(super) async fn close_gently(io: impl Io) {
    let mut io = Lingering::new(io, Arc::default());
    let _ = std::future::poll_fn(|cx| io.poll_close(cx)).await;
}

//! TCP connections, and how a client and a server each keep a response that is sent before its request has ended.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::Instant;

use super::connections::eviction;
use super::connections::files::{self, SocketPurpose};

/// A closing connection is read until it has been quiet for this long.
pub(super) const LINGER_IDLE: Duration = Duration::from_millis(250);
/// The same for a client that is known to be still sending, which a busy machine or the network may pause.
pub(super) const LINGER_IDLE_WHILE_SENDING: Duration = Duration::from_secs(5);
const MAX_LINGER: Duration = Duration::from_secs(30);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// Connects to the first of `address`'s IP addresses that accepts.
pub async fn connect(address: &str) -> io::Result<TcpStream> {
    connect_from(None, address).await
}

/// Without a `source_port`, the kernel chooses one.
pub async fn connect_from(source_port: Option<u16>, address: &str) -> io::Result<TcpStream> {
    let connect_to = |address| connect_to(source_port, address);
    // Many hosts files list only one of its addresses, and a server may have chosen the other.
    if let Some(port) = address.strip_prefix("localhost:").and_then(|port| port.parse::<u16>().ok()) {
        return match connect_to((Ipv4Addr::LOCALHOST, port).into()).await {
            Err(refused) if refused.kind() == ErrorKind::ConnectionRefused => {
                connect_to((Ipv6Addr::LOCALHOST, port).into()).await.map_err(|_| refused)
            }
            outcome => outcome,
        };
    }
    let mut failure = io::Error::new(ErrorKind::InvalidInput, "the name has no address");
    for address in tokio::net::lookup_host(address).await? {
        match connect_to(address).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn connect_to(source_port: Option<u16>, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = open_socket(address).await?;
    if let Some(port) = source_port {
        let any: IpAddr =
            if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        socket.set_reuseaddr(true)?;
        socket.bind((any, port).into())?;
    }
    let stream = socket.connect(address).await?;
    stream.set_nodelay(true).map(|()| stream)
}

/// Closes idle connections if files are short.
async fn open_socket(to: SocketAddr) -> io::Result<TcpSocket> {
    loop {
        let error = match if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() } {
            Ok(socket) if files::is_reserved(&socket, SocketPurpose::Connect) => {
                rustix::io::Errno::MFILE.into()
            }
            Ok(socket) => return Ok(socket),
            Err(error) => error,
        };
        if !files::is_exhausted(&error) || !Box::pin(eviction::reclaim_files()).await {
            return Err(error);
        }
    }
}

/// Writes a small message in one piece: the copy costs less than the kernel's slower path for `writev`.
pub(super) fn write_joined(
    io: &mut impl Io,
    cx: &mut Context<'_>,
    bufs: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    const MAX_JOINED: usize = 2 << 10;
    if bufs.iter().map(|buf| buf.len()).sum::<usize>() > MAX_JOINED {
        return Pin::new(io).poll_write_vectored(cx, bufs);
    }
    let mut joined = [0; MAX_JOINED];
    let length = io::Write::write_vectored(&mut &mut joined[..], bufs)?;
    Pin::new(io).poll_write(cx, &joined[..length])
}

/// For clients. A server that answers early and closes makes the next write fail, which would end the
/// exchange before the response is read. This discards such writes, and the reading side decides.
pub(super) struct EarlyResponseStream(pub TcpStream);

fn discard_if_closed(written: Poll<io::Result<usize>>, length: usize) -> Poll<io::Result<usize>> {
    match ready!(written) {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
            Poll::Ready(Ok(length))
        }
        written => Poll::Ready(written),
    }
}

impl AsyncRead for EarlyResponseStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for EarlyResponseStream {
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
        discard_if_closed(write_joined(&mut self.0, cx, bufs), bufs.iter().map(|buf| buf.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        true
    }
}

/// For servers. Closing a socket with unread input resets it, and the client may lose the response. So this closes
/// the sending side, and discards input until the client closes too, or none has come for a while: at first `idle`.
pub(super) async fn lingering_close(mut io: impl Io, mut idle: Duration) {
    if io.shutdown().await.is_err() {
        return;
    }
    let deadline = Instant::now() + MAX_LINGER;
    while Instant::now() < deadline {
        let discard = std::future::poll_fn(|cx| {
            let mut scratch = [0; 16 << 10];
            let mut scratch = ReadBuf::new(&mut scratch);
            Pin::new(&mut io).poll_read(cx, &mut scratch).map_ok(|()| scratch.filled().len())
        });
        let Ok(Ok(1..)) = tokio::time::timeout(idle, discard).await else { return };
        idle = LINGER_IDLE_WHILE_SENDING;
    }
}

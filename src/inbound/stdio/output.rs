//! Reads what a process writes: messages on its standard output, and text for the log on its standard error.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use super::connection::Connection;
use super::message::Message;
use super::router::StreamId;
use crate::error::Error;
use crate::protocol::json_scan::JsonScanner;
use crate::transport::BodyBuffer;

/// A pipe's capacity.
const READ_SIZE: usize = 64 << 10;
/// A longer line of text is logged in pieces.
const MAX_LOG_LINE: usize = 4096;
const LOG_LINES_PER_SECOND: NonZeroU32 = NonZeroU32::new(100).unwrap();
const LOG_BURST: NonZeroU32 = NonZeroU32::new(1000).unwrap();

/// One for all processes, so that together they cannot crowd out the sidecar's own lines.
pub struct OutputLog {
    limiter: DefaultDirectRateLimiter,
    dropped: AtomicU64,
}

impl Default for OutputLog {
    fn default() -> Self {
        let quota = Quota::per_second(LOG_LINES_PER_SECOND).allow_burst(LOG_BURST);
        Self { limiter: RateLimiter::direct(quota), dropped: 0.into() }
    }
}

impl OutputLog {
    fn has_room(&self) -> bool {
        let has_room = self.limiter.check().is_ok();
        if has_room {
            self.report_dropped();
        } else {
            self.dropped.fetch_add(1, Relaxed);
        }
        has_room
    }

    fn report_dropped(&self) {
        let lines = self.dropped.swap(0, Relaxed);
        if lines > 0 {
            tracing::warn!(lines, "the MCP server writes too much to log; lines were dropped");
        }
    }

    pub async fn copy(&self, pid: i32, stderr: impl AsyncRead + Unpin) {
        let (mut stderr, mut line) = (BufReader::new(stderr), Vec::new());
        while let Ok(1..) = (&mut stderr).take(MAX_LOG_LINE as u64).read_until(b'\n', &mut line).await {
            if !line.trim_ascii().is_empty() && self.has_room() {
                tracing::info!(
                    pid,
                    text = &*String::from_utf8_lossy(line.trim_ascii_end()),
                    "MCP server stderr"
                );
            }
            line.clear();
        }
        self.report_dropped();
    }

    fn skipped(&self, pid: i32, line: &[u8]) {
        if !line.trim_ascii().is_empty() && self.has_room() {
            // What looks like JSON may be a broken message, and so a payload.
            let start = line.split(|&byte| byte == b'{').next().unwrap_or_default();
            let text = String::from_utf8_lossy(start[..start.len().min(MAX_LOG_LINE)].trim_ascii_end());
            tracing::warn!(
                pid,
                text = &*text,
                bytes = line.len(),
                "the MCP server wrote a line that is not JSON-RPC"
            );
        }
    }
}

pub struct MessageReader<'a> {
    pub pid: i32,
    pub connection: &'a Connection,
    pub buffer: &'a BodyBuffer,
    pub log: &'a OutputLog,
    /// Set at the first message.
    pub has_spoken: &'a AtomicBool,
}

impl MessageReader<'_> {
    pub async fn read(&self, stdout: impl AsyncRead + Unpin) {
        let mut stdout = BufReader::with_capacity(READ_SIZE, stdout);
        let (mut line, mut oversized) = (self.buffer.chunk_buffer(), None::<OversizedLine>);
        while let Ok(chunk @ [_, ..]) = stdout.fill_buf().await {
            let length = std::io::BufRead::skip_until(&mut &*chunk, b'\n').unwrap_or(chunk.len());
            let part = &chunk[..length];
            if oversized.is_none()
                && let Err(error) = line.push(part)
            {
                oversized.insert(OversizedLine::new(error)).scan(&line.take());
            }
            oversized.iter_mut().for_each(|line| line.scan(part));
            let is_complete = part.ends_with(b"\n");
            stdout.consume(length);
            if is_complete {
                match oversized.take() {
                    None => self.take_line(line.freeze()).await,
                    Some(line) => self.refuse(line).await,
                }
            }
        }
    }

    async fn take_line(&self, line: Bytes) {
        // The official clients read bytes that are not UTF-8 in the same way.
        let line = if str::from_utf8(&line).is_ok() {
            line
        } else {
            String::from_utf8_lossy(&line).into_owned().into()
        };
        let Ok(message) = Message::parse(&line) else { return self.log.skipped(self.pid, &line) };
        self.has_spoken.store(true, Relaxed);
        self.connection.receive(&message).await;
    }

    async fn refuse(&self, line: OversizedLine) {
        if self.log.has_room() {
            tracing::warn!(pid = self.pid, cause = %line.error, "the MCP server wrote a line that cannot be held");
        }
        if let Some(id) = line.id.filter(|_| !line.has_method) {
            let cause = line.error.about("the MCP server's response").to_string();
            self.connection.fail(id, &cause).await;
        }
    }
}

/// A line that is not kept. Its id, which may come last, names the request that must be told.
struct OversizedLine {
    error: Error,
    scanner: JsonScanner,
    id: Option<StreamId>,
    has_method: bool,
}

impl OversizedLine {
    fn new(error: Error) -> Self {
        Self { error, scanner: JsonScanner::with_literals(1), id: None, has_method: false }
    }

    fn scan(&mut self, part: &[u8]) {
        self.scanner.feed(part, &mut |keys: &[String], value: &str| match keys {
            [key] if key == "id" => self.id = value.parse().ok(),
            [key] if key == "method" => self.has_method = true,
            _ => {}
        });
    }
}

//! Buffers bodies in memory, within a limit for each (`limits.held_body`) and one for all (`limits.held_total`).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body::Body as _;

use super::{Body, SMALL_BODY};
use crate::config::{Limits, Size};
use crate::error::{Code, Error, Result};

/// A body that is being buffered and sends nothing for this long gives up its share of the memory.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct BodyBuffer {
    used: Arc<AtomicUsize>,
    max_body: Size,
    max_total: Size,
}

impl BodyBuffer {
    pub fn new(limits: &Limits) -> Self {
        Self { used: Arc::default(), max_body: limits.held_body, max_total: limits.held_total }
    }

    /// All of `body`'s bytes, or an error past the limit. The body can still be sent on.
    pub async fn read_all(&self, body: &mut Body) -> Result<Bytes> {
        self.peek(body, usize::MAX).await?.ok_or_else(|| self.too_large())
    }

    /// Like `read_all`, for a request: if it breaks off, that is its sender's fault.
    pub async fn read_request(&self, body: &mut Body) -> Result<Bytes> {
        self.peek_request(body, usize::MAX).await?.ok_or_else(|| self.too_large())
    }

    pub async fn peek_request(&self, body: &mut Body, max_size: usize) -> Result<Option<Bytes>> {
        self.peek(body, max_size).await.map_err(|error| match error.code {
            Code::Unreachable | Code::Timeout => Code::InvalidRequest.because(&error.detail),
            _ => error,
        })
    }

    /// All of `body`'s bytes, or `None` if they are more than `max_size` or the limit. Either way the body
    /// can still be sent on, unchanged.
    pub async fn peek(&self, body: &mut Body, max_size: usize) -> Result<Option<Bytes>> {
        let max_size = max_size.min(self.max_body.0);
        if body.size_hint().lower() > max_size as u64 {
            return Ok(None);
        }
        if let Some(whole) = body.whole() {
            return Ok(Some(whole.clone()));
        }
        let mut reservation = Reservation { used: self.used.clone(), bytes: 0, content: Bytes::new() };
        let grow = |length: usize| match length > max_size {
            true => Ok(false),
            // Small bodies are bounded by `limits.streams`, so large ones cannot starve them.
            false if length as u64 <= SMALL_BODY || reservation.grow_to(length, self.max_total.0) => Ok(true),
            false => Err(self.out_of_memory()),
        };
        let is_whole = body.gather(grow, Some(STALL_TIMEOUT)).await?;
        if reservation.bytes > 0 {
            reservation.content = std::mem::take(&mut body.buffered);
            body.buffered = Bytes::from_owner(reservation);
        }
        Ok(is_whole.then(|| body.buffered.clone()))
    }

    pub fn chunk_buffer(&self) -> ChunkBuffer {
        let reservation = Reservation { used: self.used.clone(), bytes: 0, content: Bytes::new() };
        ChunkBuffer { limits: self.clone(), reservation, bytes: Vec::new() }
    }

    fn too_large(&self) -> Error {
        Code::TooLarge
            .because(format!("this body must be held in memory, and is over {}", self.max_body))
            .key("limits.held_body")
    }

    fn out_of_memory(&self) -> Error {
        Code::Overloaded
            .because(format!("bodies held in memory have reached {}", self.max_total))
            .key("limits.held_total")
    }
}

/// Buffers a part of a stream, such as one event, within the same limits as a body.
pub struct ChunkBuffer {
    limits: BodyBuffer,
    reservation: Reservation,
    bytes: Vec<u8>,
}

impl ChunkBuffer {
    /// After an error, `more` has not been added.
    pub fn push(&mut self, more: &[u8]) -> Result<()> {
        let length = self.bytes.len() + more.len();
        if length > self.limits.max_body.0 {
            return Err(self.limits.too_large());
        }
        if length as u64 > SMALL_BODY && !self.reservation.grow_to(length, self.limits.max_total.0) {
            return Err(self.limits.out_of_memory());
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }

    /// Like `take`, but the bytes count toward the total until they are dropped.
    pub fn freeze(&mut self) -> Bytes {
        let content = std::mem::take(&mut self.bytes).into();
        match std::mem::take(&mut self.reservation.bytes) {
            0 => content,
            bytes => Bytes::from_owner(Reservation { used: self.reservation.used.clone(), bytes, content }),
        }
    }

    pub fn take(&mut self) -> Vec<u8> {
        self.reservation.used.fetch_sub(std::mem::take(&mut self.reservation.bytes), Relaxed);
        std::mem::take(&mut self.bytes)
    }
}

/// A part of the total, released when the last reference to its content is dropped.
struct Reservation {
    used: Arc<AtomicUsize>,
    bytes: usize,
    content: Bytes,
}

impl Reservation {
    fn grow_to(&mut self, bytes: usize, total: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        self.bytes += more;
        self.used.fetch_add(more, Relaxed) + more <= total
    }
}

impl AsRef<[u8]> for Reservation {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

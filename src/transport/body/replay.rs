//! Keeps the start of a streamed body, so that a call can be retried.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame};
use parking_lot::Mutex;

use super::{Body, PollFrame, Source};
use crate::error::{Code, Delivered, Error, Result};

/// What keeping a frame costs besides its bytes.
const FRAME_COST: usize = 128;

/// One reader of a body that several may read, one after another.
pub struct Replay {
    recording: Arc<Mutex<Recording>>,
    next: usize,
    /// Its number among the readers, assigned at its first read. Only the latest reader may go on.
    generation: Option<usize>,
    pub length: Option<u64>,
}

struct Recording {
    source: Body,
    /// All frames so far, until they outgrow `capacity_left` or no other reader is left.
    frames: Option<Vec<Frame<Bytes>>>,
    frames_read: usize,
    readers: usize,
    capacity_left: usize,
    error: Option<Error>,
}

impl Body {
    /// Makes `try_clone` work on a request's body, for as long as no more than `limit` of it has been read.
    pub async fn make_replayable(&mut self, limit: usize) -> Result<()> {
        if self.rest.is_some() && self.is_small() {
            self.gather(|_| Ok(true), None)
                .await
                .map_err(|error| Code::InvalidRequest.because(&error.detail))?;
        }
        if self.rest.is_some() {
            let length = self.size_hint().exact();
            let recording = Recording {
                source: std::mem::take(self),
                frames: Some(Vec::new()),
                frames_read: 0,
                readers: 0,
                capacity_left: limit,
                error: None,
            };
            *self = Self::from_source(Source::Replay(Replay {
                recording: Arc::new(Mutex::new(recording)),
                next: 0,
                generation: None,
                length,
            }));
        }
        Ok(())
    }

    /// The same body again, if it is whole or what was read of it is still kept.
    pub fn try_clone(&self) -> Option<Self> {
        let rest = match &self.rest {
            None => None,
            Some(Source::Replay(replay)) if replay.recording.lock().can_resume_at(replay.next) => {
                Some(Source::Replay(Replay {
                    recording: replay.recording.clone(),
                    generation: None,
                    ..*replay
                }))
            }
            Some(_) => return None,
        };
        Some(Self { buffered: self.buffered.clone(), rest })
    }
}

impl Recording {
    fn can_resume_at(&self, frame: usize) -> bool {
        self.error.is_none() && (self.frames.is_some() || frame == self.frames_read)
    }
}

impl Replay {
    pub fn poll(&mut self, cx: &mut Context<'_>) -> PollFrame {
        let is_last_reader = Arc::strong_count(&self.recording) == 1;
        let recording = &mut *self.recording.lock();
        let generation = *self.generation.get_or_insert_with(|| {
            recording.readers += 1;
            recording.readers
        });
        // An attempt that was refused may still be uploading, and would take the next one's wake-up.
        if generation < recording.readers {
            return Poll::Ready(Some(Err(
                Code::Unreachable.because("a later attempt has taken over the body")
            )));
        }
        let frame = if self.next < recording.frames_read {
            let lost = || {
                Code::TooLarge.because("the body is too long to be sent again").delivered(Delivered::Maybe)
            };
            recording
                .frames
                .as_ref()
                .map(|kept| copy(&kept[self.next]))
                .ok_or_else(|| lost().key("limits.retry_body"))?
        } else {
            if is_last_reader {
                recording.frames = None;
            }
            recording.error.clone().map_or(Ok(()), Err)?;
            let Some(frame) = ready!(recording.source.poll(cx)) else { return Poll::Ready(None) };
            let frame = frame.inspect_err(|error| recording.error = Some(error.clone()))?;
            let cost = frame.data_ref().map_or(0, Bytes::len).max(FRAME_COST);
            match &mut recording.frames {
                Some(kept) if cost <= recording.capacity_left => {
                    recording.capacity_left -= cost;
                    kept.push(copy(&frame));
                }
                _ => recording.frames = None,
            }
            recording.frames_read += 1;
            frame
        };
        self.next += 1;
        self.length =
            self.length.map(|length| length.saturating_sub(frame.data_ref().map_or(0, Bytes::len) as u64));
        Poll::Ready(Some(Ok(frame)))
    }

    pub fn is_end_stream(&self) -> bool {
        let recording = self.recording.lock();
        self.next == recording.frames_read && recording.source.is_end_stream()
    }
}

fn copy(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.trailers_ref() {
        Some(trailers) => Frame::trailers(trailers.clone()),
        None => Frame::data(frame.data_ref().cloned().unwrap_or_default()),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    fn read(body: &mut Body, frames: usize) -> Vec<u8> {
        std::iter::from_fn(|| body.data().now_or_never().unwrap())
            .take(frames)
            .flat_map(Result::unwrap)
            .collect()
    }

    #[test]
    fn a_later_attempt_stops_an_earlier_one() {
        let mut body = Body::stream(futures_util::stream::pending());
        body.make_replayable(100).now_or_never().unwrap().unwrap();
        let (mut earlier, mut later) = (body.try_clone().unwrap(), body.try_clone().unwrap());
        assert!(earlier.data().now_or_never().is_none() && later.data().now_or_never().is_none());
        assert!(matches!(earlier.data().now_or_never(), Some(Some(Err(_)))));
        assert!(later.data().now_or_never().is_none());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_second_attempt_is_whole_or_refused(chunks in prop::collection::vec(".{1,9}", 1..9), tried in 0usize..10, kept in 0usize..10) {
            let stream = futures_util::stream::iter(chunks.clone().into_iter().map(|chunk| Ok(chunk.into())));
            let mut body = Body::stream(stream);
            body.make_replayable(kept * FRAME_COST).now_or_never().unwrap()?;
            read(&mut body.try_clone().unwrap(), tried);
            match body.try_clone() {
                Some(mut again) => prop_assert_eq!(read(&mut again, usize::MAX), chunks.concat().into_bytes()),
                None => prop_assert!(tried.min(chunks.len()) > kept),
            }
        }
    }
}

//! Lets other code see a body's frames and its end, without changing them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body as HttpBody, Frame, SizeHint};

use super::{Body, PollFrame};
use crate::error::{Error, Result};
use crate::telemetry::Excerpt;

/// Sees a body pass. It is dropped when the body ends, or without `ended` if the body is abandoned.
pub trait BodyObserver: Send + Unpin + 'static {
    fn saw(&mut self, _: &Frame<Bytes>) {}

    /// Called whenever the body is polled, after it was. An error ends the body.
    fn check(&mut self, _: &mut Context<'_>, _waiting: bool) -> Result<()> {
        Ok(())
    }

    fn ended(&mut self, _error: Option<&Error>) {}
}

impl Body {
    pub fn observe<O: BodyObserver>(self, mut observer: O) -> Self {
        match self.whole() {
            Some(_) => {
                let frame = Frame::data(self.buffered);
                observer.saw(&frame);
                observer.ended(None);
                frame.into_data().unwrap_or_default().into()
            }
            None => Self::new(ObservedBody { body: self, observer: Some(observer) }),
        }
    }

    /// Keeps `guard` until the body has ended or is dropped.
    pub fn with_guard<T: Send + Unpin + 'static>(self, guard: T) -> Self {
        struct Guard<T>(T);
        impl<T: Send + Unpin + 'static> BodyObserver for Guard<T> {}
        self.observe(Guard(guard))
    }

    /// Copies the body's start to `excerpt` as it is read, if there is one.
    pub fn tap(&mut self, excerpt: Option<&Arc<Excerpt>>) {
        if let Some(excerpt) = excerpt {
            *self = std::mem::take(self).observe(excerpt.clone());
        }
    }
}

impl BodyObserver for Arc<Excerpt> {
    fn saw(&mut self, frame: &Frame<Bytes>) {
        frame.data_ref().into_iter().for_each(|data| self.add(data));
    }
}

struct ObservedBody<O: BodyObserver> {
    body: Body,
    observer: Option<O>,
}

/// A reader that has had as many bytes as were declared need not wait for the mark of the end.
impl<O: BodyObserver> Drop for ObservedBody<O> {
    fn drop(&mut self) {
        if let Some(observer) = &mut self.observer
            && self.body.size_hint().exact() == Some(0)
        {
            observer.ended(None);
        }
    }
}

impl<O: BodyObserver> HttpBody for ObservedBody<O> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let Self { body, observer: slot } = self.get_mut();
        let mut polled = body.poll(cx);
        let Some(observer) = slot else { return polled };
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            observer.saw(frame);
        }
        if !body.is_end_stream()
            && let Err(error) = observer.check(cx, polled.is_pending())
        {
            polled = Poll::Ready(Some(Err(error)));
        }
        match &polled {
            Poll::Ready(Some(Err(error))) => observer.ended(Some(error)),
            Poll::Ready(Some(Ok(frame))) if frame.is_trailers() => observer.ended(None),
            _ if body.is_end_stream() => observer.ended(None),
            _ => return polled,
        }
        *slot = None;
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

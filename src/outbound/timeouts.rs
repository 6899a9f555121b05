//! Applies a route's reply, idle and total timeouts to one attempt.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep};

use super::instance::InstanceLease;
use crate::config::ConfigDuration;
use crate::error::{Code, Delivered, Error, Result};
use crate::transport::{Body, BodyObserver};

pub fn deadline_exceeded() -> Error {
    timed_out(
        "the call ran out of time, which its `timeout_ms` or its chain's may also have limited",
        "timeouts.total",
    )
}

fn timed_out(cause: impl std::fmt::Display, key: &str) -> Error {
    Code::Timeout.because(cause).key(key).delivered(Delivered::Maybe)
}

/// When a streamed request body last produced data.
#[derive(Clone)]
pub struct UploadProgress(Arc<Mutex<Instant>>);

impl UploadProgress {
    /// Returns `None` for a body that is whole.
    pub fn watch(body: &mut Body) -> Option<Self> {
        let upload = body.whole().is_none().then(|| Self(Arc::new(Mutex::new(Instant::now()))))?;
        *body = std::mem::take(body).observe(upload.clone());
        Some(upload)
    }

    pub fn last(&self) -> Instant {
        *self.0.lock()
    }
}

impl BodyObserver for UploadProgress {
    fn saw(&mut self, _: &Frame<Bytes>) {
        *self.0.lock() = Instant::now();
    }
}

/// Waits for `response` to start. The limit runs from the request's last byte, so that a slow upload is not taken for a
/// slow agent.
pub async fn reply_within<T>(
    limit: Duration,
    upload: Option<&UploadProgress>,
    mut response: Pin<&mut impl Future<Output = T>>,
) -> Result<T> {
    let mut wait = limit;
    loop {
        if let Ok(response) = tokio::time::timeout(wait, &mut response).await {
            return Ok(response);
        }
        wait = upload.map_or(Duration::ZERO, |upload| limit.saturating_sub(upload.last().elapsed()));
        if wait.is_zero() {
            return Err(timed_out(format!("no response within {}", ConfigDuration(limit)), "timeouts.reply"));
        }
    }
}

/// Ends a response that streams at the idle or total timeout, and keeps `lease` for as long as it lasts.
pub fn limit_stream(
    body: Body,
    lease: Option<InstanceLease>,
    upload: Option<UploadProgress>,
    idle: Option<Duration>,
    deadline: Option<Instant>,
) -> Body {
    match body.whole() {
        Some(_) => body,
        None => body.observe(ResponseTimeouts {
            _lease: lease,
            upload,
            idle,
            deadline,
            waiting_since: None,
            timer: None,
        }),
    }
}

struct ResponseTimeouts {
    _lease: Option<InstanceLease>,
    upload: Option<UploadProgress>,
    idle: Option<Duration>,
    deadline: Option<Instant>,
    waiting_since: Option<Instant>,
    /// Set when the body first waits, and moved only when it fires early.
    timer: Option<Pin<Box<Sleep>>>,
}

impl BodyObserver for ResponseTimeouts {
    fn saw(&mut self, _: &Frame<Bytes>) {
        self.waiting_since = None;
    }

    fn check(&mut self, cx: &mut Context<'_>, waiting: bool) -> Result<()> {
        if !waiting && self.deadline.is_none() {
            return Ok(());
        }
        loop {
            let now = Instant::now();
            if self.deadline.is_some_and(|deadline| now >= deadline) {
                return Err(deadline_exceeded());
            }
            if !waiting {
                return Ok(());
            }
            let since = *self.waiting_since.get_or_insert(now);
            let moved = self.upload.as_ref().map_or(since, |upload| upload.last().max(since));
            let idle_end = self.idle.map(|idle| moved + idle);
            if let Some(idle) = self.idle.filter(|_| idle_end <= Some(now)) {
                return Err(timed_out(
                    format!("the stream was quiet for {}", ConfigDuration(idle)),
                    "timeouts.idle",
                ));
            }
            let Some(next) = idle_end.into_iter().chain(self.deadline).min() else { return Ok(()) };
            let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(next)));
            if timer.as_mut().poll(cx).is_pending() {
                return Ok(());
            }
            timer.as_mut().reset(next);
        }
    }
}

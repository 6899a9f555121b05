//! What is particular to the message of a task: it may be limited to one run, a cancellation ends its attempt, and the
//! events of its reply go to the sender as they come.

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body::Frame;
use tokio::sync::watch;

use super::pending::SenderState;
use crate::delivery::wire::{StreamEvent, StreamUpdate};
use crate::envelope::names;
use crate::error::{Code, Delivered, Error, Result};
use crate::protocol::outcome::{KnownOutcome, ReplyFailure};
use crate::protocol::progress::{self, ProgressEvent, ProgressReader};
use crate::protocol::sse::{EventCollector, Parser};
use crate::transport::headers::is_event_stream;
use crate::transport::{self, Body, BodyBuffer, BodyObserver, Call};

/// The most bytes of events in one update. Those that do not fit reach the sender only with the outcome.
const MAX_UPDATE: usize = 128 << 10;
/// What an event counts toward `MAX_UPDATE`, besides its text.
const EVENT_OVERHEAD: usize = 64;

/// How a message's attempts differ from the usual.
#[derive(Clone, Copy, Default)]
pub struct Handling {
    pub is_task: bool,
    /// No attempt follows one that the agent may have seen.
    pub at_most_once: bool,
    /// Its attempt only starts a run, or finds the one that it started, and waits for that to end.
    pub runs_workflow: bool,
}

impl Handling {
    pub fn of(call: &Call) -> Self {
        let runs_workflow = crate::inbound::runs_workflow(call);
        let at_most_once = !runs_workflow && call.envelope.runs_at_most_once();
        Self { is_task: call.envelope.task_mode().is_some(), at_most_once, runs_workflow }
    }
}

/// The error of a message that runs at most once, and may have run in an attempt whose result is lost.
pub fn interrupted() -> Error {
    Code::AgentFailed
        .because("a sidecar stopped, or was out of reach, when the agent may have had the message")
        .delivered(Delivered::Maybe)
}

/// Ready once a sender has cancelled the message.
pub async fn cancellation(senders: &watch::Receiver<SenderState>) {
    if senders.clone().wait_for(SenderState::is_cancelled).await.is_err() {
        std::future::pending().await
    }
}

/// Returns the reply in `response`. If that is a stream, its events go to the message's senders as they are read.
pub async fn relay_events(
    buffer: &BodyBuffer,
    response: Response<Body>,
    senders: &watch::Receiver<SenderState>,
) -> Result<Response<Body>> {
    if progress::is_stream(response.headers()) {
        let form = response.headers().get(names::RESULT).cloned();
        let mut reply = relay_progress(ProgressReader::new(response, buffer), senders).await?;
        reply.headers_mut().extend(form.map(|form| (names::RESULT, form)));
        return Ok(reply);
    }
    if !is_event_stream(response.headers()) {
        return Ok(response);
    }
    let (parser, collector) = (Parser::default(), EventCollector::new(MAX_UPDATE));
    Ok(response
        .map(|body| body.observe(EventRelay { senders: senders.clone(), parser, collector, count: 0 })))
}

async fn relay_progress(
    mut events: ProgressReader,
    senders: &watch::Receiver<SenderState>,
) -> Result<Response<Body>> {
    loop {
        match events.next().await? {
            ProgressEvent::Progress(report) => {
                let progress = serde_json::to_string(&report).unwrap_or_default();
                if progress.len() <= MAX_UPDATE {
                    senders.borrow().send_update(StreamUpdate { progress, ..StreamUpdate::default() });
                }
            }
            ProgressEvent::Result { status, payload } => {
                // An agent's own failure is always a 422.
                let is_sidecars = !status.is_success() && status != StatusCode::UNPROCESSABLE_ENTITY;
                return match is_sidecars.then(|| serde_json::from_slice::<Error>(&payload).ok()).flatten() {
                    Some(error) => Err(error.delivered(Delivered::Maybe)),
                    None => {
                        let mut response = transport::response(status, "application/json", payload);
                        let failure = (!status.is_success()).then_some(ReplyFailure::Status(status));
                        response.extensions_mut().insert(KnownOutcome(failure));
                        Ok(response)
                    }
                };
            }
        }
    }
}

struct EventRelay {
    senders: watch::Receiver<SenderState>,
    parser: Parser,
    collector: EventCollector,
    count: u32,
}

impl BodyObserver for EventRelay {
    fn saw(&mut self, frame: &Frame<Bytes>) {
        let mut data = frame.data_ref().map_or(&[][..], |data| data);
        let mut update = StreamUpdate { first: self.count, ..StreamUpdate::default() };
        let mut size = 0;
        while let Some(token) = self.parser.next_token(&mut data) {
            let Some(event) = self.collector.push(token) else { continue };
            self.count += 1;
            size += EVENT_OVERHEAD + event.name.len() + event.data.len();
            if size <= MAX_UPDATE {
                update.events.push(StreamEvent::from(event));
            }
        }
        if !update.events.is_empty() {
            self.senders.borrow().send_update(update);
        }
    }
}

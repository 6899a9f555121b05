//! The event stream in which a skill of an MCP or A2A agent reports its progress, and then its result.
//!
//! A call asks for it with `envelope-progress: true`, and a response in this form has the same header. A skill that
//! ends before it reports any progress is answered as usual.

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::wire::event_reader::EventReader;
use crate::envelope::{Envelope, names};
use crate::error::{Code, Delivered, Result};
use crate::transport::headers::is_event_stream;
use crate::transport::{self, Body, BodyBuffer};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Progress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum ProgressEvent {
    Progress(Progress),
    /// The last event. Its payload is JSON: the reply's, or else a sidecar's error.
    Result {
        status: StatusCode,
        payload: Bytes,
    },
}

#[derive(Deserialize)]
struct ResultData<'a> {
    status: u16,
    #[serde(borrow)]
    payload: &'a RawValue,
}

/// Of durable messages, only a task's has a caller who could read the stream.
pub fn is_wanted(envelope: &Envelope) -> bool {
    (!envelope.requires_ack || envelope.task_mode().is_some())
        && envelope.passthrough.iter().any(|(name, value)| name == names::PROGRESS && value == "true")
}

/// Whether a response with these headers is in this form, and not an agent's own stream.
pub fn is_stream(headers: &HeaderMap) -> bool {
    headers.contains_key(names::PROGRESS) && is_event_stream(headers)
}

pub fn respond(events: impl Stream<Item = ProgressEvent> + Send + 'static) -> Response<Body> {
    let mut response = transport::response(StatusCode::OK, "text/event-stream", "");
    response.headers_mut().insert(names::PROGRESS, HeaderValue::from_static("true"));
    response.map(|_| Body::stream(events.map(|event| Ok(event.encode()))))
}

impl ProgressEvent {
    fn encode(&self) -> Bytes {
        let mut text = Vec::new();
        match self {
            Self::Progress(progress) => {
                text.extend(b"event: progress\ndata: ");
                text.extend(serde_json::to_vec(progress).unwrap_or_default());
            }
            Self::Result { status, payload } => {
                text.extend(
                    format!("event: result\ndata: {{\"status\":{},\"payload\":", status.as_u16()).bytes(),
                );
                // In JSON a line break can only be white space.
                text.extend(payload.iter().filter(|byte| !matches!(byte, b'\r' | b'\n')));
                text.push(b'}');
            }
        }
        text.extend(b"\n\n");
        text.into()
    }
}

pub struct ProgressReader(EventReader);

impl ProgressReader {
    /// For a response of which `is_stream` holds.
    pub fn new(response: Response<Body>, buffer: &BodyBuffer) -> Self {
        Self(EventReader::new(response, buffer))
    }

    /// Fails if the stream ends before its result. It is safe to cancel.
    pub async fn next(&mut self) -> Result<ProgressEvent> {
        while let Some(event) = self.0.next().await? {
            if event.name == "progress"
                && let Ok(progress) = serde_json::from_slice(&event.data)
            {
                return Ok(ProgressEvent::Progress(progress));
            }
            if event.name == "result"
                && let Ok(ResultData { status, payload }) = serde_json::from_slice(&event.data)
                && let Ok(status) = StatusCode::from_u16(status)
            {
                // Dropping a response before its end would count the call as cancelled.
                self.0.finish();
                return Ok(ProgressEvent::Result {
                    status,
                    payload: event.data.slice_ref(payload.get().as_bytes()),
                });
            }
        }
        Err(Code::AgentFailed.because("the stream ended before its result").delivered(Delivered::Maybe))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn what_is_written_is_read() {
        let progress =
            || ProgressEvent::Progress(Progress { message: Some("a\n\nb".into()), ..Progress::default() });
        let result =
            |json: &'static str| ProgressEvent::Result { status: StatusCode::OK, payload: json.into() };
        let response = respond(futures_util::stream::iter([progress(), result("[1,\r\n\n2]")]));
        assert!(is_stream(response.headers()));
        let mut reader = ProgressReader::new(response, &BodyBuffer::new(&Default::default()));
        let mut next = || reader.next().now_or_never().unwrap().ok();
        assert_eq!([next(), next(), next()], [Some(progress()), Some(result("[1,2]")), None]);
    }
}

//! Makes the HTTP response from what the server sends: JSON for a response alone, and otherwise an event stream.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use http::header::{CACHE_CONTROL, CONTENT_LENGTH};
use http::{HeaderValue, Response, StatusCode};
use tokio::time::timeout;

use super::message::{HEADER_MISMATCH, Line, METHOD_NOT_FOUND, UNSUPPORTED_VERSION};
use super::router::Event;
use crate::error::Result;
use crate::transport::{self, Body};

/// Node's and Python's HTTP clients give up on a response that is silent for 300 s, and proxies sooner.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);
/// Up to this size, one piece is cheaper to send than it is to copy.
const MAX_JOINED: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Client {
    pub takes_events: bool,
    /// Without a session, some errors have an HTTP status of their own.
    pub is_stateless: bool,
}

pub async fn respond(
    client: Client,
    mut events: impl Stream<Item = Result<Event>> + Send + Unpin + 'static,
) -> Result<Response<Body>> {
    loop {
        let first = match timeout(KEEP_ALIVE_INTERVAL, events.try_next()).await {
            Ok(event) => Some(event?.unwrap_or(Event::Cancelled)),
            Err(_) => None,
        };
        return Ok(match first {
            Some(Event::Reply(line, error)) => json(status(client, error), line),
            Some(Event::Cancelled) => event_stream(stream::empty()),
            _ if client.takes_events => event_stream(stream::iter(first.map(Ok)).chain(events)),
            _ => continue,
        });
    }
}

fn status(client: Client, error: Option<i64>) -> StatusCode {
    match error.filter(|_| client.is_stateless) {
        Some(METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        Some(UNSUPPORTED_VERSION..=HEADER_MISMATCH) => StatusCode::BAD_REQUEST,
        _ => StatusCode::OK,
    }
}

pub fn json(status: StatusCode, line: Line) -> Response<Body> {
    let pieces = joined_if_small(line.into_pieces());
    let mut response = transport::response(status, "application/json", "");
    response.headers_mut().insert(CONTENT_LENGTH, pieces.iter().map(Bytes::len).sum::<usize>().into());
    *response.body_mut() = match <[Bytes; 1]>::try_from(pieces) {
        Ok([whole]) => whole.into(),
        Err(pieces) => Body::stream(stream::iter(pieces).map(Ok)),
    };
    response
}

pub fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = status;
    response
}

pub fn event_stream(events: impl Stream<Item = Result<Event>> + Send + Unpin + 'static) -> Response<Body> {
    let pieces = stream::try_unfold(events, async |mut events| {
        let pieces = match timeout(KEEP_ALIVE_INTERVAL, events.try_next()).await {
            Err(_) => vec![Bytes::from_static(b":\n\n")],
            Ok(event) => match event? {
                Some(Event::Message(line) | Event::Reply(line, _)) => {
                    let (start, end) =
                        (Bytes::from_static(b"event: message\ndata: "), Bytes::from_static(b"\n\n"));
                    joined_if_small([start].into_iter().chain(line.into_pieces()).chain([end]).collect())
                }
                Some(Event::Cancelled) | None => return Result::Ok(None),
            },
        };
        Ok(Some((stream::iter(pieces).map(Ok), events)))
    });
    let mut response = transport::response(StatusCode::OK, "text/event-stream", "");
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    *response.body_mut() = Body::stream(pieces.try_flatten());
    response
}

fn joined_if_small(pieces: Vec<Bytes>) -> Vec<Bytes> {
    let is_small = pieces.iter().map(Bytes::len).sum::<usize>() <= MAX_JOINED;
    if is_small { vec![pieces.concat().into()] } else { pieces }
}

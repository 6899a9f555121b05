//! Reads a response event by event, for the sidecar's own use.

use std::mem::take;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use http::Response;

use super::sse::{Field, Parser, Token, TokenKind};
use crate::error::{Delivered, Result};
use crate::transport::headers::is_event_stream;
use crate::transport::{Body, BodyBuffer, ChunkBuffer};

/// The longest line with an event's name or id.
const MAX_FIELD: usize = 1024;
/// How long the end of a stream may follow its last wanted event.
const END_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Event {
    /// Empty unless the event has a type of its own.
    pub name: String,
    pub data: Bytes,
}

/// A response that is no event stream counts as one event. Each event is held within the limits of a body.
pub struct EventReader {
    /// The `id` and the `retry` that the stream gave last, for resuming it.
    pub last_id: Option<String>,
    pub retry: Option<Duration>,
    body: Body,
    buffer: BodyBuffer,
    /// `None` for a response that is no stream.
    parser: Option<Parser>,
    unparsed: Bytes,
    line: Vec<u8>,
    name: String,
    data: ChunkBuffer,
}

impl EventReader {
    pub fn new(response: Response<Body>, buffer: &BodyBuffer) -> Self {
        Self {
            last_id: None,
            retry: None,
            parser: is_event_stream(response.headers()).then(Parser::default),
            body: response.into_body(),
            buffer: buffer.clone(),
            unparsed: Bytes::new(),
            line: Vec::new(),
            name: String::new(),
            data: buffer.chunk_buffer(),
        }
    }

    pub fn is_stream(&self) -> bool {
        self.parser.is_some()
    }

    /// The next event that has data. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        self.read().await.map_err(|error| error.about("the agent's reply").delivered(Delivered::Maybe))
    }

    async fn read(&mut self) -> Result<Option<Event>> {
        if !self.is_stream() {
            let data = self.buffer.read_all(&mut self.body).await?;
            self.body = Body::default();
            return Ok((!data.is_empty()).then(|| Event { name: String::new(), data }));
        }
        loop {
            let chunk = self.unparsed.clone();
            let mut input = &chunk[..];
            while let Some(token) = self.parser.as_mut().and_then(|parser| parser.next_token(&mut input)) {
                self.unparsed.advance(token.bytes.len());
                if let Some(event) = self.push(token)? {
                    return Ok(Some(event));
                }
            }
            let Some(chunk) = self.body.data().await.transpose()? else { return Ok(None) };
            self.unparsed = chunk;
        }
    }

    fn push(&mut self, token: Token) -> Result<Option<Event>> {
        if let Some(data) = token.data() {
            self.line.clear();
            return self.data.push(data).map(|()| None);
        }
        match token.kind {
            TokenKind::FieldName | TokenKind::Value(_) => {
                self.line.extend(token.bytes.iter().take(MAX_FIELD.saturating_sub(self.line.len())));
            }
            TokenKind::FieldEnd(field) => {
                let line = String::from_utf8_lossy(&self.line);
                let (name, value) = line.split_once(':').unwrap_or((&line, ""));
                let value = value.strip_prefix(' ').unwrap_or(value);
                match field {
                    Field::Event => self.name = value.into(),
                    Field::Id => self.last_id = Some(value.into()).filter(|_| !value.is_empty()),
                    _ if name == "retry" => self.retry = value.parse().ok().map(Duration::from_millis),
                    _ => {}
                }
                self.line.clear();
            }
            TokenKind::EventEnd => {
                let (name, mut data) = (take(&mut self.name), self.data.take());
                // The last line's LF is not part of the data.
                data.pop();
                return Ok((!data.is_empty()).then(|| Event { name, data: data.into() }));
            }
            TokenKind::Comment | TokenKind::Padding => {}
        }
        Ok(None)
    }

    /// Reads the stream's end in the background, so that its connection can be used again.
    pub fn finish(&mut self) {
        let mut body = take(&mut self.body);
        let mut rest = Box::pin(async move { while let Some(Ok(_)) = body.frame().await {} });
        if (&mut rest).now_or_never().is_none() {
            tokio::spawn(tokio::time::timeout(END_TIMEOUT, rest));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Limits;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_stream_in_any_pieces_gives_its_events(
            events in prop::collection::vec(("[a-c]{0,3}", "[a: ]{1,4}(\n[a: ]{0,3})?"), 1..4),
            line_end in "\n|\r|\r\n",
            piece in 1usize..20,
        ) {
            let write = |(name, data): &(String, String)| {
                format!(": hi\nevent: {name}\ndata: {}\n\n", data.replace('\n', "\ndata: "))
            };
            let stream = format!("id: 7\nretry: 50\ndata:\n\n{}", String::from_iter(events.iter().map(write)));
            let stream = stream.replace('\n', &line_end);
            let pieces = Vec::from_iter(stream.as_bytes().chunks(piece).map(Bytes::copy_from_slice).map(Ok));
            let response = crate::transport::response(http::StatusCode::OK, "text/event-stream", "");
            let response = response.map(|_| Body::stream(futures_util::stream::iter(pieces)));
            let mut reader = EventReader::new(response, &BodyBuffer::new(&Limits::default()));
            let read = std::iter::from_fn(|| reader.next().now_or_never()?.unwrap());
            let read = read.map(|event| (event.name, String::from_utf8(event.data.into()).unwrap()));
            prop_assert_eq!(Vec::from_iter(read), events);
            prop_assert_eq!((reader.last_id, reader.retry), (Some("7".into()), Some(Duration::from_millis(50))));
        }
    }
}

//! Refuses a user's request of A2A or MCP to an agent with `speaks: http`, at which nothing would keep users apart.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use http::Response;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, RANGE};
use http_body_util::{BodyStream, StreamBody};
use tokio::time::Instant;

use crate::config::Config;
use crate::envelope::payload;
use crate::error::{Code, Delivered, Error, Result};
use crate::inbound::app::AppClient;
use crate::inbound::{Inbound, access, skills};
use crate::protocol::{self, Recognized, TaskFinder};
use crate::transport::{Body, Call};

/// For this long an agent that has no card is not asked again.
const NO_CARD_TIME: Duration = Duration::from_secs(60);
/// How long a reply of unknown length is held before it is taken for a stream. An A2A agent writes a task at once.
const MAX_HOLD: Duration = Duration::from_secs(1);

impl Inbound {
    /// Like `forward_request`, for a request that a user has written.
    pub(in crate::inbound) async fn forward_http_for_user(
        &self,
        app: &AppClient,
        config: &Config,
        call: &mut Call,
    ) -> Result<Response<Body>> {
        let result = match protocol::recognize(&self.buffer, call).await? {
            Recognized::Mcp => Err(refusal("MCP")),
            Recognized::A2a => Err(refusal("A2A")),
            Recognized::PossiblyA2a if Box::pin(self.has_card(config)).await? => Err(refusal("A2A")),
            Recognized::PossiblyA2a => self.forward_unless_a2a(app, config, call).await,
            Recognized::Neither => return self.forward_request(app, config, call).await,
        };
        result.map_err(|error| access::log_refusal(call, error))
    }

    /// For a request that only reads. An A2A agent need not have a card, but the task in its response gives it away.
    async fn forward_unless_a2a(
        &self,
        app: &AppClient,
        config: &Config,
        call: &mut Call,
    ) -> Result<Response<Body>> {
        // Either would hide the task.
        protocol::request_uncompressed(&mut call.head);
        call.head.headers.remove(RANGE);
        let (head, mut body) = self.forward_request(app, config, call).await?.into_parts();
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        if !content_type.is_none_or(payload::is_json) {
            return Ok(Response::from_parts(head, body));
        }
        let unreadable = |error: Error| match error.code {
            Code::Forbidden => error,
            _ => error.about("the agent's reply").delivered(Delivered::Maybe),
        };
        if protocol::is_compressed(&head.headers) {
            let compressed = self.buffer.read_all(&mut body).await.map_err(unreadable)?;
            // One that cannot be decompressed could hold anything.
            if protocol::decompress_body(&head.headers, compressed)
                .map_or(true, |json| TaskFinder::default().push(&json))
            {
                return Err(refusal("A2A"));
            }
            return Ok(Response::from_parts(head, body));
        }
        // A task's history may come before the members that give it away, so the start is held.
        let mut body = end_at_task(body);
        let hold = if head.headers.contains_key(CONTENT_LENGTH) { Duration::MAX } else { MAX_HOLD };
        if let Ok(Err(error)) = tokio::time::timeout(hold, self.buffer.peek(&mut body, usize::MAX)).await {
            return Err(unreadable(error));
        }
        Ok(Response::from_parts(head, body))
    }

    async fn has_card(&self, config: &Config) -> Result<bool> {
        if self.serves_card.load(Relaxed) {
            return Ok(true);
        } else if self.had_no_card.lock().is_some_and(|asked| asked.elapsed() < NO_CARD_TIME) {
            return Ok(false);
        }
        let has_card = skills::fetch_card(self, config).await?.is_some();
        match has_card {
            true => self.serves_card.store(true, Relaxed),
            false => *self.had_no_card.lock() = Some(Instant::now()),
        }
        Ok(has_card)
    }
}

fn refusal(protocol: &str) -> Error {
    let cause = format!(
        "a user's {protocol} request needs `app.speaks: {}` at this agent's sidecar, which then keeps users' tasks \
         and sessions apart",
        protocol.to_lowercase()
    );
    Code::Forbidden.because(cause).key("app.speaks")
}

/// The same body, which fails in place of the piece that shows a task.
fn end_at_task(body: Body) -> Body {
    let mut finder = TaskFinder::default();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| match frame? {
        frame if frame.data_ref().is_some_and(|piece| finder.push(piece)) => Err(refusal("A2A")),
        frame => Ok(frame),
    })))
}

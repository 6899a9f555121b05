//! Refuses a user's request of A2A or MCP to an agent with `speaks: http`, at which nothing would keep users apart.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::header::{ACCEPT_ENCODING, CONTENT_TYPE, RANGE};
use http::{HeaderValue, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::Instant;

use crate::config::Config;
use crate::envelope::payload;
use crate::error::{Code, Delivered, Error, Result};
use crate::inbound::app::AppClient;
use crate::inbound::{Inbound, access, skills};
use crate::protocol::{self, Recognized, TaskFinder};
use crate::transport::{Body, Call, ChunkBuffer};

/// For this long an agent that has no card is not asked again.
const NO_CARD_TIME: Duration = Duration::from_secs(60);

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
        // Either would hide the task. Without `Accept-Encoding` the agent may choose any coding, so it is always set.
        call.head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        call.head.headers.remove(RANGE);
        let response = self.forward_request(app, config, call).await?;
        let content_type = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        if !content_type.is_none_or(payload::is_json) {
            return Ok(response);
        }
        let unreadable = |error: Error| match error.code {
            Code::Forbidden => error,
            _ => error.about("the agent's reply").delivered(Delivered::Maybe),
        };
        // One that cannot be decompressed could hold anything.
        let response = protocol::decompress_response(response).map_err(|cause| {
            unreadable(Code::AppUnreachable.because(format!("{cause}, though it was asked for uncompressed")))
        });
        let (head, body) = response?.into_parts();
        // The head waits for the first item, so that a task or a list of them gets a refusal that says why.
        let mut frames = Box::pin(frames_before_task(body, self.buffer.chunk_buffer()).fuse());
        let first = frames.try_next().await.map_err(unreadable)?;
        Ok(Response::from_parts(head, Body::new(StreamBody::new(stream::iter(first.map(Ok)).chain(frames)))))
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

/// Holds each item of the JSON until it has ended, and fails in place of one that has a task.
fn frames_before_task(body: Body, held: ChunkBuffer) -> impl Stream<Item = Result<Frame<Bytes>>> {
    let passed = stream::try_unfold(Some((body, held, TaskFinder::default())), |state| async {
        let Some((mut body, mut held, mut finder)) = state else { return Ok(None) };
        let trailers = loop {
            let piece = match body.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(piece)) => piece,
                end => break end.and_then(|end| end.err()),
            };
            let clear = finder.push(&piece).ok_or_else(|| refusal("A2A"))?;
            let earlier = (clear > 0).then(|| held.freeze());
            held.push(&piece[clear..])?;
            if let Some(earlier) = earlier {
                let frames = [Some(Frame::data(earlier)), Some(Frame::data(piece.slice(..clear)))];
                return Result::Ok(Some((frames, Some((body, held, finder)))));
            }
        };
        Ok(Some(([Some(Frame::data(held.freeze())), trailers], None)))
    });
    let is_needed = |frame: &Frame<Bytes>| frame.data_ref().is_none_or(|data| !data.is_empty());
    passed
        .map_ok(move |frames| stream::iter(frames.into_iter().flatten().filter(is_needed).map(Ok)))
        .try_flatten()
}

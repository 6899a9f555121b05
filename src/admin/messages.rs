//! `/backlog` and `/messages`: what waits and why, and cancelling it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::delivery::{BacklogFilter, Cancellations, Cursor, MessageRef, WaitState, WaitingMessage};
use crate::error::{Code, Result};
use crate::listen::inspection::suggest;
use crate::listen::{Node, query_parameter};
use crate::telemetry::{Side, redact_text};
use crate::transport::{Body, Head, json_response};

const DEFAULT_PAGE: usize = 100;
/// A long listing pauses for this many times what each page has cost, so that it leaves the machine to delivery.
const PAUSE_FACTOR: u32 = 30;
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// How long cancelling one message waits for the answer of an inbox that may have it.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// When the next page of a long listing may be read.
#[derive(Default)]
pub struct PageThrottle(Mutex<Option<Instant>>);

#[derive(Serialize)]
struct Page<'a> {
    messages: Vec<Row<'a>>,
    next: Option<String>,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    message: &'a WaitingMessage,
    error: Option<&'a Value>,
}

pub async fn handle_backlog(node: &Node, head: &Head) -> Result<Value> {
    let peers = node.delivery()?.count_backlog(filter(head)?).await?;
    let is_held_up = |states: &[(WaitState, i64)]| states.iter().any(|&(state, _)| is_unsent(state));
    let errors =
        queue_errors(node, peers.iter().filter(|peer| is_held_up(&peer.states)).map(|peer| &*peer.peer))
            .await;
    let agent_down = agent_down(node);
    let peers = peers.iter().map(|peer| {
        let states: Map<_, _> =
            peer.states.iter().map(|&(state, count)| (state.to_string(), count.into())).collect();
        json!({
            "side": peer.side, "peer": peer.peer, "total": peer.states.iter().map(|(_, count)| count).sum::<i64>(),
            "states": states, "capped": peer.is_capped,
            "error": if peer.side == Side::Outbound { errors.get(&*peer.peer) } else { agent_down.as_ref() },
        })
    });
    Ok(peers.collect())
}

pub async fn handle_list(node: &Node, throttle: &PageThrottle, head: &Head) -> Result<Response<Body>> {
    let (filter, after) = (filter(head)?, query_parameter::<Cursor>(head, "after")?);
    let limit = query_parameter(head, "limit")?.unwrap_or(DEFAULT_PAGE);
    let mut turn = if after.is_some() { Some(throttle.0.lock().await) } else { None };
    if let Some(time) = turn.as_ref().and_then(|turn| **turn) {
        tokio::time::sleep_until(time).await;
    }
    let (page, read_time) = node.delivery()?.list_backlog(filter, after, limit).await?;

    let unsent = page.messages.iter().filter(|message| is_unsent(message.state));
    let errors = queue_errors(node, unsent.map(|message| &*message.peer)).await;
    let start = Instant::now();
    let (failures, agent_down) = (last_failures(node, &page.messages), agent_down(node));
    let messages = page.messages.iter().map(|message| {
        let last_failure = || failures.get(&(message.side == Side::Outbound, message.message_id.clone()));
        let error = match message.state {
            WaitState::Queued | WaitState::Sending => errors.get(&*message.peer),
            WaitState::Delivered => last_failure(),
            WaitState::Received => agent_down.as_ref().or_else(last_failure),
            WaitState::Published | WaitState::Accepted => None,
        };
        Row { message, error }
    });
    let next = page.next.as_ref().map(Cursor::to_string);
    let response = json_response(StatusCode::OK, &Page { messages: messages.collect(), next });
    if let Some(turn) = &mut turn {
        **turn = Some(Instant::now() + ((read_time + start.elapsed()) * PAUSE_FACTOR).min(MAX_PAUSE));
    }
    Ok(response)
}

/// `id` is percent-encoded.
pub async fn handle_cancel(node: &Node, head: &Head, id: &str) -> Result<Response<Body>> {
    let (delivery, id) = (node.delivery()?, percent_decode_str(id).decode_utf8_lossy());
    let message = MessageRef { id: id.to_string(), seq: query_parameter(head, "seq")? };
    let (seq, mut done) = delivery.cancel_waiting(message).await?;
    let wait = if done.requested > 0 { CANCEL_TIMEOUT } else { Duration::ZERO };
    let status = delivery.outbox.row_status(&id, seq, wait).await.ok();
    if status.as_ref().is_some_and(|status| status.state == "cancelled") {
        done = Cancellations { cancelled: 1, requested: 0 };
    }
    let Cancellations { cancelled, requested } = done;
    Ok(json_response(
        StatusCode::OK,
        &json!({"cancelled": cancelled, "requested": requested, "message": status}),
    ))
}

pub async fn handle_cancel_all(node: &Node, head: &Head) -> Result<Response<Body>> {
    let filter = filter(head)?;
    if filter.peer.is_none() {
        return Err(
            Code::InvalidRequest.because("write /messages/ID, or /messages?peer=URI for all of a peer")
        );
    }
    if filter.state == Some(WaitState::Received) {
        return Err(
            Code::InvalidRequest.because("a message in the inbox is cancelled at its sender's sidecar")
        );
    }
    Ok(json_response(StatusCode::OK, &node.delivery()?.cancel_backlog(&filter).await?))
}

fn filter(head: &Head) -> Result<BacklogFilter> {
    let peer = query_parameter::<String>(head, "peer")?.map(|peer| peer.trim().to_owned());
    Ok(BacklogFilter { peer, state: query_parameter(head, "state")? })
}

/// Whether a failure of its queue is what a message waits for.
fn is_unsent(state: WaitState) -> bool {
    matches!(state, WaitState::Queued | WaitState::Sending)
}

/// The last error of each of these queues that has one, with the nearest names to an unknown agent.
async fn queue_errors<'a>(node: &Node, queues: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, Value> {
    let error_of = async |queue: &'a str| {
        let mut error = node.delivery.as_ref().ok()?.outbox.queue_error(queue)?;
        if let Ok(to) = queue.parse() {
            error = suggest(node, &to, error).await;
        }
        let mut json = json!({"code": error.code, "detail": redact_text(&error.detail)});
        if let Some(key) = &error.key {
            json["key"] = key.as_str().into();
        }
        Some((queue, json))
    };
    let mut lookups = Vec::new();
    for queue in queues.collect::<BTreeSet<_>>() {
        lookups.push(error_of(queue));
    }
    join_all(lookups).await.into_iter().flatten().collect()
}

fn agent_down(node: &Node) -> Option<Value> {
    let is_down = !node.inbound.is_up() && node.config.load().app.is_some();
    is_down.then(|| json!({"code": Code::AppUnreachable, "detail": "the agent is down"}))
}

/// The latest failed attempt of each message that is in an inbox, by whether it was sent from here, and its id.
fn last_failures(node: &Node, messages: &[WaitingMessage]) -> BTreeMap<(bool, String), Value> {
    let in_inbox =
        messages.iter().filter(|one| matches!(one.state, WaitState::Delivered | WaitState::Received));
    let ids: BTreeSet<_> = in_inbox.map(|message| &message.message_id).collect();
    let mut latest = BTreeMap::new();
    for call in node.telemetry.tap.failures().iter().filter(|call| ids.contains(&call.message_id)) {
        latest.entry((call.side == Side::Outbound, call.message_id.clone())).or_insert_with(|| {
            let answer = || call.status.map(|status| format!("the agent answered {status}"));
            json!({"code": call.error, "detail": call.cause.as_deref().map(redact_text).or_else(answer)})
        });
    }
    latest
}

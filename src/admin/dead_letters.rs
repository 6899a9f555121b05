//! `/dead-letters`.

use http::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::request::not_found;
use crate::delivery::{Delivery, MessageRef};
use crate::error::{Code, Result};
use crate::listen::{Node, query_parameter, wait_parameter};
use crate::transport::{Body, Head, json_response};

pub const PATH: &str = "/dead-letters";

/// `rest` is what follows `PATH`.
pub async fn handle(node: &Node, head: &Head, rest: &str) -> Result<Response<Body>> {
    let delivery = node.delivery()?;
    let (rest, is_replay) = match rest.strip_suffix("/replay") {
        Some(rest) if head.method == Method::POST => (rest, true),
        _ => (rest, false),
    };
    let seq = query_parameter(head, "seq")?;
    let message = match rest.strip_prefix('/') {
        // An empty id, as from an unset variable in a script, must not mean all.
        Some(id) => Some(MessageRef { id: percent_decode_str(id).decode_utf8_lossy().into_owned(), seq }),
        None if seq.is_some() => {
            return Err(Code::InvalidRequest.because("`seq` goes with an id, as in /dead-letters/ID?seq=N"));
        }
        None if rest.is_empty() => None,
        None => return Err(not_found(head)),
    };
    Ok(match head.method {
        Method::GET if message.is_none() && query_parameter(head, "count")?.unwrap_or(false) => {
            let count: i64 = delivery.outbox.queue_totals().map(|(_, totals)| totals.dead).sum();
            json_response(StatusCode::OK, &json!({"count": count}))
        }
        Method::GET => json_response(
            StatusCode::OK,
            &delivery.outbox.dead_letters.list(message, query_parameter(head, "after")?.unwrap_or(0)).await?,
        ),
        Method::POST if is_replay => json_response(StatusCode::OK, &replay(delivery, head, message).await?),
        Method::DELETE => json_response(
            StatusCode::OK,
            &json!({"dropped": delivery.outbox.dead_letters.discard(message).await?}),
        ),
        _ => return Err(not_found(head)),
    })
}

/// With `wait`, it also says what has become of a single letter by then.
async fn replay(delivery: &Delivery, head: &Head, message: Option<MessageRef>) -> Result<Value> {
    let (outbox, wait) = (&delivery.outbox, wait_parameter(head)?);
    let message = match message {
        Some(message) if !wait.is_zero() => message,
        message => return Ok(json!({"replayed": outbox.dead_letters.replay(message).await?})),
    };
    let seq = match message.seq {
        None => outbox.dead_letters.list(Some(message.clone()), 0).await?.first().map(|letter| letter.seq),
        seq => seq,
    };
    let replayed = outbox.dead_letters.replay(Some(message.clone())).await?;
    let status = outbox.row_status(&message.id, seq.unwrap_or_default(), wait).await.ok();
    Ok(json!({"replayed": replayed, "message": status}))
}

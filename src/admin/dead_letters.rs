//! `/dead-letters`.

use http::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::error::Result;
use crate::listen::{Node, parameter};
use crate::transport::{Body, Head, json_response};

pub const PATH: &str = "/dead-letters";

/// `rest` is what follows `PATH`.
pub async fn answer(node: &Node, head: &Head, rest: &str) -> Result<Response<Body>> {
    let delivery = node.delivery()?;
    let (rest, is_replay) = match rest.strip_suffix("/replay") {
        Some(rest) if head.method == Method::POST => (rest, true),
        _ => (rest, false),
    };
    let id = match rest.strip_prefix('/') {
        // An empty id, as from an unset variable in a script, must not mean all.
        Some(id) => Some(percent_decode_str(id).decode_utf8_lossy().into_owned()),
        None if rest.is_empty() => None,
        None => return Err(super::not_found(head)),
    };
    Ok(match head.method {
        Method::GET => json_response(
            StatusCode::OK,
            &delivery.dead_letters(id, parameter(head, "after")?.unwrap_or(0)).await?,
        ),
        Method::POST if is_replay => {
            json_response(StatusCode::OK, &json!({"replayed": delivery.replay(id).await?}))
        }
        Method::DELETE => json_response(StatusCode::OK, &json!({"dropped": delivery.discard(id).await?})),
        _ => return Err(super::not_found(head)),
    })
}

//! Admits a peer's call and hands it to the agent. A durable one from a caller without a sidecar goes to this sidecar's
//! outbox. Other sidecars send theirs in batches, which `control` takes.

use http::{Response, StatusCode};

use crate::config::Config;
use crate::error::Result;
use crate::inbound::Admitted;
use crate::listen::Node;
use crate::listen::exchange::Exchange;
use crate::listen::request::apply_idempotency_key;
use crate::payload::hop;
use crate::protocol::conventions;
use crate::telemetry::debug_call;
use crate::transport::{Body, Call, json_response};

/// Sets `admitted` once the call has passed admission, even if it fails later.
pub async fn receive(
    node: &Node,
    config: &Config,
    call: &mut Call,
    exchange: &mut Exchange,
    admitted: &mut Admitted,
) -> Result<Response<Body>> {
    debug_call!(
        call.envelope.message_id,
        sender = %call.envelope.sender,
        delivery = if call.envelope.requires_ack { "durable" } else { "direct" },
        "received a call from a peer"
    );
    exchange.count_open(node, config)?;
    let accepts_packed = call.head.headers.remove(hop::ACCEPTS_PACKED).is_some();
    if call.envelope.correlation_id.is_some()
        && let Ok(delivery) = &node.delivery
        && let Some(receipt) = Box::pin(delivery.outbox.follow_ups.take_as_reply(config, call)).await?
    {
        return Ok(receipt);
    }
    *admitted = {
        let admission = node.inbound.admit(config, call, Some(&mut exchange.record)).await;
        conventions::describe_resolved(config, call, &exchange.record);
        admission?
    };
    if call.envelope.requires_ack {
        return Box::pin(store(node, config, call)).await.inspect(|_| exchange.record.stored());
    }
    let response = node.inbound.deliver(config, call, &mut exchange.record, None).await?;
    match accepts_packed {
        true => Ok(Box::pin(hop::pack_response(&config.limits, &node.buffer, response)).await),
        false => Ok(response),
    }
}

/// Stores a durable message from a peer that has no sidecar. The peer learns the outcome by posting it again.
async fn store(node: &Node, config: &Config, call: &mut Call) -> Result<Response<Body>> {
    apply_idempotency_key(config, call)?;
    Ok(json_response(
        StatusCode::ACCEPTED,
        &node.delivery()?.outbox.submit_for_peer(config, call).await?.status,
    ))
}

//! Sends the agent's calls on: directly, or through the outbox. The local listener and the API both end here.

use bytes::Bytes;
use http::header::LOCATION;
use http::{HeaderValue, Response, StatusCode};
use percent_encoding::utf8_percent_encode;

use super::errors::ErrorFormat;
use super::exchange::{Exchange, refuse_local};
use super::request::apply_idempotency_key;
use super::{Node, documents, inspection};
use crate::config::{Config, Mode, PATH_SEGMENT};
use crate::delivery::{Receipt, keep_public_headers};
use crate::envelope::{Envelope, HeaderText, Recipient, User};
use crate::error::{Code, Result};
use crate::future::boxed;
use crate::outbound::action;
use crate::payload;
use crate::protocol::conventions;
use crate::telemetry::{Side, debug_call};
use crate::transport::{Body, BodyBuffer, Call, Head, json_response};

/// A durable message's `Location` is under this path.
pub const MESSAGES_PATH: &str = "/api/v1/messages";

/// The part of a request that named its recipient, for the debug log.
#[derive(Clone, Copy)]
pub enum FoundBy {
    Port,
    Host,
    BaseUrl,
    TopicPath,
    Document,
}

impl FoundBy {
    fn as_str(self) -> &'static str {
        match self {
            Self::Port => "port",
            Self::Host => "host",
            Self::BaseUrl => "base URL",
            Self::TopicPath => "topic path",
            Self::Document => "document",
        }
    }
}

/// Sends a call to a peer, or stores it in the outbox. The caller ends the `Exchange` with the outcome.
pub async fn dispatch(
    node: &Node,
    config: &Config,
    call: &mut Call,
    found_by: FoundBy,
) -> (Exchange, Result<Response<Body>>) {
    let mode_chosen = match may_be_durable(config, &call.envelope) {
        true => boxed(|| choose_delivery_mode(config, &node.buffer, call)).await,
        false => Ok(()),
    };
    debug_call!(
        call.envelope.message_id,
        recipient = %call.envelope.recipient,
        found_by = found_by.as_str(),
        delivery = if call.envelope.requires_ack { "durable" } else { "direct" },
        "found the recipient"
    );
    node.inbound.chains.inherit(&mut call.envelope, &mut call.head.headers).await;
    let mut exchange = Exchange::begin(node, config, Side::Outbound, call);
    let outcome = async {
        mode_chosen.and_then(|()| exchange.count_open(node, config))?;
        let to = match &call.envelope.recipient {
            Recipient::Agent(to) if !call.envelope.requires_ack => to.clone(),
            // The outbox knows only the agent, and would deliver to any of its pods.
            to if call.envelope.backends().is_some() => {
                let cause =
                    format!("this Service has only some pods of {to}; send durable messages to the agent");
                return Err(Code::InvalidRequest.because(cause));
            }
            _ => {
                let outbox = &node.delivery()?.outbox;
                let receipt = boxed(|| outbox.submit(config, call)).await;
                conventions::describe_message(Default::default(), call, &exchange.record);
                if receipt.is_ok() && matches!(call.envelope.recipient, Recipient::Agent(_)) {
                    exchange.record.stored();
                }
                return receipt.map(|receipt| accepted(receipt, &call.envelope));
            }
        };
        call.body.make_replayable(config.limits.retry_body.0).await?;
        let error = match node.outbound.send(config, &to, call, &mut exchange.record).await {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        match call.envelope.user.as_ref().is_some_and(User::is_caller) {
            true => Err(error.conceal()),
            false => Err(Box::pin(inspection::suggest(node, &to, error)).await),
        }
    }
    .await;
    (exchange, outcome)
}

/// Sends the `document` that came with `head`. The response is a document too, even for an error.
pub async fn send_document(node: &Node, config: &Config, head: Head, document: Bytes) -> Response<Body> {
    let call = documents::parse(config, &head, &document)
        .and_then(|parts| payload::document::unpack(parts, &config.limits))
        .and_then(|parts| documents::into_call(config, &config.agent, parts, head));
    let mut call = match call {
        Ok(call) => call,
        Err(error) => return refuse_local(node, config, &error, &ErrorFormat::Document),
    };
    let (exchange, outcome) = dispatch(node, config, &mut call, FoundBy::Document).await;
    documents::respond(node, exchange, &call.envelope, outcome).await
}

/// Like `send_document`, but a binary document gets a binary response.
pub async fn send_posted_document(node: &Node, config: &Config, head: Head, posted: Bytes) -> Response<Body> {
    let is_binary = payload::document::is_binary(&posted);
    let response = send_document(node, config, head, posted).await;
    if is_binary { payload::document::binary_response(response, &config.limits) } else { response }
}

/// Sets `requires_ack` if the call goes through the outbox, and gives such a call its action and its id.
async fn choose_delivery_mode(config: &Config, buffer: &BodyBuffer, call: &mut Call) -> Result<()> {
    let is_durable = match &call.envelope.recipient {
        Recipient::Agent(to) => {
            action::name_durable(config.outbound.get(to), buffer, call).await.delivery == Mode::Durable
        }
        Recipient::Topic(topic) => {
            call.envelope.action.get_or_insert_with(|| HeaderText::new(&topic.default_action()));
            keep_public_headers(&mut call.head.headers);
            true
        }
    };
    call.envelope.requires_ack |= is_durable;
    apply_idempotency_key(config, call)
}

/// A cheap test that lets most direct calls skip `choose_delivery_mode`.
fn may_be_durable(config: &Config, envelope: &Envelope) -> bool {
    envelope.requires_ack
        || config.outbound.any_durable()
        || matches!(envelope.recipient, Recipient::Topic(_))
}

/// The 202 for a message that is on disk.
fn accepted(Receipt { message, mut status }: Receipt, envelope: &Envelope) -> Response<Body> {
    if let Some(user) = envelope.user.as_ref().filter(|user| user.is_caller()) {
        status.adapt_for(user);
    }
    let mut response = json_response(StatusCode::ACCEPTED, &status);
    let seq = message.seq.map(|seq| format!("?seq={seq}")).unwrap_or_default();
    let location = HeaderValue::try_from(format!(
        "{MESSAGES_PATH}/{}{seq}",
        utf8_percent_encode(&status.message_id, PATH_SEGMENT)
    ));
    response.headers_mut().extend(location.map(|location| (LOCATION, location)));
    response
}

//! Converts a posted document (an envelope with its payload) into a call, and the call's outcome into a document.

use http::Response;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};

use super::Node;
use super::errors::ErrorFormat;
use super::exchange::Exchange;
use crate::config::Config;
use crate::envelope::{Agent, Envelope, HeaderText, Recipient, document, names};
use crate::error::{Code, Delivered, Result};
use crate::payload;
use crate::transport::headers::check_limits;
use crate::transport::{Body, Call, Head};

/// Wraps a call's outcome, whether a reply or an error, in a document.
pub async fn respond(
    node: &Node,
    mut exchange: Exchange,
    envelope: &Envelope,
    outcome: Result<Response<Body>>,
) -> Response<Body> {
    let wrap = async {
        let mut response = outcome?;
        // The tap shows the payload, as it does of the request, and not the document around it.
        response.body_mut().tap(exchange.record.response_excerpt());
        let reply = node.buffer.read_all(response.body_mut()).await;
        let reply = reply.map_err(|error| error.about("the agent's reply").delivered(Delivered::Maybe))?;
        exchange.saw_payload(&reply);
        let status = response.status();
        let headers = response.headers_mut();
        envelope.write_reply(!status.is_client_error() && !status.is_server_error(), headers);
        if let Some(encoding) = headers.remove(CONTENT_ENCODING) {
            headers.insert(names::CONTENT_ENCODING, encoding);
        }
        *response.body_mut() = document::wrap(headers, &reply).into();
        response.headers_mut().insert(names::CORRELATION_ID, envelope.message_id.header());
        // These statuses allow no body, but the document needs one.
        if matches!(status.as_u16(), 204 | 205 | 304) {
            *response.status_mut() = http::StatusCode::OK;
        }
        Ok(response)
    };
    match wrap.await {
        Ok(response) => exchange.respond_untapped(response),
        Err(error) => exchange.fail(&error, &ErrorFormat::Document, envelope),
    }
}

pub fn parse(config: &Config, head: &Head, document: &bytes::Bytes) -> Result<document::DocumentParts> {
    if head.headers.contains_key(CONTENT_ENCODING) {
        return Err(Code::InvalidEnvelope.because("an envelope cannot be sent compressed"));
    }
    payload::document::parse(document, &config.limits)
}

/// Builds the call from a document that the authenticated `sender` posted with `head`.
pub fn into_call(
    config: &Config,
    sender: &Agent,
    parts: document::DocumentParts,
    mut head: Head,
) -> Result<Call> {
    let field = |name, key: &str| {
        let text = parts.headers.get(name).map(|value| HeaderText::from(value.clone()).decode().into_owned());
        text.filter(|text| !text.is_empty())
            .ok_or_else(|| Code::InvalidEnvelope.because(format!("`header.{key}` is missing")))
    };
    let invalid =
        |key: &str, cause: String| Code::InvalidEnvelope.because(format!("`header.{key}`: {cause}"));
    let recipient: Recipient =
        field(names::RECIPIENT, "recipient")?.parse().map_err(|cause| invalid("recipient", cause))?;
    if let Recipient::Agent(_) = recipient {
        field(names::ACTION, "action")?;
    }
    if let Ok(claimed) = field(names::SENDER, "sender") {
        let claimed: Agent = claimed.parse().map_err(|cause| invalid("sender", cause))?;
        if !claimed.covers(sender) {
            return Err(Code::Forbidden
                .because(format!("`header.sender` says {claimed}, but the caller is {sender}")));
        }
    }
    let body = parts.merge_into(&mut head.headers).into();
    // The reply goes into a document, where it must be readable.
    head.headers.remove(ACCEPT_ENCODING);
    check_limits(&head.headers, &config.limits, 0)?;
    let envelope =
        Envelope::take_from_headers(&mut head.headers, sender.clone(), recipient, config.limits.id.0)?;
    Ok(Call { envelope, head: Head::for_message(head.host, head.headers), body })
}

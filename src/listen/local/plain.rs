//! Sends a request on as it is, to the recipient that its port, host or path has named.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode};

use super::sse_sessions::SseSessions;
use super::{base_url, tool_stream};
use crate::config::Config;
use crate::config::mcp::LISTEN;
use crate::envelope::{CalledService, Envelope, Recipient, names};
use crate::error::Result;
use crate::listen::Node;
use crate::listen::dispatch::{FoundBy, dispatch};
use crate::listen::errors::ErrorFormat;
use crate::listen::exchange::refuse_plain;
use crate::listen::faces::Caller;
use crate::payload::document;
use crate::transport::{Body, Call, Head};

pub struct PlainSender<'a> {
    pub node: &'a Node,
    pub config: &'a Config,
    pub caller: &'a Caller,
    /// Absent at a gateway, where one user could put an error on another's stream.
    pub sse_sessions: Option<&'a SseSessions>,
}

impl PlainSender<'_> {
    /// A body posted to an agent's `/api/v1/message` is a document only if it names a recipient.
    pub async fn read_document(&self, head: &Head, body: &mut Body) -> Result<Option<Bytes>> {
        if !head.is_for_message() {
            return Ok(None);
        }
        let posted = Box::pin(self.node.buffer.read_request(body)).await?;
        Ok(document::has_header_field(&posted, &["recipient"], &self.config.limits).then_some(posted))
    }

    /// Sends a request that is not a document. `prefix` is the path of the base URL, if the caller used one.
    pub fn send(
        &self,
        to: Recipient,
        found_by: FoundBy,
        prefix: Option<HeaderValue>,
        head: Head,
        body: Body,
    ) -> impl Future<Output = Response<Body>> {
        self.send_among(None, to, found_by, prefix, head, body)
    }

    /// Like `send`, but for a call to a `service` only to the pods that it selects.
    pub async fn send_among(
        &self,
        service: Option<Arc<CalledService>>,
        to: Recipient,
        found_by: FoundBy,
        prefix: Option<HeaderValue>,
        mut head: Head,
        body: Body,
    ) -> Response<Body> {
        let Self { node, config, caller, .. } = *self;
        let envelope = match Envelope::take_from_headers(
            &mut head.headers,
            config.agent.clone(),
            to,
            config.limits.id.0,
        ) {
            Ok(event @ Envelope { recipient: Recipient::Topic(_), .. }) => event,
            // Only the receiver names a plain call's action.
            Ok(envelope) => Envelope { action: None, service, ..envelope },
            Err(error) => return Box::pin(refuse_plain(node, config, &error, &head, body)).await,
        };
        if let Some(prefix) = &prefix {
            head.headers.insert(names::FORWARDED_PREFIX, prefix.clone());
            base_url::restore_cookie_names(&mut head.headers);
        }
        let mut call = Call { envelope, head, body };
        if let Err(error) = caller.claim(config, &mut call) {
            return Box::pin(refuse_plain(node, config, &error, &call.head, call.body)).await;
        }
        let (exchange, outcome) = dispatch(node, config, &mut call, found_by).await;
        let mut response = match outcome {
            Ok(mut response) => {
                if let Some(prefix) = prefix.as_ref().filter(|_| !call.envelope.requires_ack) {
                    base_url::prefix_paths(response.headers_mut(), &call.head.host, prefix);
                }
                response.headers_mut().insert(names::CORRELATION_ID, call.envelope.message_id.into());
                match self.sse_sessions.filter(|_| exchange.record.action().encoded() == LISTEN.as_bytes()) {
                    Some(sessions) => {
                        sessions.register(&call.head, prefix.as_ref(), exchange.respond(response))
                    }
                    None => {
                        tool_stream::report_stream_errors(&call.head, &call.body, exchange.respond(response))
                    }
                }
            }
            Err(error) => {
                let format =
                    Box::pin(ErrorFormat::for_request(&call.head, &mut call.body, &self.node.buffer)).await;
                let mut response = exchange.fail(&error, &format, &call.envelope);
                if matches!(format, ErrorFormat::JsonRpc(_))
                    && self
                        .sse_sessions
                        .is_some_and(|sessions| sessions.report(&call, prefix.as_ref(), &error))
                {
                    *response.status_mut() = StatusCode::ACCEPTED;
                }
                response
            }
        };
        caller.restore_ids(response.headers_mut());
        response
    }
}

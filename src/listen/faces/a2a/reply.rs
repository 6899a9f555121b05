//! Writes a result of A2A 1.0 in the binding and the version of its request.

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::{Kind, Spelling};
use super::legacy;
use crate::listen::errors::ErrorFormat;
use crate::protocol::{JsonRpcCall, JsonRpcRequest};
use crate::transport::{self, Body, json_response};

/// How A2A's objects are spelled. The names are stored with a push notification's config.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Form {
    /// 1.0, in both bindings.
    Current,
    /// 0.3 over JSON-RPC.
    LegacyRpc,
    /// 0.3 over REST, which is the JSON of its Protobuf messages.
    LegacyRest,
}

/// In the form of 1.0.
pub enum Answer {
    Task(Value),
    /// The one member of a `SendMessageResponse` or a `StreamResponse`.
    Event(&'static str, Value),
    Tasks(Value),
    PushConfig(Value),
    PushConfigs(Vec<Value>),
    Empty,
}

#[derive(Clone)]
pub struct Responder {
    pub form: Form,
    /// `None` for REST.
    pub rpc_id: Option<Value>,
}

impl Form {
    pub fn write(self, answer: Answer) -> Value {
        match answer {
            answer if self != Self::Current => legacy::downgrade(self, answer),
            Answer::Task(value) | Answer::Tasks(value) | Answer::PushConfig(value) => value,
            Answer::Event(name, value) => Value::from_iter([(name, value)]),
            Answer::PushConfigs(configs) => json!({"configs": configs}),
            Answer::Empty => json!({}),
        }
    }
}

impl Responder {
    pub fn respond(&self, answer: Answer) -> Response<Body> {
        json_response(StatusCode::OK, &self.write(answer))
    }

    /// A `None` is written as a comment, which keeps the client from timing out.
    pub fn stream(&self, events: impl Stream<Item = Option<Answer>> + Send + 'static) -> Response<Body> {
        let responder = self.clone();
        let write = move |event: Option<Answer>| match event {
            Some(event) => Ok(Bytes::from(format!("data: {}\n\n", responder.write(event)))),
            None => Ok(Bytes::from_static(b": working\n\n")),
        };
        let mut response = transport::response(StatusCode::OK, "text/event-stream", "");
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response.map(|_| Body::stream(events.map(write)))
    }

    fn write(&self, answer: Answer) -> Value {
        let result = self.form.write(answer);
        match &self.rpc_id {
            Some(id) => Value::from_iter([("jsonrpc", "2.0".into()), ("id", id.clone()), ("result", result)]),
            None => result,
        }
    }

    pub fn fail(&self, kind: Kind, message: &str) -> Response<Body> {
        let Spelling { rpc_code, reason, status, grpc_status } = kind.spelling();
        tracing::debug!(reason, "refused an A2A request");
        let details = json!([
            {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "domain": "a2a-protocol.org"}
        ]);
        let mut error = json!({"code": rpc_code, "message": message});
        match (&self.rpc_id, self.form) {
            (Some(id), form) => {
                if form == Form::Current {
                    error["data"] = details;
                }
                json_response(StatusCode::OK, &json!({"jsonrpc": "2.0", "id": id, "error": error}))
            }
            (None, Form::Current) => {
                let error = json!({"code": status.as_u16(), "status": grpc_status, "message": message, "details": details});
                json_response(status, &json!({"error": error}))
            }
            (None, _) => json_response(status, &error),
        }
    }

    pub fn error_format(&self) -> ErrorFormat {
        let Some(id) = &self.rpc_id else { return ErrorFormat::A2aRest };
        let id = serde_json::value::to_raw_value(id).unwrap_or_default();
        ErrorFormat::JsonRpc(Box::new(JsonRpcCall {
            requests: vec![JsonRpcRequest { id, is_tool_call: false }],
            is_batch: false,
            is_a2a_v1: self.form == Form::Current,
            in_mcp_session: false,
            is_mcp_client: false,
        }))
    }
}

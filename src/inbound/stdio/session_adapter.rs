//! Serves a session from a server that has no handshake. Each request repeats what the client said in its own, and a
//! result that asks for input becomes requests to the client.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};

use super::connection::{Connection, Exchange};
use super::message::{ACKNOWLEDGED, CANCELLED, DISCOVER, INTERNAL_ERROR, Line, Message};
use super::probe;
use super::response::{self, Client};
use super::router::{Event, RequestOptions, Sink};
use super::versions::{LISTS, WITH_HANDSHAKE, request_meta};
use crate::config::mcp::SUBSCRIPTIONS;
use crate::envelope::json::{ObjectWriter, RawObject};
use crate::envelope::new_id;
use crate::error::{Code, Result};
use crate::transport::Body;

const MAX_ROUNDS: usize = 100;
/// The versions of Streamable HTTP that have a handshake.
const VERSIONS: [&str; 3] = ["2025-03-26", "2025-06-18", WITH_HANDSHAKE];

pub struct SessionAdapter {
    connection: Arc<Connection>,
    meta: Mutex<Value>,
    /// The requests that the client has yet to answer, by id.
    questions: Mutex<HashMap<String, oneshot::Sender<Value>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Round {
    result_type: String,
    input_requests: Map<String, Value>,
    request_state: Option<String>,
}

impl SessionAdapter {
    /// Also gives the response to `initialize`.
    pub async fn open(connection: &Arc<Connection>, initialize: &Message<'_>) -> Result<(Arc<Self>, Line)> {
        let params = &initialize.to_value()["params"];
        let meta = request_meta(&params["capabilities"], &params["clientInfo"]);
        let response = probe::first_answer(connection.ask(DISCOVER, json!({"_meta": meta}))).await?;
        let found = &response["result"];
        let mut capabilities =
            found["capabilities"].as_object().ok_or_else(|| probe::refusal(&response))?.clone();
        // The one subscription of a session is made when it starts to listen, and is for lists.
        if let Some(Value::Object(resources)) = capabilities.get_mut("resources") {
            resources.remove("subscribe");
        }
        let unnamed = json!({"name": "unknown", "version": "unknown"});
        let mut result = json!({
            "protocolVersion": VERSIONS.into_iter().find(|known| params["protocolVersion"] == *known).unwrap_or(WITH_HANDSHAKE),
            "capabilities": capabilities,
            "serverInfo": found["_meta"].get("io.modelcontextprotocol/serverInfo").unwrap_or(&unnamed),
        });
        if let Some(instructions) = found.get("instructions") {
            result["instructions"] = instructions.clone();
        }
        let adapter = Self { connection: connection.clone(), meta: meta.into(), questions: Mutex::default() };
        Ok((adapter.into(), Line::result(initialize.id, &result)))
    }

    pub async fn serve(self: &Arc<Self>, message: &Message<'_>, client: Client) -> Result<Response<Body>> {
        let done = || Ok(response::json(StatusCode::OK, Line::result(message.id, &json!({}))));
        match message.method.as_deref() {
            None => self.take_answer(message.to_value()),
            Some(CANCELLED) => self.connection.forward(message).await?,
            Some(_) if !message.is_request() => {}
            Some("ping") => return done(),
            Some("logging/setLevel") => {
                self.meta.lock()["io.modelcontextprotocol/logLevel"] =
                    message.to_value()["params"]["level"].clone();
                return done();
            }
            Some(_) => {
                let (sink, mut events) = mpsc::channel(1);
                let rounds = self.clone().run_rounds(message.text().clone(), client, sink).into_stream();
                let failure = rounds.filter_map(|outcome| std::future::ready(outcome.err().map(Err)));
                let events = stream::poll_fn(move |cx| events.poll_recv(cx)).map(Ok);
                return response::respond(client, stream::select(events, failure).boxed()).await;
            }
        }
        Ok(response::empty(StatusCode::ACCEPTED))
    }

    pub async fn listen(&self) -> Result<Response<Body>> {
        let filter: Value = LISTS.into_iter().map(|(_, key, _)| (key, true)).collect();
        let request = json!({"jsonrpc": "2.0", "id": new_id().decode(), "method": SUBSCRIPTIONS, "params": {"notifications": filter}});
        let changes = self.send(request.to_string().as_bytes(), &json!({})).await?.try_filter(|event| {
            std::future::ready(
                matches!(event, Event::Message(line) if line.to_value()["method"] != ACKNOWLEDGED),
            )
        });
        Ok(response::event_stream(changes))
    }

    async fn run_rounds(self: Arc<Self>, request: Bytes, client: Client, sink: Sink) -> Result<()> {
        let mut continuation = json!({});
        let mut cause = format!("the MCP server asked for input over {MAX_ROUNDS} times");
        'rounds: for _ in 0..MAX_ROUNDS {
            let mut exchange = self.send(&request, &continuation).await?;
            let round = loop {
                let Some(event) = exchange.try_next().await? else { return Ok(()) };
                match next_round(&event) {
                    Some(round) => break round,
                    None => drop(sink.send(event).await),
                }
            };
            continuation = round.request_state.map_or(json!({}), |state| json!({"requestState": state}));
            for (key, question) in round.input_requests {
                let answer = if client.takes_events { self.ask_client(question, &sink).await } else { None };
                let Some(answer) = answer else {
                    cause = "the MCP server needs input, which the client did not give".into();
                    break 'rounds;
                };
                continuation["inputResponses"][key] = answer;
            }
        }
        let id = Message::parse(&request).ok().and_then(|request| request.id);
        let _ = sink.send(Event::Reply(Line::error(id, INTERNAL_ERROR, &cause), Some(INTERNAL_ERROR))).await;
        Ok(())
    }

    async fn send(&self, request: &[u8], continuation: &Value) -> Result<Exchange> {
        let invalid = |cause| Code::InvalidRequest.because(cause);
        let meta = self.meta.lock().clone();
        let text = with_params(request, meta, continuation).map_err(invalid)?;
        let options = RequestOptions { takes_events: true, ..RequestOptions::default() };
        self.connection.request(&Message::parse(&text).map_err(invalid)?, options).await
    }

    async fn ask_client(&self, question: Value, sink: &Sink) -> Option<Value> {
        let (id, (answered, answer)) = (new_id().decode().into_owned(), oneshot::channel());
        let mut request = json!({"jsonrpc": "2.0", "id": id});
        request.as_object_mut()?.extend(question.as_object()?.clone());
        {
            let mut questions = self.questions.lock();
            questions.retain(|_, waiting| !waiting.is_closed());
            questions.insert(id, answered);
        }
        sink.send(Event::Message(request.into())).await.ok()?;
        tokio::select! {
            answer = answer => answer.ok()?.get_mut("result").map(Value::take),
            _ = self.connection.ended() => None,
        }
    }

    fn take_answer(&self, answer: Value) {
        if let Some(waiting) = answer["id"].as_str().and_then(|id| self.questions.lock().remove(id)) {
            let _ = waiting.send(answer);
        }
    }
}

fn next_round(event: &Event) -> Option<Round> {
    let Event::Reply(line, None) = event else { return None };
    let text = line.to_bytes();
    let round: Round = serde_json::from_str(Message::parse(&text).ok()?.result?.get()).ok()?;
    (round.result_type == "input_required").then_some(round)
}

/// Adds to a request's `_meta` and `params`. The rest keeps its text, so that no number is rounded.
fn with_params(request: &[u8], meta: Value, more: &Value) -> Result<Bytes, String> {
    fn members(object: Option<&RawValue>) -> Result<RawObject<'_>, String> {
        Ok(object.map(RawObject::from_raw).transpose()?.unwrap_or_default())
    }
    fn texts(object: &Value) -> Vec<(&str, Vec<u8>)> {
        let members = object.as_object().into_iter().flatten();
        members.map(|(key, value)| (key.as_str(), value.to_string().into())).collect()
    }
    fn merged(old: &RawObject, new: Vec<(&str, Vec<u8>)>) -> Vec<u8> {
        let mut object = ObjectWriter::with_capacity(256);
        let kept = old.0.iter().filter(|(key, _)| new.iter().all(|(replaced, _)| key != replaced));
        kept.for_each(|(key, value)| object.raw(key, value.get().as_bytes()));
        new.iter().for_each(|(key, value)| object.raw(key, value));
        object.finish()
    }
    let request = RawObject::parse(request)?;
    let (params, mut added) = (members(request.get("params"))?, texts(more));
    added.push(("_meta", merged(&members(params.get("_meta"))?, texts(&meta))));
    Ok(merged(&request, vec![("params", merged(&params, added))]).into())
}

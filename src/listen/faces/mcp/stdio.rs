//! Serves the face over standard input and output. Each line becomes a request to its HTTP transport, inside this process.

use std::io::{BufRead, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use super::reply::{Message, Responder, RpcError, notification, on_one_line};
use super::request::{METHOD_HEADER, NAME_HEADER, Request};
use super::sessions::id_key;
use super::{McpFace, PATH, names};
use crate::config::mcp::{CALL, SUBSCRIPTIONS};
use crate::envelope::json::{RawObject, without_bom};
use crate::envelope::{ANY_VERSION, Agent};
use crate::error::{Code, Delivered, Error, Result, quoted};
use crate::listen::Node;
use crate::listen::faces::Caller;
use crate::panics;
use crate::protocol::EventReader;
use crate::protocol::mcp::{ParamHeaders, SESSION, VERSION, header_value};
use crate::transport::{Body, Head};

/// How long open requests may go on once the input has ended, as it does at once in a pipeline.
const END_GRACE: Duration = Duration::from_secs(10);
const LISTEN_PAUSE: Duration = Duration::from_secs(1);
const INITIALIZED: &str = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;

struct Bridge {
    face: McpFace,
    only: Option<Agent>,
    target: PathAndQuery,
    output: mpsc::Sender<Message>,
    /// The client's `initialize`, and the headers that its response asks for.
    handshake: Mutex<Option<(Bytes, HeaderMap)>>,
    /// Locked while a session that was lost is being replaced.
    renewing: tokio::sync::Mutex<()>,
}

/// Serves the whole mesh, or `only` one agent, until the input ends or the output is closed.
pub async fn serve(node: Arc<Node>, only: Option<Agent>) -> anyhow::Result<()> {
    let limits = node.config.load().limits.clone();
    let path =
        only.as_ref().map(|to| format!("{PATH}/{}/{}", to.name(), to.version().unwrap_or(ANY_VERSION)));
    let target = Head::target(path.as_deref().unwrap_or(PATH))?;
    let (mut input, (output, written)) = (read_lines(limits.held_body.0)?, write_lines());
    let (handshake, renewing) = Default::default();
    let bridge = Arc::new(Bridge {
        face: McpFace { waits_for_agent: true, ..McpFace::new(node) },
        only,
        target,
        output,
        handshake,
        renewing,
    });
    let (mut requests, mut listening) = (JoinSet::new(), JoinSet::new());
    let mut open = HashMap::<Box<str>, (AbortHandle, Responder)>::default();
    while let Some(line) = tokio::select! { line = input.recv() => line, () = bridge.output.closed() => None }
    {
        while requests.try_join_next().or_else(|| listening.try_join_next()).is_some() {}
        // In bulk, so that each line costs the same however many requests are open.
        if open.len() > 2 * (requests.len() + listening.len()) {
            open.retain(|_, (task, _)| !task.is_finished());
        }
        let line = match line {
            Ok(line) => line,
            Err(error) => {
                bridge.write(Responder::default().message(Err(error.into()))).await;
                continue;
            }
        };
        let request = Request::parse(&line).ok();
        let method = request.as_ref().map_or("", Request::method);
        let relay = panics::contained(bridge.clone().relay(line.clone()));
        match (method, &request) {
            // What follows needs the session.
            ("initialize", _) => relay.await,
            ("notifications/initialized", _) => {
                relay.await;
                listening.abort_all();
                listening.spawn(bridge.clone().listen());
            }
            ("notifications/cancelled", Some(request)) => {
                let task = request.params.get("requestId").and_then(|id| open.remove(&id_key(id)));
                task.iter().for_each(|(task, _)| task.abort());
                // With a handshake, a closed connection does not cancel a request.
                if bridge.handshake.lock().is_some() {
                    requests.spawn(relay);
                }
            }
            (_, Some(request)) if request.is_request() && requests.len() >= limits.streams => {
                let error = Code::Overloaded.because("too many requests are open").key("limits.streams");
                bridge.write(request.responder(&HeaderMap::new()).message(Err(error.into()))).await;
            }
            _ => {
                let task =
                    if method == SUBSCRIPTIONS { listening.spawn(relay) } else { requests.spawn(relay) };
                if let Some(request) = request.as_ref().filter(|request| request.is_request()) {
                    let responder = request.responder(&HeaderMap::new());
                    open.extend(request.id.map(|id| (id_key(id), (task, responder))));
                }
            }
        }
    }
    listening.shutdown().await;
    let _ = tokio::time::timeout(END_GRACE, async { while requests.join_next().await.is_some() {} }).await;
    open.retain(|_, (task, _)| !task.is_finished());
    requests.shutdown().await;
    let finish = async {
        for (_, responder) in open.into_values() {
            let error =
                Code::Timeout.because("the input has ended, and the request was given up. It may have run");
            bridge.write(responder.message(Err(error.delivered(Delivered::Maybe).into()))).await;
        }
        if bridge.session_headers().contains_key(SESSION) {
            bridge.send(Method::DELETE, bridge.session_headers(), Bytes::new()).await;
        }
        drop(bridge);
        let _ = written.await;
    };
    let _ = tokio::time::timeout(END_GRACE, finish).await;
    Ok(())
}

impl Bridge {
    async fn write(&self, message: Message) {
        let _ = self.output.send(message).await;
    }

    fn session_headers(&self) -> HeaderMap {
        self.handshake.lock().as_ref().map(|(_, headers)| headers.clone()).unwrap_or_default()
    }

    async fn send(&self, method: Method, mut headers: HeaderMap, body: Bytes) -> Response<Body> {
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        if method == Method::POST {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        let node = &self.face.node;
        // With a port, as an SDK's protection against DNS rebinding expects.
        let host = node.local_address.to_string().parse().unwrap_or(Authority::from_static("localhost"));
        let head = Head { method, host, target: self.target.clone(), headers };
        Box::pin(self.face.handle(node.config.load_full(), Caller::default(), head, body.into())).await
    }

    /// Sends a line, and writes out all that comes back. A request always gets a response.
    async fn relay(self: Arc<Self>, line: Bytes) {
        let parsed = Request::parse(&line);
        let responder = match &parsed {
            Ok(request) => request.is_request().then(|| request.responder(&HeaderMap::new())),
            Err(refusal) => Some(refusal.0.clone()),
        };
        let response = self.post(parsed.ok().as_ref(), &line).await;
        let outcome = match response.status().is_success() {
            true => self.copy(response, &line).await,
            false => Err(self.refusal(response).await),
        };
        if let (Err(error), Some(responder)) = (outcome, responder) {
            self.write(responder.message(Err(error))).await;
        }
    }

    async fn post(&self, request: Option<&Request<'_>>, line: &Bytes) -> Response<Body> {
        let headers = match request {
            Some(request) if let Some(version) = request.version() => {
                self.stateless_headers(request, &version).await
            }
            Some(request) if request.method() == "initialize" => HeaderMap::new(),
            _ => self.session_headers(),
        };
        let session = headers.get(SESSION).cloned();
        let response = self.send(Method::POST, headers, line.clone()).await;
        match session.filter(|_| response.status() == StatusCode::NOT_FOUND) {
            Some(lost) if self.renew_session(&lost).await => {
                self.send(Method::POST, self.session_headers(), line.clone()).await
            }
            _ => response,
        }
    }

    /// Over HTTP a request without a handshake repeats parts of its body in headers.
    async fn stateless_headers(&self, request: &Request<'_>, version: &str) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(VERSION, header_value(version));
        headers.insert(METHOD_HEADER, header_value(request.method()));
        let Some(name) = request.name() else { return headers };
        headers.insert(NAME_HEADER, header_value(&name));
        if request.method() == CALL
            && let Some((to, skill)) =
                self.only.clone().map(|to| (to, &*name)).or_else(|| names::split(&name))
            && let Ok(entry) = self.face.node.catalog.agent(&to).await
            && let Some(skill) = entry.skills.iter().find(|known| {
                known.name == skill
                    || names::tool_name(self.only.is_none().then(|| to.name()), &known.name) == name
            })
            && let Some(Ok(arguments)) =
                request.params.get("arguments").map(|json| serde_json::from_str(json.get()))
        {
            let marks = ParamHeaders::from_schema(&skill.input_schema.to_value()).unwrap_or_default();
            marks.write(&arguments, &mut headers);
        }
        headers
    }

    /// Writes out a response's messages, up to the one that answers `line`.
    async fn copy(&self, response: Response<Body>, line: &Bytes) -> Result<(), RpcError> {
        let session = response.headers().get(SESSION).cloned();
        let mut events = EventReader::new(response, &self.face.node.buffer);
        while let Some(event) = events.next().await? {
            let Ok(message) = RawObject::parse(&event.data) else { continue };
            let is_response = message.get("method").is_none();
            if is_response && is_initialize(line) {
                self.keep_handshake(line, session.clone(), &event.data);
            }
            self.write(event.data.to_vec()).await;
            if is_response && !is_batch(line) {
                events.finish();
                return Ok(());
            }
        }
        match is_batch(line) {
            true => Ok(()),
            false => Err(Code::Unreachable.because("the response ended before its result").into()),
        }
    }

    /// The error in a response that is no success. It may lack the request's id, or not be JSON-RPC at all.
    async fn refusal(&self, mut response: Response<Body>) -> RpcError {
        let body = self.face.node.buffer.read_all(response.body_mut()).await.unwrap_or_default();
        let error =
            serde_json::from_slice::<Value>(&body).unwrap_or_default().get_mut("error").map(Value::take);
        let other = || {
            format!("the server answered {}: {}", response.status(), quoted(&String::from_utf8_lossy(&body)))
        };
        (error.and_then(|error| serde_json::from_value(error).ok()))
            .or_else(|| serde_json::from_slice::<Error>(&body).ok().map(RpcError::from))
            .unwrap_or_else(|| RpcError::new(RpcError::INTERNAL_ERROR, other()))
    }

    /// Returns whether `response` is the result of `initialize`.
    fn keep_handshake(&self, initialize: &Bytes, session: Option<HeaderValue>, response: &[u8]) -> bool {
        let response: Value = serde_json::from_slice(response).unwrap_or_default();
        let Some(version) = response["result"]["protocolVersion"].as_str() else { return false };
        let mut headers = HeaderMap::new();
        headers.insert(VERSION, header_value(version));
        session.into_iter().for_each(|session| drop(headers.insert(SESSION, session)));
        *self.handshake.lock() = Some((initialize.clone(), headers));
        true
    }

    /// An agent that restarts loses its sessions. A client over stdio cannot be told so, and the handshake is repeated for it.
    async fn renew_session(&self, lost: &HeaderValue) -> bool {
        let _renewing = self.renewing.lock().await;
        let Some((initialize, headers)) = self.handshake.lock().clone() else { return false };
        if headers.get(SESSION) != Some(lost) {
            return true;
        }
        let response = self.send(Method::POST, HeaderMap::new(), initialize.clone()).await;
        let session = response.headers().get(SESSION).cloned();
        let mut events = EventReader::new(response, &self.face.node.buffer);
        while let Ok(Some(event)) = events.next().await {
            if self.keep_handshake(&initialize, session.clone(), &event.data) {
                events.finish();
                self.send(Method::POST, self.session_headers(), INITIALIZED.into()).await;
                self.write(notification("notifications/tools/list_changed", json!({}))).await;
                return true;
            }
        }
        false
    }

    /// Keeps the `GET` stream open, on which a server sends what belongs to no request.
    async fn listen(self: Arc<Self>) {
        loop {
            let headers = self.session_headers();
            let session = headers.get(SESSION).cloned();
            let response = self.send(Method::GET, headers, Bytes::new()).await;
            if let Some(lost) = session.filter(|_| response.status() == StatusCode::NOT_FOUND) {
                self.renew_session(&lost).await;
            }
            match response.status() {
                StatusCode::METHOD_NOT_ALLOWED => return,
                StatusCode::OK => {
                    let mut events = EventReader::new(response, &self.face.node.buffer);
                    while let Ok(Some(event)) = events.next().await {
                        if Request::parse(&event.data).is_ok() {
                            self.write(event.data.to_vec()).await;
                        }
                    }
                }
                _ => {}
            }
            tokio::time::sleep(LISTEN_PAUSE).await;
        }
    }
}

fn is_initialize(line: &[u8]) -> bool {
    Request::parse(line).is_ok_and(|request| request.method() == "initialize")
}

fn is_batch(line: &[u8]) -> bool {
    line.starts_with(b"[")
}

/// The lines of standard input that are not blank. One over `limit` is skipped, and an error stands for it.
fn read_lines(limit: usize) -> std::io::Result<mpsc::Receiver<Result<Bytes>>> {
    let (sender, lines) = mpsc::channel(1);
    let read = move || -> Option<()> {
        let mut input = std::io::stdin().lock();
        loop {
            let mut line = Vec::new();
            input
                .by_ref()
                .take(limit as u64 + 1)
                .read_until(b'\n', &mut line)
                .ok()
                .filter(|read| *read > 0)?;
            let line = Bytes::from(line);
            let item = match without_bom(&line).trim_ascii() {
                _ if line.len() > limit && !line.ends_with(b"\n") => {
                    input.skip_until(b'\n').ok()?;
                    Err(Code::TooLarge
                        .because(format!("a message is over {limit} bytes"))
                        .key("limits.held_body"))
                }
                [] => continue,
                message => Ok(line.slice_ref(message)),
            };
            sender.blocking_send(item).ok()?;
        }
    };
    std::thread::Builder::new().name("stdin".into()).spawn(read).map(|_| lines)
}

/// The task ends once all senders are gone and their messages written, or the output is closed.
fn write_lines() -> (mpsc::Sender<Message>, tokio::task::JoinHandle<std::io::Result<()>>) {
    let (sender, mut messages) = mpsc::channel(1);
    let write = move || {
        let mut output = std::io::stdout().lock();
        while let Some(message) = messages.blocking_recv() {
            let mut line = on_one_line(message);
            line.push(b'\n');
            output.write_all(&line).and_then(|()| output.flush())?;
        }
        Ok(())
    };
    (sender, tokio::task::spawn_blocking(write))
}

//! JSON-RPC with one process: requests go to its input, and what it writes goes to their streams.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::message::{CANCELLED, Line, Message};
use super::router::{Event, RequestOptions, Route, Router, StreamId};
use crate::error::{Code, Delivered, Error, Result};

/// Lines that wait for the process to read them, and events that wait for one client.
const INPUT_QUEUE: usize = 256;
const EVENT_QUEUE: usize = 32;
/// A client whose queue stays full for this long loses its stream, since it holds up the process's other streams.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connection {
    input: mpsc::Sender<Line>,
    state: Mutex<State>,
    ended: CancellationToken,
}

struct State {
    router: Router,
    last_used: Instant,
    /// Why the connection has ended.
    end: Option<String>,
}

/// How much would be lost if the process were ended now.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Idle,
    Listening,
    Busy,
}

impl Connection {
    /// Also gives the lines to write to the process.
    pub fn new(is_shared: bool) -> (Arc<Self>, mpsc::Receiver<Line>) {
        let (input, lines) = mpsc::channel(INPUT_QUEUE);
        let state = State { router: Router::new(is_shared), last_used: Instant::now(), end: None };
        (Arc::new(Self { input, state: state.into(), ended: CancellationToken::new() }), lines)
    }

    pub async fn request(
        self: &Arc<Self>,
        request: &Message<'_>,
        options: RequestOptions,
    ) -> Result<Exchange> {
        let slot = self.reserve().await?;
        let (sink, events) = mpsc::channel(EVENT_QUEUE);
        let mut state = self.state.lock();
        state.end.as_deref().map_or(Ok(()), |cause| Err(failure(cause)))?;
        let (id, line, backlog) = state.router.open(request, options, sink);
        slot.send(line);
        Ok(Exchange { connection: self.clone(), id, backlog: backlog.into_iter(), events, owes_reply: true })
    }

    /// A request of the sidecar's own. Gives the whole response.
    pub async fn ask(self: &Arc<Self>, method: &str, params: Value) -> Result<Value> {
        let text =
            Bytes::from(json!({"jsonrpc": "2.0", "id": 0, "method": method, "params": params}).to_string());
        let request = Message::parse(&text).map_err(|cause| Code::InvalidRequest.because(cause))?;
        Ok(self.request(&request, RequestOptions::default()).await?.reply().await?.0.to_value())
    }

    /// Sends a notification, or the response to a request of the server's.
    pub async fn forward(&self, message: &Message<'_>) -> Result<()> {
        let slot = self.reserve().await?;
        let line = if message.is(CANCELLED) {
            self.state.lock().router.cancel(message)
        } else {
            Some(message.line())
        };
        if let Some(line) = line {
            slot.send(line);
        }
        Ok(())
    }

    pub async fn send(&self, line: Line) -> Result<()> {
        self.reserve().await.map(|slot| slot.send(line))
    }

    async fn reserve(&self) -> Result<mpsc::Permit<'_, Line>> {
        self.input
            .reserve()
            .await
            .map_err(|_| failure(self.state.lock().end.as_deref().unwrap_or("has ended")))
    }

    /// The messages that belong to no request.
    pub fn listen(self: &Arc<Self>) -> Exchange {
        let (sink, events) = mpsc::channel(EVENT_QUEUE);
        let mut state = self.state.lock();
        let (id, backlog) = if state.end.is_none() { state.router.listen(sink) } else { Default::default() };
        Exchange { connection: self.clone(), id, backlog: backlog.into_iter(), events, owes_reply: false }
    }

    /// Takes a message that the process has written. It waits while its client reads too slowly.
    pub async fn receive(&self, message: &Message<'_>) {
        let route = self.state.lock().router.route(message);
        self.follow(route).await;
    }

    pub async fn fail(&self, id: StreamId, cause: &str) {
        let route = self.state.lock().router.fail(id, cause);
        self.follow(route).await;
    }

    async fn follow(&self, route: Route) {
        match route {
            // Waiting for room would deadlock with a process that reads only once it has written.
            Route::Server(line) => drop(self.input.try_send(line)),
            Route::Clients(deliveries) => {
                for (id, sink, event) in deliveries {
                    if sink.send_timeout(event, STALL_TIMEOUT).await.is_err() {
                        self.close(id);
                    }
                }
            }
        }
    }

    fn close(&self, id: StreamId) {
        let mut state = self.state.lock();
        state.last_used = Instant::now();
        if let Some(cancellation) = state.router.close(id) {
            let _ = self.input.try_send(cancellation);
        }
    }

    /// Counts as a use, so that the process is not ended under its caller. False if it has ended already.
    pub fn touch(&self) -> bool {
        let mut state = self.state.lock();
        state.last_used = Instant::now();
        state.end.is_none()
    }

    /// With the time of the last use.
    pub fn activity(&self) -> (Activity, Instant) {
        let State { router, last_used, .. } = &*self.state.lock();
        let activity = match (router.has_requests(), router.has_streams()) {
            (true, _) => Activity::Busy,
            (false, true) => Activity::Listening,
            (false, false) => Activity::Idle,
        };
        (activity, *last_used)
    }

    /// Ends all streams, and then the process. `cause` continues "the MCP server …".
    pub fn end(&self, cause: &str) {
        let mut state = self.state.lock();
        state.end.get_or_insert_with(|| cause.into());
        state.router = Router::default();
        self.ended.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Waits for `end`, and gives its cause.
    pub async fn ended(&self) -> String {
        self.ended.cancelled().await;
        self.state.lock().end.clone().unwrap_or_default()
    }

    /// Ends the connection when dropped, unless it is disarmed.
    pub fn end_on_drop(&self, cause: &'static str) -> EndOnDrop<'_> {
        EndOnDrop(Some(self), cause)
    }
}

pub struct EndOnDrop<'a>(Option<&'a Connection>, &'static str);

impl EndOnDrop<'_> {
    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.0 {
            connection.end(self.1);
        }
    }
}

/// `cause` continues "the MCP server …".
pub fn failure(cause: &str) -> Error {
    Code::AppUnreachable.because(format!("the MCP server {cause}")).key("app.stdio")
}

/// What the server sends for one request or one listener. Dropping it cancels the request.
pub struct Exchange {
    connection: Arc<Connection>,
    id: StreamId,
    backlog: std::vec::IntoIter<Line>,
    events: mpsc::Receiver<Event>,
    owes_reply: bool,
}

impl Exchange {
    /// Passes over all but the response.
    pub async fn reply(mut self) -> Result<(Line, Option<i64>)> {
        while let Some(event) = self.next().await.transpose()? {
            if let Event::Reply(line, error) = event {
                return Ok((line, error));
            }
        }
        Err(Code::InvalidRequest.because("the request was cancelled"))
    }
}

impl Stream for Exchange {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(line) = self.backlog.next() {
            return Poll::Ready(Some(Ok(Event::Message(line))));
        }
        let event = ready!(self.events.poll_recv(cx));
        let is_cut = event.is_none() && self.owes_reply;
        self.owes_reply &= matches!(event, Some(Event::Message(_)));
        if is_cut {
            let state = self.connection.state.lock();
            let cause = state.end.as_deref().unwrap_or("wrote more than this caller has read");
            return Poll::Ready(Some(Err(failure(cause).delivered(Delivered::Maybe))));
        }
        Poll::Ready(event.map(Ok))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.connection.close(self.id);
    }
}

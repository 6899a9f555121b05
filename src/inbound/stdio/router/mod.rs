//! Decides which client stream gets each message that one process writes. It does no I/O.
//!
//! Every request gets an id of the router's own, so that clients may repeat each other's ids, and a late response to
//! a cancelled request is never taken for another's.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use super::message::{CANCELLED, Edit, INITIALIZE, INTERNAL_ERROR, Line, METHOD_NOT_FOUND, Message, Params};
use crate::config::mcp::SUBSCRIPTIONS;
use crate::envelope::json;

/// Messages of a session that wait for a stream. Past this, the oldest is dropped.
const MAX_BACKLOG: usize = 64;
const PROGRESS: &str = "notifications/progress";
const LOG: &str = "notifications/message";

/// A stream's number. For a request, it is also the id that the server sees.
pub type StreamId = u64;
pub type Sink = mpsc::Sender<Event>;

pub enum Event {
    /// A notification, or a request of the server's.
    Message(Line),
    /// The response, with its code if it is an error.
    Reply(Line, Option<i64>),
    /// The client has cancelled the request, and expects no response.
    Cancelled,
}

#[derive(Clone, Copy, Default)]
pub struct RequestOptions {
    /// Whether the client reads other messages than the response.
    pub takes_events: bool,
    /// JSON members to add to the result.
    pub result_members: &'static str,
}

pub enum Route {
    /// To none, if nobody is waiting for the message.
    Clients(Vec<(StreamId, Sink, Event)>),
    /// The router's own response to a request that no client can be asked.
    Server(Line),
}

#[derive(Default)]
pub struct Router {
    /// Whether the requests come from clients that know nothing of each other, and not from one session.
    is_shared: bool,
    last_id: StreamId,
    requests: BTreeMap<StreamId, OpenRequest>,
    listeners: BTreeMap<StreamId, Sink>,
    /// Each with whether it is a request.
    backlog: VecDeque<(Line, bool)>,
}

struct OpenRequest {
    sink: Sink,
    id: Box<RawValue>,
    progress_token: Option<Box<RawValue>>,
    options: RequestOptions,
    is_subscription: bool,
    is_cancellable: bool,
    wants_logs: bool,
}

impl Router {
    pub fn new(is_shared: bool) -> Self {
        Self { is_shared, ..Self::default() }
    }

    /// Gives the line for the server, and the server's requests that have waited for a stream.
    pub fn open(
        &mut self,
        request: &Message,
        options: RequestOptions,
        sink: Sink,
    ) -> (StreamId, Line, Vec<Line>) {
        self.last_id += 1;
        let (id, meta) = (self.last_id, request.meta());
        // A session's token stays, since a task reports progress under it after its request has ended.
        let replaced = request.id.into_iter().chain(meta.progress_token.filter(|_| self.is_shared));
        let line = request.edited(replaced.map(|part| (part.get(), id.to_string().into())).collect());
        let open = OpenRequest {
            sink,
            id: request.id.unwrap_or(RawValue::NULL).to_owned(),
            progress_token: meta.progress_token.map(ToOwned::to_owned),
            options,
            is_subscription: request.is(SUBSCRIPTIONS),
            is_cancellable: !request.is(INITIALIZE),
            wants_logs: meta.log_level.is_some(),
        };
        self.requests.insert(id, open);
        (id, line, self.take_backlog(|is_request| is_request && options.takes_events))
    }

    /// Opens a stream for the messages that belong to no request, and gives those that have waited for one.
    pub fn listen(&mut self, sink: Sink) -> (StreamId, Vec<Line>) {
        self.last_id += 1;
        self.listeners.insert(self.last_id, sink);
        (self.last_id, self.take_backlog(|_| true))
    }

    fn take_backlog(&mut self, is_wanted: impl Fn(bool) -> bool) -> Vec<Line> {
        let (wanted, rest) = self.backlog.drain(..).partition(|(_, is_request)| is_wanted(*is_request));
        self.backlog = rest;
        wanted.into_iter().map(|(line, _)| line).collect()
    }

    /// Forgets a stream. If its request is still open, gives the line that cancels it.
    pub fn close(&mut self, id: StreamId) -> Option<Line> {
        self.listeners.remove(&id);
        self.requests.remove(&id).filter(|request| request.is_cancellable)?;
        Some(Line::notification(CANCELLED, json!({"requestId": id, "reason": "the caller has gone"})))
    }

    /// Takes a client's `notifications/cancelled`, and gives it as the server must see it.
    pub fn cancel(&mut self, notification: &Message) -> Option<Line> {
        let named = notification.params().request_id?;
        let id = *self.requests.iter().rfind(|(_, request)| is_same(&request.id, named))?.0;
        let _ = self.requests.remove(&id)?.sink.try_send(Event::Cancelled);
        Some(notification.edited(vec![(named.get(), id.to_string().into())]))
    }

    /// Ends a request with an error of the sidecar's own.
    pub fn fail(&mut self, id: StreamId, cause: &str) -> Route {
        let failed = self.requests.remove(&id).map(|request| {
            let line = Line::error(Some(&request.id), INTERNAL_ERROR, cause);
            (id, request.sink, Event::Reply(line, Some(INTERNAL_ERROR)))
        });
        Route::Clients(failed.into_iter().collect())
    }

    pub fn has_requests(&self) -> bool {
        self.requests.values().any(|request| !request.is_subscription)
    }

    pub fn has_streams(&self) -> bool {
        !self.requests.is_empty() || !self.listeners.is_empty()
    }

    /// Takes a message from the server.
    pub fn route(&mut self, message: &Message) -> Route {
        let deliveries = match (message.method.is_some(), message.id, self.is_shared) {
            (false, ..) => self.route_response(message).into_iter().collect(),
            (true, Some(id), true) if message.is("ping") => {
                return Route::Server(Line::result(Some(id), &json!({})));
            }
            (true, Some(id), true) => {
                let cause = "a client without a session takes no requests";
                return Route::Server(Line::error(Some(id), METHOD_NOT_FOUND, cause));
            }
            (true, None, true) => self.route_shared(message),
            (true, _, false) => self.route_in_session(message).into_iter().collect(),
        };
        Route::Clients(deliveries)
    }

    fn route_response(&mut self, response: &Message) -> Option<(StreamId, Sink, Event)> {
        let own_id = response.id?;
        let id = stream_id(own_id)?;
        let request = self.requests.remove(&id)?;
        let mut edits = vec![restore(own_id, &request.id)];
        if let Some(result) = response.result.map(RawValue::get) {
            if request.is_subscription {
                let meta = serde_json::from_str::<Params>(result).ok().and_then(|result| result.meta);
                edits.extend(meta.and_then(|meta| meta.subscription_id).map(|own| restore(own, &request.id)));
            }
            edits.extend(add_members(result, request.options.result_members));
        }
        Some((id, request.sink, Event::Reply(response.edited(edits), response.error_code())))
    }

    fn route_shared(&mut self, notification: &Message) -> Vec<(StreamId, Sink, Event)> {
        let find = |own: &RawValue| self.requests.get_key_value(&stream_id(own)?);
        let routed = if let Some(own) = notification.meta().subscription_id {
            find(own).map(|(id, request)| (id, request, vec![restore(own, &request.id)]))
        } else if notification.is(PROGRESS) {
            notification.params().progress_token.and_then(|own| {
                let (id, request) = find(own)?;
                Some((id, request, vec![restore(own, request.progress_token.as_ref()?)]))
            })
        } else if notification.is(LOG) {
            // Nothing in it names its request, so it is passed on only where there is no doubt.
            let mut calls = self.requests.iter().filter(|(_, request)| !request.is_subscription);
            let only = calls.next().filter(|(_, request)| request.wants_logs && calls.next().is_none());
            only.map(|(id, request)| (id, request, Vec::new()))
        } else if notification.is(CANCELLED) {
            // This is how a server ends a subscription.
            let ended = notification.params().request_id.and_then(find);
            let id = ended.filter(|(_, request)| request.is_subscription).map(|(id, _)| *id);
            let ended = id.and_then(|id| Some((id, self.requests.remove(&id)?.sink, Event::Cancelled)));
            return ended.into_iter().collect();
        } else {
            let listeners = self.listeners.iter();
            return listeners
                .map(|(id, sink)| (*id, sink.clone(), Event::Message(notification.line())))
                .collect();
        };
        let routed = routed.filter(|(_, request, _)| request.options.takes_events);
        let deliver = |(id, request, edits): (&StreamId, &OpenRequest, _)| {
            (*id, request.sink.clone(), Event::Message(notification.edited(edits)))
        };
        routed.map(deliver).into_iter().collect()
    }

    /// All of a session's streams lead to the same client, so any will do where the right one is not known.
    fn route_in_session(&mut self, message: &Message) -> Option<(StreamId, Sink, Event)> {
        let mut requests = self.requests.iter().rev().filter(|(_, request)| request.options.takes_events);
        let request = if let Some(own) = message.meta().subscription_id {
            // Only the sidecar subscribes in a session, and it does not read this id.
            let id = stream_id(own)?;
            Some(requests.find(|(open, _)| **open == id)?)
        } else if let Some(token) = message.params().progress_token.filter(|_| message.is(PROGRESS)) {
            requests
                .find(|(_, request)| request.progress_token.as_ref().is_some_and(|own| is_same(own, token)))
        } else if message.is_request() || message.is(LOG) || message.is(CANCELLED) {
            // A call's stream is preferred: a client need not listen, and a call frees its permit with its first event.
            requests.find(|(_, request)| !request.is_subscription)
        } else {
            None
        };
        let stream = request.map(|(id, request)| (id, &request.sink)).or(self.listeners.last_key_value());
        if let Some((id, sink)) = stream {
            return Some((*id, sink.clone(), Event::Message(message.line())));
        }
        if self.backlog.len() == MAX_BACKLOG {
            self.backlog.pop_front();
        }
        self.backlog.push_back((message.line(), message.is_request()));
        None
    }
}

fn stream_id(own: &RawValue) -> Option<StreamId> {
    own.get().parse().ok()
}

fn restore<'a>(own: &'a RawValue, clients: &RawValue) -> Edit<'a> {
    (own.get(), Bytes::copy_from_slice(clients.get().as_bytes()))
}

/// A server may escape a string otherwise than its client did.
fn is_same(one: &RawValue, other: &RawValue) -> bool {
    one.get() == other.get() || json::string(one).is_some_and(|text| Some(text) == json::string(other))
}

fn add_members<'a>(object: &'a str, members: &str) -> Option<Edit<'a>> {
    let rest = object.strip_prefix('{').filter(|_| !members.is_empty())?;
    let comma = if rest.trim_ascii_start().starts_with('}') { "" } else { "," };
    Some((&rest[..0], format!("{members}{comma}").into()))
}

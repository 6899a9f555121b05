//! The sessions of clients that use a handshake, and their open requests.
//!
//! A session needs no state to work, so it outlives a restart of the sidecar. What is kept here only refines it.

use std::hash::BuildHasher;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use foldhash::HashMap;
use http::HeaderValue;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use super::changes::Fingerprint;
use crate::envelope::json;
use crate::listen::faces::Caller;
use crate::policy::LruMap;

/// Tells the face's own sessions from those of an MCP agent that is passed through.
const PREFIX: &str = "mesh-";
const RANDOM_BYTES: usize = 16;
const MAX_REMEMBERED: usize = 10_000;

/// A hash of a session's owner and id, so that one owner's id means nothing to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Session(u64);

#[derive(Clone, Copy, PartialEq)]
pub enum SessionState {
    New,
    /// With what the client was last told of.
    Listed(Fingerprint),
    Ended,
}

type RequestKey = (Session, Box<str>);

pub struct Sessions {
    hasher: std::hash::RandomState,
    states: Mutex<LruMap<SessionState>>,
    requests: Mutex<HashMap<RequestKey, oneshot::Sender<()>>>,
}

impl Default for Sessions {
    fn default() -> Self {
        let states = Mutex::new(LruMap::new(MAX_REMEMBERED));
        Self { hasher: Default::default(), states, requests: Mutex::default() }
    }
}

pub fn is_own(id: &HeaderValue) -> bool {
    id.as_bytes().strip_prefix(PREFIX.as_bytes()).is_some_and(|random| random.len() == 2 * RANDOM_BYTES)
}

impl Sessions {
    /// Returns the new session's id.
    pub fn start(&self, caller: &Caller) -> Option<HeaderValue> {
        let id = format!("{PREFIX}{}", hex::encode(rand::random::<[u8; RANDOM_BYTES]>())).try_into().ok()?;
        self.set_state(self.find(caller, &id)?, SessionState::New);
        Some(id)
    }

    /// `None` if the session has ended, or the id is not of this server's form.
    pub fn find(&self, caller: &Caller, id: &HeaderValue) -> Option<Session> {
        let session = Session(self.hasher.hash_one((caller.owner(), id)));
        (is_own(id) && self.state(session) != Some(SessionState::Ended)).then_some(session)
    }

    /// `None` for a session from before a restart.
    pub fn state(&self, session: Session) -> Option<SessionState> {
        self.states.lock().get(session.0)
    }

    pub fn set_state(&self, session: Session, state: SessionState) {
        let mut states = self.states.lock();
        if states.get(session.0) != Some(SessionState::Ended) {
            states.insert(session.0, state);
        }
    }

    /// Also cancels its open requests.
    pub fn end(&self, session: Session) {
        self.set_state(session, SessionState::Ended);
        let mut requests = self.requests.lock();
        requests.extract_if(|key, _| key.0 == session).for_each(|(_, cancel)| _ = cancel.send(()));
    }

    /// `id` is `None` for the session's `GET` stream, of which a newer one replaces the older.
    pub fn open(self: &Arc<Self>, session: Session, id: Option<&RawValue>) -> Cancellation {
        let (cancel, cancelled) = oneshot::channel();
        let key = request_key(session, id);
        if let Some(older) = self.requests.lock().insert(key.clone(), cancel).filter(|_| id.is_none()) {
            let _ = older.send(());
        }
        Cancellation { sessions: self.clone(), key, cancelled: Some(cancelled) }
    }

    pub fn cancel(&self, session: Session, id: &RawValue) {
        if let Some(cancel) = self.requests.lock().remove(&request_key(session, Some(id))) {
            let _ = cancel.send(());
        }
    }
}

fn request_key(session: Session, id: Option<&RawValue>) -> RequestKey {
    (session, id.map(id_key).unwrap_or_default())
}

/// The same for all spellings of one request id.
pub fn id_key(id: &RawValue) -> Box<str> {
    json::string(id).map_or_else(|| id.get().into(), |text| format!("\"{text}").into())
}

/// Ready once the client has cancelled the request. Dropping it forgets the request.
pub struct Cancellation {
    sessions: Arc<Sessions>,
    key: RequestKey,
    /// `None` once another request has taken this one's id.
    cancelled: Option<oneshot::Receiver<()>>,
}

impl Future for Cancellation {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(cancelled) = &mut self.cancelled else { return Poll::Pending };
        let outcome = ready!(Pin::new(cancelled).poll(cx));
        self.cancelled = None;
        if outcome.is_ok() { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Cancellation {
    fn drop(&mut self) {
        self.cancelled = None;
        let mut requests = self.sessions.requests.lock();
        // One that is still open belongs to a later request with the same id.
        if requests.get(&self.key).is_some_and(oneshot::Sender::is_closed) {
            requests.remove(&self.key);
        }
    }
}

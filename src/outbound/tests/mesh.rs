//! A caller's `Outbound`, and peers that speak HTTP/2 to it over in-memory pipes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use h2::server::SendResponse;
use http::uri::Authority;
use http::{HeaderMap, Method, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::DuplexStream;
use tokio::sync::{Notify, watch};

use crate::config::{Config, DEFAULT_TRUST_DOMAIN, SharedConfig};
use crate::context::{InstanceId, SharedContext};
use crate::discovery::{Discovery, Endpoint};
use crate::envelope::{Agent, Envelope, HeaderText, Recipient, names};
use crate::error::{Code, Error, Result};
use crate::identity::{CERTIFICATE_LIFETIME, CertificateAuthority, Credentials, Identity, Naming};
use crate::outbound::Outbound;
use crate::outbound::dialer::Connector;
use crate::seal::Sealer;
use crate::telemetry::{CallRecord, Side, Telemetry};
use crate::transport::greeting::{self, GreetingStream};
use crate::transport::headers::ParserLimits;
use crate::transport::http2::client::Connection;
use crate::transport::{Body, BodyBuffer, Call, Head};

/// On a peer's response: its index.
const PEER: &str = "x-peer";

/// What a peer does with each call.
#[derive(Clone)]
pub enum Behaviour {
    Answer(u16),
    AnswerAfter(Duration),
    /// Starts a response, and never sends its body.
    Stall,
    /// Resets the stream, so that the caller cannot tell whether the agent saw the call.
    Reset,
    /// Answers with a sidecar's error.
    Refuse(Error),
    /// Refuses as a sidecar that has just begun to drain, whose greeting does not say so yet.
    Drain,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Up,
    /// Its sidecar runs, and says that its agent is down.
    AgentDown,
    RefusesConnections,
    NeverConnects,
}

pub struct Peer {
    index: usize,
    behaviour: Mutex<Behaviour>,
    health: watch::Sender<Health>,
    calls: AtomicUsize,
    going_away: Notify,
}

impl Peer {
    pub fn id(&self) -> InstanceId {
        InstanceId(self.index as u64 + 1)
    }

    pub fn will(&self, behaviour: Behaviour) {
        *self.behaviour.lock() = behaviour;
    }

    /// Also lets the greeting reach the caller.
    pub async fn set_health(&self, health: Health) {
        self.health.send_replace(health);
        tokio::time::sleep(Duration::from_millis(1)).await;
    }

    /// Sends GOAWAY on its connections, with no change of its greeting, and lets that reach the caller.
    pub async fn go_away(&self) {
        self.going_away.notify_waiters();
        tokio::time::sleep(Duration::from_millis(1)).await;
    }

    async fn serve(self: Arc<Self>, io: DuplexStream) {
        let mut connection = h2::server::handshake(io).await.unwrap();
        loop {
            let accepted = tokio::select! {
                accepted = connection.accept() => accepted,
                () = self.going_away.notified() => {
                    connection.graceful_shutdown();
                    continue;
                }
            };
            let Some(Ok((mut request, responder))) = accepted else { return };
            let peer = self.clone();
            tokio::spawn(async move {
                match request.headers().get(names::CONTROL) {
                    Some(control) if control == greeting::CONTROL => peer.greet(responder).await,
                    Some(_) => {
                        respond(responder, Response::builder(), r#"{"is_here":false,"may_probe":false}"#)
                    }
                    None => {
                        let body = request.body_mut();
                        while let Some(Ok(data)) = body.data().await {
                            let _ = body.flow_control().release_capacity(data.len());
                        }
                        peer.answer(responder).await
                    }
                }
            });
        }
    }

    async fn greet(&self, mut responder: SendResponse<Bytes>) {
        let (mut stream, mut health) =
            (responder.send_response(Response::new(()), false).unwrap(), self.health.subscribe());
        loop {
            let up = *health.borrow_and_update() == Health::Up;
            let line = json!({"instance": self.id(), "up": up, "speaks": "http", "idempotent": ["safe"], "versions": []});
            let _ = stream.send_data(format!("{line}\n").into(), false);
            health.changed().await.unwrap();
        }
    }

    async fn answer(&self, mut responder: SendResponse<Bytes>) {
        let head = Response::builder().header(PEER, self.index);
        let behaviour = if *self.health.borrow() == Health::Up {
            self.calls.fetch_add(1, Relaxed);
            self.behaviour.lock().clone()
        } else {
            Behaviour::Refuse(Code::AppUnreachable.because("the agent is down"))
        };
        match behaviour {
            Behaviour::Answer(status) => respond(responder, head.status(status), ""),
            Behaviour::AnswerAfter(delay) => {
                tokio::time::sleep(delay).await;
                respond(responder, head, "");
            }
            Behaviour::Stall => {
                let _stream = responder.send_response(head.body(()).unwrap(), false);
                std::future::pending().await
            }
            Behaviour::Reset => responder.send_reset(h2::Reason::INTERNAL_ERROR),
            Behaviour::Refuse(error) => {
                let head = head.status(error.code.status()).header(names::ERROR, error.code.as_str());
                respond(responder, head, &json!(error).to_string());
            }
            Behaviour::Drain => {
                let head = head.status(503).header(names::ERROR, "overloaded").header(names::DELIVERED, "no");
                respond(responder, head.header(names::DRAINING, "true"), "");
            }
        }
    }
}

fn respond(mut responder: SendResponse<Bytes>, head: http::response::Builder, body: &str) {
    // The caller may have given up.
    if let Ok(mut stream) = responder.send_response(head.body(()).unwrap(), false) {
        let _ = stream.send_data(body.to_owned().into(), true);
    }
}

/// A peer's address is a name that is never resolved, with its index in the port.
struct Pipes(Vec<Arc<Peer>>, ParserLimits);

impl Connector for Pipes {
    fn connect<'a>(&'a self, endpoint: &'a Endpoint) -> BoxFuture<'a, Result<(Connection, GreetingStream)>> {
        Box::pin(async move {
            let port: usize = endpoint.address.as_str().rsplit(':').next().unwrap().parse().unwrap();
            let peer = &self.0[port - 1];
            let health = *peer.health.borrow();
            match health {
                Health::RefusesConnections => return Err(Code::Unreachable.because("connection refused")),
                Health::NeverConnects => std::future::pending().await,
                Health::Up | Health::AgentDown => {}
            }
            let (near, far) = tokio::io::duplex(64 << 10);
            tokio::spawn(peer.clone().serve(far));
            let connection = Connection::open(Box::new(near), None, self.1).await?;
            let greetings = GreetingStream::request(&connection, None).await?;
            Ok((connection, greetings))
        })
    }

    fn check_peer(&self, _: &Agent) -> Result<()> {
        Ok(())
    }
}

pub struct Mesh {
    pub peers: Vec<Arc<Peer>>,
    pub context: Arc<SharedContext>,
    config: SharedConfig,
    discovery: Arc<Discovery>,
    outbound: Outbound,
    telemetry: Arc<Telemetry>,
    agents: Vec<String>,
}

impl Mesh {
    /// One peer for each of `agents`, such as `b/v1`. `route` is the YAML of the route `agent://b`.
    pub fn new(agents: &[&str], route: &str) -> Self {
        let agents: Vec<_> = agents.iter().map(|agent| format!("agent://{agent}")).collect();
        let peer = |index| Peer {
            index,
            behaviour: Behaviour::Answer(200).into(),
            health: watch::Sender::new(Health::Up),
            calls: 0.into(),
            going_away: Notify::new(),
        };
        let peers: Vec<_> = (0..agents.len()).map(peer).map(Arc::new).collect();
        let config = config(&agents, route);
        let identity = identity(&config.agent);
        let discovery = Arc::new(Discovery::new(&config, &identity).unwrap());
        let (telemetry, context) =
            (Arc::new(Telemetry::new(&config).unwrap()), Arc::<SharedContext>::default());
        let (pipes, buffer) =
            (Pipes(peers.clone(), (&config.limits).into()), BodyBuffer::new(&config.limits));
        let config = Arc::new(ArcSwap::from_pointee(config));
        let sealer = Sealer::new(config.clone(), identity, discovery.clone()).unwrap();
        let outbound =
            Outbound::new(config.clone(), discovery.clone(), pipes, sealer, context.clone(), buffer);
        Self { peers, context, config, discovery, outbound, telemetry, agents }
    }

    pub fn replicas(count: usize, route: &str) -> Self {
        Self::new(&vec!["b/v1"; count], route)
    }

    pub fn reload(&self, route: &str) {
        self.config.store(Arc::new(config(&self.agents, route)));
        self.discovery.invalidate();
    }

    pub fn all_will(&self, behaviour: Behaviour) {
        self.peers.iter().for_each(|peer| peer.will(behaviour.clone()));
    }

    /// How many calls each peer's agent has got since this was last asked.
    pub fn take_calls(&self) -> Vec<usize> {
        self.peers.iter().map(|peer| peer.calls.swap(0, Relaxed)).collect()
    }

    pub async fn send(&self, mut call: Call) -> Result<Response<Body>> {
        let (config, label) = (self.config.load_full(), call.label());
        let Recipient::Agent(to) = call.envelope.recipient.clone() else { panic!("no agent") };
        let access_log = config.telemetry.access_log;
        let mut record =
            CallRecord::received(&self.telemetry, access_log, Side::Outbound, &mut call.envelope, label);
        call.body.make_replayable(config.limits.retry_body.0).await?;
        self.outbound.send(&config, &to, &mut call, &mut record).await
    }

    /// The index of the peer that answers `call`.
    pub async fn answerer(&self, call: Call) -> usize {
        answerer(&self.send(call).await.unwrap())
    }

    pub async fn error(&self, call: Call) -> Error {
        self.send(call).await.err().expect("the call succeeded")
    }

    /// Makes `count` calls one after another, whatever their outcome, and returns `take_calls`.
    pub async fn spread(&self, count: usize, call: impl Fn() -> Call) -> Vec<usize> {
        for _ in 0..count {
            let _ = self.send(call()).await;
        }
        self.take_calls()
    }
}

pub fn answerer(response: &Response<Body>) -> usize {
    response.headers()[PEER].to_str().unwrap().parse().unwrap()
}

fn config(agents: &[String], route: &str) -> Config {
    let mut listed = json!({});
    for (agent, port) in agents.iter().zip(1..) {
        let addresses = listed.as_object_mut().unwrap().entry(agent).or_insert(json!([]));
        addresses.as_array_mut().unwrap().push(Value::from(format!("peer.invalid:{port}")));
    }
    // With an `identity`, discovery leaves the home folder alone. Its files are never read.
    let identity = "{ca: ca.crt, cert: a.crt, key: a.key}";
    let yaml = format!(
        "agent: a\nidentity: {identity}\ndiscovery:\n  static: {listed}\noutbound:\n  agent://b: {route}"
    );
    Config::from_yaml(&yaml).unwrap()
}

fn identity(agent: &Agent) -> Arc<Identity> {
    let folder = tempfile::tempdir().unwrap();
    let authority = CertificateAuthority::open_or_init(&folder.path().join("ca")).unwrap();
    let pem = authority.issue(agent, DEFAULT_TRUST_DOMAIN, CERTIFICATE_LIFETIME).unwrap();
    Arc::new(Identity::from_credentials(
        Credentials::new(agent, Naming::in_domain(DEFAULT_TRUST_DOMAIN), pem).unwrap(),
    ))
}

/// A call to any version of `b`.
pub fn request(method: Method, path: &str) -> Call {
    let envelope = Envelope::new("agent://a/v1".parse().unwrap(), "agent://b".parse().unwrap());
    let (host, target) = (Authority::from_static("b.agent"), Head::target(path).unwrap());
    Call { envelope, head: Head { method, host, target, headers: HeaderMap::new() }, body: Body::default() }
}

pub fn get() -> Call {
    request(Method::GET, "/work")
}

pub fn post() -> Call {
    request(Method::POST, "/work")
}

pub fn in_session(session: impl ToString) -> Call {
    let mut call = post();
    call.envelope.session_id = Some(HeaderText::new(&session.to_string()));
    call
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

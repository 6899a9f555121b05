//! Finds where and how the agent serves MCP, and opens sessions there.

use std::fmt;
use std::sync::Arc;

use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue, Method};
use serde_json::{Value, json};

use super::sse::{self, SSE_PATH, SseChannel};
use super::{CLIENT_INFO, EVENTS, McpSession, Request, STATELESS, Transport, WITH_HANDSHAKE};
use crate::error::{Code, Delivered, Result};
use crate::inbound::app::AppClient;
use crate::inbound::rpc::Answer;
use crate::protocol::EventReader;
use crate::protocol::mcp::{SESSION, VERSION};
use crate::transport::{Body, BodyBuffer, Head};

const USUAL_PATHS: [&str; 3] = ["/mcp", "/mcp/", "/"];

pub type Opened = Result<Arc<McpSession>, Declined>;

pub struct Connector<'a> {
    pub app: &'a Arc<AppClient>,
    pub buffer: &'a BodyBuffer,
    /// Gives the host and the headers of the session's own requests.
    pub head: Head,
}

/// The answer to a request that was to open a session.
pub struct Declined {
    pub path: String,
    pub answer: Answer,
}

impl Declined {
    pub fn has_no_route(&self) -> bool {
        let status = self.answer.status();
        !self.answer.is_rpc() && (status.is_redirection() || matches!(status.as_u16(), 404 | 405 | 501))
    }
}

impl fmt::Display for Declined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "POST {} was answered with {}", self.path, self.answer)
    }
}

impl<'a> Connector<'a> {
    /// For the sidecar's own sessions.
    pub fn own(app: &'a Arc<AppClient>, buffer: &'a BodyBuffer) -> Result<Self> {
        Ok(Self { app, buffer, head: app.own_request(Method::POST, None, "/")? })
    }

    /// Opens a session at `app.rpc_path` or the usual paths, in the newest manner that the server knows.
    pub async fn find(&self) -> Result<Opened> {
        let paths = self.app.config.rpc_path.as_deref().map_or(USUAL_PATHS.to_vec(), |path| vec![path]);
        let mut first = None;
        for path in paths {
            let opened = match self.discover(path).await? {
                Err(declined) if !declined.has_no_route() => self.initialize(path).await?,
                opened => opened,
            };
            match opened {
                Err(declined) if declined.has_no_route() => first = first.or(Some(declined)),
                Err(declined) if self.app.config.rpc_path.is_some() && declined.answer.status() == 400 => {
                    // The path may be where HTTP+SSE takes its messages, which need a session.
                    first = Some(declined);
                }
                opened => return Ok(opened),
            }
        }
        Ok(self.over_sse().await?.map_err(|last| first.unwrap_or(last)))
    }

    /// Opens a session of its own where `other` is.
    pub async fn open_like(&self, other: &McpSession) -> Result<Opened> {
        match other.transport {
            Transport::Stateless => self.discover(other.path()).await,
            Transport::Handshake => self.initialize(other.path()).await,
            Transport::Sse => self.over_sse().await,
        }
    }

    async fn discover(&self, path: &str) -> Result<Opened> {
        let mut session = self.session(path, Transport::Stateless)?;
        session.own_headers.insert(VERSION, HeaderValue::from_static(STATELESS));
        let opened = begin(session, Request::new("server/discover")).await?;
        Ok(opened.and_then(|session| {
            let mut versions = session.server["supportedVersions"].as_array().into_iter().flatten();
            match versions.any(|version| version == STATELESS) {
                true => Ok(session),
                false => Err(Declined { path: path.into(), answer: Answer::Result(Default::default()) }),
            }
        }))
    }

    pub async fn initialize(&self, path: &str) -> Result<Opened> {
        handshake(self.session(path, Transport::Handshake)?).await
    }

    async fn over_sse(&self) -> Result<Opened> {
        let (reader, target) = match self.open_sse_stream().await? {
            Ok(opened) => opened,
            Err(answer) => return Ok(Err(Declined { path: SSE_PATH.into(), answer })),
        };
        let mut session = self.session(&target, Transport::Sse)?;
        session.channel = Some(SseChannel::new(reader));
        handshake(session).await
    }

    /// The stream of the HTTP+SSE transport, and the target to which its messages are posted.
    pub async fn open_sse_stream(&self) -> Result<Result<(EventReader, String), Answer>> {
        let mut head = Head { method: Method::GET, ..self.head_at(SSE_PATH)? };
        head.headers.insert(ACCEPT, EVENTS);
        sse::read_endpoint(self.app.send(head, Body::default()).await?, self.buffer).await
    }

    fn session(&self, target: &str, transport: Transport) -> Result<McpSession> {
        Ok(McpSession {
            app: self.app.clone(),
            transport,
            server: Value::Null,
            buffer: self.buffer.clone(),
            head: self.head_at(target)?,
            own_headers: HeaderMap::new(),
            channel: None,
        })
    }

    fn head_at(&self, target: &str) -> Result<Head> {
        let target = Head::target(target).map_err(|error| Code::InvalidRequest.because(error))?;
        Ok(Head { target, ..self.head.clone() })
    }
}

async fn handshake(session: McpSession) -> Result<Opened> {
    let mut request = Request::new("initialize");
    request.params.string("protocolVersion", WITH_HANDSHAKE);
    request.params.raw("capabilities", b"{}");
    request.params.raw("clientInfo", CLIENT_INFO.as_bytes());
    let opened = begin(session, request).await?;
    if let Ok(session) = &opened {
        let told = session.tell(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await;
        told.map_err(|error| error.delivered(Delivered::No))?;
    }
    Ok(opened)
}

/// Sends the session's first request, and keeps what its answer says about the server.
async fn begin(session: McpSession, request: Request) -> Result<Opened> {
    let mut session = Arc::new(session);
    let mut exchange = session.send(request);
    // No tool has been called yet.
    let answer = exchange.answer().await.map_err(|error| error.delivered(Delivered::No))?;
    let id = exchange.issued_session.take();
    drop(exchange);
    if let Some(session) = Arc::get_mut(&mut session) {
        // Some servers issue an id even with a refusal, and that session is ended like any other.
        session.own_headers.extend(id.and_then(|id| Some((SESSION.parse::<http::HeaderName>().ok()?, id))));
        if let Answer::Result(result) = &answer {
            session.server = serde_json::from_slice(result).unwrap_or_default();
        }
        if let Some(version) = session.server["protocolVersion"].as_str().and_then(|text| text.parse().ok()) {
            session.own_headers.insert(VERSION, version);
        }
    }
    let knows_version = session.own_headers.contains_key(VERSION);
    Ok(match answer {
        Answer::Result(_) if knows_version => Ok(session),
        answer => Err(Declined { path: session.path().into(), answer }),
    })
}

//! An MCP server's tools as skills.

mod call;
mod changes;
mod reads;
mod result;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

pub use self::call::{Sessions, run};
use self::changes::ChangeListener;
pub use self::reads::is_read;
use super::{Offer, Source, routes};
use crate::config::Config;
use crate::config::mcp::CALL;
use crate::envelope::json::ObjectWriter;
use crate::error::{Code, Result, quoted};
use crate::inbound::Inbound;
use crate::inbound::mcp::client::{Connector, McpSession};
use crate::inbound::rpc::{self, Answer};
use crate::protocol::mcp::ParamHeaders;
use crate::skills::{McpEndpoint, Schema, Skill};

/// What it takes to run the tools.
#[derive(Default)]
pub struct McpServer {
    /// `None` for a server that shows its tools only after a login. Each caller then finds it with its own token.
    link: Option<Arc<Link>>,
    tools: HashMap<String, Tool>,
    /// Of the server's list.
    digest: u64,
}

/// The sidecar's own session, which lists the tools. It is kept from one load to the next.
struct Link {
    session: Arc<McpSession>,
    changes: ChangeListener,
}

struct Tool {
    headers: ParamHeaders,
    /// In version 2025-11-25, such a tool refuses an ordinary call.
    needs_task: bool,
}

impl McpServer {
    pub fn needs_login(&self) -> bool {
        self.link.is_none()
    }

    /// Says where and how the server is reached, and what it can do.
    pub fn session(&self) -> Option<&Arc<McpSession>> {
        self.link.as_ref().map(|link| &link.session)
    }

    /// The target and the body of the request, without what differs from one attempt to the next.
    pub fn request_for_rules(
        &self,
        config: &Config,
        tool: &str,
        arguments: &[u8],
    ) -> Result<(String, Bytes)> {
        let mut params = ObjectWriter::with_capacity(arguments.len() + tool.len() + 32);
        let method = if is_read(tool) { tool } else { CALL };
        write_params(tool, arguments, &mut params)?;
        let configured = config.app.as_ref().and_then(|app| app.rpc_path.as_deref());
        let path = configured.or(self.session().map(|session| session.path())).unwrap_or("/mcp");
        Ok((path.into(), rpc::request(1, method, &params.finish())))
    }
}

fn write_params(skill: &str, payload: &[u8], params: &mut ObjectWriter) -> Result<()> {
    if is_read(skill) {
        return reads::write_params(payload, params);
    }
    params.string("name", skill);
    params.raw("arguments", payload);
    Ok(())
}

impl Offer {
    pub fn mcp_endpoint(&self) -> Option<McpEndpoint> {
        let Source::Mcp(server) = &self.source else { return None };
        let session = server.session()?;
        let capabilities =
            session.server["capabilities"].as_object().into_iter().flat_map(|all| all.keys().cloned());
        Some(McpEndpoint {
            path: session.path().into(),
            transport: session.transport,
            capabilities: capabilities.collect(),
        })
    }
}

pub async fn load(inbound: &Inbound, config: &Config, previous: Option<Arc<Offer>>) -> Result<Arc<Offer>> {
    let known = previous.as_ref().and_then(|offer| match &offer.source {
        Source::Mcp(server) => Some((offer, server, server.link.as_ref()?)),
        _ => None,
    });
    if let Some((offer, server, link)) = known
        && let Ok(Ok(tools)) = link.list_tools(inbound).await
    {
        let is_same = digest(&tools) == server.digest;
        return Ok(if is_same { offer.clone() } else { new_offer(config, link.clone(), &tools) });
    }
    let app = inbound.app(config)?;
    let (answer, cause) = match Connector::own(&app, &inbound.buffer)?.find().await? {
        Ok(session) => {
            let link = Arc::new(Link { session, changes: ChangeListener::default() });
            match link.list_tools(inbound).await? {
                Ok(tools) => return Ok(new_offer(config, link, &tools)),
                Err(answer) => (answer.status(), format!("`tools/list` was answered with {answer}")),
            }
        }
        Err(declined) => (declined.answer.status(), format!("it serves no MCP there: {declined}")),
    };
    match answer.as_u16() {
        401 | 403 => Ok(Offer::new(None, routes(config), Source::Mcp(Arc::default()))),
        408 | 429 | 500 | 502.. => Err(Code::AppUnreachable.because(cause)),
        _ => Ok(Offer::not_found(config, previous, cause)),
    }
}

impl Link {
    async fn list_tools(&self, inbound: &Inbound) -> Result<Result<Vec<Value>, Answer>> {
        // First, so that no change falls between the two.
        self.changes.keep_listening(&self.session, inbound).await;
        self.session.list("tools/list", "tools").await
    }
}

fn digest(tools: &[Value]) -> u64 {
    let mut hasher = DefaultHasher::new();
    tools.hash(&mut hasher);
    hasher.finish()
}

fn new_offer(config: &Config, link: Arc<Link>, listed: &[Value]) -> Arc<Offer> {
    let (mut skills, mut tools) = (routes(config), HashMap::new());
    for tool in listed {
        let name = tool["name"].as_str().unwrap_or_default();
        match ParamHeaders::from_schema(&tool["inputSchema"]) {
            Ok(headers) => {
                let needs_task = tool["execution"]["taskSupport"] == "required";
                tools.entry(name.to_owned()).or_insert(Tool { headers, needs_task });
                skills.push(skill(config, name, tool));
            }
            Err(cause) => tracing::warn!(skill = quoted(name), cause, "a skill is left out"),
        }
    }
    let server = &link.session.server;
    let info = server.get("serverInfo").unwrap_or(&server["_meta"]["io.modelcontextprotocol/serverInfo"]);
    let description = first_text([&info["description"], &server["instructions"], &info["title"]]);
    let server = McpServer { link: Some(link), tools, digest: digest(listed) };
    Offer::new(description, skills, Source::Mcp(server.into()))
}

/// The hints are passed on to callers. They never make the mesh repeat a call: only the config does that.
fn skill(config: &Config, name: &str, tool: &Value) -> Skill {
    let (hints, declared) = (&tool["annotations"], config.actions.get(&format!("{CALL}:{name}")));
    let schema = |key| tool.get(key).filter(|schema: &&Value| schema.is_object()).map(Schema::from);
    let own_description = || first_text([&tool["description"], &tool["title"], &hints["title"]]);
    let read_only = hints["readOnlyHint"] == true;
    Skill {
        name: name.into(),
        description: declared
            .and_then(|action| action.description.clone())
            .or_else(own_description)
            .unwrap_or_default(),
        input_schema: schema("inputSchema").unwrap_or_default(),
        output_schema: schema("outputSchema"),
        read_only,
        idempotent: read_only
            || hints["idempotentHint"] == true
            || declared.is_some_and(|action| action.idempotent),
        ..Skill::default()
    }
}

fn first_text<const N: usize>(candidates: [&Value; N]) -> Option<String> {
    candidates.into_iter().filter_map(Value::as_str).find(|text| !text.is_empty()).map(Into::into)
}

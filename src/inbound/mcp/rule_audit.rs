//! Reports rules for tools, prompts and resources that the agent does not list. A misspelled name leaves the real
//! one under a wider rule, and only the agent knows which names there are.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::client::{Connector, McpSession};
use crate::config::mcp::{self, CALL, PROMPT, READ};
use crate::config::{Config, Speaks};
use crate::error::{Code, Result, nearest, quoted};
use crate::inbound::app::AppClient;
use crate::transport::BodyBuffer;
use crate::transport::greeting::Greeting;

/// The waits until the agent is asked again. It is also asked whenever it comes back up.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const AUDIT_INTERVAL: Duration = Duration::from_secs(300);

/// Each method that names what it calls, with the noun for that, and the key of its name in a list.
const KINDS: [(&str, &str, &str); 3] =
    [(CALL, "tool", "name"), (PROMPT, "prompt", "name"), (READ, "resource", "uri")];

#[derive(Clone, PartialEq, Serialize)]
pub struct RuleWarning {
    rule: String,
    cause: String,
    nearest: Option<String>,
}

#[derive(Default)]
pub struct RuleAudit(Mutex<Option<AuditTask>>);

struct AuditTask {
    warnings: Arc<Mutex<Vec<RuleWarning>>>,
    _task: AbortOnDropHandle<()>,
}

impl RuleAudit {
    pub fn warnings(&self) -> Vec<RuleWarning> {
        self.0.lock().as_ref().map(|running| running.warnings.lock().clone()).unwrap_or_default()
    }

    /// Restarts the audit, for the rules of `config`.
    pub fn configure(
        &self,
        config: &Config,
        app: Option<Arc<AppClient>>,
        buffer: &BodyBuffer,
        health: watch::Receiver<Greeting>,
    ) {
        let guarded = config.actions.iter().filter(|action| action.allow.is_some());
        let rules: Vec<_> =
            guarded.map(|action| action.name.clone()).filter(|name| mcp::split(name).is_some()).collect();
        *self.0.lock() = app.filter(|_| config.speaks() == Speaks::Mcp && !rules.is_empty()).map(|app| {
            let warnings = Arc::default();
            let task = tokio::spawn(keep_auditing(app, buffer.clone(), rules, health, Arc::clone(&warnings)));
            AuditTask { warnings, _task: AbortOnDropHandle::new(task) }
        });
    }
}

async fn keep_auditing(
    app: Arc<AppClient>,
    buffer: BodyBuffer,
    rules: Vec<String>,
    mut health: watch::Receiver<Greeting>,
    warnings: Arc<Mutex<Vec<RuleWarning>>>,
) {
    while health.wait_for(|greeting| greeting.up).await.is_ok() {
        let found = app.with_timeout(audit(&app, &buffer, &rules)).await;
        let pause = if found.is_ok() { AUDIT_INTERVAL } else { RETRY_INTERVAL };
        if let Ok(found) = found {
            let known = std::mem::replace(&mut *warnings.lock(), found.clone());
            for RuleWarning { rule, cause, nearest } in
                found.iter().filter(|warning| !known.contains(warning))
            {
                tracing::warn!(rule, cause, nearest, "a rule may match nothing");
            }
        }
        let _ = tokio::time::timeout(pause, async { health.wait_for(|greeting| !greeting.up).await.is_ok() })
            .await;
    }
}

async fn audit(app: &Arc<AppClient>, buffer: &BodyBuffer, rules: &[String]) -> Result<Vec<RuleWarning>> {
    let (session, mut warnings) = (Connector::own(app, buffer)?.find().await?, Vec::new());
    for (method, noun, key) in KINDS {
        let named = rules.iter().filter_map(|rule| mcp::split(rule)).filter(|(kind, _)| *kind == method);
        let named: Vec<_> = named.map(|(_, name)| name).collect();
        let listed = match &session {
            _ if named.is_empty() => continue,
            Ok(session) => list(session, noun, key).await?,
            Err(declined) => Err(declined.to_string()),
        };
        let warning = |name: &str, cause, nearest| RuleWarning {
            rule: format!("actions.{method}:{name}"),
            cause,
            nearest,
        };
        match listed {
            Ok(listed) => {
                for name in
                    named.into_iter().filter(|name| !listed.iter().any(|listed| covers(method, name, listed)))
                {
                    let nearest = nearest(name, listed.iter().map(String::as_str)).map(Into::into);
                    warnings.push(warning(
                        name,
                        format!("the agent lists no {noun} {}", quoted(name)),
                        nearest,
                    ));
                }
            }
            Err(cause) => {
                warnings.push(warning("*", format!("the agent's {noun}s cannot be listed: {cause}"), None))
            }
        }
    }
    Ok(warnings)
}

/// Resources come with the templates of further ones.
async fn list(session: &Arc<McpSession>, noun: &str, key: &str) -> Result<Result<Vec<String>, String>> {
    let mut listed = names(session, &format!("{noun}s/list"), &format!("{noun}s"), key).await?;
    if let (Ok(uris), "uri") = (&mut listed, key) {
        let templates =
            names(session, "resources/templates/list", "resourceTemplates", "uriTemplate").await?;
        uris.extend(templates.unwrap_or_default());
    }
    Ok(listed)
}

/// The `key` of each item in a list, or why the list cannot be had.
async fn names(
    session: &Arc<McpSession>,
    method: &str,
    kind: &str,
    key: &str,
) -> Result<Result<Vec<String>, String>> {
    match session.list(method, kind).await {
        Ok(Ok(items)) => Ok(Ok(items.iter().filter_map(|item| item[key].as_str()).map(Into::into).collect())),
        Ok(Err(_)) => Ok(Err(format!("`{method}` gave no list"))),
        Err(error) if error.code == Code::AgentFailed => Ok(Err(error.detail.clone())),
        Err(error) => Err(error),
    }
}

/// Whether the rule for `name` can apply to what is `listed`.
fn covers(method: &str, name: &str, listed: &str) -> bool {
    let fits_template = listed.split_once('{').is_some_and(|(start, _)| name.starts_with(start));
    let is_prefix = name.strip_suffix('*').is_some_and(|start| listed.starts_with(start));
    name == listed || method == READ && (fits_template || is_prefix)
}

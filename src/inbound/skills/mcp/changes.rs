//! Listens for the server's word that its tools have changed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::inbound::Inbound;
use crate::inbound::mcp::client::{Exchange, McpSession, Message};
use crate::inbound::skills::AgentSkills;
use crate::panics;

pub const LIST_CHANGED: &str = "notifications/tools/list_changed";
/// The stream is closed this long after the last load, as an open one keeps some servers from idling or stopping. By
/// then the list has expired anyway.
const LINGER: Duration = Duration::from_secs(25);
/// Some servers send a stream's head only with its first event.
const OPEN_TIMEOUT: Duration = Duration::from_millis(500);
/// A stream that ends sooner says nothing about a restart.
const MIN_LIFE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ChangeListener {
    task: Mutex<Option<AbortOnDropHandle<()>>>,
    renewed: Arc<Notify>,
}

impl ChangeListener {
    pub async fn keep_listening(&self, session: &Arc<McpSession>, inbound: &Inbound) {
        if session.server["capabilities"]["tools"]["listChanged"] != true {
            return;
        }
        if self.task.lock().as_ref().is_some_and(|task| !task.is_finished()) {
            return self.renewed.notify_one();
        }
        let (session, skills, renewed) = (session.clone(), inbound.skills.clone(), self.renewed.clone());
        let mut health = inbound.greetings();
        let (opened, is_open) = tokio::sync::oneshot::channel();
        let task = tokio::spawn(panics::contained(async move {
            let listening = async {
                if let Ok(Some(exchange)) = session.listen().await {
                    let _ = opened.send(());
                    listen(exchange, &skills).await;
                }
            };
            let in_use = async { while tokio::time::timeout(LINGER, renewed.notified()).await.is_ok() {} };
            tokio::select! {
                () = listening => {}
                () = in_use => {}
                // Also when the sidecar drains.
                () = async { _ = health.wait_for(|greeting| !greeting.up).await } => {}
            }
        }));
        *self.task.lock() = Some(AbortOnDropHandle::new(task));
        let _ = tokio::time::timeout(OPEN_TIMEOUT, is_open).await;
    }
}

async fn listen(mut exchange: Exchange, skills: &AgentSkills) {
    let start = Instant::now();
    while let Ok(Message::Notification { method, .. }) = exchange.next().await {
        if method == LIST_CHANGED {
            skills.invalidate();
        }
    }
    if start.elapsed() >= MIN_LIFE {
        skills.invalidate();
    }
}

//! Checks that the agent is well. Callers hear of it through the greeting, and prefer instances that are.

use std::time::Duration;

use http::{HeaderMap, Method};

use super::Inbound;
use super::app::AppClient;
use crate::transport::{self, Body, Head};

const WHILE_UP: Duration = Duration::from_secs(2);
/// An agent that is starting is noticed quickly; one that stays away is asked less and less often.
const FIRST_RECHECK: Duration = Duration::from_millis(25);
const LAST_RECHECK: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);

impl Inbound {
    /// Checks for as long as the sidecar runs.
    pub async fn watch_health(&self) {
        let mut recheck = FIRST_RECHECK;
        loop {
            let Some(app) = self.app.load_full() else {
                self.set_health(false);
                self.recheck.notified().await;
                continue;
            };
            let is_well = tokio::time::timeout(TIMEOUT, check(&app)).await.is_ok_and(|well| well.is_some());
            if self.set_health(is_well) {
                tracing::info!(url = %app.config.url, "{}", if is_well { "the agent is up" } else { "the agent is down" });
            }
            recheck = if is_well { FIRST_RECHECK } else { recheck.mul_f32(1.5).min(LAST_RECHECK) };
            let _ =
                tokio::time::timeout(if is_well { WHILE_UP } else { recheck }, self.recheck.notified()).await;
            // However many failed calls ask for a check.
            tokio::time::sleep(FIRST_RECHECK).await;
        }
    }
}

async fn check(app: &AppClient) -> Option<()> {
    let address = app.config.url.address.as_str();
    let Some(path) = &app.config.health else { return transport::connect(address).await.ok().map(drop) };
    let head = Head {
        method: Method::GET,
        host: address.parse().ok()?,
        target: path.parse().ok()?,
        headers: HeaderMap::new(),
    };
    let mut response = app.send(head, Body::default()).await.ok()?;
    // Read out, or a simple server logs a broken pipe at each check.
    while response.body_mut().data().await.transpose().ok()?.is_some() {}
    (response.status().is_success() || response.status().is_redirection()).then_some(())
}

//! Runs a workflow for a call that names it as a skill. The call waits, and the run's end is its reply.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Response, StatusCode};
use serde_json::json;
use tokio::time::Instant;

use super::WorkflowEngine;
use super::engine_core::poll_key;
use super::machine::RunState;
use super::run::{NULL, Run, RunName, ValueKey};
use crate::config::Config;
use crate::delivery;
use crate::envelope::{Envelope, HeaderText};
use crate::error::{Code, Delivered, Result, quoted};
use crate::inbound::WorkflowRunner;
use crate::store::Tx;
use crate::transport::{self, Body, Call, json_response};

const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Senders choose their ids, so each has runs of its own.
fn run_name(workflow: &str, sender: &str, message_id: &str) -> RunName {
    RunName { id: format!("{sender}:{message_id}"), workflow: Some(workflow.to_owned()) }
}

impl WorkflowEngine {
    async fn run_skill(self: Arc<Self>, config: &Config, call: &mut Call) -> Result<Response<Body>> {
        let input = self.core.delivery.services.buffer.read_request(&mut call.body).await?;
        let envelope = &call.envelope;
        let workflow = envelope.action.as_ref().map(HeaderText::decode).unwrap_or_default();
        let name = run_name(&workflow, envelope.sender.name(), &envelope.message_id.decode());
        let read_state = || self.read_run(&name, |_, _, run| Ok(run.state));

        let is_repeat = envelope.is_redelivered();
        // A run that is here goes on, even if its workflow has left the config.
        if !is_repeat || read_state().await.is_err() {
            if is_repeat && envelope.runs_at_most_once() {
                return Err(delivery::interrupted());
            }
            let request = Envelope {
                message_id: HeaderText::new(&name.id),
                has_generated_id: false,
                ..envelope.clone()
            };
            self.commit_run(config, &workflow, request, &input).await?;
        }

        let wait = envelope.deadline.map_or(FOREVER, |deadline| deadline - Instant::now());
        let has_ended = |state: &RunState| *state != RunState::Running;
        let outbox = &self.core.delivery.outbox;
        let ended = async {
            outbox.poll_changes(&poll_key(&name.id), wait, read_state, has_ended).await?;
            match envelope.calling_user() {
                None => self.read_run(&name, |tx, _, run| Ok(respond(tx, run, false))).await?,
                Some(_) => self.read_run(&name, |tx, _, run| Ok(respond(tx, run, true))).await?,
            }
        };
        ended.await.map_err(|error| error.delivered(Delivered::Maybe))
    }
}

fn respond(tx: &Tx, run: Run, is_for_outsider: bool) -> Result<Response<Body>> {
    let status = match run.state {
        RunState::Completed => {
            let output = run.get(tx, ValueKey::Output).map_err(|error| Code::StoreFull.because(error))?;
            return Ok(transport::response(StatusCode::OK, "application/json", output.unwrap_or(NULL)));
        }
        RunState::Running => {
            let cause =
                format!("the run {} goes on; send the same message again for its end", quoted(&run.id));
            return Err(Code::Timeout.because(cause));
        }
        // To a calling workflow, a 4xx says that nothing is left to undo.
        RunState::Compensated => StatusCode::UNPROCESSABLE_ENTITY,
        RunState::Failed => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let mut error = json!(run.record.error.map(|failure| failure.without_secrets()));
    // The rest tells of agents that a gateway need not expose.
    if let Some(members) = error.as_object_mut().filter(|_| is_for_outsider) {
        members.retain(|name, _| name == "code" || name == "step");
    }
    Ok(json_response(status, &json!({"run_id": run.id, "state": run.state, "error": error})))
}

impl WorkflowRunner for WorkflowEngine {
    fn run<'a>(
        self: Arc<Self>,
        config: &'a Config,
        call: &'a mut Call,
    ) -> BoxFuture<'a, Result<Response<Body>>> {
        Box::pin(self.run_skill(config, call))
    }

    fn cancel<'a>(&'a self, workflow: &'a str, sender: &'a str, message_id: &'a str) -> BoxFuture<'a, ()> {
        Box::pin(async move { drop(self.cancel_own_run(&run_name(workflow, sender, message_id)).await) })
    }
}

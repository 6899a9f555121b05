//! `workflow`.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use http::{HeaderValue, Method};
use serde_json::Value;

use super::client::{self, encode, query};
use super::replicas::{ReplicaSelector, Replicas};
use super::terminal::{self, cell, sanitize};
use super::workflow_text::{format_run, format_runs};
use crate::config::ConfigDuration;
use crate::delivery::IDEMPOTENCY_KEY;
use crate::error::quoted;

#[derive(clap::Args)]
pub struct Workflow {
    #[command(subcommand)]
    command: WorkflowCommand,
    #[command(flatten)]
    replicas: ReplicaSelector,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum WorkflowCommand {
    /// Start a run
    Start {
        /// A name under `workflows`
        name: String,
        /// The run's input, or `-` to read it from standard input
        #[arg(value_name = "JSON", allow_negative_numbers = true)]
        input: Option<String>,
        /// The run's id. A second start with the same id does nothing
        #[arg(long)]
        id: Option<String>,
        /// Wait this long for the run to end, and fail unless it completes
        #[arg(long, value_name = "TIME")]
        wait: Option<ConfigDuration>,
    },
    /// List the newest runs
    List {
        /// Only those of this workflow
        #[arg(long, value_name = "NAME")]
        workflow: Option<String>,
        /// Only those that are running, completed, compensated or failed; several with commas
        #[arg(long)]
        state: Option<String>,
        /// Only those that did not complete: the compensated and the failed
        #[arg(long, conflicts_with = "state")]
        failures: bool,
        /// How many at most
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: usize,
    },
    /// Show a run and its steps
    Show(RunSelector),
    /// Stop a run, and compensate what it has done
    Cancel(RunSelector),
    /// Send a run's failed compensations again
    Retry {
        #[command(flatten)]
        run: RunSelector,
        /// Skip them instead, if their steps were undone by other means
        #[arg(long)]
        skip: bool,
    },
}

#[derive(clap::Args)]
struct RunSelector {
    /// The run's id
    id: String,
    /// Its workflow, where several have a run with that id
    #[arg(long, value_name = "NAME")]
    workflow: Option<String>,
}

impl Workflow {
    pub fn run(self) -> Result<ExitCode> {
        let json = match &self.command {
            WorkflowCommand::Start { name, input, id, wait } => {
                self.start(name, input.as_deref(), id.as_deref(), *wait)?
            }
            WorkflowCommand::List { workflow, state, failures, limit } => {
                let state = state.as_deref().or(failures.then_some("compensated,failed"));
                return self.list(&self.replicas.find()?, workflow.as_deref(), state, *limit);
            }
            WorkflowCommand::Show(run) => self.request(Method::GET, run, "", false)?,
            WorkflowCommand::Cancel(run) => self.request(Method::DELETE, run, "", false)?,
            WorkflowCommand::Retry { run, skip } => self.request(Method::POST, run, "/retry", *skip)?,
        };
        let response: Value = serde_json::from_str(&json)?;
        terminal::show(&if self.json { sanitize(&json) } else { format_run(&response) })?;
        if matches!(self.command, WorkflowCommand::Start { wait: Some(_), .. })
            && response["state"] != "completed"
        {
            bail!("the run is {}", cell(&response["state"]));
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Sends a request for a run to the replica that has it.
    fn request(&self, method: Method, run: &RunSelector, end: &str, skip: bool) -> Result<String> {
        let query = query(&[("workflow", run.workflow.as_deref()), ("skip", skip.then_some("true"))]);
        let (replicas, path) = (self.replicas.find()?, format!("/workflows/runs/{}", encode(&run.id)));
        let holder = replicas.holder(&format!("a run {}", quoted(&run.id)), |admin| {
            client::json(admin, Method::GET, &format!("{path}{query}"))
        })?;
        Ok(replicas.label_json(holder, &client::json(&holder.admin, method, &format!("{path}{end}{query}"))?))
    }

    fn start(
        &self,
        name: &str,
        input: Option<&str>,
        id: Option<&str>,
        wait: Option<ConfigDuration>,
    ) -> Result<String> {
        let input = match input {
            Some("-") => std::io::read_to_string(std::io::stdin()).context("cannot read the input")?,
            input => input.unwrap_or_default().to_owned(),
        };
        let key = id.map(HeaderValue::from_str).transpose().context("an id has no control characters")?;
        let (outbound, path) = (self.replicas.outbound()?, format!("/api/v1/workflows/{}", encode(name)));
        let headers = key.map(|key| (IDEMPOTENCY_KEY, key)).into_iter().collect();
        let started = client::json_with(&outbound, Method::POST, &path, headers, input.into())?;
        let Some(wait) = wait else { return Ok(started) };
        let id = encode(serde_json::from_str::<Value>(&started)?["run_id"].as_str().unwrap_or_default());
        client::json(
            &outbound,
            Method::GET,
            &format!("{path}/{id}{}", query(&[("wait", Some(&wait.to_string()))])),
        )
    }

    fn list(
        &self,
        replicas: &Replicas,
        workflow: Option<&str>,
        state: Option<&str>,
        limit: usize,
    ) -> Result<ExitCode> {
        let mut runs = Vec::new();
        for (replica, newest) in replicas.ask_each(|admin| newest_runs(admin, workflow, state, limit))? {
            runs.extend(newest.into_iter().map(|run| replicas.label(replica, run)));
        }
        if replicas.are_several {
            runs.sort_by(|a, b| b["created"].as_str().cmp(&a["created"].as_str()));
            runs.truncate(limit);
        }
        let json = || serde_json::to_string(&runs).map(|json| sanitize(&json));
        terminal::show(&if self.json { json()? } else { format_runs(replicas, &runs) })?;
        Ok(replicas.exit_code())
    }
}

fn newest_runs(admin: &str, workflow: Option<&str>, state: Option<&str>, limit: usize) -> Result<Vec<Value>> {
    let mut runs = Vec::<Value>::new();
    while runs.len() < limit {
        let (before, left) =
            (runs.last().map(|run| run["seq"].to_string()), (limit - runs.len()).to_string());
        let pairs =
            [("workflow", workflow), ("state", state), ("before", before.as_deref()), ("limit", Some(&left))];
        let page = client::json(admin, Method::GET, &format!("/workflows/runs{}", query(&pairs)))?;
        match serde_json::from_str::<Vec<Value>>(&page)? {
            page if page.is_empty() => break,
            page => runs.extend(page),
        }
    }
    Ok(runs)
}

//! `/workflows`.

use http::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::request::not_found;
use crate::error::{Code, Result};
use crate::listen::inspection::suggest_recipients;
use crate::listen::{Node, api, query_parameter};
use crate::transport::{Body, Head, json_response};
use crate::workflow::{RunFilter, RunName, RunSummary};

pub const PATH: &str = "/workflows";

/// `rest` is what follows `PATH`.
pub async fn handle(node: &Node, head: &Head, rest: &str) -> Result<Response<Body>> {
    let (workflows, workflow) = (node.workflows()?, query_parameter(head, "workflow")?);
    match (&head.method, &rest.split('/').collect::<Vec<_>>()[..]) {
        (&Method::GET, [""]) => {
            let all = workflows.totals().into_iter();
            let all = all
                .map(|(name, runs)| json!({"name": name, "running": runs.unfinished, "failed": runs.dead}));
            Ok(json_response(StatusCode::OK, &all.collect::<Vec<_>>()))
        }
        (&Method::GET, ["", "runs"]) => {
            let filter = RunFilter {
                workflow,
                states: query_parameter(head, "state")?.unwrap_or_default(),
                before: query_parameter(head, "before")?.unwrap_or(i64::MAX),
                limit: query_parameter(head, "limit")?.unwrap_or(100),
            };
            let mut runs = workflows.list(filter).await?;
            suggest_recipients(node, runs.iter_mut().flat_map(RunSummary::unknown_recipient).collect()).await;
            Ok(json_response(StatusCode::OK, &runs))
        }
        (&Method::GET | &Method::DELETE, ["", "runs", id]) => run_response(node, head, workflow, id).await,
        (&Method::POST, ["", "runs", id, "retry"]) => {
            let name = RunName { id: percent_decode_str(id).decode_utf8_lossy().into_owned(), workflow };
            workflows.retry(&name, query_parameter(head, "skip")?.unwrap_or(false)).await?;
            run_response(node, head, name.workflow, id).await
        }
        _ => Err(not_found(head)),
    }
}

async fn run_response(
    node: &Node,
    head: &Head,
    workflow: Option<String>,
    id: &str,
) -> Result<Response<Body>> {
    let run = api::run_status(node, head, workflow, id).await?;
    // On a blocking thread, as redacting large payloads would stall calls.
    let response = tokio::task::spawn_blocking(|| json_response(StatusCode::OK, &run.without_secrets()));
    response.await.map_err(|error| Code::Overloaded.because(format!("the run cannot be shown: {error}")))
}

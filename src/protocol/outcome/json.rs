//! Detects failures in a JSON body or an event stream: a JSON-RPC error, an MCP tool's error, or a task that did
//! not complete.

use http::StatusCode;

use super::failure::{ReplyFailure, TaskEnd};
use crate::protocol::wire::json_scan::{self, BodyScanner};

/// The levels are a batch, a response, its result, the task, and the task's status.
const DEPTH: usize = 5;

pub struct JsonFailureScanner {
    scanner: BodyScanner,
    findings: Findings,
}

#[derive(Default)]
struct Findings {
    /// Whether the agent speaks A2A. Its REST responses have no `jsonrpc` member to recognize them by.
    is_a2a: bool,
    reads_tasks: bool,
    /// Whether the stream is a skill's progress, whose result has an HTTP status.
    is_progress: bool,
    /// The number of JSON-RPC messages. `calls` counts those that are not responses.
    messages: usize,
    calls: usize,
    failure: Option<ReplyFailure>,
    /// The failure that a task's latest state amounts to, if the body ends there.
    unfinished: Option<ReplyFailure>,
    /// Whether A2A's message or task has been seen, which its REST binding sends bare.
    has_a2a_reply: bool,
    /// Whether an MCP result says that it is a task. `mcp_end` is its status.
    is_mcp_task: bool,
    mcp_end: Option<TaskEnd>,
}

impl JsonFailureScanner {
    pub fn new(is_stream: bool, is_a2a: bool, reads_tasks: bool) -> Self {
        let json = json_scan::JsonScanner::with_literals(DEPTH);
        let scanner = if is_stream {
            BodyScanner::Events(json_scan::EventScanner::new(json))
        } else {
            BodyScanner::Json(json)
        };
        Self { scanner, findings: Findings { is_a2a, reads_tasks, ..Findings::default() } }
    }

    pub fn for_progress() -> Self {
        Self {
            findings: Findings { is_progress: true, ..Findings::default() },
            ..Self::new(true, false, false)
        }
    }

    /// Reads the next chunk, and returns the failure found so far.
    pub fn read(&mut self, data: &[u8]) -> Option<ReplyFailure> {
        let findings = &mut self.findings;
        self.scanner.feed(data, &mut |keys: &[String], text: &str| findings.record_value(keys, text));
        let of_mcp_task = findings.mcp_end.filter(|_| findings.is_mcp_task).map(ReplyFailure::Task);
        match findings.failure.or(of_mcp_task)? {
            failure @ ReplyFailure::Task(_) if findings.is_a2a => Some(failure),
            failure @ ReplyFailure::Status(_) => Some(failure),
            _ if findings.messages == 0 => None,
            // With several responses, one error's code does not describe them all.
            ReplyFailure::JsonRpc(_) if findings.responses() > 1 => Some(ReplyFailure::JsonRpc(None)),
            failure => Some(failure),
        }
    }

    /// Whether the caller has had its whole answer, so that it may close the stream.
    pub fn has_result(&self) -> bool {
        let findings = &self.findings;
        (findings.responses() > 0 || findings.has_a2a_reply)
            && findings.unfinished != Some(ReplyFailure::Unanswered)
            && self.scanner.is_between_values()
    }

    /// For a body that has ended without a failure: why the work is still not done, if it is not.
    pub fn unfinished(&self, was_asked_in_rpc: bool) -> Option<ReplyFailure> {
        let (findings, is_stream) = (&self.findings, matches!(self.scanner, BodyScanner::Events(_)));
        let lacks_response = was_asked_in_rpc && findings.responses() == 0;
        let failure = findings.unfinished.filter(|_| findings.is_a2a || findings.messages > 0);
        // A running task in a single, non-streamed response is no failure: the caller asked not to wait for it.
        failure
            .or(lacks_response.then_some(ReplyFailure::Unanswered))
            .filter(|&failure| is_stream || failure != ReplyFailure::Unanswered)
    }
}

impl Findings {
    fn responses(&self) -> usize {
        self.messages.saturating_sub(self.calls)
    }

    fn record_value(&mut self, keys: &[String], text: &str) {
        let mut path = [""; DEPTH];
        path.iter_mut().zip(keys).for_each(|(slot, key)| *slot = key);
        let path = &path[..keys.len().min(DEPTH)];
        // The members of a batch are in an array, which counts as an empty key.
        let path = path.strip_prefix(&[""]).unwrap_or(path);
        match path {
            ["status"] if self.is_progress => {
                self.failure =
                    text.parse().ok().filter(|status| *status != StatusCode::OK).map(ReplyFailure::Status)
            }
            ["jsonrpc"] => self.messages += 1,
            ["method"] => self.calls += 1,
            ["error", "code"] => self.failure = Some(ReplyFailure::JsonRpc(text.parse().ok())),
            ["error", "message"] => _ = self.failure.get_or_insert(ReplyFailure::JsonRpc(None)),
            ["result", "isError"] if text == "true" => self.failure = Some(ReplyFailure::Tool),
            _ if !self.reads_tasks => {}
            ["result", "resultType"] if text == "input_required" => {
                self.unfinished = Some(ReplyFailure::NeedsInput)
            }
            ["result", "resultType"] => self.is_mcp_task = text == "task",
            ["result", "status"] => self.mcp_end = task_end(text),
            // In A2A 0.3 over JSON-RPC, the result is the task or its update. Other versions and bindings wrap it.
            ["result", "status", "state"]
            | ["result", "task" | "statusUpdate" | "status_update", "status", "state"]
            | ["task" | "statusUpdate" | "status_update", "status", "state"] => {
                self.failure = task_end(text).map(ReplyFailure::Task).or(self.failure);
                (self.unfinished, self.has_a2a_reply) = (unfinished(text), true);
            }
            ["message", _] => self.has_a2a_reply |= self.is_a2a,
            _ => {}
        }
    }
}

fn unfinished(state: &str) -> Option<ReplyFailure> {
    match state {
        "TASK_STATE_SUBMITTED" | "submitted" | "1" | "TASK_STATE_WORKING" | "working" | "2" => {
            Some(ReplyFailure::Unanswered)
        }
        "TASK_STATE_INPUT_REQUIRED"
        | "input-required"
        | "6"
        | "TASK_STATE_AUTH_REQUIRED"
        | "auth-required"
        | "8" => Some(ReplyFailure::NeedsInput),
        _ => None,
    }
}

/// Protobuf's JSON may also give a state by its number.
fn task_end(state: &str) -> Option<TaskEnd> {
    match state {
        "TASK_STATE_FAILED" | "failed" | "4" => Some(TaskEnd::Failed),
        "TASK_STATE_CANCELED" | "TASK_STATE_CANCELLED" | "canceled" | "cancelled" | "5" => {
            Some(TaskEnd::Canceled)
        }
        "TASK_STATE_REJECTED" | "rejected" | "7" => Some(TaskEnd::Rejected),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const REPLIES: [(&str, Option<ReplyFailure>); 10] = [
        (
            r#"{"error": {"message": "m", "code": -32603}, "jsonrpc": "2.0"}"#,
            Some(ReplyFailure::JsonRpc(Some(-32603))),
        ),
        (
            r#"[{"jsonrpc": "2.0", "result": 1}, {"error": {"message": "m"}}]"#,
            Some(ReplyFailure::JsonRpc(None)),
        ),
        (
            r#"{"jsonrpc": "2.0", "result": {"content": [{"text": "\""}], "isError": true}}"#,
            Some(ReplyFailure::Tool),
        ),
        (
            r#"{"jsonrpc": "2.0", "result": {"status": {"state": "failed"}}}"#,
            Some(ReplyFailure::Task(TaskEnd::Failed)),
        ),
        (
            r#"{"jsonrpc": "2.0", "result": {"task": {"status": {"state": "TASK_STATE_REJECTED"}}}}"#,
            Some(ReplyFailure::Task(TaskEnd::Rejected)),
        ),
        (r#"{"jsonrpc": "2.0", "result": {"isError": false}, "error": null}"#, None),
        (
            r#"{"jsonrpc": "2.0", "result": {"structuredContent": {"isError": true, "error": {"code": 1}}}}"#,
            None,
        ),
        (r#"{"jsonrpc": "2.0", "result": {"tasks": [{"status": {"state": "failed"}}]}}"#, None),
        (r#"{"jsonrpc": "2.0", "method": "log", "params": {"error": {"code": 1}}}"#, None),
        (r#"{"error": {"code": 1}}"#, None),
    ];

    const PROGRESS: &str =
        r#"{"jsonrpc": "2.0", "params": {"progress": 1}, "method": "notifications/progress"}"#;
    const WORKING: &str =
        r#"{"jsonrpc": "2.0", "result": {"task": {"status": {"state": "TASK_STATE_WORKING"}}}}"#;
    /// Whether the agent speaks A2A, an event that is not the result, and one that is.
    const STREAMS: [(bool, &str, &str); 5] = [
        (false, PROGRESS, r#"{"jsonrpc": "2.0", "id": 1, "result": {"content": [{"text": "}"}]}}"#),
        (true, WORKING, r#"{"jsonrpc": "2.0", "result": {"status": {"state": "completed"}, "final": true}}"#),
        (true, WORKING, r#"{"jsonrpc": "2.0", "result": {"status": {"state": "input-required"}}}"#),
        (true, r#"{"task": {"status": {"state": 2}}}"#, r#"{"statusUpdate": {"status": {"state": 3}}}"#),
        (true, "{}", r#"{"message": {"messageId": "m", "parts": []}}"#),
    ];

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_stream_has_its_result_from_that_events_last_byte(case in 0..STREAMS.len(), piece in 1usize..40) {
            let (is_a2a, earlier, result) = STREAMS[case];
            let body = format!("data: {earlier}\n\ndata: {result}");
            let mut scanner = JsonFailureScanner::new(true, is_a2a, true);
            for piece in body.as_bytes().chunks(piece) {
                prop_assert!(!scanner.has_result());
                scanner.read(piece);
            }
            prop_assert!(scanner.has_result());
        }

        #[test]
        fn a_reply_in_any_pieces_gives_its_failure(case in 0..REPLIES.len(), is_stream: bool, piece in 1usize..40) {
            let (json, failure) = REPLIES[case];
            let body = if is_stream { format!("data: {{}}\n\nevent: message\r\ndata: {json}\r\n\r\n") } else { json.into() };
            let mut scanner = JsonFailureScanner::new(is_stream, false, true);
            let failures: Vec<_> = body.as_bytes().chunks(piece).map(|piece| scanner.read(piece)).collect();
            prop_assert_eq!(failures.last(), Some(&failure));
        }
    }
}

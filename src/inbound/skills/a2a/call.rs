//! Sends a message to an A2A agent, and follows its task until it ends or asks for input.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::Value;
use tokio::sync::oneshot;

use super::A2aAgent;
use super::conversations::Conversation;
use super::interface::{Outgoing, Request};
use super::task::{State, Task, Update};
use crate::envelope::json::{RawObject, without_bom};
use crate::envelope::{Envelope, names};
use crate::error::{Code, Delivered, Result};
use crate::inbound::rpc::{self, Answer, BACKGROUND_TIMEOUT, RpcMessage};
use crate::inbound::skills::convert::SkillCall;
use crate::inbound::skills::reply::Reply;
use crate::panics;
use crate::protocol::progress::Progress;
use crate::protocol::{EventReader, a2a};
use crate::telemetry::debug_call;
use crate::transport::Head;

/// The pause between two `GetTask` requests grows from the first to the last.
const FIRST_POLL: Duration = Duration::from_millis(10);
const LAST_POLL: Duration = Duration::from_secs(1);
/// How many of them may fail in a row before the task counts as lost.
const MAX_FAILED_POLLS: u32 = 3;

/// The work is a task of its own, which outlives a cancelled call long enough to cancel the agent's task.
pub async fn run(agent: Arc<A2aAgent>, call: SkillCall) -> Result<Reply> {
    if is_cancellation(&call.envelope) {
        return Follower::new(agent, call).await?.cancel_waiting().await;
    }
    let (sender, outcome) = oneshot::channel();
    tokio::spawn(panics::contained(Follower::new(agent, call).await?.run(sender)));
    outcome.await.unwrap_or_else(|_| Err(rpc::unanswered()))
}

pub fn is_cancellation(envelope: &Envelope) -> bool {
    envelope.task_mode().is_some_and(|mode| mode == names::TASK_CANCEL)
}

struct Follower {
    agent: Arc<A2aAgent>,
    call: SkillCall,
    /// As it was before this message.
    conversation: Conversation,
    task: Task,
    /// What was last reported as progress.
    reported: Option<Progress>,
}

/// How the agent took the message.
enum Start {
    Refused(Answer),
    Accepted(Update, Box<EventReader>),
}

impl Follower {
    async fn new(agent: Arc<A2aAgent>, call: SkillCall) -> Result<Self> {
        let named_task = Outgoing::new(&call.skill, &call.payload, &call.envelope).named_task;
        let conversation = call.state.conversations.find(&call.envelope, named_task.as_deref()).await?;
        let mut task = Task::new(agent.interface.form, call.max_reply);
        (task.id, task.context_id) = (conversation.task_id.clone(), conversation.context_id.clone());
        Ok(Self { agent, call, conversation, task, reported: None })
    }

    async fn run(mut self, mut outcome: oneshot::Sender<Result<Reply>>) {
        let is_continued = self.conversation.task_id.is_some();
        // Only the agent's first answer has the id with which a new task can be cancelled.
        let grace = if is_continued { Duration::ZERO } else { BACKGROUND_TIMEOUT };
        let start = tokio::select! {
            start = self.start() => start,
            () = async { outcome.closed().await; tokio::time::sleep(grace).await } => return self.cancel().await,
        };
        let reply = match start {
            Ok(Start::Accepted(update, reader)) => tokio::select! {
                biased;
                reply = self.follow(update, *reader) => reply,
                () = outcome.closed() => return self.cancel().await,
            },
            Ok(Start::Refused(answer)) => self.refused(answer).await,
            Err(error) => Err(error),
        };
        // Another attempt would start a second task beside this one.
        let is_lost = reply.is_err() && !is_continued;
        let _ = outcome.send(reply);
        if is_lost {
            self.cancel().await;
        }
    }

    async fn start(&mut self) -> Result<Start> {
        let is_repeat = self.conversation.message_id == self.call.envelope.message_id.decode();
        let answered = match &self.task.id {
            // The task has had this message, which must not be taken for the answer to its own question.
            Some(id) if is_repeat => self.follow_up(self.agent.interface.get_task(id)).await?,
            _ => self.send_message().await?,
        };
        Ok(match answered {
            (Answer::Result(json), Some(reader)) => Start::Accepted(self.task.apply(&json)?, reader.into()),
            (answer, _) => Start::Refused(answer),
        })
    }

    async fn send_message(&self) -> Result<(Answer, Option<EventReader>)> {
        let mut message = Outgoing::new(&self.call.skill, &self.call.payload, &self.call.envelope);
        (message.context_id, message.task_id) = (self.task.context_id.as_deref(), self.task.id.as_deref());
        let request = self.agent.interface.send(&message, self.agent.can_stream)?;
        self.ask(request, self.call.headers(), self.agent.can_stream).await
    }

    async fn refused(&self, answer: Answer) -> Result<Reply> {
        // The task may have ended or been forgotten, and must not keep the session from starting another.
        if !matches!(answer.status().as_u16(), 401 | 403 | 408 | 429 | 502..) && self.task.id.is_some() {
            self.remember(None).await;
        }
        Reply::refused(answer)
    }

    async fn follow(&mut self, first: Update, mut reader: EventReader) -> Result<Reply> {
        // The stream of a task that is continued may start with the task as it was, with its last question.
        let is_stale = self.conversation.task_id.is_some()
            && first == Update::Snapshot
            && reader.is_stream()
            && self.task.state.is_interrupted();
        if is_stale {
            self.task.state = State::Working;
        } else {
            self.report().await;
        }
        while self.task.state == State::Working {
            match self.next_answer(&mut reader).await {
                Ok(Some(Answer::Result(json))) => drop(self.task.apply(&json)?),
                Ok(Some(answer)) => return Ok(self.end(Reply::refused(answer)?.after_start()).await),
                Err(error) if !rpc::is_broken_stream(&error) => return Err(error),
                Ok(None) | Err(_) => self.poll().await?,
            }
            self.report().await;
        }
        reader.finish();
        Ok(self.end(self.task.reply()).await)
    }

    /// Asks for the task until it is no longer working.
    async fn poll(&mut self) -> Result<()> {
        let (id, mut pause, mut failures) =
            (self.task.id.clone().ok_or_else(rpc::unanswered)?, FIRST_POLL, 0);
        while self.task.state == State::Working {
            tokio::time::sleep(pause).await;
            pause = pause.mul_f32(1.5).min(LAST_POLL);
            let error = match self.follow_up(self.agent.interface.get_task(&id)).await {
                Ok((Answer::Result(json), _)) => {
                    self.task.apply(&json)?;
                    self.report().await;
                    failures = 0;
                    continue;
                }
                // The agent is busy, perhaps with this very task. The call's time limit ends the wait.
                Ok((answer, _)) if matches!(answer.status().as_u16(), 408 | 429 | 503) => {
                    pause = LAST_POLL;
                    continue;
                }
                Ok((answer, _)) => rpc::unreadable(format_args!("`GetTask` was answered with {answer}")),
                Err(error) => error,
            };
            (failures, pause) = (failures + 1, pause.max(LAST_POLL / 4));
            if failures == MAX_FAILED_POLLS {
                return Err(error.about("the agent's task cannot be followed").delivered(Delivered::Maybe));
            }
        }
        Ok(())
    }

    async fn report(&mut self) {
        if self.call.reporter.is_wanted() && self.task.state == State::Working {
            let progress = Progress { message: self.task.status_text(), ..Progress::default() };
            if self.reported.replace(progress.clone()).as_ref() != Some(&progress) {
                self.call.reporter.report(progress).await;
            }
        }
    }

    async fn end(&self, reply: Reply) -> Reply {
        debug_call!(self.call.envelope.message_id, state = self.task.state.as_str(), "the task has stopped");
        self.remember(self.task.id.clone().filter(|_| self.task.state.is_interrupted())).await;
        reply
    }

    async fn remember(&self, task_id: Option<String>) {
        let message_id = self.call.envelope.message_id.decode().into_owned();
        if let Some(context) = &self.task.context_id {
            self.call.state.owners.record_context(&self.call.envelope, context);
        }
        let after = Conversation { context_id: self.task.context_id.clone(), task_id, message_id };
        self.call.state.conversations.update(&self.call.envelope, &self.conversation, after).await;
    }

    async fn cancel(&self) {
        if let Some(id) = self.task.id.as_ref().filter(|_| self.task.state == State::Working) {
            debug_call!(self.call.envelope.message_id, "cancelling the agent's task");
            self.remember(None).await;
            let cancelling = self.follow_up(self.agent.interface.cancel_task(id));
            let _ = tokio::time::timeout(BACKGROUND_TIMEOUT, cancelling).await;
        }
    }

    /// Cancels the task that waits for this sender's input. Unlike in `cancel`, a failure is retried.
    async fn cancel_waiting(mut self) -> Result<Reply> {
        let none = || Code::InvalidRequest.because("no task waits for this sender's input");
        let request = self.agent.interface.cancel_task(self.task.id.as_deref().ok_or_else(none)?);
        debug_call!(self.call.envelope.message_id, "cancelling the agent's task, which waits for input");
        match self.follow_up(request).await? {
            (Answer::Result(json), _) => {
                self.task.apply(&json)?;
                self.remember(None).await;
                Ok(self.task.reply().into_success())
            }
            (answer, _) => self.refused(answer).await,
        }
    }

    async fn follow_up(&self, request: Request) -> Result<(Answer, Option<EventReader>)> {
        self.ask(request, self.call.follow_up_headers(), false).await
    }

    /// The first answer to `request`, and the reader of any others.
    async fn ask(
        &self,
        request: Request,
        mut headers: HeaderMap,
        is_stream: bool,
    ) -> Result<(Answer, Option<EventReader>)> {
        const JSON: &str = "application/json";
        let Request { method, target, body } = request;
        headers.insert(a2a::VERSION, self.agent.interface.version());
        headers.insert(ACCEPT, HeaderValue::from_static(if is_stream { "text/event-stream" } else { JSON }));
        if !body.is_empty() {
            headers.extend([
                (CONTENT_TYPE, HeaderValue::from_static(JSON)),
                (CONTENT_LENGTH, body.len().into()),
            ]);
        }
        let target = Head::target(&target).map_err(|error| Code::AgentFailed.because(error))?;
        let head = Head { method, host: self.call.head.host.clone(), target, headers };
        let response = self.call.app.send(head, body.into()).await?;
        if !response.status().is_success() {
            return Ok((Answer::from_failure(response, &self.call.buffer).await?, None));
        }
        let mut reader = EventReader::new(response, &self.call.buffer);
        Ok((self.next_answer(&mut reader).await?.ok_or_else(rpc::unanswered)?, Some(reader)))
    }

    async fn next_answer(&self, reader: &mut EventReader) -> Result<Option<Answer>> {
        Ok(reader.next().await?.map(|event| match RpcMessage::parse(&event.data) {
            Some(message) => message.into_answer(StatusCode::OK, &event.data),
            None if self.agent.interface.is_rest || event.name == "error" => {
                rest_answer(&event.name, event.data)
            }
            None => Answer::not_rpc(StatusCode::OK, event.data),
        }))
    }
}

/// In a stream of the REST binding, an error is an event of that name, or an object with that member.
fn rest_answer(name: &str, json: Bytes) -> Answer {
    let json = json.slice_ref(without_bom(&json));
    let member = RawObject::parse(&json).ok().and_then(|object| object.get("error"));
    match member.map(|error| error.get().as_bytes()).or((name == "error").then_some(&json)) {
        Some(error) => Answer::Error {
            status: StatusCode::OK,
            error: serde_json::from_slice::<Value>(error).unwrap_or_default(),
        },
        None => Answer::Result(json),
    }
}

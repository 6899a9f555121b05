//! Remembers each session's context at the agent, and the tasks that wait for their sender's input.

use std::time::Duration;

use http::HeaderName;

use crate::envelope::{Envelope, HeaderText, names};
use crate::error::{Code, Result};
use crate::inbound::skills::owners::{Owner, OwnerTable};

const CAPACITY: usize = 10_000;
const MAX_IDLE: Duration = Duration::from_secs(24 * 3600);

/// Where a message goes.
#[derive(Clone, Default)]
pub struct Conversation {
    pub context_id: Option<String>,
    /// The task that waits for input.
    pub task_id: Option<String>,
}

pub struct Conversations {
    by_session: OwnerTable<Conversation>,
    by_task: OwnerTable<Conversation>,
}

impl Default for Conversations {
    fn default() -> Self {
        Self { by_session: OwnerTable::new(CAPACITY, MAX_IDLE), by_task: OwnerTable::new(CAPACITY, MAX_IDLE) }
    }
}

impl Conversations {
    /// That of the task which the message names, or else that of its session.
    pub fn find(&self, envelope: &Envelope, named_task: Option<&str>) -> Result<Conversation> {
        let waiting = |id: &str| self.by_task.get(&owner(envelope, &HeaderText::new(id)));
        let field = |name: HeaderName| {
            envelope.passthrough.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
        };
        let answered = field(names::A2A_TASK_ID).map(|id| HeaderText::from(id.clone()).decode().into_owned());
        let Some(id) = named_task.or(answered.as_deref()) else {
            let last = self.by_session.get(&owner(envelope, envelope.session())).unwrap_or_default();
            // A caller that has tasks of its own says which one it answers.
            let task_id = last.task_id.filter(|id| field(names::TASK).is_none() && waiting(id).is_some());
            return Ok(Conversation { task_id, ..last });
        };
        let cause = "`task_id` names no task that waits for this sender's input";
        waiting(id).ok_or_else(|| Code::InvalidPayload.because(cause).path("/task_id".into()))
    }

    /// Records how the message in `envelope` has left a conversation that was as `before`.
    pub fn update(&self, envelope: &Envelope, before: &Conversation, after: Conversation) {
        let of_task = |id: &String| owner(envelope, &HeaderText::new(id));
        before.task_id.iter().for_each(|id| self.by_task.remove(&of_task(id)));
        after.task_id.iter().for_each(|id| self.by_task.insert(&of_task(id), after.clone()));
        // A message without a session starts one, which its reply names.
        if after.task_id.is_some() || envelope.session_id.is_some() {
            self.by_session.insert(&owner(envelope, envelope.session()), after);
        }
    }
}

fn owner(envelope: &Envelope, key: &HeaderText) -> Owner {
    Owner { sender: envelope.sender.clone(), session: Some(key.header()), credential: None }
}

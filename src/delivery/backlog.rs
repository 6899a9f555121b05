//! Counts, lists and cancels the messages that wait in the outbox and the inbox, for an operator.
//!
//! No transaction reads more than a page of an index, however long the backlog is.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::outbox::waiting::{self as outbox, MAX_COUNT, Segment};
use super::waiting_message::{Cancellations, WaitState, WaitingMessage};
use super::{Delivery, MessageRef, inbox};
use crate::envelope::Agent;
use crate::error::{Code, Result, quoted};
use crate::store::{SqlResult, Tx};
use crate::telemetry::Side;

/// The most that one request lists, and one transaction cancels.
pub const MAX_PAGE: usize = 1000;
/// The most rows that the error for an ambiguous id names.
const MAX_CHOICES: usize = 10;

/// The messages that wait for one recipient, or that one sender has in the inbox.
pub struct PeerBacklog {
    pub side: Side,
    pub peer: String,
    /// Without the states that have none.
    pub states: Vec<(WaitState, i64)>,
    /// A count has stopped at its limit.
    pub is_capped: bool,
}

#[derive(Clone)]
pub struct BacklogFilter {
    /// A queue's name, or an agent with or without `agent://`. A name alone covers all its versions.
    pub peer: Option<String>,
    pub state: Option<WaitState>,
}

/// The last message of a page. The queues come in the order of their names, and then the inbox.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cursor {
    /// `None` in the inbox.
    queue: Option<String>,
    segment: usize,
    seq: i64,
}

pub struct BacklogPage {
    pub messages: Vec<WaitingMessage>,
    pub next: Option<Cursor>,
}

impl Delivery {
    pub async fn count_backlog(&self, filter: BacklogFilter) -> Result<Vec<PeerBacklog>> {
        let queues = self.queues_matching(&filter);
        let count = move |tx: &mut Tx| {
            let mut peers = Vec::new();
            for peer in queues {
                let mut states = outbox::count(tx, &peer, tx.totals(&peer).unfinished)?.to_vec();
                states.retain(|&(state, count)| count > 0 && filter.has_state(state));
                let is_capped = [WaitState::Published, WaitState::Accepted]
                    .iter()
                    .any(|&state| states.contains(&(state, MAX_COUNT)));
                if !states.is_empty() {
                    peers.push(PeerBacklog { side: Side::Outbound, peer, states, is_capped });
                }
            }
            let senders =
                filter.sender().map(|sender| inbox::waiting::count(tx, sender.as_deref())).transpose()?;
            peers.extend(senders.into_iter().flatten().map(|(peer, count)| PeerBacklog {
                side: Side::Inbound,
                peer,
                states: vec![(WaitState::Received, count)],
                is_capped: false,
            }));
            Ok(peers)
        };
        self.store().run(count).await
    }

    /// A message that changes its state between two pages may be on both, or on neither. Also returns for how long
    /// the page took the store's thread.
    pub async fn list_backlog(
        &self,
        filter: BacklogFilter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<(BacklogPage, Duration)> {
        let (queues, limit) = (self.queues_matching(&filter), limit.clamp(1, MAX_PAGE));
        let after = after.unwrap_or(Cursor { queue: Some(String::new()), ..Cursor::default() });
        let read = move |tx: &mut Tx| {
            let start = Instant::now();
            Ok((read_page(tx, &queues, &filter, &after, limit)?, start.elapsed()))
        };
        self.store().run(read).await
    }

    /// Cancels the one waiting row that `message` names. Also returns its `seq`.
    pub async fn cancel_waiting(&self, message: MessageRef) -> Result<(i64, Cancellations)> {
        let owner = self.outbox.clone();
        let cancel = move |tx: &mut Tx| {
            let id = quoted(&message.id);
            Ok(match &outbox::find(tx, &message)?[..] {
                [] => Err(Code::NotFound.because(format!("no message {id} waits in this sidecar's outbox"))),
                &[(seq, _)] => Ok((seq, owner.cancel_row(tx, message.id, seq)?)),
                several => {
                    let choices = several.iter().take(MAX_CHOICES);
                    let choices: Vec<_> = choices.map(|(seq, to)| format!("seq {seq} is to {to}")).collect();
                    Err(Code::InvalidRequest.because(format!(
                        "several waiting messages have the id {id}: {}; choose one with `--seq N`, or in the API \
                         with `?seq=N`",
                        choices.join(", ")
                    )))
                }
            })
        };
        self.store().run(cancel).await?
    }

    /// Cancels the outbox's messages that pass `filter`, but none that is submitted meanwhile.
    pub async fn cancel_backlog(&self, filter: &BacklogFilter) -> Result<Cancellations> {
        let last = self.store().run(|tx| outbox::last_row(tx)).await?;
        let mut total = Cancellations::default();
        // Until a pass finds nothing, as a message may move to a segment that the pass has left behind.
        loop {
            let before = total.cancelled + total.requested;
            for queue in self.queues_matching(filter) {
                // From the back, or cancelling a session's first message would let its next one be sent.
                for segment in Segment::all().into_iter().rev().filter(|one| filter.has_state(one.shown)) {
                    total += self.cancel_segment(&queue, segment, last).await?;
                }
            }
            // With one state, another pass would take messages that were in another when they were counted.
            if filter.state.is_some() || total.cancelled + total.requested == before {
                return Ok(total);
            }
        }
    }

    async fn cancel_segment(&self, queue: &str, segment: Segment, last: i64) -> Result<Cancellations> {
        let (mut total, mut next) = (Cancellations::default(), Some(0));
        while let Some(after) = next.filter(|&after| after < last) {
            let (owner, queue) = (self.outbox.clone(), queue.to_owned());
            let cancel_page = move |tx: &mut Tx| {
                let page = segment.read(tx, &queue, after, MAX_PAGE)?;
                let (mut done, next) = (Cancellations::default(), page.get(MAX_PAGE - 1).map(|row| row.seq));
                for row in page.into_iter().filter(|row| row.seq <= last && !row.cancelling) {
                    done += owner.cancel_row(tx, row.message_id, row.seq)?;
                }
                Ok((done, next))
            };
            let (done, end) = self.store().run(cancel_page).await?;
            total += done;
            next = end;
        }
        Ok(total)
    }

    fn queues_matching(&self, filter: &BacklogFilter) -> Vec<String> {
        let agent = filter.agent();
        let is_wanted = |queue: &String| {
            filter.peer.as_ref().is_none_or(|peer| peer == queue)
                || agent.as_ref().is_some_and(|agent| queue.parse().is_ok_and(|to| agent.covers(&to)))
        };
        let mut queues: Vec<_> =
            self.outbox.queue_totals().map(|(queue, _)| queue).filter(is_wanted).collect();
        queues.sort();
        queues
    }
}

fn read_page(
    tx: &Tx,
    queues: &[String],
    filter: &BacklogFilter,
    after: &Cursor,
    limit: usize,
) -> SqlResult<BacklogPage> {
    let mut messages = Vec::new();
    let full = |messages: Vec<WaitingMessage>, queue: Option<&String>, segment| {
        let next = messages.last().map(|last| Cursor { queue: queue.cloned(), segment, seq: last.seq });
        Ok(BacklogPage { messages, next })
    };
    if let Some(first) = &after.queue {
        let segments = Segment::all();
        for queue in queues.iter().filter(|&queue| queue >= first) {
            let (start, seq) = if queue == first { (after.segment, after.seq) } else { (0, 0) };
            let rest = segments.iter().enumerate().skip(start);
            for (index, segment) in rest.filter(|(_, segment)| filter.has_state(segment.shown)) {
                let seq = if index == start { seq } else { 0 };
                messages.extend(segment.read(tx, queue, seq, limit - messages.len())?);
                if messages.len() == limit {
                    return full(messages, Some(queue), index);
                }
            }
        }
    }
    if let Some(sender) = filter.sender() {
        let seq = if after.queue.is_none() { after.seq } else { 0 };
        messages.extend(inbox::waiting::read(tx, sender.as_deref(), seq, limit - messages.len())?);
    }
    if messages.len() == limit { full(messages, None, 0) } else { Ok(BacklogPage { messages, next: None }) }
}

impl BacklogFilter {
    fn has_state(&self, state: WaitState) -> bool {
        self.state.is_none_or(|wanted| wanted == state)
    }

    /// `None` if no message of the inbox passes. Otherwise the name that its sender must have, if any.
    fn sender(&self) -> Option<Option<String>> {
        let name = self.agent().map(|agent| agent.name().to_owned());
        (self.has_state(WaitState::Received) && self.peer.is_some() == name.is_some()).then_some(name)
    }

    fn agent(&self) -> Option<Agent> {
        let peer = self.peer.as_ref()?;
        peer.parse().or_else(|_| format!("agent://{peer}").parse()).ok()
    }
}

/// It needs no escaping in a URL.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.seq, self.segment)?;
        self.queue.iter().try_for_each(|queue| write!(f, ".{}", URL_SAFE_NO_PAD.encode(queue)))
    }
}

impl FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let mut parts = text.splitn(3, '.');
            let (seq, segment) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
            let queue = match parts.next() {
                Some(queue) => Some(String::from_utf8(URL_SAFE_NO_PAD.decode(queue).ok()?).ok()?),
                None => None,
            };
            Some(Self { queue, segment, seq })
        };
        parse().ok_or_else(|| format!("{} is not the `next` of a page", quoted(text)))
    }
}

#[cfg(test)]
mod tests {
    use super::Cursor;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_cursor_survives_being_written(queue: Option<String>, segment: usize, seq: i64) {
            let cursor = Cursor { queue, segment, seq };
            assert_eq!(cursor.to_string().parse(), Ok(cursor));
        }
    }
}

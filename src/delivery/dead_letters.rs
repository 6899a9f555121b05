//! Messages that were given up, kept until someone replays or drops them.

use std::sync::Arc;

use rusqlite::params;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Delivery;
use super::message::{Message, Outcome};
use super::outbox::{State, first_state};
use super::status::date;
use crate::config::Limits;
use crate::envelope::{document, names};
use crate::error::{Code, Result, quoted};
use crate::protocol::payloads;
use crate::store::{Sql, Totals, Tx};

/// The most that one request lists, and one transaction replays or drops.
pub const PAGE: usize = 1000;

#[derive(Serialize)]
pub struct DeadLetter {
    pub seq: i64,
    pub message_id: String,
    pub recipient: String,
    /// Where this copy was going: for an event, the subscriber.
    pub to: String,
    pub action: String,
    pub created: String,
    pub attempts: u32,
    pub replays: u32,
    pub error: Option<Value>,
    /// The message as a document. The caller's other headers are left out, as they may hold credentials.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Box<RawValue>>,
}

impl Delivery {
    /// A page of dead letters, from the one after `after`; or those with `id`, with their messages.
    pub async fn dead_letters(&self, id: Option<String>, after: i64) -> Result<Vec<DeadLetter>> {
        let wanted = id.clone();
        let letters = move |tx: &mut Tx| {
            seqs(tx, wanted.as_deref(), after)?
                .into_iter()
                .filter_map(|seq| read(tx, seq, wanted.is_some()).transpose())
                .collect()
        };
        let letters: Vec<_> = self.store.run(letters).await?;
        require(id.as_deref(), letters.len()).map(|_| letters)
    }

    /// Sends the dead letters with `id`, or all, again from the start. Gives how many.
    pub async fn replay(self: &Arc<Self>, id: Option<String>) -> Result<usize> {
        self.for_each_dead(id, |delivery, tx, seq| {
            let read = "SELECT lane, session, outcome FROM outbox WHERE seq = ?";
            let row = tx.row(read, [seq], |row| Ok((row.get::<_, String>(0)?, row.get::<_, Option<String>>(1)?, row.get(2)?)))?;
            let Some((lane, session, outcome)) = row else { return Ok(()) };
            let (state, freed) = (first_state(tx, session.as_deref())?, tx.blob_size(outcome)?);
            tx.delete_blob(outcome)?;
            tx.execute(
                "UPDATE outbox SET state = ?, created = ?, size = size - ?, outcome = NULL, round = round + 1, store = NULL,
                                   resent = 0, redelivered = 1, acked = 0, cancel = 0 WHERE seq = ?",
                params![state as u8, tx.now, freed, seq],
            )?;
            tx.book(&lane, Totals { bytes: -freed, unfinished: 1, dead: -1 });
            delivery.wake_after(tx, lane);
            Ok(())
        })
        .await
    }

    /// Discards the dead letters with `id`, or all. Gives how many.
    pub async fn discard(self: &Arc<Self>, id: Option<String>) -> Result<usize> {
        self.for_each_dead(id, |delivery, tx, seq| delivery.close(tx, seq, State::Cancelled, None)).await
    }

    async fn for_each_dead(
        self: &Arc<Self>,
        id: Option<String>,
        act: fn(&Arc<Self>, &mut Tx, i64) -> Sql<()>,
    ) -> Result<usize> {
        let (mut count, mut after) = (0, 0);
        loop {
            let (delivery, wanted) = (self.clone(), id.clone());
            let page = move |tx: &mut Tx| {
                let seqs = seqs(tx, wanted.as_deref(), after)?;
                seqs.iter().try_for_each(|&seq| act(&delivery, tx, seq)).map(|()| seqs)
            };
            let seqs = self.store.run(page).await?;
            count += seqs.len();
            match seqs.last() {
                Some(&last) if seqs.len() == PAGE => after = last,
                _ => return require(id.as_deref(), count),
            }
        }
    }
}

fn require(id: Option<&str>, count: usize) -> Result<usize> {
    match id {
        Some(id) if count == 0 => {
            Err(Code::NotFound.because(format!("there is no dead letter {}", quoted(id))))
        }
        _ => Ok(count),
    }
}

fn seqs(tx: &Tx, id: Option<&str>, after: i64) -> Sql<Vec<i64>> {
    let select = match id {
        Some(_) => "SELECT seq FROM outbox WHERE id = ?1 AND +state = 3 AND +seq > ?2 ORDER BY seq LIMIT ?3",
        None => {
            "SELECT seq FROM outbox INDEXED BY outbox_dead WHERE ?1 IS NULL AND state = 3 AND seq > ?2 ORDER BY seq LIMIT ?3"
        }
    };
    tx.rows(select, params![id, after, PAGE as i64], |row| row.get(0))
}

fn read(tx: &Tx, seq: i64, with_message: bool) -> Sql<Option<DeadLetter>> {
    let select =
        "SELECT id, recipient, lane, action, created_unix, round, outcome, message FROM outbox WHERE seq = ?";
    tx.row(select, [seq], |row| {
        let outcome = Outcome::read(tx.blob(row.get(6)?)?);
        Ok(DeadLetter {
            seq,
            message_id: row.get(0)?,
            recipient: row.get(1)?,
            to: row.get(2)?,
            action: row.get(3)?,
            created: date(row.get(4)?),
            attempts: outcome.attempts,
            replays: row.get(5)?,
            error: outcome.error().map(|error| error.members(None)),
            message: if with_message { as_document(tx.blob(row.get(7)?)?) } else { None },
        })
    })
}

fn as_document(stored: bytes::Bytes) -> Option<Box<RawValue>> {
    let mut call = Message::read(stored).and_then(|message| message.into_call(None, usize::MAX)).ok()?;
    let action = crate::envelope::Text::spelled(call.head.path_action());
    call.envelope.write_for_agent(&mut call.head.headers);
    call.head.headers.entry(names::ACTION).or_insert(action.into());
    let parts = document::Parts { body: call.body.whole()?.clone(), headers: call.head.headers };
    // What was packed is small enough for the usual limits.
    let parts = payloads::document::unpack(parts, &Limits::default()).ok()?;
    serde_json::from_slice(&document::write(&parts.headers, &parts.body)).ok()
}

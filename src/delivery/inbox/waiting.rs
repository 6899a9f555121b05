//! Reads the inbox's messages that have no outcome yet. There are at most `MAX_PENDING`.

use std::collections::BTreeMap;

use rusqlite::params;

use crate::delivery::time::{format_date, millis};
use crate::delivery::waiting_message::{WaitState, WaitingMessage};
use crate::envelope::unix_time;
use crate::store::{SqlResult, Tx};
use crate::telemetry::Side;

/// Up to `limit` messages, from the one after the row `after`. `sender` is an agent's name.
pub fn read(tx: &Tx, sender: Option<&str>, after: i64, limit: usize) -> SqlResult<Vec<WaitingMessage>> {
    let select =
        "SELECT seq, id, sender, recipient, action, created, attempts FROM inbox INDEXED BY inbox_to_forget
                  WHERE forget IS NULL AND seq > ?1 AND (?2 IS NULL OR sender = ?2) ORDER BY seq LIMIT ?3";
    let clock_offset = millis(unix_time()) - tx.now;
    tx.query_rows(select, params![after, sender, limit as i64], |row| {
        let attempts = row.get(6)?;
        Ok(WaitingMessage {
            side: Side::Inbound,
            peer: peer(&row.get::<_, String>(2)?),
            state: WaitState::Received,
            seq: row.get(0)?,
            message_id: row.get(1)?,
            recipient: row.get(3)?,
            action: row.get(4)?,
            created: format_date(row.get::<_, i64>(5)? + clock_offset),
            reason: match attempts {
                0 => "it is in this inbox until the agent answers",
                _ => "the agent has failed on it, and gets it again",
            },
            cancellable: false,
            cancelling: false,
            attempts: Some(attempts),
        })
    })
}

/// How many there are of each sender.
pub fn count(tx: &Tx, sender: Option<&str>) -> SqlResult<BTreeMap<String, i64>> {
    let mut counts = BTreeMap::new();
    let select = "SELECT sender FROM inbox INDEXED BY inbox_to_forget
                  WHERE forget IS NULL AND (?1 IS NULL OR sender = ?1)";
    tx.query_rows(select, [sender], |row| {
        *counts.entry(peer(&row.get::<_, String>(0)?)).or_default() += 1;
        Ok(())
    })?;
    Ok(counts)
}

fn peer(sender: &str) -> String {
    format!("agent://{sender}")
}

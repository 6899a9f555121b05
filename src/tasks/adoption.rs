//! Copies the tasks of a stopped replica's store into this one.

use super::table::{self, TaskRow};
use crate::store::{OrphanStore, SqlResult, Tx};

/// `shift` is how many milliseconds this store's clock is ahead of the orphan's. Of a task that both have, this store's
/// row stays, and the outbox merges their messages.
pub fn adopt_tasks(tx: &mut Tx, orphan: &OrphanStore, shift: i64) -> SqlResult<()> {
    orphan.for_each_row("SELECT * FROM tasks ORDER BY seq", |row| match TaskRow::from_row(row)? {
        Some(row) if table::find_any(tx, &row.id)?.is_none() => {
            let mut row = row.unsaved();
            row.idle_since = row.idle_since.map(|since| since + shift);
            row.save(tx)
        }
        _ => Ok(()),
    })
}

//! The states of the outbox's rows, and how statements name them.

use std::fmt;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};

/// The numbers are stored in the column `state`, and the partial indexes of the schema name some of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MessageState {
    /// Behind an earlier message of its session.
    Waiting = 0,
    /// Its queue may send it.
    Ready = 1,
    /// Its queue has sent it, or keeps it for an instance that is unreachable.
    InFlight = 2,
    /// A dead letter.
    Dead = 3,
    /// The agent has promised a later reply.
    Accepted = 4,
    Completed = 5,
    /// Cancelled, or failed without being kept as a dead letter.
    Cancelled = 6,
    /// A broker has it, so its queue has moved on, and unless it is a task, its session too. Its reply is due by the
    /// time in `forget`.
    Published = 7,
}

/// The SQL condition for `Waiting`, `Ready` and `InFlight`, spelled exactly as in the index `outbox_by_session`.
pub const UNFINISHED: &str = "state < 3";

impl MessageState {
    pub const ALL: [Self; 8] = [
        Self::Waiting,
        Self::Ready,
        Self::InFlight,
        Self::Dead,
        Self::Accepted,
        Self::Completed,
        Self::Cancelled,
        Self::Published,
    ];

    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Waiting | Self::Ready | Self::InFlight)
    }

    /// As a message's status shows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting | Self::Ready | Self::InFlight => "sending",
            Self::Dead => "dead",
            Self::Accepted => "accepted",
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Published => "delivered",
        }
    }
}

/// The stored number, for `sql!`.
impl fmt::Display for MessageState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (*self as u8).fmt(f)
    }
}

impl FromSql for MessageState {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let number = value.as_i64()?;
        Self::ALL.into_iter().find(|state| *state as i64 == number).ok_or(FromSqlError::OutOfRange(number))
    }
}

/// A `&'static str` in which `{Ready}`, `{Dead}` and so on are the states' numbers, and `{UNFINISHED}` is that
/// condition. It is formatted once.
///
/// The states are not bound as parameters, since SQLite uses a partial index only for a statement that has the
/// same literal as the index.
macro_rules! sql {
    ($text:literal) => {{
        #[allow(unused_imports)]
        use $crate::delivery::outbox::state::{MessageState::*, UNFINISHED};
        static SQL: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| format!($text));
        SQL.as_str()
    }};
}
pub(super) use sql;

//! Checks on the SQL statements in the source of `delivery`, `workflow` and `tasks`.

use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::outbox::state::{MessageState, UNFINISHED};

/// The steps of a query plan that reach their rows without reading others.
const NARROW: [&str; 19] = [
    "(rowid=?)",
    // One page at a time.
    "(rowid>?)",
    "delivered USING PRIMARY KEY (account=?",
    "_by_id (id=?",
    "outbox_by_session (session=?)",
    "outbox_published_tasks (session=?)",
    // Once for each broker at the start, and only up to the first published message.
    "SCAN outbox USING COVERING INDEX outbox_awaiting_reply",
    "outbox_in_order (state=? AND lane=? AND priority",
    "outbox_awaiting_reply (lane=? AND state=?",
    "outbox_dead (seq>?)",
    "_to_forget (forget",
    // Recovery reads all messages that were in flight, which the queues' windows bound.
    "outbox_in_order (state=?)",
    "(subquery-",
    "_definitions_1 (digest=?)",
    "runs_by_state (workflow=? AND state=?",
    "runs_due (due",
    "tasks_idle (idle_since",
    // A filtered list, and its count, read this index for all tasks of one owner at one agent.
    "COVERING INDEX tasks_by_update (scope=? AND updated_unix",
    "run_values_by_slot (run=?",
];

/// Each statement in a folder of `src`, at any depth, with its file.
fn statements(folder: impl AsRef<Path>) -> Vec<(PathBuf, String)> {
    let is_sql = |text: &&str| {
        text.split_once(' ').is_some_and(|(verb, _)| ["SELECT", "INSERT", "UPDATE", "DELETE"].contains(&verb))
    };
    let mut found = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(folder).read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(statements(path));
        } else if !path.ends_with("tests.rs") {
            let source = std::fs::read_to_string(&path).unwrap();
            let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
            found.extend(code.split('"').filter(is_sql).map(|sql| (path.clone(), sql.to_owned())));
        }
    }
    found
}

/// Does what `sql!` does.
fn expand_states(sql: &str) -> String {
    let expand =
        |sql: String, state: MessageState| sql.replace(&format!("{{{state:?}}}"), &state.to_string());
    MessageState::ALL.into_iter().fold(sql.replace("{UNFINISHED}", UNFINISHED), expand)
}

/// So no statement gets slower as a backlog or a session grows.
#[test]
fn every_query_plan_uses_a_narrow_index() {
    let store = Connection::open_in_memory().unwrap();
    store.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).unwrap();
    store
        .execute_batch(concat!(include_str!("../store/schema.sql"), include_str!("../store/additions.sql")))
        .unwrap();
    let mut statements = [statements("delivery"), statements("workflow"), statements("tasks")].concat();
    // To adopt a store is to read all of it.
    statements.retain(|(file, sql)| !file.ends_with("adoption.rs") && !sql.contains("{COLUMNS}"));
    assert!(statements.len() > 30);
    let mut slow = Vec::new();
    for (_, sql) in statements {
        let mut plan = store.prepare(&format!("EXPLAIN QUERY PLAN {}", expand_states(&sql))).unwrap();
        for step in plan.raw_query().mapped(|row| row.get::<_, String>(3)).map(Result::unwrap) {
            let reads = step.starts_with("SCAN") || step.starts_with("SEARCH");
            let sorts_many = step.contains("TEMP B-TREE") && !sql.contains("WHERE id = ?");
            if sorts_many || reads && !NARROW.iter().any(|way| step.contains(way)) {
                slow.push(format!("{step}: {sql}"));
            }
        }
    }
    assert!(slow.is_empty(), "{slow:#?}");
}

#[test]
fn the_outbox_and_the_inbox_are_queried_only_in_their_own_folders() {
    for (file, sql) in [statements("delivery"), statements("workflow"), statements("tasks")].concat() {
        for table in sql.split_whitespace().filter(|word| ["outbox", "inbox"].contains(word)) {
            assert!(file.parent().unwrap().ends_with(table), "{file:?}: {sql}");
        }
    }
}

#[test]
fn no_statement_names_a_state_by_its_number() {
    for (file, sql) in statements("delivery/outbox") {
        for after in sql.split("state ").skip(1) {
            let operand = after.trim_start_matches(|c| "=<>! (NOTIN".contains(c));
            assert!(!operand.starts_with(|c: char| c.is_ascii_digit()), "{file:?}: {sql}");
        }
    }
}

#[test]
fn the_condition_for_unfinished_rows_agrees_with_the_enum() {
    let store = Connection::open_in_memory().unwrap();
    let select = ["SELECT", UNFINISHED, "FROM (SELECT ? AS state)"].join(" ");
    for state in MessageState::ALL {
        assert_eq!(
            store.query_row(&select, [state as u8], |row| row.get::<_, bool>(0)),
            Ok(!state.is_finished())
        );
    }
}

//! Terminal output: escapes control characters, lays out tables, and adds colour if the output is a terminal.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde_json::Value;

use crate::telemetry::redact_text;

pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Whether a terminal would act on `c`, or reorder the text around it.
fn is_terminal_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// In JSON's own notation, so that JSON keeps its meaning.
fn escape(text: &str, kept: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            _ if !is_terminal_control(c) || kept.contains(&c) => escaped.push(c),
            '\n' => escaped.push_str("\\n"),
            _ => escaped.push_str(&format!("\\u{:04x}", c as u32)),
        }
    }
    escaped
}

/// Escapes what a terminal would act on in untrusted text. Line breaks and tabs are kept.
pub fn sanitize(text: &str) -> String {
    escape(&text.replace("\r\n", "\n").replace('\r', "\n"), &['\n', '\t'])
}

/// A value of the admin API as sanitized text on one line.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => escape(text, &[]),
        other => escape(&other.to_string(), &[]),
    }
}

/// The items of a JSON array.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// An error of the admin API: its code, its cause and the key that would change it.
pub fn cause(error: &Value) -> String {
    let key = error.get("key").map(|key| format!(" (see `{}`)", cell(key))).unwrap_or_default();
    let detail = error["detail"].as_str().map(redact_text);
    format!("{}: {}{key}", cell(&error["code"]), cell(&detail.into()))
}

/// What the agent answered, if `subject` has kept that.
pub fn reply(subject: &Value) -> Option<String> {
    let parts: Vec<_> = ["reply_status", "reply"].iter().filter_map(|&name| subject.get(name)).collect();
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_null()).map(cell).collect();
    (!parts.is_empty()).then(|| parts.join(" "))
}

pub fn duration(millis: &Value) -> String {
    match millis.as_f64() {
        None => "-".into(),
        Some(millis @ ..10.0) => format!("{millis:.1}ms"),
        Some(millis @ ..1000.0) => format!("{millis:.0}ms"),
        Some(millis) => format!("{:.1}s", millis / 1000.0),
    }
}

/// The column titles for `traffic_cells`.
pub const TRAFFIC_TITLES: [&str; 6] = ["CALLS", "RATE", "ERRORS", "P50", "P95", "P99"];
pub const LEGEND: &str = "CALLS counts from the start; RATE, ERRORS and P50 to P99 are of the last minute";

/// The total calls of a peer or an edge, and the figures of its last minute.
pub fn traffic_cells(subject: &Value) -> [String; 6] {
    let recent = &subject["recent"];
    let number = |name: &str| recent[name].as_f64().unwrap_or_default();
    let errors = match (number("errors"), number("calls")) {
        (_, 0.0) => "-".into(),
        (0.0, _) => "0".into(),
        (errors, calls) => paint(BAD, format!("{errors} ({:.0}%)", (100.0 * errors / calls).max(1.0))),
    };
    let rate = format!("{:.*}/s", if number("rate") < 10.0 { 2 } else { 0 }, number("rate"));
    let [p50, p95, p99] = ["p50_ms", "p95_ms", "p99_ms"].map(|name| duration(&recent[name]));
    [cell(&subject["total"]["calls"]), rate, errors, p50, p95, p99]
}

/// Rows in columns under `titles`. The last cell of a short row runs on over the columns that it lacks.
pub fn table(titles: &[&str], rows: Vec<Vec<String>>) -> String {
    let width =
        |cell: &String| anstream::adapter::strip_str(cell).map(|part| part.chars().count()).sum::<usize>();
    let head = Some(titles.iter().map(|title| paint(STRONG, title)).collect()).filter(|_| !titles.is_empty());
    let rows: Vec<Vec<_>> = head.into_iter().chain(rows).collect();
    let mut widths = Vec::new();
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate().rev().skip(1)) {
        widths.resize(widths.len().max(column + 1), 0);
        widths[column] = width(cell).max(widths[column]);
    }
    let line = |row: &Vec<String>| {
        let padding =
            |column: usize, cell| widths.get(column).map_or(0, |most| most.saturating_sub(width(cell)));
        let cells = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell}{}", " ".repeat(padding(column, cell))));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn print_error(style: Style, label: &str, error: &anyhow::Error) {
    let (label, cause) = (paint(style, format!("{label}:")), sanitize(&format!("{error:#}")));
    let _ = writeln!(anstream::stderr(), "{label} {cause}");
}

/// Prints a command's result, which may hold agents' text.
pub fn print(text: &str) -> Result<ExitCode> {
    write(&format!("{}\n", sanitize(text.trim_end())))
}

/// A closed pipe, as after `head`, is not an error.
pub fn write(text: &str) -> Result<ExitCode> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Prints a command's result, made of `cell`s and `paint`.
pub fn show(text: &str) -> Result<ExitCode> {
    emit(text).map(|_| ExitCode::SUCCESS)
}

/// Like `show`, but returns false if the pipe is closed.
pub fn emit(text: &str) -> Result<bool> {
    match writeln!(anstream::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn sanitized_json_means_the_same(text in r"[\x00-\xff\u{2020}-\u{2070}]{0,20}") {
            let shown = sanitize(&format!("{}\r", Value::from(text.clone())));
            prop_assert!(!shown.trim_end().contains(is_terminal_control));
            prop_assert_eq!(serde_json::from_str::<String>(&shown).unwrap(), text.clone());
            prop_assert!(!cell(&text.into()).contains(is_terminal_control));
        }
    }
}

//! Extracts short values near the top of a JSON body as it streams past, in constant memory.
//!
//! An id may come after megabytes of artifacts, and the response must not be buffered or delayed to find it.

use std::borrow::Cow;

use http::HeaderMap;

use super::sse::{self, TokenKind};
use crate::transport::headers::is_event_stream;

/// How many objects deep a value may be, by default.
const DEPTH: usize = 3;
/// The longest string that is reported, counting its quotes and escapes.
const MAX_STRING: usize = 1024;
const MAX_LONG_STRING: usize = 1 << 20;

/// Called with the keys that lead to a value, and the value's text. An array counts as an empty key.
pub trait OnValue: FnMut(&[String], &str) {}
impl<F: FnMut(&[String], &str)> OnValue for F {}

pub struct JsonScanner {
    /// The current key at each level that is read.
    keys: Vec<String>,
    /// Whether numbers, `true`, `false` and `null` are found too.
    finds_literals: bool,
    /// The key whose values may be long.
    long_key: Option<&'static str>,
    state: ScanState,
}

#[derive(Default)]
struct ScanState {
    depth: usize,
    /// The string or literal that is being read, or was read last.
    token: Vec<u8>,
    in_string: bool,
    in_literal: bool,
    is_escaped: bool,
    after_colon: bool,
}

impl Default for JsonScanner {
    fn default() -> Self {
        Self {
            keys: vec![String::new(); DEPTH],
            finds_literals: false,
            long_key: None,
            state: ScanState::default(),
        }
    }
}

impl JsonScanner {
    pub fn with_literals(depth: usize) -> Self {
        Self {
            keys: vec![String::new(); depth],
            finds_literals: true,
            long_key: None,
            state: ScanState::default(),
        }
    }

    pub fn with_long_values_of(self, key: &'static str) -> Self {
        Self { long_key: Some(key), ..self }
    }

    pub fn feed(&mut self, mut bytes: &[u8], on_value: &mut impl OnValue) {
        while let Some((&byte, rest)) = bytes.split_first() {
            bytes = match self.state.in_string {
                true => self.string_part(bytes, on_value),
                false => {
                    self.other_byte(byte, on_value);
                    rest
                }
            };
        }
    }

    /// Reads up to the next quote or escape, and returns the remaining bytes.
    fn string_part<'a>(&mut self, bytes: &'a [u8], on_value: &mut impl OnValue) -> &'a [u8] {
        let was_escaped = std::mem::take(&mut self.state.is_escaped);
        let special =
            if was_escaped { Some(0) } else { bytes.iter().position(|b| matches!(b, b'"' | b'\\')) };
        let (part, rest) = bytes.split_at(special.map_or(bytes.len(), |at| at + 1));
        self.extend_token(part);
        match part.last().filter(|_| !was_escaped) {
            Some(b'\\') => self.state.is_escaped = true,
            Some(b'"') => {
                self.state.in_string = false;
                if let Some((keys, text)) =
                    self.path().zip(self.state.after_colon.then(|| self.state.text()).flatten())
                {
                    on_value(keys, &text);
                }
            }
            _ => {}
        }
        rest
    }

    fn other_byte(&mut self, byte: u8, on_value: &mut impl OnValue) {
        if byte.is_ascii_alphanumeric() || b"+-.".contains(&byte) {
            if self.finds_literals && self.state.after_colon {
                if !std::mem::replace(&mut self.state.in_literal, true) {
                    self.state.token.clear();
                }
                self.extend_token(&[byte]);
            }
            return;
        }
        if std::mem::take(&mut self.state.in_literal)
            && let Some((keys, text)) = self.path().zip(str::from_utf8(&self.state.token).ok())
        {
            on_value(keys, text);
        }
        let state = &mut self.state;
        match byte {
            b'"' => {
                state.in_string = true;
                state.token.clear();
                return self.extend_token(&[byte]);
            }
            b'{' | b'[' => state.depth += 1,
            b'}' | b']' => state.depth = state.depth.saturating_sub(1),
            b':' | b',' => {}
            _ => return,
        }
        state.after_colon = byte == b':';
        if let Some(key) = state.depth.checked_sub(1).and_then(|level| self.keys.get_mut(level)) {
            key.clear();
            key.extend(state.after_colon.then(|| state.text()).flatten());
        }
    }

    fn path(&self) -> Option<&[String]> {
        self.keys.get(..self.state.depth)
    }

    fn extend_token(&mut self, bytes: &[u8]) {
        if self.state.depth <= self.keys.len() {
            let is_long = self
                .long_key
                .is_some_and(|long| self.path().and_then(<[_]>::last).is_some_and(|key| key == long));
            let room =
                if is_long { MAX_LONG_STRING } else { MAX_STRING }.saturating_sub(self.state.token.len());
            self.state.token.extend_from_slice(&bytes[..bytes.len().min(room)]);
        }
    }
}

impl ScanState {
    /// `None` for a string that was truncated, which lacks its closing quote.
    fn text(&self) -> Option<Cow<'_, str>> {
        match self.token.contains(&b'\\') {
            true => serde_json::from_slice(&self.token).ok().map(Cow::Owned),
            false => {
                str::from_utf8(self.token.strip_prefix(b"\"")?.strip_suffix(b"\"")?).ok().map(Cow::Borrowed)
            }
        }
    }
}

/// Scans a body that is either one JSON value or an event stream of them.
pub enum BodyScanner {
    Json(JsonScanner),
    Events(EventScanner),
}

impl BodyScanner {
    pub fn new(headers: &HeaderMap, json: JsonScanner) -> Self {
        if is_event_stream(headers) { Self::Events(EventScanner::new(json)) } else { Self::Json(json) }
    }

    pub fn feed(&mut self, bytes: &[u8], on_value: &mut impl OnValue) {
        match self {
            Self::Json(json) => json.feed(bytes, on_value),
            Self::Events(events) => events.feed(bytes, on_value),
        }
    }

    /// Whether every object and array that has begun has also ended.
    pub fn is_between_values(&self) -> bool {
        let (Self::Json(json) | Self::Events(EventScanner { json, .. })) = self;
        json.state.depth == 0
    }
}

/// Scans server-sent events whose data is JSON.
#[derive(Default)]
pub struct EventScanner {
    json: JsonScanner,
    parser: sse::Parser,
}

impl EventScanner {
    pub fn new(json: JsonScanner) -> Self {
        Self { json, parser: sse::Parser::default() }
    }

    pub fn feed(&mut self, mut bytes: &[u8], on_value: &mut impl OnValue) {
        while let Some(token) = self.parser.next_token(&mut bytes) {
            if let Some(data) = token.data() {
                self.json.feed(data, on_value);
            } else if token.kind == TokenKind::EventEnd {
                self.json.state = ScanState::default();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    type Strings = Vec<(Vec<String>, String)>;

    fn values() -> impl Strategy<Value = Value> {
        let text = r#"[a"\\:,{}\[\]é\n]{0,4}"#;
        let leaf = prop_oneof![text.prop_map(Value::from), any::<i8>().prop_map(Value::from)];
        leaf.prop_recursive(5, 40, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    fn members(value: &Value, path: &[String]) -> Strings {
        let under = |key: &str| [path, &[key.to_owned()]].concat();
        match value {
            _ if path.len() == DEPTH => Vec::new(),
            Value::Array(items) => items.iter().flat_map(|item| members(item, &under(""))).collect(),
            Value::Object(object) => object
                .iter()
                .flat_map(|(key, value)| match value {
                    Value::String(text) => vec![(under(key), text.clone())],
                    _ => members(value, &under(key)),
                })
                .collect(),
            _ => Vec::new(),
        }
    }

    #[test]
    fn a_long_string_is_passed_over() {
        let (json, mut found) = (format!(r#"{{"a": "{}", "b": "c"}}"#, "\\\"".repeat(9999)), Vec::new());
        JsonScanner::default()
            .feed(json.as_bytes(), &mut |_: &[String], text: &str| found.push(text.to_owned()));
        assert_eq!(found, ["c"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn events_in_any_pieces_give_what_a_parser_finds(value in values(), end in "\r\n|\n|\r", piece in 1usize..9) {
            let data: String = format!("{value:#}").lines().map(|line| format!("data: {line}{end}")).collect();
            let stream = format!(": \"{{{end}data: \"[{end}{end}id: {{{end}{data}{end}");
            let (mut events, mut found) = (EventScanner::default(), Strings::new());
            for piece in stream.as_bytes().chunks(piece) {
                events.feed(piece, &mut |keys: &[String], text: &str| found.push((keys.to_vec(), text.into())));
            }
            prop_assert_eq!(found, members(&value, &[]));
        }
    }
}

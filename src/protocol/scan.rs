//! Picks short strings near the top of JSON as it streams past, in constant memory.
//!
//! An id may come after megabytes of artifacts, and a response must be neither held nor delayed for it.

/// How many objects deep a string may be.
const DEPTH: usize = 3;
/// As spelled, with its quotes and escapes.
const MAX_STRING: usize = 1024;

/// Is given the keys that lead to a string, and the string. An array counts as an empty key.
pub trait Found: FnMut(&[String], &str) {}
impl<F: FnMut(&[String], &str)> Found for F {}

#[derive(Default)]
pub struct Json {
    keys: [String; DEPTH],
    depth: usize,
    /// The string that is being read, or was read last.
    spelled: Vec<u8>,
    in_string: bool,
    is_escaped: bool,
    after_colon: bool,
}

impl Json {
    pub fn feed(&mut self, bytes: &[u8], found: &mut impl Found) {
        for &byte in bytes {
            if self.in_string { self.string_byte(byte, found) } else { self.other_byte(byte) }
        }
    }

    fn string_byte(&mut self, byte: u8, found: &mut impl Found) {
        if self.depth <= DEPTH && self.spelled.len() < MAX_STRING {
            self.spelled.push(byte);
        }
        self.in_string = self.is_escaped || byte != b'"';
        self.is_escaped = !self.is_escaped && byte == b'\\';
        if !self.in_string
            && self.after_colon
            && let Some(keys) = self.keys.get(..self.depth)
            && let Some(text) = self.text()
        {
            found(keys, &text);
        }
    }

    fn other_byte(&mut self, byte: u8) {
        match byte {
            b'"' => {
                self.in_string = true;
                self.spelled.clear();
                return self.spelled.push(byte);
            }
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            b':' | b',' => {}
            _ => return,
        }
        self.after_colon = byte == b':';
        if (1..=DEPTH).contains(&self.depth) {
            let key = if self.after_colon { self.text() } else { None };
            self.keys[self.depth - 1] = key.unwrap_or_default();
        }
    }

    /// A string that was cut short lacks its closing quote, and so is none.
    fn text(&self) -> Option<String> {
        serde_json::from_slice(&self.spelled).ok()
    }
}

/// Server-sent events, each with JSON for its data.
#[derive(Default)]
pub struct Events {
    json: Json,
    column: usize,
    is_other_field: bool,
    after_cr: bool,
}

impl Events {
    pub fn feed(&mut self, bytes: &[u8], found: &mut impl Found) {
        const DATA: &[u8] = b"data:";
        for &byte in bytes {
            match (byte, std::mem::replace(&mut self.after_cr, byte == b'\r')) {
                (b'\n', true) => {}
                (b'\n' | b'\r', _) => {
                    if self.column == 0 {
                        self.json = Json::default();
                    }
                    (self.column, self.is_other_field) = (0, false);
                }
                _ if self.column < DATA.len() => {
                    self.is_other_field |= byte != DATA[self.column];
                    self.column += 1;
                }
                _ if self.is_other_field => {}
                _ => self.json.feed(&[byte], found),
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
        Json::default().feed(json.as_bytes(), &mut |_: &[String], text: &str| found.push(text.to_owned()));
        assert_eq!(found, ["c"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn events_in_any_pieces_give_what_a_parser_finds(value in values(), end in "\r\n|\n|\r", piece in 1usize..9) {
            let data: String = format!("{value:#}").lines().map(|line| format!("data: {line}{end}")).collect();
            let stream = format!(": \"{{{end}data: \"[{end}{end}id: {{{end}{data}{end}");
            let (mut events, mut found) = (Events::default(), Strings::new());
            for piece in stream.as_bytes().chunks(piece) {
                events.feed(piece, &mut |keys: &[String], text: &str| found.push((keys.to_vec(), text.into())));
            }
            prop_assert_eq!(found, members(&value, &[]));
        }
    }
}

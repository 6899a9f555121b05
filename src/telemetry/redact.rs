//! Hides credentials in what an operator is shown: payloads, errors and the config.

use serde_json::Value;
use serde_json::value::RawValue;

pub const HIDDEN: &str = "hidden";
/// How the name of a credential ends, in any letter case and with any `-` or `_`.
const ENDINGS: [&str; 14] = [
    "password",
    "passwd",
    "passphrase",
    "secret",
    "token",
    "jwt",
    "credential",
    "credentials",
    "authorization",
    "cookie",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
];

pub fn is_secret(name: &str) -> bool {
    let name = name.replace(['-', '_'], "").to_ascii_lowercase();
    ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Pydantic, and so FastAPI and MCP's Python servers, quote a refused value apart from its name: in JSON as the `input`
/// after a `loc`, and in text as the `input_value` under a line with the name.
#[derive(Default)]
struct RefusedField {
    is_in_path: bool,
    is_secret: bool,
}

impl RefusedField {
    /// Takes each word in turn, with the text `after` it. Returns whether it names the value of a refused credential.
    fn hides(&mut self, word: &str, after: &str) -> bool {
        let is_name = after.trim_start_matches(['\\', '"', '\'']).starts_with([':', '=']);
        let ends_line = after.starts_with("\n  ") || after.starts_with("\\n  ");
        match word {
            "input" | "input_value" if is_name => return std::mem::take(self).is_secret,
            _ if is_name => self.is_in_path = word == "loc",
            _ => self.is_secret |= (self.is_in_path || ends_line) && is_secret(word),
        }
        false
    }
}

/// A config's JSON without passwords, key hashes, and the user and query of any URL.
pub fn redact_config(value: &mut Value) {
    match value {
        Value::Object(members) => {
            for (name, member) in members {
                match member {
                    Value::String(_) | Value::Number(_) if is_secret(name) => *member = HIDDEN.into(),
                    Value::Object(keys) if name == "api_keys" => {
                        keys.values_mut().for_each(|key| *key = HIDDEN.into())
                    }
                    _ => redact_config(member),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(redact_config),
        Value::String(text) => {
            // Not by the grammar of URLs, as people leave a password's `/` or `?` unescaped.
            if let Some((scheme, rest)) = text.split_once("://") {
                let rest = rest.rsplit_once('@').map_or(rest.into(), |(_, host)| format!("{HIDDEN}@{host}"));
                let rest = rest.split_once('?').map_or(rest.clone(), |(path, _)| format!("{path}?{HIDDEN}"));
                *text = format!("{scheme}://{rest}");
            }
            *text = redact_text(text);
        }
        _ => {}
    }
}

/// Whether credentials can be found in `text`. They cannot in a multipart form, nor in a binary format that
/// happens to be valid UTF-8.
pub fn is_plain_text(text: &str) -> bool {
    let is_multipart = text.starts_with("--") && text.to_ascii_lowercase().contains("\ncontent-");
    !is_multipart && !text.contains(|c| c < '\t')
}

/// The `start` of a body as text, if credentials can be found in it.
pub(super) fn readable_start(start: &[u8]) -> Option<&str> {
    let text = match str::from_utf8(start) {
        // The cut may fall within a character.
        Err(error) if error.error_len().is_none() => str::from_utf8(&start[..error.valid_up_to()]).ok(),
        text => text.ok(),
    };
    text.filter(|text| is_plain_text(text))
}

/// The `start` of a body of `length` bytes, redacted. Whole JSON stays as it is, and all else becomes a string.
pub fn redact_body(start: &[u8], length: u64) -> Box<RawValue> {
    let is_whole = start.len() as u64 >= length;
    let shown = match (serde_json::from_slice(start), readable_start(start)) {
        (Ok(json), _) if is_whole => return redact_json(json),
        (_, Some(text)) => redact_text(text) + if is_whole { "" } else { "…" },
        (_, None) => format!("({length} bytes, not text)"),
    };
    serde_json::value::to_raw_value(&shown).unwrap_or_default()
}

/// Like `redact_text`, but JSON stays valid, and what is not hidden keeps its bytes. It does not recurse, as
/// a payload may nest to any depth.
pub fn redact_json(json: &RawValue) -> Box<RawValue> {
    let (mut shown, mut rest) = (String::with_capacity(json.get().len()), json.get());
    let mut refused = RefusedField::default();
    while let Some(start) = rest.find('"') {
        let (string, after) = rest[start..].split_at(string_length(&rest[start..], "\""));
        // An unpaired surrogate is valid JSON, but has no Rust string.
        let text = serde_json::from_str(string).unwrap_or_else(|_| string.trim_matches('"').to_owned());
        shown.push_str(&rest[..start]);
        match if is_plain_text(&text) { redact_text(&text) } else { HIDDEN.into() } {
            same if same == text => shown.push_str(string),
            other => shown.push_str(&Value::from(other).to_string()),
        }
        rest = after;
        let is_refused = refused.hides(&text, after);
        if let Some(value) = after.trim_start().strip_prefix(':').filter(|_| is_refused || is_secret(&text)) {
            let value = value.trim_start();
            shown.extend([":\"", HIDDEN, "\""]);
            rest = &value[value_length(value)..];
        }
    }
    RawValue::from_string(shown + rest).unwrap_or_default()
}

/// The length of the value that starts `json`, which is the rest of an object.
fn value_length(json: &str) -> usize {
    match json.as_bytes().first() {
        Some(b'"') => string_length(json, "\""),
        Some(b'{' | b'[') => nested_length(json),
        _ => json.find([',', '}']).unwrap_or(json.len()),
    }
}

/// `text` without the values that are named like credentials, bearer tokens, and the users and queries of URLs.
/// It is not parsed, as it may be JSON, a form, XML or events, one within another, and cut off anywhere.
pub fn redact_text(text: &str) -> String {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let (mut shown, mut rest) = (String::with_capacity(text.len()), text);
    let mut refused = RefusedField::default();
    while let Some(start) = rest.find(is_word) {
        if let Some(after) = rest[..start].ends_with('?').then(|| skip_query(&rest[start..])).flatten() {
            shown.extend([&rest[..start], HIDDEN]);
            rest = after;
            continue;
        }
        let (word, after) = split_while(&rest[start..], is_word);
        let is_closing_tag = rest[..start].ends_with("</");
        shown.extend([&rest[..start], word]);
        rest = after;
        let is_refused = refused.hides(word, after);
        if let Some((value, after)) = credential(word, is_refused, after).filter(|_| !is_closing_tag) {
            // As long as it is in quotes, JSON stays JSON.
            let quote = opening_quote(value).unwrap_or_default();
            let before = &rest[..rest.len() - value.len() - after.len()];
            shown.extend([before, quote, HIDDEN, quote]);
            rest = after;
        }
    }
    shown + rest
}

/// What follows the query that `text` starts with, if it starts with one.
fn skip_query(text: &str) -> Option<&str> {
    let is_in_url = |c: char| !c.is_whitespace() && !"\"<".contains(c);
    split_while(text, |c| is_in_url(c) && !"=?".contains(c)).1.strip_prefix('=')?;
    let (query, _) = split_while(text, is_in_url);
    // The backslashes belong to the quote that ends it.
    Some(&text[query.trim_end_matches('\\').len()..])
}

/// The credential that `word` announces in the `text` after it, and what follows that.
fn credential<'a>(word: &str, is_refused: bool, text: &'a str) -> Option<(&'a str, &'a str)> {
    if let Some(rest) = text.strip_prefix("://") {
        let (authority, _) = split_while(rest, |c| !c.is_whitespace() && !"/\"<".contains(c));
        return authority.rfind('@').map(|at| rest.split_at(at));
    }
    if word.eq_ignore_ascii_case("bearer") {
        let token =
            split_while(text.strip_prefix(' ')?, |c| c.is_ascii_alphanumeric() || "-._~+/=".contains(c));
        return Some(token).filter(|(token, _)| !token.is_empty());
    }
    if !is_refused && !is_secret(word) {
        return None;
    }
    let (name_quote, rest) = split_while(text, |c| "\\\"'".contains(c));
    let (separator, rest) = split_while(rest.trim_start(), |c| ":=>".contains(c));
    let rest = Some(rest.trim_start()).filter(|_| !separator.is_empty())?;
    let length = match opening_quote(rest) {
        Some(quote) => string_length(rest, quote),
        None if rest.starts_with(['{', '[']) => nested_length(rest),
        None if name_quote.is_empty() => rest.find(['&', '<', '"', '\r', '\n']).unwrap_or(rest.len()),
        None => rest.find([',', '}', ']']).unwrap_or(rest.len()),
    };
    Some(rest.split_at(length)).filter(|_| length > 0)
}

fn split_while(text: &str, holds: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !holds(c)).unwrap_or(text.len()))
}

/// The quote that `text` starts with, and the backslashes that JSON within JSON puts before it.
fn opening_quote(text: &str) -> Option<&str> {
    let (escapes, rest) = split_while(text, |c| c == '\\');
    rest.starts_with(['"', '\'']).then(|| &text[..=escapes.len()])
}

fn string_length(text: &str, quote: &str) -> usize {
    let (mark, mut backslashes) = (quote.as_bytes()[quote.len() - 1], 0);
    for (at, byte) in text.bytes().enumerate().skip(quote.len()) {
        // The string's own backslashes come in pairs, each doubled at every level of nesting.
        if byte == mark && backslashes % (2 * quote.len()) == quote.len() - 1 {
            return at + 1;
        }
        backslashes = if byte == b'\\' { backslashes + 1 } else { 0 };
    }
    text.len()
}

fn nested_length(text: &str) -> usize {
    let (mut depth, mut rest) = (0, text);
    while let Some(at) = rest.find(['{', '[', '}', ']', '"', '\\']) {
        rest = &rest[at..];
        let length = match (rest.as_bytes()[0], opening_quote(rest)) {
            (_, Some(quote)) => string_length(rest, quote),
            (b'\\', _) => split_while(rest, |c| c == '\\').0.len(),
            (bracket, _) => {
                depth += if b"{[".contains(&bracket) { 1 } else { -1 };
                1
            }
        };
        rest = &rest[length..];
        if depth == 0 {
            return text.len() - rest.len();
        }
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn credentials_are_hidden_in_every_notation_and_nothing_else_is() {
        for (text, shown) in [
            (r#"{"apiKey": "a\"b", "max_tokens": 5}"#, r#"{"apiKey": "hidden", "max_tokens": 5}"#),
            (r#"{"token":12,"n":1}"#, r#"{"token":hidden,"n":1}"#),
            ("user=a&client_secret=b,c&n=1", "user=a&client_secret=hidden&n=1"),
            ("<Password>a b</Password><n>1</n>", "<Password>hidden</Password><n>1</n>"),
            ("Authorization: Basic YQ==\nn: 1", "Authorization: hidden\nn: 1"),
            ("use Bearer a.b-c at amqp://u:p@host/x@y", "use Bearer hidden at amqp://hidden@host/x@y"),
            (r#"GET /a?sig=b&n=1 "http://h/?c=d\" why?not"#, r#"GET /a?hidden "http://h/?hidden\" why?not"#),
            ("a token is no secret", "a token is no secret"),
        ] {
            assert_eq!(redact_text(text), shown);
        }
    }

    #[test]
    fn json_stays_json_and_keeps_its_other_bytes() {
        for (json, shown) in [
            (
                r#"{"token" : 12, "n": 1.10, "e": "\u00e9"}"#,
                r#"{"token":"hidden", "n": 1.10, "e": "\u00e9"}"#,
            ),
            (r#"[{"pass\u0077ord":{"a":["}"]}},"token"]"#, r#"[{"pass\u0077ord":"hidden"},"token"]"#),
            (r#"["a\nBearer b", "\u0001b"]"#, r#"["a\nBearer hidden", "hidden"]"#),
            (r#"["\ud800 token=b"]"#, r#"["\\ud800 token=hidden"]"#),
        ] {
            assert_eq!(redact_json(serde_json::from_str(json).unwrap()).get(), shown);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_nesting_or_cut_shows_a_credential(
            noise in r#"[\\"'{}\[\],: é\n]{0,8}"#, is_object: bool, levels in 0..3, cut in 0usize..200,
        ) {
            let secret = format!("{noise}§{noise}§");
            let secret = if is_object { json!({"a": [secret], "b": secret}) } else { json!(secret) };
            let text = json!({"password": secret, "kept": "¶"}).to_string();
            let text = (0..levels).fold(text, |text, _| json!({"text": text}).to_string());
            prop_assert!(redact_text(&text).contains('¶'));
            prop_assert!(!redact_text(&text).contains('§'));
            let json = redact_json(serde_json::from_str(&text).unwrap());
            prop_assert!(json.get().contains('¶') && !json.get().contains('§'));
            prop_assert!(!redact_text(&text[..text.floor_char_boundary(cut)]).contains('§'));
        }
    }
}

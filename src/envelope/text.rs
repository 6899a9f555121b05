//! Any string, stored percent-encoded so that it is a valid HTTP header value.

use std::borrow::Cow;
use std::fmt;

use bytes::BytesMut;
use http::HeaderValue;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
/// HTTP trims a header's value, so a text with a space at either end has its spaces escaped.
const ESCAPED_WITH_SPACE: &AsciiSet = &ESCAPED.add(b' ');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeaderText(HeaderValue);

impl HeaderText {
    pub fn new(text: &str) -> Self {
        if is_plain(text) {
            return Self::from_encoded(text);
        }
        let set = if text.starts_with(' ') || text.ends_with(' ') { ESCAPED_WITH_SPACE } else { ESCAPED };
        Self::from_encoded(&Cow::from(utf8_percent_encode(text, set)))
    }

    /// Like `new`, but texts that need no escape share the allocation of `buffer`, which must be empty.
    pub(super) fn new_in(buffer: &mut BytesMut, text: &str) -> Self {
        let shared = is_plain(text).then(|| {
            buffer.extend_from_slice(text.as_bytes());
            HeaderValue::from_maybe_shared(buffer.split().freeze())
        });
        shared.and_then(Result::ok).map_or_else(|| Self::new(text), Self)
    }

    /// Wraps text that is already percent-encoded, visible ASCII, such as a URL's path.
    pub fn from_encoded(encoded: &str) -> Self {
        Self(HeaderValue::from_str(encoded).unwrap_or(HeaderValue::from_static("")))
    }

    pub fn header(&self) -> HeaderValue {
        self.0.clone()
    }

    pub fn encoded(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn decode(&self) -> Cow<'_, str> {
        decode(&self.0)
    }
}

/// Without an early exit, the compiler can vectorize this check.
fn is_plain(text: &str) -> bool {
    text.bytes().fold(true, |all, byte| all & byte.is_ascii_graphic() & (byte != b'%'))
}

pub fn decode(value: &HeaderValue) -> Cow<'_, str> {
    match str::from_utf8(value.as_bytes()) {
        Ok(plain) if !plain.contains('%') => plain.into(),
        _ => percent_decode(value.as_bytes()).decode_utf8_lossy(),
    }
}

impl From<HeaderValue> for HeaderText {
    fn from(value: HeaderValue) -> Self {
        Self(value)
    }
}

impl From<HeaderText> for HeaderValue {
    fn from(text: HeaderText) -> Self {
        text.0
    }
}

/// Prints the encoded form, which is safe in a log line or on a terminal.
impl fmt::Display for HeaderText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        percent_encoding::percent_encode(self.encoded(), CONTROLS).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_string_survives_a_header(text in "(?s) ?.{0,20}(%41)? ?") {
            let header = HeaderText::new(&text).header();
            assert_eq!(header.as_bytes().trim_ascii(), header.as_bytes());
            assert_eq!(HeaderText::from(header).decode(), text);
        }

        #[test]
        fn texts_that_share_a_buffer_are_as_if_made_alone(texts in proptest::collection::vec("[a-z]{0,30}|(?s).{0,5}", 0..9)) {
            let mut buffer = BytesMut::with_capacity(32);
            let shared = Vec::from_iter(texts.iter().map(|text| HeaderText::new_in(&mut buffer, text)));
            assert_eq!(shared, Vec::from_iter(texts.iter().map(|text| HeaderText::new(text))));
        }
    }
}

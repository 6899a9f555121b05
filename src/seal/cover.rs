//! The cover of a sealed document: the plain fields outside its seal.
//!
//! A reader takes the message from the seal alone. The cover repeats its fields for brokers and people, and must
//! agree with the seal, so that no one is shown one message while another runs.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use crate::envelope::json::RawObject;
use crate::envelope::{document, names, payload};

/// The document itself, and its `header` and `trace`.
const DOCUMENT_LEVELS: usize = 2;

/// The fields that encryption leaves readable: what it takes to route a message and to find it again.
const READABLE: [HeaderName; 15] = [
    names::MESSAGE_ID,
    names::SESSION_ID,
    names::CORRELATION_ID,
    names::TIMESTAMP,
    names::SENDER,
    names::RECIPIENT,
    names::ACTION,
    names::VERSION,
    names::PRIORITY,
    names::REQUIRES_ACK,
    names::STATUS,
    names::TRACEPARENT,
    // So that a recipient which cannot open a message can still tell its sender.
    names::REPLY_TO,
    names::REPLY_TAG,
    names::EXPIRES,
];

pub fn stays_readable(name: &HeaderName) -> bool {
    READABLE.contains(name)
}

/// The cover for the `signed` headers and the payload as it travels. As in any document, a repeated field has its
/// first value. The order is kept, which spares `agrees` the parsing.
pub fn build(signed: HeaderMap, body: &[u8]) -> impl Iterator<Item = (HeaderName, HeaderValue)> + use<> {
    let is_field = |name: &HeaderName| name.as_str().starts_with(names::PREFIX) || name == names::TRACEPARENT;
    let kind = carrier_type(signed.get(CONTENT_TYPE), body).map(|kind| (CONTENT_TYPE, kind));
    signed.into_iter().filter_map(move |(name, value)| Some((name.filter(is_field)?, value))).chain(kind)
}

/// Whether `cover`, with its seal header removed, has the same fields as the `signed` headers.
pub fn agrees(cover: &HeaderMap, signed: &HeaderMap, body: &[u8]) -> bool {
    // Compared as documents, where the order and the spelling of fields do not count.
    cover.get(CONTENT_TYPE) == carrier_type(signed.get(CONTENT_TYPE), body).as_ref()
        && is_same_json(&document::write(cover, b""), &document::write(signed, b""), DOCUMENT_LEVELS)
}

/// Objects down to `levels` are compared member by member, as most members have the same text and need no parsing.
fn is_same_json(one: &[u8], other: &[u8], levels: usize) -> bool {
    if one == other {
        return true;
    } else if levels > 0
        && let (Ok(RawObject(mut one)), Ok(RawObject(mut other))) =
            (RawObject::parse(one), RawObject::parse(other))
    {
        [&mut one, &mut other].into_iter().for_each(|members| members.sort_unstable_by(|a, b| a.0.cmp(&b.0)));
        return one.len() == other.len()
            && one.iter().zip(&other).all(|((key, value), (other_key, other))| {
                key == other_key && is_same_json(value.get().as_bytes(), other.get().as_bytes(), levels - 1)
            });
    }
    let value = |json| serde_json::from_slice::<Value>(json).ok();
    value(one).is_some_and(|one| Some(one) == value(other))
}

/// A content type under which a document preserves every byte of `body`. That is its own type, if possible.
fn carrier_type(own: Option<&HeaderValue>, body: &[u8]) -> Option<HeaderValue> {
    let text = own.and_then(|kind| kind.to_str().ok());
    let is_json = text.is_some_and(payload::is_json);
    let fits = match payload::PayloadForm::classify(text, body) {
        payload::PayloadForm::Absent => return None,
        // As a JSON value it would lose the space around it, and `null` would be no payload at all.
        payload::PayloadForm::Json(_) => is_json && body.trim_ascii() == body && body != b"null",
        _ => text.is_some(),
    };
    Some(own.filter(|_| fits).cloned().unwrap_or(HeaderValue::from_static("application/octet-stream")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::envelope::HeaderText;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_cover_and_every_byte_survive_a_document(
            body in prop_oneof![any::<Vec<u8>>(), r#" ?(null|1|\{\}|"é"|x|)\n?"#.prop_map(String::into_bytes)],
            kind in prop::option::of("application/(json|x-www-form-urlencoded|a\\+json)|text/plain|image/png"),
            name in "x[a-z.-]{0,3}",
            text in "(?s).{0,6}",
        ) {
            let mut signed = HeaderMap::new();
            signed.insert(format!("envelope-{name}").parse::<HeaderName>()?, HeaderText::new(&text).into());
            signed.extend(kind.map(|kind| (CONTENT_TYPE, kind.parse::<HeaderValue>().unwrap())));
            let mut read = document::parse(&document::write(&build(signed.clone(), &body).collect(), &body), 128)?;
            prop_assert_eq!(&read.body, &body);
            prop_assert!(agrees(&read.headers, &signed, &body));
            read.headers.insert(names::ACTION, HeaderText::new(&text).into());
            prop_assert!(!agrees(&read.headers, &signed, &body));
        }
    }
}

//! Makes compact JSON of a description in JSON or YAML, without building a tree of its values.

use std::fmt;
use std::hash::BuildHasher;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_saphyr::NonFiniteFloatPolicy;

use super::Result;
use crate::config::Size;
use crate::envelope::json::without_bom;

/// Of a description as it is given, and again with its YAML aliases expanded.
const MAX_SIZE: Size = Size(32 << 20);
/// The same as serde_json's.
const MAX_DEPTH: usize = 128;
/// JSON that starts later than this is read as YAML, which it also is.
const MAX_LEADING_SPACE: usize = 64;

/// A description as it arrives. JSON loses its indentation at once, which is half of a typical one.
pub struct Text {
    bytes: Vec<u8>,
    received: usize,
}

impl Text {
    pub fn with_capacity(size: u64) -> Self {
        Self { bytes: Vec::with_capacity(size.min(MAX_SIZE.0 as u64) as usize), received: 0 }
    }

    pub fn push(&mut self, chunk: &[u8]) -> Result<()> {
        self.received += chunk.len();
        if self.received > MAX_SIZE.0 {
            return Err(too_large());
        }
        // No string has a line break in it, and keeping them keeps the line numbers in errors.
        for line in chunk.split_inclusive(|&byte| byte == b'\n') {
            let starts_line = self.bytes.ends_with(b"\n") && self.is_json();
            let indentation =
                line.iter().take_while(|byte| starts_line && matches!(byte, b' ' | b'\t')).count();
            self.bytes.extend_from_slice(&line[indentation..]);
        }
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        foldhash::quality::FixedState::default().hash_one(&self.bytes)
    }

    fn is_json(&self) -> bool {
        without_bom(&self.bytes).iter().take(MAX_LEADING_SPACE).find(|byte| !byte.is_ascii_whitespace())
            == Some(&b'{')
    }

    pub(super) fn into_json(mut self) -> Result<Vec<u8>> {
        if !self.is_json() {
            return from_yaml(&self.bytes)
                .map(|Compact(json)| json)
                .map_err(|error| format!("not valid YAML: {error}"));
        }
        self.bytes.drain(..self.bytes.len() - without_bom(&self.bytes).len());
        match serde_json::from_slice::<&RawValue>(&self.bytes) {
            Ok(_) => Ok(self.bytes),
            Err(error) => {
                Err(format!("not valid JSON: {}", error.to_string().split(" column ").next().unwrap_or("")))
            }
        }
    }
}

fn too_large() -> String {
    format!("it is over the limit of {MAX_SIZE}")
}

fn from_yaml(bytes: &[u8]) -> Result<Compact, serde_saphyr::Error> {
    // The library's own limits are meant for configs. Here the size of the output bounds the work.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        ignore_binary_tag_for_string: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        budget: serde_saphyr::budget! {
            max_events: MAX_SIZE.0,
            max_nodes: MAX_SIZE.0,
            max_aliases: MAX_SIZE.0,
            max_depth: MAX_DEPTH,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_reader_with_options(bytes, options)
}

struct Compact(Vec<u8>);

impl<'de> Deserialize<'de> for Compact {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut text = Vec::new();
        Writer(&mut text).deserialize(from).map(|()| Self(text))
    }
}

/// Appends one value.
struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn scalar<E: Error>(&mut self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut *self.0, &value).map_err(E::custom)?;
        if self.0.len() > MAX_SIZE.0 { Err(E::custom(too_large())) } else { Ok(()) }
    }

    fn close(self, bracket: u8) {
        self.0.pop_if(|last| *last == b',');
        self.0.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for Writer<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),+) => {$(
        fn $method<E: Error>(mut self, value: $type) -> Result<(), E> {
            self.scalar(value)
        }
    )+};
}

impl<'de> Visitor<'de> for Writer<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);
    visit_scalars!(visit_i128: i128, visit_u128: u128);

    fn visit_unit<E: Error>(mut self) -> Result<(), E> {
        self.scalar(())
    }

    fn visit_none<E: Error>(mut self) -> Result<(), E> {
        self.scalar(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.0.push(b'[');
        while items.next_element_seed(Writer(self.0))?.is_some() {
            self.0.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        self.0.push(b'{');
        while let Some(key) = members.next_key::<Option<String>>()? {
            self.scalar::<A::Error>(key.as_deref().unwrap_or("null"))?;
            self.0.push(b':');
            members.next_value_seed(Writer(self.0))?;
            self.0.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}

//! Rewrites JSON or YAML as compact JSON, without building a tree of its values.

use std::fmt;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_saphyr::NonFiniteFloatPolicy;

use super::Result;
use crate::config::Size;
use crate::envelope::json::without_bom;

/// Of a description as it is given, and again with its YAML aliases expanded.
pub const MAX_SIZE: Size = Size(32 << 20);
/// The same as serde_json's.
const MAX_DEPTH: usize = 128;

pub fn compact_json(bytes: &[u8]) -> Result<Box<[u8]>> {
    if bytes.len() > MAX_SIZE.0 {
        return Err(too_large());
    }
    let json = without_bom(bytes);
    let Compact(text) = match json.trim_ascii_start().starts_with(b"{") {
        true => serde_json::from_slice(json).map_err(|error| format!("not valid JSON: {error}"))?,
        false => from_yaml(bytes).map_err(|error| format!("not valid YAML: {error}"))?,
    };
    Ok(text.into())
}

fn too_large() -> String {
    format!("it is over the limit of {MAX_SIZE}")
}

fn from_yaml(bytes: &[u8]) -> Result<Compact, serde_saphyr::Error> {
    // The library's own limits are meant for configs. Here the size of the output bounds the work.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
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
        while let Some(key) = members.next_key::<String>()? {
            self.scalar::<A::Error>(key)?;
            self.0.push(b':');
            members.next_value_seed(Writer(self.0))?;
            self.0.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}

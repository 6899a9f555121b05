//! Writes a parameter's value in the style that the description gives it.

use std::borrow::Cow;

use percent_encoding::utf8_percent_encode;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Result;
use crate::config::PATH_SEGMENT;
use crate::envelope::json::{self, RawObject};
use crate::error::quoted;

#[derive(Clone, Copy, PartialEq)]
pub struct Style {
    pub kind: Kind,
    pub explode: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Items with this between them. It is `simple` and `form` for a comma.
    Delimited(char),
    Label,
    Matrix,
    DeepObject,
    /// The value's JSON text.
    Json,
}

impl Style {
    /// Of a parameter or a form's `encoding`. `is_in_form` also stands for a query.
    pub fn of(parameter: &Value, is_in_form: bool) -> Result<Self> {
        let name = parameter["style"].as_str().unwrap_or(if is_in_form { "form" } else { "simple" });
        let kind = match name {
            "form" | "simple" => Kind::Delimited(','),
            "spaceDelimited" => Kind::Delimited(' '),
            "pipeDelimited" => Kind::Delimited('|'),
            "label" if !is_in_form => Kind::Label,
            "matrix" if !is_in_form => Kind::Matrix,
            "deepObject" if is_in_form => Kind::DeepObject,
            _ => {
                return Err(format!(
                    "a parameter has the style {}, which cannot be used there",
                    quoted(name)
                ));
            }
        };
        Ok(Self { kind, explode: parameter["explode"].as_bool().unwrap_or(name == "form") })
    }

    pub fn of_swagger(parameter: &Value) -> Self {
        let delimiter = match parameter["collectionFormat"].as_str() {
            Some("ssv") => ' ',
            Some("tsv") => '\t',
            Some("pipes") => '|',
            _ => ',',
        };
        Self { kind: Kind::Delimited(delimiter), explode: parameter["collectionFormat"] == "multi" }
    }

    /// For a path or a header. `escape` is applied to all that comes from the payload.
    pub fn text(self, name: &str, value: &RawValue, escape: fn(&str) -> Cow<'_, str>) -> Result<String> {
        let data = if self.kind == Kind::Json { Data::Scalar(value.get().into()) } else { Data::of(value)? };
        let is_named = self.kind == Kind::Matrix && !(self.explode && matches!(data, Data::Map(_)));
        let mut text = match self.kind {
            Kind::Label => ".".to_owned(),
            Kind::Matrix if is_named => format!(";{}=", escape(name)),
            Kind::Matrix => ";".to_owned(),
            _ => String::new(),
        };
        let separator = match self.kind {
            Kind::Label | Kind::Matrix if self.explode => text.clone(),
            Kind::Delimited(delimiter) if delimiter != ',' => escape(&delimiter.to_string()).into_owned(),
            _ => ",".to_owned(),
        };
        let parts = match &data {
            Data::Scalar(scalar) => return Ok(text + &escape(scalar)),
            Data::List(items) => Vec::from_iter(items.iter().map(|item| escape(item))),
            Data::Map(members) if self.explode => members
                .iter()
                .map(|(key, value)| format!("{}={}", escape(key), escape(value)).into())
                .collect(),
            Data::Map(members) => {
                members.iter().flat_map(|(key, value)| [escape(key), escape(value)]).collect()
            }
        };
        // Servers decode a value before they split it, so an encoded comma separates too.
        let in_item = if separator == "," { escape(",") } else { separator.as_str().into() };
        if parts.iter().any(|part| part.contains(&*in_item)) {
            return Err(format!("an item has {}, which separates the items", quoted(&separator)));
        }
        text.push_str(&parts.join(separator.as_str()));
        Ok(text)
    }

    /// For a query or a form. `add` gets each name as it is, and its value percent-encoded.
    pub fn pairs(
        self,
        name: &str,
        value: &RawValue,
        add: &mut dyn FnMut(&str, &str) -> Result<()>,
    ) -> Result<()> {
        let is_compound = value.get().starts_with(['[', '{']);
        match self.kind {
            Kind::DeepObject => deep_pairs(name, value, add),
            Kind::Delimited(_) if is_compound && self.explode => match Data::of(value)? {
                Data::Scalar(text) => add(name, &escape(&text)),
                Data::List(items) => items.iter().try_for_each(|item| add(name, &escape(item))),
                Data::Map(members) => members.iter().try_for_each(|(key, value)| add(key, &escape(value))),
            },
            _ => match self.text(name, value, escape)? {
                // An empty list is not a list of one empty item.
                text if text.is_empty() && is_compound => Ok(()),
                text => add(name, &text),
            },
        }
    }
}

/// `a[b][0]=c`. OpenAPI defines only the first level, and the servers that use this style agree on the rest.
fn deep_pairs(name: &str, value: &RawValue, add: &mut dyn FnMut(&str, &str) -> Result<()>) -> Result<()> {
    match value.get().as_bytes().first() {
        Some(b'{') => RawObject::from_raw(value)?.0.iter().try_for_each(|(key, member)| {
            if key.contains(['[', ']']) {
                return Err("a key has `[` or `]`, which separate the keys".into());
            }
            deep_pairs(&format!("{name}[{key}]"), member, add)
        }),
        Some(b'[') => {
            let mut items = list(value)?.into_iter().enumerate();
            items.try_for_each(|(at, item)| deep_pairs(&format!("{name}[{at}]"), item, add))
        }
        _ if json::is_null(value) => Ok(()),
        _ => add(name, &escape(&scalar(value))),
    }
}

/// A value to the depth that the styles know. What lies deeper is its JSON text, and `null` is left out.
enum Data<'a> {
    Scalar(Cow<'a, str>),
    List(Vec<Cow<'a, str>>),
    Map(Vec<(Cow<'a, str>, Cow<'a, str>)>),
}

impl<'a> Data<'a> {
    fn of(value: &'a RawValue) -> Result<Self> {
        Ok(match value.get().as_bytes().first() {
            Some(b'[') => {
                Self::List(list(value)?.into_iter().filter(|item| !json::is_null(item)).map(scalar).collect())
            }
            Some(b'{') => {
                let members =
                    RawObject::from_raw(value)?.0.into_iter().filter(|(_, value)| !json::is_null(value));
                Self::Map(members.map(|(key, value)| (key, scalar(value))).collect())
            }
            _ => Self::Scalar(scalar(value)),
        })
    }
}

pub fn list(value: &RawValue) -> Result<Vec<&RawValue>> {
    serde_json::from_str(value.get()).map_err(|_| "it is not a list".into())
}

/// A string's text, or else the JSON as it was written, so that a number keeps its digits.
pub fn scalar(value: &RawValue) -> Cow<'_, str> {
    json::string(value).unwrap_or(value.get().into())
}

pub fn escape(text: &str) -> Cow<'_, str> {
    utf8_percent_encode(text, PATH_SEGMENT).into()
}

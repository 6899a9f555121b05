//! Reads a plain request for an operation as the payload that would have made it, so that an access rule or a schema
//! means the same for both. It gives up wherever the agent could read the request in another way.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::document::{Resolver, items};
use super::request::{BODY, Layout, Location, Parameter};
use super::reserved::field_name;
use super::style::Kind;
use crate::config::{Template, TemplateSegment};
use crate::envelope::json::{ObjectWriter, RawObject};
use crate::transport::Head;

/// An optional list is `anyOf` a list of `$ref`s.
const MAX_TYPE_DEPTH: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Scalar {
    String,
    Number,
    Boolean,
}

/// The type of a parameter whose text has only one reading.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueType {
    One(Scalar),
    List(Scalar),
}

impl ValueType {
    pub fn of(resolver: &Resolver, schema: &Value) -> Option<Self> {
        Self::within(resolver, schema, MAX_TYPE_DEPTH)
    }

    fn within(resolver: &Resolver, schema: &Value, depth: usize) -> Option<Self> {
        let inner = |schema: &Value| Self::within(resolver, schema, depth.checked_sub(1)?);
        if let Some(reference) = schema["$ref"].as_str() {
            return inner(&resolver.target(reference).ok()?.value);
        }
        let names = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
        match Vec::from_iter(names.filter(|name| *name != "null"))[..] {
            ["string"] => Some(Self::One(Scalar::String)),
            ["integer" | "number"] => Some(Self::One(Scalar::Number)),
            ["boolean"] => Some(Self::One(Scalar::Boolean)),
            ["array"] => match inner(&schema["items"])? {
                Self::One(scalar) => Some(Self::List(scalar)),
                Self::List(_) => None,
            },
            [] if schema.get("properties").or(schema.get("additionalProperties")).is_none() => {
                let parts = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(&schema[key]));
                match Vec::from_iter(parts.filter(|part| part["type"] != "null"))[..] {
                    [] => Some(Self::One(Scalar::String)),
                    [only] => inner(only),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

/// `body` is JSON, or empty.
pub fn payload(layout: &Layout, route: &Template, head: &Head, body: &[u8]) -> Option<Vec<u8>> {
    let (mut payload, in_path) = (ObjectWriter::with_capacity(128), path_values(route, head.target.path())?);
    // A segment with several fields can be split in several ways.
    (in_path.len() == layout.path.len()).then_some(())?;
    let query = head.target.query().unwrap_or_default();
    (!may_have_exploded_object(layout, query)).then_some(())?;
    for (at, parameter) in layout.parameters.iter().enumerate() {
        let texts: Vec<String> = match &parameter.location {
            Location::Path { .. } => {
                let own = layout.path.iter().zip(&in_path).filter(|((_, place), _)| *place == at);
                own.map(|(_, text)| text.clone()).collect()
            }
            Location::Query => query_values(query, &parameter.name)?,
            Location::Header(name) => {
                let named = head
                    .headers
                    .iter()
                    .filter(|(given, _)| field_name(given.as_str()) == field_name(name.as_str()));
                named
                    .map(|(given, value)| value.to_str().ok().filter(|_| given == name).map(Into::into))
                    .collect::<Option<_>>()?
            }
        };
        if !texts.is_empty() {
            payload.raw(&parameter.field, value(parameter, &texts)?.as_bytes());
        }
    }
    match &layout.body {
        _ if body.is_empty() => {}
        Some(declared) if declared.is_flat => {
            for (name, value) in RawObject::parse(body).ok()?.0 {
                // It would pass for the parameter, which the agent does not take from the body.
                layout.parameters.iter().all(|parameter| parameter.field != name).then_some(())?;
                payload.raw(&name, value.get().as_bytes());
            }
        }
        _ => payload.raw(BODY, body),
    }
    Some(payload.finish())
}

/// The members of an exploded object are in the query under their own names, and the parameter's name is not.
fn may_have_exploded_object(layout: &Layout, query: &str) -> bool {
    let in_query = || layout.parameters.iter().filter(|parameter| parameter.location == Location::Query);
    in_query().any(|parameter| parameter.style.explode && parameter.value_type.is_none())
        && url::form_urlencoded::parse(query.as_bytes())
            .any(|(name, _)| in_query().all(|parameter| parameter.name != name))
}

fn path_values(route: &Template, path: &str) -> Option<Vec<String>> {
    let given = Vec::from_iter(path.split('/').skip(1));
    (given.len() == route.segments.len() && !path.contains(';')).then_some(())?;
    let mut values = Vec::new();
    for (segment, text) in route.segments.iter().zip(given) {
        let text =
            percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains(['/', '\\', '%']))?;
        match segment {
            TemplateSegment::Literal(literal) => (*literal == text).then_some(())?,
            TemplateSegment::Field { before, after } => {
                values.push(text.strip_prefix(before)?.strip_suffix(after)?.into())
            }
        }
    }
    Some(values)
}

fn query_values(query: &str, name: &str) -> Option<Vec<String>> {
    (!query.contains(';')).then_some(())?;
    let pairs = url::form_urlencoded::parse(query.as_bytes());
    let named = pairs.filter(|(given, _)| field_name(given) == field_name(name));
    named.map(|(given, value)| (given == name).then(|| value.into_owned())).collect()
}

/// As JSON.
fn value(parameter: &Parameter, texts: &[String]) -> Option<String> {
    let Kind::Delimited(delimiter) = parameter.style.kind else { return None };
    let is_repeated = parameter.style.explode && parameter.location == Location::Query;
    let (scalar, items) = match (parameter.value_type?, texts) {
        (ValueType::One(scalar), [text]) => return json(scalar, text),
        (ValueType::List(scalar), _) if is_repeated => {
            (scalar, Vec::from_iter(texts.iter().map(String::as_str)))
        }
        (ValueType::List(scalar), [text]) => (scalar, text.split(delimiter).collect()),
        _ => return None,
    };
    let items: Vec<_> = items.into_iter().map(|text| json(scalar, text)).collect::<Option<_>>()?;
    Some(format!("[{}]", items.join(",")))
}

fn json(scalar: Scalar, text: &str) -> Option<String> {
    match scalar {
        Scalar::String => Some(Value::from(text).to_string()),
        Scalar::Number => text.parse::<serde_json::Number>().ok().map(|_| text.to_owned()),
        Scalar::Boolean => Some(text.to_ascii_lowercase()).filter(|text| text == "true" || text == "false"),
    }
}

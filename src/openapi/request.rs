//! Makes an operation's request from a payload.

use std::borrow::Cow;

use http::header::CONTENT_TYPE;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::value::RawValue;

use super::body::{BodyEncoding, Format};
use super::read_back::ValueType;
use super::reserved::{Reserved, field_name};
use super::style::{self, Style};
use super::{Result, path};
use crate::config::Template;
use crate::envelope::json::{self, ObjectWriter, RawObject};
use crate::protocol::paths;

/// The field for a body whose own properties cannot stand beside the parameters.
pub const BODY: &str = "body";
pub const RESERVED: &str = "it would set a credential, the method or another parameter";
pub const TOO_LONG: &str = "it makes the request too long";
/// What a URI can have.
const MAX_TARGET: usize = 65_000;

pub struct Request {
    pub target: PathAndQuery,
    pub headers: HeaderMap,
    pub body: Option<Vec<u8>>,
}

/// What is wrong with a payload. It never quotes a value.
#[derive(Debug)]
pub struct Fault {
    /// The keys that lead to it, the outermost first.
    pub path: Vec<String>,
    pub cause: String,
}

impl Fault {
    pub fn at(field: &str, cause: impl Into<String>) -> Self {
        Self { path: vec![field.to_owned()], cause: cause.into() }
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { path: Vec::new(), cause }
    }
}

#[derive(PartialEq)]
pub enum Location {
    Path { is_multi_segment: bool },
    Query,
    Header(HeaderName),
}

pub struct Parameter {
    /// Its key in the payload.
    pub field: String,
    pub name: String,
    pub location: Location,
    pub style: Style,
    pub value_type: Option<ValueType>,
}

pub struct Body {
    pub encoding: BodyEncoding,
    /// Whether its properties stand beside the parameters, and not under `body`.
    pub is_flat: bool,
    pub is_required: bool,
}

/// Where each field of a payload goes.
pub struct Layout {
    pub parameters: Vec<Parameter>,
    /// For each field in the path: the text before it, and its place in `parameters`.
    pub path: Vec<(String, usize)>,
    pub path_end: String,
    pub body: Option<Body>,
}

impl Layout {
    /// How many segments of the path follow the first parameter that takes several, if one does.
    pub fn segments_after_multi_segment(&self) -> Option<usize> {
        let takes_several =
            |at: usize| self.parameters[at].location == Location::Path { is_multi_segment: true };
        let first = self.path.iter().position(|(_, at)| takes_several(*at))?;
        let rest = self.path[first + 1..].iter().map(|(before, _)| before).chain([&self.path_end]);
        Some(rest.map(|text| text.matches('/').count()).sum())
    }

    /// `limit` bounds a body that grows as it is encoded.
    pub fn request(
        &self,
        route: &Template,
        payload: &RawObject,
        reserved: &Reserved,
        limit: usize,
    ) -> Result<Request, Fault> {
        let mut target = self.fill_path(payload)?;
        let (mut query, mut headers) = (Pairs::new(MAX_TARGET), HeaderMap::new());
        query.text.extend(route.target.split_once('?').map(|(_, fixed)| fixed));
        for parameter in &self.parameters {
            let Some(value) = payload.get(&parameter.field) else { continue };
            let added = match &parameter.location {
                Location::Path { .. } => Ok(()),
                Location::Query => self.add_to_query(parameter, value, reserved, &mut query),
                Location::Header(name) => {
                    header(parameter, value).map(|value| drop(headers.insert(name, value)))
                }
            };
            added.map_err(|cause| Fault::at(&parameter.field, cause))?;
        }
        if !query.text.is_empty() {
            target.extend(["?", &query.text]);
        }
        let body = self.encode_body(payload, reserved, limit)?.map(|(content_type, body)| {
            headers.insert(CONTENT_TYPE, content_type);
            body
        });
        Ok(Request { target: target.try_into().map_err(|_| TOO_LONG.to_owned())?, headers, body })
    }

    fn fill_path(&self, payload: &RawObject) -> Result<String, Fault> {
        const LEAVES: &str =
            "it is a segment of the path, so it cannot be empty, `.` or `..`, or have a slash";
        let is_plain =
            |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let (mut path, mut unusual) = (String::with_capacity(64), None);
        for (before, at) in &self.path {
            let Parameter { field, name, location, style, .. } = &self.parameters[*at];
            let value = payload.get(field).ok_or_else(|| Fault::at(field, "the field is required"))?;
            let mut text = style.text(name, value, style::escape).map_err(|cause| Fault::at(field, cause))?;
            if text.is_empty() || !is_plain(&text) {
                if *location == (Location::Path { is_multi_segment: true }) {
                    text = text.replace("%2F", "/");
                }
                if text.split('/').any(str::is_empty) || !path::keeps_its_segments(&format!("/{text}")) {
                    return Err(Fault::at(field, LEAVES));
                }
                unusual = Some(field);
            }
            path.extend([before.as_str(), &text]);
        }
        path.push_str(&self.path_end);
        // Values that are harmless alone may not be so with the text beside them.
        match unusual.filter(|_| !path::keeps_its_segments(&path)) {
            Some(field) => Err(Fault::at(field, LEAVES)),
            None => Ok(path),
        }
    }

    fn add_to_query(
        &self,
        parameter: &Parameter,
        value: &RawValue,
        reserved: &Reserved,
        query: &mut Pairs,
    ) -> Result<()> {
        parameter.style.pairs(&parameter.name, value, &mut |name, value| {
            // An exploded object's keys become names in the query.
            let is_other = |other: &Parameter| {
                other.location == Location::Query
                    && other.name != parameter.name
                    && field_name(&other.name) == field_name(name)
            };
            let is_own = name
                .strip_prefix(&parameter.name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('['));
            if reserved.has_field(name) || !is_own && self.parameters.iter().any(is_other) {
                return Err(RESERVED.into());
            }
            query.add(name, value)
        })
    }

    fn encode_body(
        &self,
        payload: &RawObject,
        reserved: &Reserved,
        limit: usize,
    ) -> Result<Option<(HeaderValue, Vec<u8>)>, Fault> {
        let is_parameter = |name: &str| self.parameters.iter().any(|parameter| parameter.field == name);
        let mut rest = payload.0.iter().filter(|(name, _)| !is_parameter(name)).peekable();
        let Some(body) = self.body.as_ref().filter(|body| body.is_flat) else {
            if let Some((name, _)) = rest.find(|(name, _)| name != BODY || self.body.is_none()) {
                return Err(Fault::at(name, "the field is not allowed"));
            }
            return self.encode_nested_body(payload, reserved, limit).map_err(|mut fault| {
                fault.path.insert(0, BODY.into());
                fault
            });
        };
        if rest.peek().is_none() && !body.is_required {
            return Ok(None);
        }
        let mut object = ObjectWriter::with_capacity(128);
        for (name, value) in rest {
            refuse_method_field(name)?;
            object.raw(name, value.get().as_bytes());
        }
        body.encoding.encode(object.finish(), reserved, limit).map(Some)
    }

    fn encode_nested_body(
        &self,
        payload: &RawObject,
        reserved: &Reserved,
        limit: usize,
    ) -> Result<Option<(HeaderValue, Vec<u8>)>, Fault> {
        let Some((body, (_, value))) =
            self.body.as_ref().zip(payload.0.iter().find(|(name, _)| name == BODY))
        else {
            return Ok(None);
        };
        if json::is_null(value) && body.encoding.format != Format::Json {
            return Ok(None);
        }
        if value.get().starts_with('{') {
            RawObject::from_raw(value)?.0.iter().try_for_each(|(name, _)| refuse_method_field(name))?;
        }
        body.encoding.encode(value.get().into(), reserved, limit).map(Some)
    }
}

fn refuse_method_field(name: &str) -> Result<(), Fault> {
    if paths::is_method_field(name) { Err(Fault::at(name, RESERVED)) } else { Ok(()) }
}

fn header(parameter: &Parameter, value: &RawValue) -> Result<HeaderValue> {
    let text = parameter.style.text(&parameter.name, value, |text| Cow::Borrowed(text))?;
    // HTTP drops the spaces around a value, so the agent would not get what was checked.
    let value = HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| text.trim_ascii() == text);
    value.ok_or_else(|| {
        "it is a header, so it cannot have a control character or a space at either end".into()
    })
}

/// A query or a form.
pub struct Pairs {
    pub text: String,
    limit: usize,
}

impl Pairs {
    pub fn new(limit: usize) -> Self {
        Self { text: String::new(), limit }
    }

    /// `value` is percent-encoded already.
    pub fn add(&mut self, name: &str, value: &str) -> Result<()> {
        let separator = if self.text.is_empty() { "" } else { "&" };
        self.text.extend([separator, &style::escape(name), "=", value]);
        if self.text.len() > self.limit { Err(TOO_LONG.into()) } else { Ok(()) }
    }
}

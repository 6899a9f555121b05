//! An action's `http`, such as `GET /stock/{product_id}`.

use std::fmt;
use std::str::FromStr;

use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::error::quoted;
use crate::scalar::scalar;

/// What is percent-encoded in one segment of a path: all but a URL's unreserved characters.
pub const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A method and a target whose `{field}`s are filled from the payload. The method may be `*` for any, and
/// the path may end in `/*` for itself and all below it.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pub method: Method,
    pub target: String,
    /// Without a final `*`.
    pub segments: Vec<TemplateSegment>,
    pub is_prefix: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TemplateSegment {
    /// Decoded text.
    Literal(String),
    /// A field, with the text before and after it, as in `{id}:cancel`.
    Field { before: String, after: String },
}

impl Template {
    pub fn is_for_any_method(&self) -> bool {
        self.method == "*"
    }

    /// Whether it has a `*`, and so can match requests but not make one.
    pub fn has_wildcard(&self) -> bool {
        self.is_prefix || self.is_for_any_method()
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    /// The request of an action that declares none.
    pub fn for_action(action: &str) -> Result<Self, String> {
        format!("POST {}", Self::default_path(action)?).parse()
    }

    /// `/ACTION`, where an action that declares no request is posted.
    pub fn default_path(action: &str) -> Result<String, String> {
        const KEPT: &AsciiSet = &PATH_SEGMENT.remove(b'/').remove(b':');
        if action.split('/').any(|part| part == "." || part == "..") {
            return Err(format!(
                "the action {} cannot be a path, as it has `.` or `..` for a segment",
                quoted(action)
            ));
        }
        Ok(format!("/{}", utf8_percent_encode(action, KEPT)))
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            |why: &str| format!("{} {why}; write METHOD /path, as in \"GET /stock/{{id}}\"", quoted(text));
        let (method, target) =
            text.split_once(char::is_whitespace).ok_or_else(|| invalid("lacks a method or a path"))?;
        let method: Method =
            method.to_ascii_uppercase().parse().map_err(|_| invalid("has no valid method"))?;
        let target = target.trim();
        let braces: String = target.chars().filter(|c| "{}".contains(*c)).collect();
        if !braces.replace("{}", "").is_empty() || braces.contains("{{") || target.contains("{}") {
            return Err(invalid("has unpaired or empty braces"));
        }
        if !target.starts_with('/')
            || target.contains('#')
            || target.replace(['{', '}'], "").parse::<http::Uri>().is_err()
        {
            return Err(invalid("has no valid path"));
        }
        let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let path = target.split('?').next().unwrap_or_default();
        let (path, is_prefix) = path.strip_suffix("/*").map_or((path, false), |start| (start, true));
        if path.contains('*') {
            return Err(format!(
                "{} has a `*` that is not the whole last segment; write /admin/* for all below a path, {{name}} for \
                 one segment, or %2A for the character",
                quoted(text)
            ));
        }
        let segments = path.split('/').skip(1).map(|segment| {
            match (segment.split_once('{'), segment.rsplit_once('}')) {
                (Some((before, _)), Some((_, after))) => {
                    TemplateSegment::Field { before: decode(before), after: decode(after) }
                }
                _ => TemplateSegment::Literal(decode(segment)),
            }
        });
        Ok(Self { method, segments: segments.collect(), is_prefix, target: target.to_owned() })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.target)
    }
}

scalar!(Template, {"type": "string", "examples": ["POST /reserve", "GET /stock/{product_id}", "* /admin/*"]});

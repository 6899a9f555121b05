//! The ways in which a server might read a request's method and path.
//!
//! Servers differ in what they decode, fold and ignore. An access rule must hold for all of them, so a
//! guarded request is checked under each reading.

use http::Method;
use percent_encoding::percent_decode_str;

use crate::envelope::json::fold_case;
use crate::error::{Code, Result};
use crate::transport::Head;

const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// Guards against a path that is encoded again and again.
const MAX_DECODINGS: usize = 3;

#[derive(PartialEq)]
pub struct PathReading {
    pub segments: Vec<String>,
    /// Whether letter case and empty segments were dropped.
    pub is_loose: bool,
}

/// The path as written, then as other servers read it.
pub fn readings(path: &str) -> Vec<PathReading> {
    let exact: Vec<String> = path.split('/').skip(1).map(decode).collect();
    let bare = loose(exact.iter().map(String::as_str));
    // Express ignores case, but keeps a space or a `;` as part of a path parameter.
    let folded = exact.iter().filter(|segment| !segment.is_empty()).map(|segment| fold_case(segment));
    let folded =
        path.contains(['%', ';']).then(|| PathReading { segments: folded.collect(), is_loose: true });
    let mut readings = vec![PathReading { segments: exact, is_loose: false }, bare];
    let mut add = |reading| {
        if !readings.contains(&reading) {
            readings.push(reading);
        }
    };
    folded.into_iter().for_each(&mut add);
    if path.contains(['%', '\\']) {
        // ASGI and WSGI servers decode a path before they split it, and Express matches it undecoded.
        let split = decode(&path.replace('\\', "/")).split('/').skip(1).map(Into::into).collect();
        add(PathReading { segments: split, is_loose: false });
        add(PathReading {
            segments: path.split('/').skip(1).map(decode_if_needed).collect(),
            is_loose: false,
        });
    }
    let mut decoded = path.to_owned();
    for _ in 0..MAX_DECODINGS {
        if !decoded.contains(['%', '\\']) {
            break;
        }
        decoded = decode(&decoded);
        add(loose(decoded.split(['/', '\\'])));
    }
    readings
}

/// Whether some server could treat `path` as `other`. A path with a dot segment could be any path.
pub fn may_equal(path: &str, other: &str) -> bool {
    let (readings, other) = (readings(path), loose(decode(other).split('/')));
    refuse_dot_segments(&readings).is_err()
        || readings.iter().any(|reading| reading.segments == other.segments)
}

/// Folds letter case, and drops empty segments, `;parameters` and white space.
fn loose<'a>(segments: impl Iterator<Item = &'a str>) -> PathReading {
    let bare = segments.map(|segment| segment.split([';', '\0']).next().unwrap_or_default().trim());
    PathReading {
        segments: bare.filter(|segment| !segment.is_empty()).map(fold_case).collect(),
        is_loose: true,
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Decodes a segment, unless it escapes a character that needs no escape. Then it stays as it is, and matches no
/// literal.
fn decode_if_needed(segment: &str) -> String {
    let is_needless = |escape: &str| {
        let byte = escape.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        byte.is_some_and(|byte| byte.is_ascii_alphanumeric() || b"-._~:".contains(&byte))
    };
    if segment.split('%').skip(1).any(is_needless) { segment.into() } else { decode(segment) }
}

/// Whether the two paths are equal as written, ignoring one trailing slash.
pub fn is_same(path: &str, other: &str) -> bool {
    path.strip_suffix('/').unwrap_or(path) == other.strip_suffix('/').unwrap_or(other)
}

/// Refuses a path with `.` or `..` in any reading: where it leads is up to the server.
pub fn refuse_dot_segments(readings: &[PathReading]) -> Result<()> {
    if readings.iter().flat_map(|reading| &reading.segments).any(|segment| segment == "." || segment == "..")
    {
        return Err(Code::Forbidden
            .because("a path with `.` or `..` could reach any action, and some are guarded")
            .key("actions"));
    }
    Ok(())
}

/// The request's method, then any that it asks a framework to use in its place.
pub fn methods(head: &Head) -> Vec<Method> {
    let is_override = |name: &str| name.starts_with('x') && OVERRIDES.contains(&&*name.replace('_', "-"));
    let headers = head.headers.iter().filter(|(name, _)| is_override(name.as_str()));
    let in_headers = headers.map(|(_, value)| String::from_utf8_lossy(value.as_bytes()).into_owned());
    let in_query = method_fields(head.target.query().unwrap_or_default());
    let mut methods = vec![head.method.clone()];
    for text in std::iter::once(head.method.to_string()).chain(in_headers).chain(in_query) {
        methods.extend(parse_methods(&text).filter(|method| *method != head.method));
    }
    methods
}

/// The values of `_method` in a query or a form.
pub fn method_fields(fields: &str) -> impl Iterator<Item = String> {
    let decode = |text: &str| decode(&text.replace('+', " "));
    let pairs = fields.split(['&', ';']).filter_map(|pair| pair.split_once('='));
    pairs.filter(move |(key, _)| is_method_field(&decode(key))).map(move |(_, value)| decode(value))
}

/// Whether a framework may read a decoded key as `_method`. PHP reads a dot as `_`, and `qs` makes a list of `_method[]`.
pub fn is_method_field(key: &str) -> bool {
    let name = key.split(['[', ']']).find(|part| !part.is_empty()).unwrap_or_default().trim();
    name.strip_prefix(['_', '.']).is_some_and(|rest| rest.eq_ignore_ascii_case("method"))
}

/// Parses a comma-separated list of methods.
pub fn parse_methods(names: &str) -> impl Iterator<Item = Method> {
    names.split(',').filter_map(|name| name.trim().to_uppercase().parse().ok())
}

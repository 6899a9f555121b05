//! The ways in which a server might read a request's method and path.
//!
//! Servers differ in what they decode, fold and ignore. An access rule must hold for all of them, so a
//! guarded request is checked under each reading.

use http::Method;
use percent_encoding::percent_decode_str;

use crate::error::{Code, Result};
use crate::transport::Head;

const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// Guards against a path that is encoded again and again.
const MAX_DECODINGS: usize = 3;

pub struct Reading {
    pub segments: Vec<String>,
    /// Whether letter case, `;parameters` and empty segments were dropped.
    pub is_loose: bool,
}

/// The path as written, then as lenient servers read it.
pub fn readings(path: &str) -> Vec<Reading> {
    let exact: Vec<String> = path.split('/').skip(1).map(decode).collect();
    let mut readings =
        vec![Reading { segments: exact.clone(), is_loose: false }, loose(exact.iter().map(String::as_str))];
    let mut decoded = path.to_owned();
    for _ in 0..MAX_DECODINGS {
        if !decoded.contains(['%', '\\']) {
            break;
        }
        decoded = decode(&decoded);
        readings.push(loose(decoded.split(['/', '\\'])));
    }
    readings
}

/// Whether some server could take `path` for `other`. With a dot segment it could be any.
pub fn may_be(path: &str, other: &str) -> bool {
    let (readings, other) = (readings(path), loose(decode(other).split('/')));
    refuse_dot_segments(&readings).is_err()
        || readings.iter().any(|reading| reading.segments == other.segments)
}

fn loose<'a>(segments: impl Iterator<Item = &'a str>) -> Reading {
    let bare = segments.map(|segment| segment.split([';', '\0']).next().unwrap_or_default().trim());
    Reading { segments: bare.filter(|segment| !segment.is_empty()).map(fold).collect(), is_loose: true }
}

pub fn fold(segment: &str) -> String {
    crate::envelope::json::fold(segment)
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Refuses a path with `.` or `..` in any reading: where it leads is up to the server.
pub fn refuse_dot_segments(readings: &[Reading]) -> Result<()> {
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
    let pairs =
        head.target.query().unwrap_or_default().split(['&', ';']).filter_map(|pair| pair.split_once('='));
    let in_query = pairs
        .filter(|(key, _)| decode(key).replace('.', "_").eq_ignore_ascii_case("_method"))
        .map(|(_, value)| decode(value));
    let mut methods = vec![head.method.clone()];
    for text in std::iter::once(head.method.to_string()).chain(in_headers).chain(in_query) {
        let named =
            text.split(',').filter_map(|name| name.trim().to_ascii_uppercase().parse::<Method>().ok());
        methods.extend(named.filter(|method| *method != head.method));
    }
    methods
}

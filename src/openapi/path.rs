//! An operation's path: its template, and the checks that keep a filled one from being any other path.

use http::Method;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::Result;
use crate::config::{Template, TemplateSegment};
use crate::envelope::json::fold_case;
use crate::protocol::paths;

/// What a description's path may have and a `Template` may not.
const UNSAFE: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'\\').add(b'^').add(b'`').add(b'|').add(b'*');

/// As many as access rules allow for.
const MAX_DECODINGS: usize = 3;

pub fn template(method: &Method, base: &str, path: &str) -> Result<Template> {
    // A fragment lets a description have two operations on one path.
    let path = path.trim().split('#').next().unwrap_or_default();
    let slash = if path.starts_with('/') { "" } else { "/" };
    let template: Template = format!("{method} {base}{slash}{}", utf8_percent_encode(path, UNSAFE))
        .parse()
        .map_err(|_| "its path is not a valid template")?;
    match paths::refuse_dot_segments(&paths::readings(template.path())) {
        Ok(()) => Ok(template),
        Err(_) => Err("its path has `.` or `..` for a segment".into()),
    }
}

/// Splits a path into each field's name with the text before it, and the text after the last.
pub fn split(mut path: &str) -> (Vec<(&str, String)>, &str) {
    let mut fields = Vec::new();
    while let Some((before, after)) = path.split_once('{') {
        let (name, rest) = after.split_once('}').unwrap_or((after, ""));
        fields.push((before, percent_decode_str(name).decode_utf8_lossy().into_owned()));
        path = rest;
    }
    (fields, path)
}

/// Whether every server reads `path` with the segments that it is written with. Some decode it before they route it,
/// so an encoded slash or dot counts.
pub fn keeps_its_segments(path: &str) -> bool {
    let decode = |text: &String| Some(percent_decode_str(text).decode_utf8_lossy().into_owned());
    let mut decoded = std::iter::successors(Some(path.to_owned()), decode).take(1 + MAX_DECODINGS);
    let slashes = path.matches('/').count();
    decoded.all(|text| text.matches('/').count() == slashes && !text.contains(['\\', '\0']))
        && paths::refuse_dot_segments(&paths::readings(path)).is_ok()
}

/// Whether a router might prefer `other` for a request that was made from `own`, as it prefers `/users/me` to
/// `/users/{name}`. With `is_multi_segment`, a field of `own` may take several segments.
pub fn may_shadow(other: &Template, own: &Template, is_multi_segment: bool) -> bool {
    let (count, own_count) = (segments(other).count(), segments(own).count());
    let pairs = || segments(other).zip(segments(own));
    let differ = |pair: (&TemplateSegment, &TemplateSegment)| match pair {
        (TemplateSegment::Literal(a), TemplateSegment::Literal(b)) => fold_case(a) != fold_case(b),
        _ => false,
    };
    other.method == own.method
        && match count == own_count {
            true => !pairs().any(differ) && pairs().any(|(other, own)| fixed_text(other) > fixed_text(own)),
            false => {
                is_multi_segment
                    && count > own_count
                    && !pairs().take_while(|(_, own)| fixed_text(own) == usize::MAX).any(differ)
            }
        }
}

/// Whether a lenient router could match `path` to `template`.
pub fn fits(template: &Template, path: &str) -> bool {
    let mut given = path.split('/').filter(|segment| !segment.is_empty());
    let fits = |segment: &TemplateSegment, text: &str| {
        let text = fold_case(&percent_decode_str(text).decode_utf8_lossy());
        match segment {
            TemplateSegment::Literal(literal) => fold_case(literal) == text,
            TemplateSegment::Field { before, after } => text
                .strip_prefix(&fold_case(before))
                .and_then(|rest| rest.strip_suffix(&fold_case(after)))
                .is_some_and(|value| !value.is_empty()),
        }
    };
    segments(template).all(|segment| given.next().is_some_and(|text| fits(segment, text)))
        && given.next().is_none()
}

fn segments(template: &Template) -> impl Iterator<Item = &TemplateSegment> {
    template
        .segments
        .iter()
        .filter(|segment| !matches!(segment, TemplateSegment::Literal(text) if text.is_empty()))
}

/// How specific a segment is.
fn fixed_text(segment: &TemplateSegment) -> usize {
    match segment {
        TemplateSegment::Literal(_) => usize::MAX,
        TemplateSegment::Field { before, after } => before.len() + after.len(),
    }
}

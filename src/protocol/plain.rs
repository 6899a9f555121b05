//! Plain HTTP: a request is the action whose `http` it fits.

use std::borrow::Cow;

use http::Method;

use super::paths::{self, Reading};
use super::{Dialect, Meaning};
use crate::config::{Action, Actions, Segment, Template};
use crate::error::{Code, Result};
use crate::transport::Head;

/// No honest request overrides its method more often.
const MAX_METHODS: usize = 4;

pub struct Plain;

impl Dialect for Plain {
    fn matches<'a>(&self, head: &Head, _: &Meaning, actions: &'a Actions) -> Result<Vec<Option<&'a Action>>> {
        let (readings, methods) = (paths::readings(head.target.path()), paths::methods(head));
        if actions.are_guarded() || actions.have_schemas() {
            paths::refuse_dot_segments(&readings)?;
            if methods.len() > MAX_METHODS {
                return Err(Code::InvalidRequest.because("the request overrides its method too many times"));
            }
        }
        let mut matches = Vec::new();
        for method in methods.iter().take(MAX_METHODS) {
            for reading in &readings {
                matches.extend(best_fits(actions, method, reading).map(Some));
            }
            // A lenient reading adds rules but grants nothing: a strict router may have another handler there.
            if !readings.first().is_some_and(|exact| is_declared(actions, method, exact)) {
                matches.push(None);
            }
        }
        Ok(matches)
    }
}

/// Whether any action fits the path as written, give or take one trailing slash.
fn is_declared(actions: &Actions, method: &Method, exact: &Reading) -> bool {
    let fits = |reading: &Reading| fitting(actions, method, reading).next().is_some();
    fits(exact) || {
        let mut segments = exact.segments.clone();
        if segments.pop_if(|last| last.is_empty()).is_none() {
            segments.push(String::new());
        }
        fits(&Reading { segments, is_loose: false })
    }
}

/// Of the actions that fit, those with the most literal segments, as routers prefer them. Several actions
/// may share a request, and then the rules of all apply.
fn best_fits<'a>(
    actions: &'a Actions,
    method: &Method,
    reading: &Reading,
) -> impl Iterator<Item = &'a Action> + use<'a> {
    let mut fits: Vec<_> = fitting(actions, method, reading).collect();
    fits.sort_by_key(|(_, action)| &action.name);
    let best = fits.iter().map(|(literals, _)| *literals).max();
    fits.into_iter().filter(move |(literals, _)| Some(*literals) == best).map(|(_, action)| action)
}

fn fitting<'a>(
    actions: &'a Actions,
    method: &Method,
    reading: &Reading,
) -> impl Iterator<Item = (usize, &'a Action)> {
    let folded = reading.segments.iter().map(|segment| match reading.is_loose {
        true => Cow::Borrowed(segment.as_str()),
        false => Cow::Owned(paths::fold(segment)),
    });
    actions.under(folded).filter_map(|action| Some((fit(action.http.as_ref()?, method, reading)?, action)))
}

fn fit(template: &Template, method: &Method, reading: &Reading) -> Option<usize> {
    // Frameworks answer HEAD with their GET handler.
    if template.method != method && (method, &template.method) != (&Method::HEAD, &Method::GET) {
        return None;
    }
    let fold = |text: &str| if reading.is_loose { paths::fold(text) } else { text.to_owned() };
    let wanted = template
        .segments
        .iter()
        .filter(|segment| !reading.is_loose || **segment != Segment::Literal(String::new()));
    let (mut given, mut literals) = (reading.segments.iter(), 0);
    for segment in wanted {
        let text = given.next()?;
        literals += match segment {
            Segment::Literal(literal) => (fold(literal) == *text).then_some(2)?,
            Segment::Field { before, after } => {
                let value = text.strip_prefix(&fold(before))?.strip_suffix(&fold(after))?;
                (!value.is_empty()).then_some(usize::from(value != text))?
            }
        };
    }
    given.next().is_none().then_some(literals)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Config;

    fn names(method: Method, target: &str) -> Option<Vec<String>> {
        let config = "agent: a\nactions:
            wipe: {http: POST /admin/wipe, allow: []}
            item: {http: 'GET /items/{id}'}
            secret: {http: GET /items/secret, allow: []}";
        let config = Config::from_yaml(config).unwrap();
        let head = Head {
            method,
            host: "a".parse().unwrap(),
            target: target.parse().unwrap(),
            headers: Default::default(),
        };
        let matches = Plain.matches(&head, &Meaning::default(), &config.actions).ok()?;
        Some(
            matches.iter().map(|action| action.map_or("none".into(), |action| action.name.clone())).collect(),
        )
    }

    #[test]
    fn a_literal_wins_over_a_field_and_every_reading_counts() {
        assert_eq!(names(Method::GET, "/items/7").unwrap(), ["item", "item"]);
        assert_eq!(names(Method::HEAD, "/items/secret").unwrap(), ["secret", "secret"]);
        assert_eq!(names(Method::GET, "/items/SECRET").unwrap(), ["item", "secret"]);
        assert_eq!(names(Method::GET, "/admin/wipe?_method=post").unwrap(), ["none", "wipe", "wipe"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_spelling_hides_a_guarded_action(
            target in "/{1,2}(x/(\\.|%2e){2}/)?(a|A|%61|%2561)dmin(;x)?(/|//|%2[fF]|%5c|/\\./)w(i|I)pe(;y=1|/|%20)?",
        ) {
            prop_assert!(names(Method::POST, &target).is_none_or(|names| names.contains(&"wipe".into())));
        }
    }
}

//! `app.speaks: http`: a request's action is the one whose `http` template it matches.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::iter::repeat;

use http::Method;

use crate::config::{Action, Actions, Template, TemplateSegment, allows_unconditionally};
use crate::envelope::Agent;
use crate::envelope::json::fold_case;
use crate::error::{Code, Result};
use crate::protocol::dialect::{Dialect, RequestInfo};
use crate::protocol::wire::paths::{self, PathReading};
use crate::transport::Head;

/// No real client overrides a request's method more often.
const MAX_METHODS: usize = 4;

pub struct HttpDialect;

impl Dialect for HttpDialect {
    fn matches<'a>(
        &self,
        head: &Head,
        info: &RequestInfo,
        actions: &'a Actions,
    ) -> Result<Vec<Option<&'a Action>>> {
        let (readings, mut methods) = (paths::readings(head.target.path()), paths::methods(head));
        methods.extend_from_slice(&info.method_overrides);
        if actions.have_access_rules() || actions.have_schemas() {
            paths::refuse_dot_segments(&readings)?;
            if methods.len() > MAX_METHODS {
                return Err(Code::InvalidRequest.because("the request overrides its method too many times"));
            }
        }
        let strict = || readings.iter().filter(|reading| !reading.is_loose);
        let mut matches = Vec::new();
        for method in methods.iter().take(MAX_METHODS) {
            // Most frameworks answer HEAD with their GET handler, and some look further.
            let served_as = || (method == Method::HEAD).then_some(&Method::GET).into_iter().chain([method]);
            for method in served_as() {
                let is_sure =
                    |action: &Action| strict().all(|reading| matches_as_written(action, method, reading));
                for reading in &readings {
                    matches.extend(best_matches(actions, method, reading, is_sure).map(Some));
                }
            }
            // A lenient reading adds rules but grants nothing: a strict router may have another handler there.
            let is_declared = |reading| {
                candidates(actions, reading)
                    .any(|action| served_as().any(|method| matches_as_written(action, method, reading)))
            };
            if !strict().all(is_declared) {
                matches.push(None);
            }
        }
        Ok(matches)
    }
}

/// The declared actions that a plain HTTP request could be for.
pub fn matching_routes<'a>(actions: &'a Actions, head: &Head) -> Result<Vec<&'a Action>> {
    Ok(HttpDialect.matches(head, &RequestInfo::default(), actions)?.into_iter().flatten().collect())
}

/// Whether a plain HTTP request could be for an action that has an `allow`.
pub fn is_guarded_route(actions: &Actions, head: &Head) -> bool {
    matching_routes(actions, head)
        .ok()
        .is_none_or(|routes| routes.iter().any(|action| action.allow.is_some()))
}

/// Whether the request's path has a rule for another method that may refuse `sender`.
pub fn guards_another_method(actions: &Actions, head: &Head, sender: &Agent) -> bool {
    paths::readings(head.target.path()).iter().any(|reading| {
        candidates(actions, reading).any(|action| {
            let fits = |http: &Template| {
                http.method != head.method && RouteMatch::try_match(action, &http.method, reading).is_some()
            };
            action.allow.as_ref().is_some_and(|rules| !allows_unconditionally(rules, sender))
                && action.http.as_ref().is_some_and(fits)
        })
    })
}

/// Whether the strict reading matches, ignoring one trailing slash.
fn matches_as_written(action: &Action, method: &Method, strict: &PathReading) -> bool {
    let fits = |reading: &PathReading| RouteMatch::try_match(action, method, reading).is_some();
    fits(strict) || {
        let mut segments = strict.segments.clone();
        if segments.pop_if(|last| last.is_empty()).is_none() {
            segments.push(String::new());
        }
        fits(&PathReading { segments, is_loose: false })
    }
}

/// The actions that match, the most specific first. The rules of all of them apply. Routers prefer the more
/// specific route, so that one replaces a wider one if it `is_sure` to be the route taken.
fn best_matches<'a>(
    actions: &'a Actions,
    method: &Method,
    reading: &PathReading,
    is_sure: impl Fn(&Action) -> bool,
) -> impl Iterator<Item = &'a Action> {
    let mut fits: Vec<_> = candidates(actions, reading)
        .filter_map(|action| RouteMatch::try_match(action, method, reading))
        .collect();
    fits.sort_by_key(|fit| {
        (Reverse(fit.specificity().map(|part| part as usize).sum::<usize>()), &fit.action.name)
    });
    (0..fits.len()).filter_map(move |at| {
        let is_replaced =
            fits[..at].iter().any(|closer| closer.replaces(&fits[at]) && is_sure(closer.action));
        (!is_replaced).then_some(fits[at].action)
    })
}

fn candidates<'a>(actions: &'a Actions, reading: &PathReading) -> impl Iterator<Item = &'a Action> {
    actions.candidates_for_path(reading.segments.iter().map(|segment| match reading.is_loose {
        true => Cow::Borrowed(segment.as_str()),
        false => Cow::Owned(fold_case(segment)),
    }))
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Specificity {
    Wildcard,
    Field,
    FieldWithText,
    Literal,
}

/// An action whose template a request matches.
struct RouteMatch<'a> {
    action: &'a Action,
    template: &'a Template,
    is_loose: bool,
    /// The number of segments in the request's path.
    segments: usize,
}

impl<'a> RouteMatch<'a> {
    fn try_match(action: &'a Action, method: &Method, reading: &PathReading) -> Option<Self> {
        let template =
            action.http.as_ref().filter(|http| http.method == method || http.is_for_any_method())?;
        let fit = Self { action, template, is_loose: reading.is_loose, segments: reading.segments.len() };
        let fold = |text: &str| if reading.is_loose { fold_case(text) } else { text.to_owned() };
        let mut given = reading.segments.iter();
        for segment in fit.template_segments() {
            let text = given.next()?;
            let fits = match segment {
                TemplateSegment::Literal(literal) => fold(literal) == *text,
                TemplateSegment::Field { before, after } => {
                    !text.strip_prefix(&fold(before))?.strip_suffix(&fold(after))?.is_empty()
                }
            };
            fits.then_some(())?;
        }
        (template.is_prefix || given.next().is_none()).then_some(fit)
    }

    fn template_segments(&self) -> impl Iterator<Item = &'a TemplateSegment> {
        let is_dropped =
            |segment: &TemplateSegment| self.is_loose && *segment == TemplateSegment::Literal(String::new());
        self.template.segments.iter().filter(move |segment| !is_dropped(segment))
    }

    /// How specific the template is in its method, in the end of its path, and in each segment.
    fn specificity(&self) -> impl Iterator<Item = Specificity> {
        let segments = self.template_segments().map(|segment| match segment {
            TemplateSegment::Literal(_) => Specificity::Literal,
            TemplateSegment::Field { before, after } if before.is_empty() && after.is_empty() => {
                Specificity::Field
            }
            TemplateSegment::Field { .. } => Specificity::FieldWithText,
        });
        [self.template.is_for_any_method(), self.template.is_prefix]
            .map(|is_wildcard| if is_wildcard { Specificity::Wildcard } else { Specificity::Literal })
            .into_iter()
            .chain(segments.chain(repeat(Specificity::Wildcard)).take(self.segments))
    }

    fn replaces(&self, wider: &Self) -> bool {
        let parts = || self.specificity().zip(wider.specificity());
        // Declaring a route without an `allow` must not lift the rule of a wildcard that covers it.
        let lifts_a_rule =
            wider.template.has_wildcard() && wider.action.allow.is_some() && self.action.allow.is_none();
        !lifts_a_rule && parts().all(|(own, other)| own >= other) && parts().any(|(own, other)| own > other)
    }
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
        let matches = HttpDialect.matches(&head, &RequestInfo::default(), &config.actions).ok()?;
        Some(
            matches.iter().map(|action| action.map_or("none".into(), |action| action.name.clone())).collect(),
        )
    }

    #[test]
    fn a_literal_wins_over_a_field_and_every_reading_counts() {
        assert_eq!(names(Method::GET, "/items/7").unwrap(), ["item", "item"]);
        assert_eq!(names(Method::HEAD, "/items/secret").unwrap(), ["secret", "secret"]);
        assert_eq!(names(Method::GET, "/items/SECRET").unwrap(), ["item", "secret", "item"]);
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

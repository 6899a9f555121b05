//! The path of an agent's URL, under which all its requests go.

use std::fmt;
use std::str::FromStr;

use http::uri::PathAndQuery;

use super::Template;
use crate::error::quoted;

/// It has no slash at its end, and may be empty. Inside the sidecar a request's target is without it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BasePath(String);

impl BasePath {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, target: &str) -> bool {
        target.strip_prefix(&self.0).is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '?']))
    }

    /// What follows it in `target`, however often it is repeated. That may be empty, or start with the query.
    pub fn strip<'a>(&self, mut target: &'a str) -> &'a str {
        while !self.is_empty() && self.contains(target) {
            target = &target[self.0.len()..];
        }
        target
    }

    pub fn strip_from_route(&self, route: Template) -> Template {
        if self.is_empty() {
            return route;
        }
        let rest = self.strip(&route.target);
        let stripped =
            format!("{} {}{rest}", route.method, if rest.starts_with('/') { "" } else { "/" }).parse();
        let Ok(stripped) = stripped else { return route };
        Template { is_prefix: route.is_prefix, ..stripped }
    }

    /// `target` with this before it once. The root is the base path itself, which is often an endpoint.
    pub fn prepend(&self, target: &str) -> String {
        let rest = self.strip(target);
        let of_root = rest.strip_prefix('/').filter(|query| query.is_empty() || query.starts_with('?'));
        // A redirect may have put a slash after the base path.
        format!("{self}{}", of_root.filter(|_| rest == target && !self.is_empty()).unwrap_or(rest))
    }
}

impl FromStr for BasePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_segment = |segment| !["", ".", ".."].contains(&segment);
        match text.is_empty()
            || text.parse::<PathAndQuery>().is_ok() && text.split('/').skip(1).all(is_segment)
        {
            true => Ok(Self(text.to_owned())),
            false => Err(format!("{} is not a base path such as /api/v2", quoted(text))),
        }
    }
}

impl fmt::Display for BasePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

//! Which declared actions apply to a call that its protocol names.

use std::sync::LazyLock;

use super::plain::Plain;
use super::{Dialect, Meaning};
use crate::config::{Action, Actions};
use crate::error::Result;
use crate::transport::Head;

static OPEN: LazyLock<Action> = LazyLock::new(Action::default);

/// Stands in for an undeclared step that a client must take before it can call anything, such as a
/// handshake. It has no rule of its own, so `inbound.allow` decides.
pub fn open() -> &'static Action {
    &OPEN
}

/// What `declared` gives for each method, and any action whose `http` the request fits: a body that looks
/// like a harmless method must not open a guarded route.
pub fn matches<'a>(
    head: &Head,
    meaning: &Meaning,
    actions: &'a Actions,
    declared: impl Fn(&str) -> Vec<Option<&'a Action>>,
) -> Result<Vec<Option<&'a Action>>> {
    let mut routes = Plain.matches(head, meaning, actions)?;
    routes.retain(|route| route.is_some() || meaning.actions.is_empty());
    Ok(meaning.actions.iter().flat_map(|method| declared(method)).chain(routes).collect())
}

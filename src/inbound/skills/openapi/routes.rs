//! The config's `actions` merged over a description's operations, as the table that requests are matched against.

use crate::config::{Action, Actions, BasePath, Config, Speaks, Template, Unmatched};
use crate::error::{nearest, nearest_hint};
use crate::openapi::Description;

pub struct Routes {
    /// It has the operations that do not count too, so that their requests do not pass for those of others.
    pub actions: Actions,
    /// Routes that may also reach a guarded operation. They add its rule to a request that matches nothing, and so
    /// open no route.
    pub other_routes: Actions,
    /// The actions that have an `allow`, and neither an `http` nor an operation. The route that such a rule was meant
    /// for may still be there, under another name.
    pub stray_rules: Vec<String>,
}

impl Routes {
    pub fn new(config: &Config, description: &Description, app_base: &BasePath) -> Self {
        let (mut actions, mut other_routes, mut stray_rules) = (Vec::new(), Vec::new(), Vec::new());
        for action in config.actions.iter() {
            if action.http.is_some() {
                actions.push(action.clone());
            } else if description.get(&action.name).is_none() {
                if action.allow.is_some() && config.speaks() == Speaks::Http {
                    stray_rules.push(action.name.clone());
                } else {
                    actions.push(Action { http: Template::for_action(&action.name).ok(), ..action.clone() });
                }
            }
        }
        for operation in description.operations() {
            let mut action = match config.actions.get(&operation.name) {
                Some(action) => action.clone(),
                None => Action { name: operation.name.clone(), ..Action::default() },
            };
            action.is_operation = config.speaks() == Speaks::Http;
            // It describes the flat payload, and not the request's body.
            if action.is_operation && operation.is_skill() {
                action.payload.schema = None;
            }
            if action.allow.is_some() && config.inbound.unmatched == Unmatched::Allow {
                let rule = |http| Action { http: Some(http), ..action.clone() };
                other_routes.extend(operation.other_routes(app_base).map(rule));
            }
            actions.push(Action { http: Some(Template::clone(&operation.route)), ..action });
        }
        Self {
            actions: config.actions.with_routes(actions),
            other_routes: config.actions.with_routes(other_routes),
            stray_rules,
        }
    }
}

/// For the operator, as it names an operation that a caller may not be meant to see.
pub fn explain_stray(description: &Description, name: &str) -> String {
    let hint = nearest_hint(
        nearest(name, description.operations().map(|operation| operation.name.as_str())).as_slice(),
    );
    format!(
        "no operation has this name, so its rule applies to every call that has none of its own; rename it, or give it `http`{hint}"
    )
}

//! Resolves a call to its action, and to the declared actions whose access rules apply to it. This runs in the
//! receiving sidecar.

use bytes::Bytes;

use super::dialect::{Dialect, RequestInfo};
use super::envelope;
use super::inspect::{dialect_for, has_idempotent_method, inspect_leniently, inspect_strictly};
use super::plain_http::{HttpDialect, guards_another_method, method_override, template};
use super::wire::{jsonrpc, paths};
use crate::config::{Action, Actions, Config, Speaks, allows_unconditionally};
use crate::envelope::HeaderText;
use crate::error::Result;
use crate::transport::{BodyBuffer, Call, Head};

#[derive(Default)]
pub struct ResolvedAction<'a> {
    /// The name of a declared action or of a protocol's method. `None` for other calls, which are known by their
    /// paths.
    pub name: Option<HeaderText>,
    /// Every action name that the call could have for the agent, as with a batch. A rule's condition must hold for
    /// each.
    pub all_names: Vec<String>,
    /// The actions whose rules all apply. `None` stands for an undeclared action that the call could also be.
    pub matches: Vec<Option<&'a Action>>,
    /// Whether the call matched only by the A2A or MCP method in its body. Anyone can send such a body to another
    /// route, so the match counts only if the agent serves that protocol at this path.
    pub needs_endpoint_check: bool,
    pub idempotent: bool,
    /// The JSON payload of a skill call that has become the request of the first of `matches`.
    pub payload: Option<Bytes>,
}

/// Turns `call` into the request that the agent will really get, and resolves its action from that. `actions` are the
/// config's, perhaps with the operations of a description.
///
/// `step` is the action of a request that is known to be part of the protocol but has no method, such as an OAuth
/// request of MCP's.
pub async fn resolve_action<'a>(
    config: &Config,
    actions: &'a Actions,
    buffer: &BodyBuffer,
    call: &mut Call,
    step: Option<&str>,
) -> Result<ResolvedAction<'a>> {
    let speaks = config.speaks();
    let requested = call.envelope.action.take().filter(|_| call.head.is_for_message());
    match (speaks, &requested) {
        (Speaks::Envelope, _) => envelope::set_action_header(call, requested.as_ref()),
        (_, Some(action)) => Box::pin(template::apply(config, buffer, &action.decode(), call)).await?,
        (_, None) => {}
    }

    let dialect = dialect_for(speaks, jsonrpc::may_be_rpc_endpoint(config, &call.head));
    let has_methods = matches!(speaks, Speaks::A2a | Speaks::Mcp);
    let has_rules =
        actions.have_access_rules() || !allows_unconditionally(&config.inbound.allow, &call.envelope.sender);
    let mut info = match has_methods {
        true if step.is_some() => {
            RequestInfo { actions: Vec::from_iter(step.map(Into::into)), ..RequestInfo::default() }
        }
        true if has_rules => Box::pin(inspect_strictly(dialect, buffer, call)).await?,
        true => Box::pin(inspect_leniently(dialect, buffer, call)).await,
        false => dialect.inspect(&call.head, &[])?,
    };
    if actions.have_access_rules()
        && speaks != Speaks::Envelope
        && method_override::may_be_form(&call.head)
        && guards_another_method(actions, &call.head, &call.envelope.sender)
    {
        info.method_overrides = Box::pin(method_override::read(buffer, call)).await?;
    }
    let mut resolved = match actions.is_empty() && (!has_rules || speaks == Speaks::Envelope) {
        true => ResolvedAction::default(),
        false => match_actions(config, actions, dialect, &call.head, &info).map_err(|error| {
            template::add_suggestions(
                config,
                info.actions.first().map_or("", |name| name),
                &call.envelope.sender,
                error,
            )
        })?,
    };
    resolved.needs_endpoint_check &= step.is_none();
    let declared = resolved.matches.first().copied().flatten().map(|action| &action.name);
    // A method has one canonical name, whichever of its names it is declared under.
    let method = info.actions.first();
    resolved.name = method
        .filter(|_| has_methods)
        .or(declared)
        .or(method)
        .map(|name| HeaderText::new(name))
        .or(requested);
    // A path that matches no action must not be mistaken for the action of the same name.
    let by_path =
        || Some(call.head.path_action()).filter(|path| !path.is_empty() && actions.get(path).is_none());
    call.envelope.action = resolved.name.clone().or_else(|| by_path().map(HeaderText::from_encoded));
    let are_declared_idempotent = are_idempotent(resolved.matches.iter().copied())
        || are_idempotent(info.actions.iter().map(|method| actions.get(method)));
    resolved.idempotent =
        info.idempotent || are_declared_idempotent || has_idempotent_method(speaks, &call.head);
    Ok(resolved)
}

fn match_actions<'a>(
    config: &Config,
    actions: &'a Actions,
    dialect: &dyn Dialect,
    head: &Head,
    info: &RequestInfo,
) -> Result<ResolvedAction<'a>> {
    let speaks = config.speaks();
    let mut resolved =
        ResolvedAction { matches: dialect.matches(head, info, actions)?, ..ResolvedAction::default() };
    let (mut methods, mut first_route) = (&[][..], 0);
    if matches!(speaks, Speaks::A2a | Speaks::Mcp) {
        // A body that looks like a harmless method must not bypass the rules of the route that it is sent to.
        let mut routes = HttpDialect.matches(head, info, actions)?;
        resolved.needs_endpoint_check = !info.actions.is_empty() && routes.iter().any(Option::is_none);
        routes.retain(|route| route.is_some() || info.actions.is_empty());
        (methods, first_route) = (&info.actions[..], resolved.matches.len());
        resolved.matches.extend(routes);
    }
    let rules = resolved.matches.iter().flatten().flat_map(|action| action.allow.iter().flatten());
    if rules.chain(&config.inbound.allow).any(|rule| rule.tests_action()) && speaks != Speaks::Envelope {
        paths::refuse_dot_segments(&paths::readings(head.target.path()))?;
        let routes = resolved.matches[first_route..].iter().map(|route| match route {
            Some(action) => action.name.clone(),
            None => HeaderText::from_encoded(head.path_action()).decode().into_owned(),
        });
        resolved.all_names = methods.iter().cloned().chain(routes).collect();
        resolved.all_names.dedup();
    }
    Ok(resolved)
}

/// Whether there are any actions, and all are declared as idempotent.
fn are_idempotent<'a>(mut actions: impl ExactSizeIterator<Item = Option<&'a Action>>) -> bool {
    actions.len() > 0 && actions.all(|action| action.is_some_and(|action| action.idempotent))
}

//! Finds a call's entry under its route's `actions`, for direct and durable calls alike.

use crate::config::{Mode, Route, Speaks, mcp};
use crate::envelope::HeaderText;
use crate::protocol::{self, a2a};
use crate::transport::{BodyBuffer, Call};

/// The entry of `route.actions` for the action that the envelope names, or else for the call's A2A or MCP
/// `methods`, or else for its path. A batch takes the entry of its strictest member.
pub fn find_entry<'a>(route: &'a Route, call: &Call, methods: &[String]) -> Option<(&'a String, &'a Route)> {
    if route.actions.is_empty() {
        return None;
    }
    if let Some(named) = &call.envelope.action {
        let name = named.decode();
        let for_skill = || entry_for_skill(route, &name).filter(|_| call.head.is_for_message());
        return route.actions.get_key_value(&*name).or_else(for_skill);
    }
    let of_path = route.actions.get_key_value(call.head.path_action());
    let strictness = |entry: &Option<(_, &Route)>| {
        let policy = entry.map_or(route, |(_, policy)| policy);
        (policy.seal, policy.delivery == Mode::Durable, entry.is_some())
    };
    let members = methods.iter().rev().map(|method| entry_for_method(route, method).or(of_path));
    members.max_by_key(strictness).unwrap_or(of_path)
}

/// The policy for a call, which is the route's own if none of its `actions` matches.
pub fn policy<'a>(route: &'a Route, call: &Call, methods: &[String]) -> &'a Route {
    find_entry(route, call, methods).map_or(route, |(_, policy)| policy)
}

/// A tool's entry covers its skill. The recipient may speak anything, so the entry of a whole method counts only where it
/// asks for a stronger seal.
fn entry_for_skill<'a>(route: &'a Route, skill: &str) -> Option<(&'a String, &'a Route)> {
    let methods =
        [mcp::CALL, a2a::methods::SEND].into_iter().filter_map(|method| entry_for_method(route, method));
    let sealed = methods.filter(|(_, entry)| entry.seal > route.seal).max_by_key(|(_, entry)| entry.seal);
    route.actions.get_key_value(&format!("{}:{skill}", mcp::CALL)).or(sealed)
}

/// An A2A method may be listed under any of its spellings, and `tools/call` stands for each `tools/call:NAME`.
fn entry_for_method<'a>(route: &'a Route, method: &str) -> Option<(&'a String, &'a Route)> {
    let actions = &route.actions;
    actions
        .get_key_value(method)
        .or_else(|| actions.get_key_value(method.split_once(':')?.0))
        .or_else(|| actions.iter().find(|(name, _)| a2a::methods::name(name) == a2a::methods::name(method)))
}

/// Returns the policy for a call that may be durable. If it is, its envelope gets the action's name, which the
/// outbox stores. The recipient may be down or behind a broker, and cannot say what it speaks, so the
/// request is read as either protocol.
pub async fn name_durable<'a>(route: &'a Route, buffer: &BodyBuffer, call: &mut Call) -> &'a Route {
    let is_durable = |policy: &Route| policy.delivery == Mode::Durable;
    let may_be_durable =
        call.envelope.requires_ack || is_durable(route) || route.actions.values().any(is_durable);
    let is_plain = call.envelope.action.is_none() && !call.head.is_for_message() && !call.head.is_grpc();
    if route.actions.is_empty() || !may_be_durable || !is_plain {
        return policy(route, call, &[]);
    }
    // Reading it as MCP finds any JSON-RPC method. Reading it as A2A also finds the REST routes.
    let mut methods = protocol::inspect(Speaks::Mcp, buffer, call).await.actions;
    if methods.is_empty() {
        methods = protocol::inspect(Speaks::A2a, buffer, call).await.actions;
    }
    let Some((name, policy)) = find_entry(route, call, &methods) else { return route };
    if (call.envelope.requires_ack || is_durable(policy)) && name != call.head.path_action() {
        call.envelope.action = Some(HeaderText::new(name));
    }
    policy
}

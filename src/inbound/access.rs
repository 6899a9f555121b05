//! The access rules: who may call the agent, and which actions.

use std::fmt::Display;

use super::conditions::{ConditionInput, PayloadReader, user_variable};
use super::skills::Api;
use crate::config::{Action, Config, Rule, Unmatched, allows_unconditionally};
use crate::envelope::{Agent, User};
use crate::error::{Code, Error, Result};
use crate::protocol::ResolvedAction;
use crate::telemetry::debug_call;
use crate::transport::{BodyBuffer, Call};

pub fn allows_sender(config: &Config, sender: &Agent) -> bool {
    config.inbound.allow.iter().any(|rule| rule.from.covers(sender))
}

/// The part of `inbound.allow` that needs only the sender, so that a stranger's body is never buffered.
/// `call` is only for the log.
pub fn check_sender(config: &Config, sender: &Agent, call: Option<&Call>) -> Result<()> {
    if !allows_sender(config, sender) {
        call.inspect(|call| log_rules(call, "inbound.allow", &config.inbound.allow));
        return Err(refuse_sender(
            sender,
            call,
            "inbound.allow",
            format!("{sender} may not call {}", config.agent),
        ));
    }
    Ok(())
}

/// The part of an action's `allow` that needs only the sender.
pub fn check_action_sender(call: &Call, action: &Action) -> Result<()> {
    let sender = &call.envelope.sender;
    let Some(rules) =
        action.allow.as_ref().filter(|rules| !rules.iter().any(|rule| rule.from.covers(sender)))
    else {
        return Ok(());
    };
    let key = format!("actions.{}.allow", action.name);
    log_rules(call, &key, rules);
    Err(refuse(call, &key, format!("{sender} may not call `{}`", action.name)))
}

/// `inbound.allow` must allow the call, and so must every action that it could be.
pub async fn check_call(
    config: &Config,
    buffer: &BodyBuffer,
    call: &mut Call,
    resolved: &ResolvedAction<'_>,
    api: Option<&Api>,
) -> Result<()> {
    let (matches, names) = (&resolved.matches, &resolved.all_names);
    let first = matches.first().copied().flatten();
    let payload = PayloadReader { config, buffer, resolved, api, subject: first };
    log_rules(call, "inbound.allow", &config.inbound.allow);
    if !allows_unconditionally(&config.inbound.allow, &call.envelope.sender) {
        Box::pin(check_conditions(
            &config.inbound.allow,
            "inbound.allow",
            config.agent.as_str(),
            &payload,
            names,
            call,
        ))
        .await?;
    }
    if !config.actions.have_access_rules() {
        return Ok(());
    }
    let mut previous = None;
    for &action in matches.iter().flatten() {
        // A call often matches one action twice, by its name and by its route.
        if previous.replace(action).is_some_and(|previous| std::ptr::eq(previous, action)) {
            continue;
        }
        let Some(rules) = &action.allow else { continue };
        log_rules(call, format_args!("actions.{}.allow", action.name), rules);
        if !allows_unconditionally(rules, &call.envelope.sender) {
            let (key, what) = (format!("actions.{}.allow", action.name), format!("`{}`", action.name));
            let payload = PayloadReader { subject: Some(action), ..payload };
            Box::pin(check_conditions(rules, &key, &what, &payload, names, call)).await?;
        }
    }
    if !matches.is_empty() && matches.iter().all(Option::is_some) {
        return Ok(());
    }
    let is_denied = config.inbound.unmatched == Unmatched::Deny;
    let result = if is_denied { "denies" } else { "allows" };
    debug_call!(call.envelope.message_id, key = "inbound.unmatched", result, "access rule");
    if is_denied {
        let name = resolved.name.as_ref().map_or(call.head.path_action().into(), |name| name.decode());
        let hint = config.similar_actions_hint(&name, &call.envelope.sender);
        return Err(refuse(
            call,
            "inbound.unmatched",
            format!("the call matches none of the agent's actions{hint}"),
        ));
    }
    Ok(())
}

/// `inbound.allow` must allow the call, and so must the `allow` of the workflow that it runs.
pub async fn check_workflow(
    config: &Config,
    buffer: &BodyBuffer,
    call: &mut Call,
    name: &str,
    allow: &[Rule],
) -> Result<()> {
    let payload =
        PayloadReader { config, buffer, resolved: &ResolvedAction::default(), api: None, subject: None };
    for (rules, key) in
        [(&config.inbound.allow[..], "inbound.allow".to_owned()), (allow, format!("workflows.{name}.allow"))]
    {
        log_rules(call, &key, rules);
        if !allows_unconditionally(rules, &call.envelope.sender) {
            check_conditions(rules, &key, &format!("`{name}`"), &payload, &[], call).await?;
        }
    }
    Ok(())
}

/// Whether the call's admission depended on its A2A or MCP method, which a body can claim on any path.
pub fn is_allowed_by_method(config: &Config, sender: &Agent) -> bool {
    config.actions.have_access_rules() && config.inbound.unmatched == Unmatched::Deny
        || !allows_unconditionally(&config.inbound.allow, sender)
}

pub fn refuse_off_endpoint(config: &Config, call: &Call) -> Error {
    let cause = format!(
        "the call names a method of {}, but is for a route where the agent is not known to serve that; set \
         `app.rpc_path`, or declare the route under `actions`",
        config.speaks().to_string().to_uppercase()
    );
    refuse(
        call,
        if config.actions.have_access_rules() { "inbound.unmatched" } else { "inbound.allow" },
        cause,
    )
}

/// Logs a refusal from another module like those of the rules.
pub fn log_refusal(call: &Call, error: Error) -> Error {
    match (error.code, &error.key) {
        (Code::Forbidden, Some(rule)) => refuse(call, rule, error.detail.to_string()),
        _ => error,
    }
}

/// Logs that a user has named a task or a session that is not known as theirs.
pub fn log_foreign(call: &Call, kind: &str) {
    refuse(call, "owner", format!("it names a {kind} that is not its user's"));
}

/// Passes if the condition of any rule for this sender holds, under each of the call's `names`. A refusal
/// names the first such rule.
async fn check_conditions(
    rules: &[Rule],
    key: &str,
    what: &str,
    payload: &PayloadReader<'_>,
    names: &[String],
    call: &mut Call,
) -> Result<()> {
    let sender = call.envelope.sender.clone();
    let own = rules.iter().enumerate().filter(|(_, rule)| rule.from.covers(&sender));
    let conditions: Vec<_> = own.filter_map(|(index, rule)| Some((index, rule.when.as_ref()?))).collect();
    let Some(&(index, _)) = conditions.first() else {
        return Err(refuse(call, key, format!("{sender} may not call {what}")));
    };
    let needs_payload = conditions.iter().any(|(_, when)| when.reads_payload());
    let mut input = ConditionInput::from_call(call, needs_payload.then_some(payload)).await?;
    let needs_user = conditions.iter().any(|(_, when)| when.reads_user());
    input.user = needs_user.then(|| user_variable(&call.envelope)).flatten();
    let mut other_names = names.iter();
    let outcome = loop {
        let outcomes: Vec<_> = conditions.iter().map(|(_, when)| input.evaluate(when)).collect();
        for ((index, _), outcome) in conditions.iter().zip(&outcomes) {
            debug_call!(
                call.envelope.message_id,
                key = format!("{key}.{index}.when"),
                result = outcome.map_or("error", |holds| if holds { "true" } else { "false" }),
                "access condition"
            );
        }
        match other_names.next() {
            _ if !outcomes.contains(&Some(true)) => break outcomes[0],
            Some(name) => input.action.clone_from(name),
            None => return Ok(()),
        }
    };
    let why = match (outcome, input.payload) {
        (Some(_), _) => "its rule's `when` is false",
        (None, Err(cause)) => cause,
        (None, _) if needs_user && call.envelope.user.is_none() => {
            "its rule's `when` reads `user`, and the call has none; each agent on its way must pass on \
             `traceparent` and `tracestate`"
        }
        (None, _) if needs_user && input.user.is_none() => {
            "its rule's `when` reads `user`, and the user's gateway is not under `inbound.gateways`"
        }
        (None, Ok(_)) => "its rule's `when` failed, as on a field that is missing or of another type",
    };
    Err(refuse(
        call,
        &format!("{key}.{index}.when"),
        format!("{sender} may not make this call to {what}: {why}"),
    ))
}

/// Logs how each of the `rules` under `key` treats the sender, up to the first that allows the call outright.
fn log_rules(call: &Call, key: impl Display, rules: &[Rule]) {
    if !tracing::enabled!(tracing::Level::DEBUG) {
        return;
    }
    for (index, rule) in rules.iter().enumerate() {
        let applies = rule.from.covers(&call.envelope.sender);
        let result = match (applies, &rule.when) {
            (false, _) => "does not name the sender",
            (true, Some(_)) => "depends on its `when`",
            (true, None) => "allows",
        };
        debug_call!(call.envelope.message_id, key = format!("{key}.{index}"), from = %rule.from, result, "access rule");
        if applies && rule.when.is_none() {
            return;
        }
    }
}

fn refuse(call: &Call, rule: &str, cause: String) -> Error {
    refuse_sender(&call.envelope.sender, Some(call), rule, cause)
}

/// Logged here, so that a refusal is on record whatever `telemetry.access_log` says.
fn refuse_sender(peer: &Agent, call: Option<&Call>, rule: &str, cause: String) -> Error {
    let action = call.map(|call| call.label().decode().into_owned());
    let message_id = call.map(|call| call.envelope.message_id.decode());
    let user = call.and_then(|call| call.envelope.believed_user());
    let (user, user_issuer) = (user.map(User::sub), user.map(User::issuer));
    tracing::warn!(%peer, action, message_id = message_id.as_deref(), user, user_issuer, rule, cause, "refused");
    Code::Forbidden.because(cause).key(rule)
}

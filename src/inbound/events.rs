//! Resolves the action of a topic's event, and makes it the request that the agent subscribed with.

use std::sync::LazyLock;

use super::{HeldOffer, Inbound};
use crate::config::{Action, Config, Speaks, Template};
use crate::envelope::{HeaderText, Topic};
use crate::error::{Code, Result};
use crate::protocol::ResolvedAction;
use crate::transport::Call;

/// A subscription counts as an action that has no rule of its own, so an event needs to match no other.
static SUBSCRIPTION: LazyLock<Action> = LazyLock::new(Action::default);

/// The rules of any action that the event does match still apply.
pub async fn resolve_action<'a>(
    inbound: &Inbound,
    config: &'a Config,
    held: &'a HeldOffer,
    topic: &Topic,
    call: &mut Call,
) -> Result<ResolvedAction<'a>> {
    let unknown = || {
        Code::UnknownAction
            .because(format!("{} does not subscribe to {topic}", config.agent))
            .key("subscribe")
    };
    let request = config.subscribe.get(topic).ok_or_else(unknown)?;
    if config.topics.get(topic).is_some_and(|policy| !policy.allows_publisher(&call.envelope.sender)) {
        let cause = format!("{} may not publish to {topic}", call.envelope.sender);
        return Err(Code::Forbidden.because(cause).key(format!("topics.{topic}.allow")));
    }
    let action = call.envelope.action.take().unwrap_or_else(|| HeaderText::new(&topic.default_action()));
    let (mut matches, mut payload) = (vec![config.actions.get(&action.decode())], None);
    if config.speaks() != Speaks::Envelope {
        let invalid = |cause: String| Code::InvalidEnvelope.because(cause);
        let (method, target) = match request {
            Some(request) => (request.method.clone(), request.target.clone()),
            None => (http::Method::POST, Template::default_path(&topic.default_action()).map_err(invalid)?),
        };
        (call.head.method, call.head.target) = (method, target.parse().map_err(|_| invalid(target))?);
        let resolved = inbound.resolve_request(config, held, call, None).await?;
        // An operation's own entry has its route, by which its rules read the flat payload.
        let is_resolved = |name: &str| resolved.matches.iter().flatten().any(|action| action.name == name);
        matches.retain(|named| named.is_none_or(|named| !is_resolved(&named.name)));
        matches.extend(resolved.matches);
        payload = resolved.payload;
    }
    matches.retain(Option::is_some);
    matches.push(Some(&SUBSCRIPTION));
    call.envelope.action = Some(action.clone());
    Ok(ResolvedAction { name: Some(action), matches, payload, ..ResolvedAction::default() })
}

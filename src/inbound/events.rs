//! Resolves the action of a topic's event, and makes it the request that the agent subscribed with.

use std::sync::LazyLock;

use http::Method;

use super::{HeldOffer, Inbound};
use crate::config::{Action, Config, Speaks, Subscription, Template};
use crate::envelope::{HeaderText, MESSAGE_PATH, Topic};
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
    let subscription = subscription(config, topic, call)?;
    let published = call.envelope.action.take();
    let action = match subscription {
        Some(Subscription::Skill(name)) => HeaderText::new(name),
        _ => published.unwrap_or_else(|| HeaderText::new(&topic.default_action())),
    };
    let (mut matches, mut payload) = (vec![config.actions.get(&action.decode())], None);
    if config.speaks() != Speaks::Envelope {
        let invalid = |cause: String| Code::InvalidEnvelope.because(cause);
        let (method, target) = match subscription {
            Some(Subscription::Request(request)) => (request.method.clone(), request.target.clone()),
            Some(Subscription::Skill(_)) => {
                call.envelope.action = Some(action.clone());
                (Method::POST, MESSAGE_PATH.into())
            }
            None => (Method::POST, Template::default_path(&topic.default_action()).map_err(invalid)?),
        };
        (call.head.method, call.head.target) = (method, target.parse().map_err(|_| invalid(target))?);
        let resolved = inbound.resolve_request(config, held, call, None).await?;
        // An operation's own entry has its route, by which its rules read the flat payload.
        let is_resolved = |name: &str| resolved.matches.iter().flatten().any(|action| action.name == name);
        matches.retain(|named| named.is_none_or(|named| !is_resolved(&named.name)));
        matches.extend(resolved.matches);
        payload = resolved.payload;
    }
    count_subscription(&mut matches);
    call.envelope.action = Some(action.clone());
    Ok(ResolvedAction { name: Some(action), matches, payload, ..ResolvedAction::default() })
}

/// The skills that an event may be for, the first choice first, and for each whether the subscriber has chosen it.
pub fn skill_names(config: &Config, topic: &Topic, call: &Call) -> Result<Vec<(String, bool)>> {
    let published = call.envelope.action.iter().map(|action| (action.decode().into_owned(), false));
    Ok(match subscription(config, topic, call)? {
        Some(Subscription::Request(_)) => Vec::new(),
        Some(Subscription::Skill(name)) => vec![(name.clone(), true)],
        None => [(topic.default_action(), true)].into_iter().chain(published).collect(),
    })
}

pub fn count_subscription(matches: &mut Vec<Option<&Action>>) {
    matches.retain(Option::is_some);
    matches.push(Some(&SUBSCRIPTION));
}

/// Fails unless the agent subscribes to `topic`, and the sender may publish there.
pub fn subscription<'a>(config: &'a Config, topic: &Topic, call: &Call) -> Result<Option<&'a Subscription>> {
    let unknown = || {
        Code::UnknownAction
            .because(format!("{} does not subscribe to {topic}", config.agent))
            .key("subscribe")
    };
    let subscription = config.subscribe.get(topic).ok_or_else(unknown)?;
    if config.topics.get(topic).is_some_and(|policy| !policy.allows_publisher(&call.envelope.sender)) {
        let cause = format!("{} may not publish to {topic}", call.envelope.sender);
        return Err(Code::Forbidden.because(cause).key(format!("topics.{topic}.allow")));
    }
    Ok(subscription.as_ref())
}

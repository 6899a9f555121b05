//! A2A's methods, each under its 1.0 name, in all the spellings of versions 1.0 and 0.3.

use http::Method;

use crate::protocol::paths;
use crate::transport::Head;

pub const SEND: &str = "SendMessage";
pub const STREAM: &str = "SendStreamingMessage";
pub const GET: &str = "GetTask";
pub const LIST: &str = "ListTasks";
pub const CANCEL: &str = "CancelTask";
pub const SUBSCRIBE: &str = "SubscribeToTask";
pub const CREATE_PUSH: &str = "CreateTaskPushNotificationConfig";
pub const GET_PUSH: &str = "GetTaskPushNotificationConfig";
pub const LIST_PUSH: &str = "ListTaskPushNotificationConfigs";
pub const DELETE_PUSH: &str = "DeleteTaskPushNotificationConfig";
pub const EXTENDED_CARD: &str = "GetExtendedAgentCard";
/// The public card, for which A2A has no method.
pub const CARD: &str = "agent-card";

pub const READS: [&str; 7] = [GET, LIST, SUBSCRIBE, GET_PUSH, LIST_PUSH, EXTENDED_CARD, CARD];

/// A name, then its older spellings in JSON-RPC and gRPC.
const SPELLINGS: [&[&str]; 11] = [
    &[SEND, "message/send", "tasks/send"],
    &[STREAM, "message/stream", "tasks/sendSubscribe"],
    &[GET, "tasks/get"],
    &[LIST, "tasks/list"],
    &[CANCEL, "tasks/cancel"],
    &[SUBSCRIBE, "tasks/resubscribe", "TaskSubscription"],
    &[CREATE_PUSH, "tasks/pushNotificationConfig/set", "SetTaskPushNotificationConfig"],
    &[GET_PUSH, "tasks/pushNotificationConfig/get"],
    &[LIST_PUSH, "tasks/pushNotificationConfig/list", "ListTaskPushNotificationConfig"],
    &[DELETE_PUSH, "tasks/pushNotificationConfig/delete"],
    &[EXTENDED_CARD, "agent/getAuthenticatedExtendedCard", "GetAgentCard"],
];

/// The HTTP method, or none for any, and the end of the path, where `*` starts the task's id. What comes
/// before is up to the agent: a mount point, `/v1` or a tenant.
const ROUTES: [(Option<Method>, &[&str], &str); 15] = [
    (None, &["message:send"], SEND),
    (None, &["message:stream"], STREAM),
    (None, &["tasks", "*:cancel"], CANCEL),
    (None, &["tasks", "*:subscribe"], SUBSCRIBE),
    (Some(Method::GET), &["tasks", "*"], GET),
    (Some(Method::GET), &["tasks"], LIST),
    (Some(Method::POST), &["tasks", "*", "pushnotificationconfigs"], CREATE_PUSH),
    (Some(Method::GET), &["tasks", "*", "pushnotificationconfigs"], LIST_PUSH),
    (Some(Method::GET), &["tasks", "*", "pushnotificationconfigs", "*"], GET_PUSH),
    (Some(Method::DELETE), &["tasks", "*", "pushnotificationconfigs", "*"], DELETE_PUSH),
    (Some(Method::GET), &["extendedagentcard"], EXTENDED_CARD),
    (Some(Method::GET), &["v1", "card"], EXTENDED_CARD),
    (Some(Method::GET), &["agent", "authenticatedextendedcard"], EXTENDED_CARD),
    (Some(Method::GET), &[".well-known", "agent-card.json"], CARD),
    (Some(Method::GET), &[".well-known", "agent.json"], CARD),
];

/// The 1.0 name of a method in any spelling. Any other method, such as an extension's, keeps its own.
pub fn name(spelled: &str) -> &str {
    let method = spelled.rsplit_once("A2AService/").map_or(spelled, |(_, method)| method);
    let folded = paths::fold(method.trim());
    let known = SPELLINGS.iter().find(|names| names.iter().any(|name| name.eq_ignore_ascii_case(&folded)));
    known.map_or(spelled, |names| names[0])
}

/// Whether the request is for A2A's gRPC service.
pub fn is_grpc(head: &Head) -> bool {
    head.is_grpc() && head.target.path().contains(".A2AService/")
}

/// Whether a gRPC request has the messages of version 0.3.
pub fn is_older_grpc(head: &Head) -> bool {
    head.target.path().starts_with("/a2a.v1.")
}

#[derive(PartialEq)]
pub struct Route {
    pub method: String,
    pub task: Option<String>,
}

/// Each REST route or gRPC method that a server could take the path for, the likeliest first.
pub fn routes(head: &Head) -> Vec<Route> {
    let (methods, mut routes) = (paths::methods(head), Vec::<Route>::new());
    // Frameworks answer HEAD with their GET handler.
    let is_asked = |wanted: &Method| {
        methods.contains(wanted) || *wanted == Method::GET && methods.contains(&Method::HEAD)
    };
    for reading in paths::readings(head.target.path()) {
        let fitting = ROUTES.iter().filter(|(method, ..)| method.as_ref().is_none_or(is_asked));
        let rest = fitting.filter_map(|(_, end, method)| fit(end, &reading.segments, method));
        for route in rest.chain(grpc_route(&reading.segments)) {
            if routes.iter().all(|known| known.method != route.method) {
                routes.push(route);
            }
        }
    }
    routes
}

/// Whatever the content type, since gRPC-Web and Connect have the same paths.
fn grpc_route(segments: &[String]) -> Option<Route> {
    let [.., service, method] = segments else { return None };
    let known = name(method);
    let is_known = SPELLINGS.iter().any(|names| names[0] == known);
    (is_known && paths::fold(service).ends_with(".a2aservice"))
        .then(|| Route { method: known.into(), task: None })
}

fn fit(end: &[&str], segments: &[String], method: &str) -> Option<Route> {
    let mut task = None;
    for (wanted, given) in end.iter().zip(&segments[segments.len().checked_sub(end.len())?..]) {
        let Some(verb) = wanted.strip_prefix('*') else {
            (paths::fold(given) == *wanted).then_some(())?;
            continue;
        };
        let (id, given_verb) = match given.rfind(':').map(|colon| given.split_at(colon)) {
            Some((id, verb)) if end.len() == 2 && matches!(&*paths::fold(verb), ":cancel" | ":subscribe") => {
                (id, verb)
            }
            _ => (given.as_str(), ""),
        };
        (!id.is_empty() && paths::fold(given_verb) == verb).then_some(())?;
        task.get_or_insert(id);
    }
    Some(Route { method: method.into(), task: task.map(Into::into) })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn found(method: Method, target: &str) -> Vec<(String, Option<String>)> {
        let (host, target) = ("a".parse().unwrap(), target.parse().unwrap());
        let head = Head { method, host, target, headers: Default::default() };
        routes(&head).into_iter().map(|route| (route.method, route.task)).collect()
    }

    #[test]
    fn a_route_gives_its_method_and_task() {
        let one = |method: &str, task: &str| [(method.to_owned(), Some(task.to_owned()))];
        assert_eq!(found(Method::GET, "/a2a/v1/tasks/urn:A%2Fb")[..1], one(GET, "urn:A/b"));
        assert_eq!(found(Method::GET, "/tasks/T:subscribe"), one(SUBSCRIBE, "T"));
        assert_eq!(found(Method::DELETE, "/tasks/T/pushNotificationConfigs/c"), one(DELETE_PUSH, "T"));
        assert_eq!(found(Method::POST, "/tasks"), []);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_spelling_hides_a_method(
            target in "(/v1|/tenant)?/{1,2}(t|T|%74)asks(/|//|%2[fF])7(:|%3[aA])(c|C)ancel(/|;x|%0A)?|/(lf\\.)?a2a\\.v1\\.A2AService(/|%2F)(C|c|%43)ancelTask/?",
        ) {
            prop_assert!(found(Method::POST, &target).iter().any(|(method, _)| method == CANCEL));
        }
    }
}

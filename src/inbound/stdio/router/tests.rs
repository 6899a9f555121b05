use proptest::prelude::*;
use serde_json::Value;

use super::*;

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

#[derive(Clone, Debug)]
enum Step {
    /// With one of a few ids and tokens, so that clients repeat each other's.
    Open {
        id: Value,
        token: Value,
        is_subscription: bool,
    },
    /// The others pick any request that was ever opened, since a server may write about one that has ended.
    Respond(usize),
    Progress(usize),
    Change(usize),
    Close(usize),
    Cancel(usize),
    Ask,
}

fn step() -> impl Strategy<Value = Step> {
    let id = || prop::sample::select(vec![json!(0), json!(1), json!(2), json!("1"), json!("é\n\"")]);
    prop_oneof![
        3 => (id(), id(), any::<bool>()).prop_map(|(id, token, is_subscription)| Step::Open { id, token, is_subscription }),
        2 => any::<usize>().prop_map(Step::Respond),
        2 => any::<usize>().prop_map(Step::Progress),
        1 => any::<usize>().prop_map(Step::Change),
        1 => any::<usize>().prop_map(Step::Close),
        1 => any::<usize>().prop_map(Step::Cancel),
        1 => Just(Step::Ask),
    ]
}

struct Call {
    stream: StreamId,
    /// The request as its client wrote it, and as the server read it.
    sent: Value,
    seen: Value,
    is_open: bool,
}

/// With line ends in it, as a client may write it.
fn text(mut message: Value) -> Bytes {
    message["jsonrpc"] = "2.0".into();
    format!("{message:#}\r\n").into()
}

fn read(line: &Line) -> Value {
    assert!(!line.to_bytes().iter().any(|byte| b"\r\n".contains(byte)));
    serde_json::from_slice(&line.to_bytes()).unwrap()
}

fn route(router: &mut Router, message: Value) -> Vec<(StreamId, Value)> {
    let Route::Clients(deliveries) = router.route(&Message::parse(&text(message)).unwrap()) else {
        return vec![(0, "refused".into())];
    };
    let content = |event| match event {
        Event::Message(line) | Event::Reply(line, _) => read(&line),
        Event::Cancelled => Value::Null,
    };
    deliveries.into_iter().map(|(id, _, event)| (id, content(event))).collect()
}

fn token(request: &Value) -> &Value {
    &request["params"]["_meta"]["progressToken"]
}

fn take(step: Step, router: &mut Router, calls: &mut Vec<Call>) {
    let (is_shared, count) = (router.is_shared, calls.len());
    // A message about a call reaches that call, in its client's terms, and only while it is open.
    let mut expect = |call: &Call, make: &dyn Fn(&Value) -> Value| {
        let wanted =
            call.is_open.then(|| (call.stream, serde_json::from_slice(&text(make(&call.sent))).unwrap()));
        assert_eq!(route(router, make(&call.seen)), Vec::from_iter(wanted));
    };
    match step {
        Step::Open { id, token, is_subscription } => {
            // Within a session, it is the client's job to keep them apart.
            let (id, token) =
                if is_shared { (id, token) } else { (json!(format!("{id}{count}")), json!(count)) };
            let method = if is_subscription && is_shared { SUBSCRIPTIONS } else { "tools/call" };
            let params = json!({"arguments": {"id": id, "n": count}, "_meta": {"progressToken": token}});
            let sent = json!({"params": params, "method": method, "id": id});
            let options = RequestOptions { takes_events: true, ..RequestOptions::default() };
            let (stream, line, _) =
                router.open(&Message::parse(&text(sent.clone())).unwrap(), options, mpsc::channel(1).0);
            let seen = read(&line);
            assert_eq!(seen["params"]["arguments"], sent["params"]["arguments"]);
            assert!(calls.iter().all(|call| call.seen["id"] != seen["id"]));
            calls.push(Call { stream, sent, seen, is_open: true });
        }
        Step::Ask => {
            let routed = route(router, json!({"id": 1, "method": "roots/list"}));
            let newest = calls.iter().rfind(|call| call.is_open).map(|call| call.stream);
            let streams: Vec<_> = routed.iter().map(|(stream, _)| *stream).collect();
            assert_eq!(streams, Vec::from_iter(if is_shared { Some(0) } else { newest }));
        }
        _ if calls.is_empty() => {}
        Step::Respond(pick) => {
            let call = &mut calls[pick % count];
            let own_id =
                |request: &Value| (request["method"] == SUBSCRIPTIONS).then(|| request["id"].clone());
            expect(
                call,
                &|request| json!({"result": {"_meta": {SUBSCRIPTION: own_id(request)}, "id": 1}, "id": request["id"]}),
            );
            call.is_open = false;
        }
        Step::Progress(pick) => expect(
            &calls[pick % count],
            &|request| json!({"method": PROGRESS, "params": {"progressToken": token(request), "progress": 1}}),
        ),
        Step::Change(pick) if is_shared => expect(
            &calls[pick % count],
            &|request| json!({"method": "notifications/tools/list_changed", "params": {"_meta": {SUBSCRIPTION: request["id"]}}}),
        ),
        Step::Cancel(pick) if !is_shared => {
            let call = &mut calls[pick % count];
            let cancellation = text(json!({"method": CANCELLED, "params": {"requestId": call.sent["id"]}}));
            let named = router.cancel(&Message::parse(&cancellation).unwrap());
            let named = named.map(|line| read(&line)["params"]["requestId"].take());
            assert_eq!(named, std::mem::take(&mut call.is_open).then(|| call.seen["id"].clone()));
        }
        Step::Close(pick) | Step::Cancel(pick) | Step::Change(pick) => {
            let call = &mut calls[pick % count];
            let named = router.close(call.stream).map(|line| read(&line)["params"]["requestId"].take());
            assert_eq!(named, std::mem::take(&mut call.is_open).then(|| call.seen["id"].clone()));
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_message_reaches_its_own_call_and_no_other(is_shared: bool, steps in prop::collection::vec(step(), 0..60)) {
        let (mut router, mut calls) = (Router::new(is_shared), Vec::new());
        for step in steps {
            take(step, &mut router, &mut calls);
            prop_assert_eq!(router.requests.len(), calls.iter().filter(|call| call.is_open).count());
        }
    }

    #[test]
    fn no_line_from_a_server_makes_the_router_panic(
        is_shared: bool,
        line in r#"\{"jsonrpc":2(,"id":(1|"1"|null))?(,"method":"notifications/(progress|cancelled|message)")?(,"(params|result|error)":(\[\]|7|\{ ?\}|\{"(requestId|progressToken)":1\}|\{"_meta":\{"io.modelcontextprotocol/subscriptionId":1\}\})){0,2}\}"#,
    ) {
        let mut router = Router::new(is_shared);
        let request = text(json!({"id": "a", "method": SUBSCRIPTIONS, "params": {"_meta": {"progressToken": 1}}}));
        let options = RequestOptions { takes_events: true, result_members: r#""added":1"# };
        router.open(&Message::parse(&request).unwrap(), options, mpsc::channel(1).0);
        if let Ok(message) = Message::parse(&line.into())
            && let Route::Clients(deliveries) = router.route(&message)
        {
            for (_, _, event) in deliveries {
                if let Event::Message(line) | Event::Reply(line, _) = event {
                    prop_assert!(read(&line).is_object());
                }
            }
        }
    }
}

#[test]
fn the_backlog_keeps_the_newest_messages() {
    let mut router = Router::new(false);
    for number in 0..MAX_BACKLOG + 3 {
        assert_eq!(route(&mut router, json!({"method": LOG, "params": {"data": number}})), []);
    }
    let (_, waiting) = router.listen(mpsc::channel(1).0);
    let numbers: Vec<_> = waiting.iter().map(|line| read(line)["params"]["data"].take()).collect();
    assert_eq!(numbers, Vec::from_iter(3..MAX_BACKLOG + 3));
}

"""What a broker leaves as it is without one, and what it changes. It is the same code for all four."""

import contextlib
import json
import threading

import pytest
from brokers.servers import Nats, take
from durable.support import dead_letters, in_turn, let_pass, marks, payloads, post, post_all, reaches, status
from harness import Reply, wait_for

pytestmark = pytest.mark.servers
TRUSTED = {"trusted": True}


@pytest.fixture
def fleet(nats_fleet):
    return nats_fleet


def captured(fleet, orders, payload):
    """Sends a message, and takes its document off the broker before any recipient is there."""
    location = post(orders, payload=payload, to=fleet.stock)
    reaches(orders, location, "delivered")
    document, _ = fleet.server.fetch(fleet.queue)
    fleet.server.forget_reader(fleet.queue)
    return location, document


@pytest.mark.parametrize("broker", [{}, TRUSTED], ids=["signed", "trusted"])
@pytest.mark.parametrize("body", [b' {"n": 1.10}\n', b"null", b"\xff\x00", b""])
def test_a_plain_call_arrives_unchanged(fleet, broker, body):
    stock, orders = fleet.receiver(broker=broker), fleet.sender(broker=broker, route={"delivery": "durable"})
    headers = {"Content-Type": "application/json", "X-Note": "a: 100% é", "envelope-priority": "high"}
    response = orders.call("PUT", f"/agent/stock-{fleet.tag}/v1/items/7?q=a%20b", body, headers=headers)
    reaches(orders, response.headers["location"])
    [request] = stock.requests
    assert (request.method, request.target, request.body) == ("PUT", "/items/7?q=a%20b", body)
    assert {name: request.headers[name] for name in headers} == headers
    assert not [name for name in request.headers if name.startswith(("envelope-reply", "envelope-http"))]


def test_only_durable_messages_of_routes_and_actions_that_name_it_use_the_broker(fleet):
    fleet.receiver()
    orders = fleet.sidecar("orders", outbound={fleet.stock: {"actions": {"slow": {"transport": "bus"}}}})
    assert orders.send(fleet.stock, "slow").status == 200
    reaches(orders, post(orders, "quick", to=fleet.stock))
    assert orders.metric("broker_messages_total", event="published") == 0
    reaches(orders, post(orders, "slow", to=fleet.stock))
    assert orders.metric("broker_messages_total", event="published") == 1


def test_an_event_whose_topic_names_no_broker_goes_directly_whatever_its_subscribers_route(fleet):
    stock, orders = fleet.receiver(subscribe={fleet.topic: "POST /placed"}), fleet.sender()
    reaches(orders, post(orders, payload=7, to=fleet.topic))
    assert (payloads(stock), orders.metric("broker_messages_total", event="published")) == ([7], 0)


def test_a_name_reaches_any_version_and_a_split_chooses(fleet):
    name = fleet.stock.removesuffix("/v1")
    old, orders = fleet.receiver(), fleet.sender()
    reaches(orders, post(orders, to=name))
    new = fleet.receiver(name="stock/v2")
    orders.reload(outbound={name: {"transport": "bus", "split": {"v1": 0, "v2": 1}}})
    for location in post_all(orders, range(5), to=name):
        reaches(orders, location)
    assert (len(old.requests), len(new.requests)) == (1, 5)


def test_a_promised_reply_comes_later_and_goes_to_the_callback(fleet):
    stock = fleet.receiver(lambda _: {"status": "accepted"}, outbound={"default": {"transport": "bus"}})
    caller = fleet.mesh.agent()
    orders = fleet.sender(caller)
    location = post(orders, to=fleet.stock, message_id="m1", callback_endpoint="/replies")
    reaches(orders, location, "accepted")
    post(stock.sidecar, "done", 42, to=f"agent://orders-{fleet.tag}/v1", correlation_id="m1")
    assert reaches(orders, location)["reply"]["payload"] == 42
    [posted] = wait_for(lambda: caller.requests, "the callback")
    assert (posted.target, posted.json["payload"]) == ("/replies", 42)


def test_a_sender_that_restarts_gets_its_reply_and_publishes_nothing_again(fleet):
    orders = fleet.sender()
    location = post(orders, to=fleet.stock)
    reaches(orders, location, "delivered")
    assert orders.call("DELETE", location).json["state"] == "delivered", "a broker cannot take a message back"
    orders.kill()
    stock = fleet.receiver(lambda _: Reply(409, {"sold": "out"}))
    wait_for(lambda: stock.requests, "the message")
    done = reaches(orders.start(), location)
    assert (done["reply_status"], done["reply"]["payload"], marks(stock)) == (409, {"sold": "out"}, [False])
    assert orders.metric("broker_messages_total", event="published") == 0


def test_a_message_that_no_one_answers_expires_and_then_never_runs(fleet):
    orders = fleet.sender(delivery={"max_age": "1s", "failover": "100ms", "dedup_window": "1s"})
    error = reaches(orders, post(orders, to=fleet.stock), "dead")["error"]
    assert (error["code"], error["delivered"]) == ("expired", "maybe")
    stock = fleet.receiver()
    assert take(fleet.server, fleet.dead)[1].startswith("expired")
    assert not stock.requests


def test_the_recipients_rules_apply_to_the_proven_sender(fleet):
    stock, orders = fleet.receiver(inbound={"allow": ["agent://billing"]}), fleet.sender()
    assert reaches(orders, post(orders, to=fleet.stock), "dead")["error"]["code"] == "forbidden"
    assert not stock.requests


def test_an_unsigned_message_never_runs_and_its_sender_learns_why(fleet):
    stock, orders = fleet.receiver(), fleet.sender(broker=TRUSTED)
    error = reaches(orders, post(orders, to=fleet.stock), "dead")["error"]
    assert (error["code"], error["key"], stock.requests) == ("unauthenticated", "brokers.bus.trusted", [])


def test_a_changed_or_readdressed_message_never_runs_and_a_copy_runs_nothing(fleet):
    location, document = captured(fleet, fleet.sender(), {"amount": 1})
    stock, other = fleet.receiver(), fleet.receiver(name="other")
    for copy in [document, document]:
        fleet.server.post(fleet.queue, copy)
    wait_for(lambda: stock.sidecar.metric("broker_messages_total", event="published") == 2, "both replies")

    fleet.server.post(fleet.queue, document.replace(b'"amount": 1', b'"amount": 9'))
    assert take(fleet.server, fleet.dead)[1].startswith("unauthenticated")
    for moved in [document, document.replace(b"stock-", b"other-")]:
        fleet.server.post(fleet.queue.replace("stock", "other"), moved)
        assert take(fleet.server, fleet.dead.replace("stock", "other"))[1].startswith("unauthenticated")
    assert (payloads(stock), other.requests) == ([{"amount": 1}], [])


def test_a_reply_counts_only_if_the_recipient_signed_it(fleet):
    orders = fleet.sender()
    location, document = captured(fleet, orders, 1)
    header = json.loads(document)["header"]
    forged = {"header": {"sender": fleet.stock, "correlation_id": header["message_id"]}, "payload": "forged"}
    fleet.server.post(header["reply_to"], json.dumps(forged).encode())
    wait_for(lambda: orders.logs("a reply is refused"), "the refusal")
    assert status(orders, location)["state"] == "delivered"


def test_an_encrypted_message_and_its_reply_are_unreadable_on_the_broker(fleet):
    stock = fleet.receiver(lambda request: request.json + " again", inbound={"seal": "encrypt"})
    orders = fleet.sender(route={"seal": "encrypt"})
    with fleet.server.overhear() as overheard:
        done = reaches(orders, post(orders, payload="top secret", to=fleet.stock))
    assert (payloads(stock), done["reply"]["payload"]) == (["top secret"], "top secret again")
    assert overheard.count(b'"seal"') >= 2
    assert b"secret" not in overheard


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (b"not json", "invalid_envelope: the envelope is not valid"),
        (b'{"header": {"recipient": "STOCK", "action": "a"}}', "`header.sender`: it is missing"),
        (b'{"header": {"recipient": "STOCK", "sender": "agent://a/v1"}}', "`header.action`: it is missing"),
        (b'{"header": {"recipient": "agent://b", "sender": "agent://a/v1", "action": "a"}}', "do not belong in"),
        (
            b'{"header": {"recipient": "STOCK", "sender": "agent://a/v1", "action": "a", "reply_to": "a2a.dead.b"}}',
            "`header.reply_to`: write a2a.reply.a.LABEL",
        ),
    ],
)
def test_a_bad_document_is_kept_as_a_dead_letter_with_its_cause(fleet, document, cause):
    stock, document = fleet.receiver(broker=TRUSTED), document.replace(b"STOCK", fleet.stock.encode())
    fleet.server.post(fleet.queue, document)
    kept, header = wait_for(lambda: fleet.server.fetch(fleet.dead), "the dead letter")
    assert (kept, stock.requests) == (document, [])
    assert cause in header


def test_an_event_that_fails_is_replayed_by_its_subscriber_and_never_by_the_broker(fleet):
    topics = {fleet.topic: {"transport": "bus"}}
    config = {"topics": topics, "subscribe": {fleet.topic: "POST /placed"}, "addresses": 3}
    stock = fleet.receiver(in_turn(Reply(500), {}), delivery={"max_attempts": 1}, **config)
    post(fleet.sidecar("orders", topics=topics), payload=7, to=fleet.topic, message_id="e1")
    document, _ = wait_for(lambda: fleet.server.fetch(fleet.dead), "the dead letter")
    fleet.server.post(f"a2a.topic.orders.placedD{fleet.tag}", document)
    assert take(fleet.server, fleet.dead)[1].startswith("agent_failed")
    assert (len(stock.requests), stock.sidecar.metric("dead_letters")) == (1, 1)

    assert dead_letters(stock.sidecar, "/e1/replay", "POST").status == 200
    wait_for(lambda: marks(stock) == [False, True], "the replay")
    assert (stock.requests[1].target, stock.requests[1].json) == ("/placed", 7)


@pytest.mark.parametrize("kind", ["event", "request"])
def test_a_refusal_that_nobody_reads_is_a_dead_letter_at_the_recipient(fleet, kind):
    topics = {fleet.topic: {"transport": "bus"}}
    config = {"topics": topics, "subscribe": {fleet.topic: "POST /placed"}, "addresses": 3, "broker": TRUSTED}
    stock = fleet.receiver(in_turn(Reply(422), {}), **config)
    if kind == "event":
        post(fleet.sidecar("orders", topics=topics), payload=7, to=fleet.topic, message_id="m1")
    else:
        fleet.server.post(fleet.queue, fleet.document(7, message_id="m1"))
    [letter] = wait_for(lambda: dead_letters(stock.sidecar).json, "the dead letter")
    assert (letter["error"]["code"], "422" in letter["error"]["detail"]) == ("agent_failed", True)
    assert take(fleet.server, fleet.dead)[1].startswith("agent_failed")

    assert dead_letters(stock.sidecar, "/m1/replay", "POST").status == 200
    wait_for(lambda: payloads(stock) == [7, 7], "the replay")


def test_a_message_that_the_store_could_never_hold_is_refused(fleet):
    stock, orders = fleet.receiver(limits={"store": "1MiB"}), fleet.sender()
    large, small = post_all(orders, ["x" * 600_000, "small"], to=fleet.stock, session_id="s")
    assert reaches(orders, large, "dead")["error"]["key"] == "limits.store"
    reaches(orders, small)
    assert payloads(stock) == ["small"]


def test_replies_that_the_broker_has_give_way_in_the_recipients_store_and_a_copy_still_runs_nothing(fleet):
    stock = fleet.receiver(lambda _: "x" * 65_000, broker=TRUSTED, limits={"store": "1MiB"})
    replies = f"a2a.reply.legacy-{fleet.tag}.main"
    documents = [fleet.document(number, reply_to=replies) for number in range(24)]
    for document in documents:
        fleet.server.post(fleet.queue, document)
        assert len(take(fleet.server, replies)[0]["payload"]) == 65_000
    fleet.server.post(fleet.queue, documents[0])
    assert "it has run before" in take(fleet.server, replies)[0]["payload"]["error"]["detail"]
    assert payloads(stock) == list(range(24))
    assert (stock.sidecar.metric("broker_messages_total", event="dead"), dead_letters(stock.sidecar).json) == (0, [])


def test_a_failure_by_the_agents_protocol_reaches_the_senders_sidecar_and_leaves_the_reply_as_it_is(fleet):
    error = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": "crashed"}}
    stock = fleet.mesh.agent(lambda _: error)
    fleet.sidecar("stock", addresses=2, app={"url": stock.port, "speaks": "a2a"})
    orders, request = fleet.sender(route={"delivery": "durable"}), {"jsonrpc": "2.0", "id": 1, "method": "SendMessage"}
    done = reaches(orders, orders.call("POST", f"/agent/stock-{fleet.tag}/v1/", json=request).headers["location"])
    assert done["reply"]["payload"] == error and "reply_failure" not in done["reply"]["header"]
    assert orders.metric("messages_total", outcome="failed") == 1


def test_a_reply_that_the_broker_keeps_refusing_holds_up_no_other(fleet):
    replies = f"a2a.reply.legacy-{fleet.tag}.main"
    fleet.server.make_stream(name=f"a2a_reply_legacy-{fleet.tag}", subjects=[replies], max_bytes=1, discard="new")
    stock = fleet.receiver(broker=TRUSTED | {"prefetch": 1}, delivery={"failover": "200ms"})
    for document in [fleet.document(1, reply_to=replies), fleet.document(2)]:
        fleet.server.post(fleet.queue, document)
    wait_for(lambda: payloads(stock) == [1, 2], "both")
    assert "the agent's reply" in take(fleet.server, fleet.dead)[1]


def test_a_reply_outlasts_a_broker_that_takes_nothing_for_longer_than_the_failover(fleet):
    replies = f"a2a.reply.legacy-{fleet.tag}.main"
    streams = [
        {"name": f"a2a_reply_legacy-{fleet.tag}", "subjects": [replies], "discard": "new"},
        {"name": fleet.dead.replace(".", "_"), "subjects": [fleet.dead], "discard": "new"},
    ]
    for stream in streams:
        fleet.server.make_stream(**stream, max_bytes=1)
    stock = fleet.receiver(lambda _: "done", broker=TRUSTED, delivery={"failover": "200ms"})
    fleet.server.post(fleet.queue, fleet.document(1, reply_to=replies))
    wait_for(lambda: len(stock.sidecar.logs("a consumed message waits")) == 2, "the reply and the dead letter to fail")
    for stream in streams:
        fleet.server.change_stream(**stream, max_bytes=-1)
    assert take(fleet.server, replies)[0]["payload"] == "done"


def test_a_copy_that_reaches_another_replica_through_another_broker_is_marked(fleet, tmp_path):
    with contextlib.closing(Nats(tmp_path)) as other:
        other.start()
        location, document = captured(fleet, orders := fleet.sender(), "pay")
        brokers = {"bus": fleet.server.config, "other": other.config}
        for server, state_dir in [(fleet.server, "first"), (other, "second")]:
            stock = fleet.mesh.serve(f"stock-{fleet.tag}", brokers=brokers, state_dir=state_dir)
            wait_for(lambda: len(stock.sidecar.logs("consuming")) == 4, "the subscriptions")  # noqa: B023
            server.post(fleet.queue, document)
            wait_for(lambda: stock.requests, "the message")  # noqa: B023
            reaches(orders, location)
            assert stock.sidecar.stop() == 0
        assert (payloads(stock), marks(stock)) == (["pay"], [True])


def test_first_deliveries_to_several_replicas_are_not_marked(fleet):
    replicas, orders = [fleet.receiver() for _ in range(2)], fleet.sender()
    for location in post_all(orders, range(20), to=fleet.stock):
        reaches(orders, location)
    assert [mark for replica in replicas for mark in marks(replica)] == [False] * 20


def test_a_replica_whose_agent_is_down_leaves_messages_to_the_others(fleet):
    down, up, orders = fleet.receiver(), fleet.receiver(), fleet.sender()
    down.stop()
    wait_for(lambda: down.sidecar.metric("agent_up") == 0, "the health check")
    for location in post_all(orders, range(10), to=fleet.stock):
        reaches(orders, location)
    assert up.sidecar.stop() == 0
    down.start()
    reaches(orders, post(orders, payload="last", to=fleet.stock))
    assert (len(up.requests), payloads(down)) == (10, ["last"])


def test_a_draining_replica_finishes_and_acknowledges_a_message_that_outlasts_its_lease(fleet):
    release = threading.Event()
    first, orders = fleet.receiver(lambda _: release.wait(60) and {}), fleet.sender()
    location = post(orders, to=fleet.stock)
    wait_for(lambda: first.requests, "the message")
    second = fleet.receiver()
    first.sidecar.process.terminate()
    let_pass(11)
    release.set()
    reaches(orders, location)
    assert first.sidecar.process.wait(30) == 0
    assert (fleet.server.stored(fleet.queue), second.requests) == (0, [])


def test_a_reload_subscribes_and_any_topic_has_a_name_of_its_own(fleet):
    names = [f"topic://{fleet.tag}{rest}" for rest in ["/a", ".a", "_a", "/a..b/" + "x" * 230]]
    topics = dict.fromkeys(names, {"transport": "bus"})
    audit, orders = fleet.receiver(), fleet.sidecar("orders", topics=topics)
    audit.sidecar.reload(topics=topics, subscribe={name: f"POST /{n}" for n, name in enumerate(names)})
    wait_for(lambda: len(audit.sidecar.logs("consuming")) == 6, "the subscriptions")
    for number, name in enumerate(names):
        post(orders, payload=number, to=name)
    wait_for(lambda: len(audit.requests) == 4, "the events")
    assert sorted((request.target, request.json) for request in audit.requests) == [(f"/{n}", n) for n in range(4)]


def test_without_a_lasting_store_or_a_broker_nothing_is_acknowledged(fleet):
    orders = fleet.sidecar("orders", state_volatile=True, outbound={fleet.stock: {"transport": "bus"}})
    assert orders.send("agent://billing", "work", requires_ack=True).error == "not_durable"
    fleet.server.kill()
    response = orders.send(fleet.stock, "work", requires_ack=True)
    assert (response.error, response.headers["sidecar-delivered"]) == ("unreachable", "maybe")
    assert b"no broker has confirmed the message" in response.body


def test_a_fault_on_the_route_loses_confirmations_but_no_message(fleet):
    stock, orders = fleet.receiver(), fleet.sender(route={"fault": {"lose": "reply", "share": "50%"}})
    for location in post_all(orders, range(30), to=fleet.stock):
        reaches(orders, location)
    assert sorted(payloads(stock)) == list(range(30))
    assert orders.metric("faults_injected_total") > 0

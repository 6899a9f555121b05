"""Topics without a broker."""

import json

from core.support import arrived, targets
from durable.support import STOCK, dead_letters, emptied, marks, payloads, post, post_all, reaches, status
from harness import free_port, wait_for

TOPIC = "topic://orders/placed"
SUBSCRIBE = {TOPIC: "POST /events"}


def publish(sender, payload=1):
    return sender.call("POST", "/topic/orders/placed", json=payload)


def test_each_subscribing_name_gets_one_copy(mesh, orders):
    replicas = [mesh.serve(name, subscribe=SUBSCRIBE) for name in ["stock", "stock", "stock/v2"]]
    billing, other = mesh.serve("billing", subscribe={TOPIC: None}), mesh.serve("other")
    response = publish(orders)
    assert (response.status, response.json["subscribers"]) == (202, ["agent://billing", "agent://stock"])
    done = reaches(orders, response.headers["location"])
    assert [copy["state"] for copy in done["copies"]] == ["completed"] * 2
    assert [target for replica in replicas for target in targets(replica)] == ["/events"]
    assert (targets(billing), payloads(billing), other.requests) == (["/orders_placed"], [1], [])
    headers = billing.requests[0].headers
    assert (headers["envelope-recipient"], headers["envelope-action"]) == (TOPIC, "orders_placed")


def test_an_event_without_subscribers_is_complete_at_once(orders):
    response = publish(orders)
    assert (response.status, response.json["state"], response.json["subscribers"]) == (202, "completed", [])


def test_a_subscriber_that_is_down_or_slow_holds_up_no_other_and_misses_nothing(mesh, orders, stall):
    down, quick = mesh.serve("down", subscribe=SUBSCRIBE), mesh.serve("quick", subscribe=SUBSCRIBE)
    slow = mesh.serve("slow", stall, subscribe={TOPIC: "POST /slow"})
    down.sidecar.stop()
    locations = post_all(orders, range(20), to=TOPIC, session_id="s")
    arrived(quick, 20)
    assert status(orders, locations[0])["state"] == "sending"
    stall.release()
    down.sidecar.start()
    emptied(orders)
    assert payloads(down) == payloads(slow) == payloads(quick) == [*range(20)]
    assert not any(marks(down))


def test_a_reload_ends_a_subscription(mesh, orders):
    stock = mesh.serve("stock", subscribe=SUBSCRIBE)
    assert publish(orders).json["subscribers"] == ["agent://stock"]
    stock.sidecar.reload(subscribe={})
    assert publish(orders).json["subscribers"] == []


def test_with_static_discovery_subscribers_are_listed(mesh):
    addresses = {name: f"127.0.0.1:{free_port()}" for name in ["stock", "billing"]}
    stock, billing = (
        mesh.serve(name, identity=mesh.identity(name), listen={"inbound": addresses[name]}, subscribe=subscribe)
        for name, subscribe in [("stock", SUBSCRIBE), ("billing", {})]
    )
    static = {f"agent://{name}/v1": [address] for name, address in addresses.items()}
    topics = {TOPIC: {"subscribers": [STOCK, "agent://billing"]}}
    orders = mesh.sidecar("orders", identity=mesh.identity("orders"), discovery={"static": static}, topics=topics)
    reaches(orders, publish(orders).headers["location"], "dead")
    [letter] = dead_letters(orders).json
    assert (letter["to"], letter["error"]["key"], billing.requests) == ("agent://billing", "subscribe", [])
    billing.sidecar.reload(subscribe=SUBSCRIBE)
    dead_letters(orders, "/replay", "POST")
    emptied(orders)
    assert payloads(stock) == payloads(billing) == [1]


def test_both_sides_check_who_may_publish(mesh, orders):
    policy = {TOPIC: {"allow": ["agent://shop"]}}
    stock = mesh.serve("stock", subscribe=SUBSCRIBE, topics=policy)
    assert publish(mesh.sidecar("honest", topics=policy)).error == "forbidden"
    [copy] = reaches(orders, publish(orders).headers["location"], "dead")["copies"]
    assert (copy["error"]["code"], stock.requests) == ("forbidden", [])
    assert publish(mesh.sidecar("shop", topics=policy)).status == 202
    arrived(stock)


def test_the_publisher_checks_who_may_subscribe(mesh):
    stock, spy = mesh.serve("stock", subscribe=SUBSCRIBE), mesh.serve("spy", subscribe=SUBSCRIBE)
    orders = mesh.sidecar("orders", topics={TOPIC: {"allow_subscribers": ["agent://stock"]}})
    assert publish(orders).json["subscribers"] == ["agent://stock"]
    emptied(orders)
    assert (payloads(stock), spy.requests) == ([1], [])


def test_an_event_cannot_get_around_an_actions_rule(mesh, orders):
    actions = {"wipe": {"http": "POST /wipe", "allow": ["agent://admin"]}}
    stock = mesh.serve("stock", subscribe=SUBSCRIBE, actions=actions, app={"speaks": "envelope"})
    reaches(orders, post(orders, "wipe", to=TOPIC), "dead")
    assert stock.requests == []


def test_an_envelope_agent_gets_what_the_command_publishes_as_a_document(mesh, orders):
    stock = mesh.serve(
        "stock", lambda request: {"status": "accepted"}, subscribe={TOPIC: None}, app={"speaks": "envelope"}
    )
    result = mesh.cli("publish", "orders/placed", '{"n": 1}', "--id", "e", "--agent", "orders")
    assert result.returncode == 0 and json.loads(result.stdout), result.stderr
    reaches(orders, "/api/v1/messages/e")
    [document] = wait_for(lambda: payloads(stock))
    assert (targets(stock), document["payload"]) == (["/api/v1/message"], {"n": 1})
    assert {"recipient": TOPIC, "action": "orders_placed", "message_id": "e"}.items() <= document["header"].items()

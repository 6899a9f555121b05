"""What an earlier release stored opens whole, and its work goes on. `samples/make.py` shows what each sample holds."""

import datetime
import json

import pytest
from durable.support import dead_letters, emptied, marks, payloads, post, reaches, status
from faces.a2a_caller import A2aCaller, result
from harness import Reply, wait_for
from registry.support import Registry, named, who
from registry.test_replicas import Redis
from upgrade.samples import MADE, restore_redis, set_back, unpack
from upgrade.support import HEADERS, ORDERS, SUBSCRIBE, echo, headers_of, publish, received, reply_to


@pytest.mark.parametrize("maker", ["da4952c", "f25cdb4"])
def test_a_store_is_taken_up_where_it_stopped(mesh, maker):
    """The earlier sample has only what this test reads."""
    unpack(f"{maker}/store", mesh.folder)
    stock, billing = mesh.serve("stock"), mesh.serve("billing")
    mesh.serve("audit", subscribe=SUBSCRIBE)
    orders = mesh.serve("orders", state_dir="state")
    shipping = mesh.serve("shipping", lambda request: Reply(409))
    run = orders.sidecar.call("GET", "/api/v1/workflows/order/waiting?wait=50s").json
    assert (run["state"], payloads(shipping), payloads(billing)) == ("compensated", [[7, "paid!"]], ["paid"])
    assert billing.requests.pop().target == "/refund"
    emptied(orders.sidecar)
    assert (payloads(stock), marks(stock)) == (["first", "second"], [False, False])
    assert status(orders.sidecar, "/api/v1/messages/done")["reply"]["payload"] == "an old reply"

    assert dead_letters(orders.sidecar, "/dead").json[0]["message"]["payload"] == "poison"
    dead_letters(orders.sidecar, "/dead/replay", "POST")
    reaches(orders.sidecar, "/api/v1/messages/dead")
    assert payloads(billing) == ["poison"]

    wait_for(lambda: len(orders.requests) == 2, "the callback and the inbox's message")
    by_target = {request.target: request for request in orders.requests}
    assert by_target["/replies"].json["header"]["correlation_id"] == "second"
    assert (by_target["/work"].json, by_target["/work"].headers["envelope-redelivered"]) == ("unfinished", "true")
    repeat = post(billing.sidecar, payload="finished", to=ORDERS, message_id="finished")
    assert reaches(billing.sidecar, repeat)["reply"]["payload"] == "an old answer"


@pytest.fixture
def orders(mesh):
    """The agent of the stored sample."""
    unpack("f25cdb4/store", mesh.folder)
    return mesh.serve("orders", state_dir="state")


def test_a_stored_run_goes_on_to_its_end_and_repeats_no_step(mesh, orders):
    billing = mesh.serve("billing")
    mesh.serve("shipping", echo)
    run = orders.sidecar.call("GET", "/api/v1/workflows/order/waiting?wait=50s").json
    outputs = {name: step["output"] for name, step in run["steps"].items()}
    assert (run["state"], outputs, billing.requests) == ("completed", {"pay": "paid", "ship": [7, "paid!"]}, [])


def test_a_stored_store_takes_tasks_beside_its_messages(mesh, orders):
    mesh.serve("notes", lambda request: request.json, actions={"keep": {}})
    assert result(A2aCaller(orders.sidecar, "notes/v1").send({"n": 1})) == [{"data": {"n": 1}}]
    assert status(orders.sidecar, "/api/v1/messages/done")["reply"]["payload"] == "an old reply"


def test_a_stored_promise_takes_its_later_reply(mesh, orders):
    assert status(orders.sidecar, "/api/v1/messages/promised")["state"] == "accepted"
    mesh.sidecar("carrier").send(ORDERS, "quoted", "a later reply", correlation_id="promised")
    assert reply_to(orders.sidecar, "/api/v1/messages/promised") == "a later reply"
    assert [request.json["payload"] for request in received(orders, "/quotes")] == ["a later reply"]


def test_a_stored_event_reaches_only_the_subscriber_that_lacks_it(mesh, orders):
    carrier, audit = (mesh.serve(name, subscribe=SUBSCRIBE) for name in ["carrier", "audit"])
    event = reaches(orders.sidecar, "/api/v1/messages/event")
    assert [copy["state"] for copy in event["copies"]] == ["completed"] * 2
    assert ([request.json for request in received(audit, "/events")], carrier.requests) == (["placed"], [])


def test_stored_messages_keep_their_callers_headers(mesh, orders):
    [from_outbox] = received(mesh.serve("audit"), "/note?year=2010")
    [from_inbox] = received(orders, "/work")
    assert (from_outbox.json, headers_of(from_outbox), headers_of(from_inbox)) == ("plain", HEADERS, HEADERS)


def test_a_local_mesh_keeps_its_authority_its_subscriptions_and_its_messages(mesh):
    unpack("f25cdb4/home", mesh.folder)
    authority = [mesh.folder / "home" / name for name in ["ca.crt", "ca.key"]]
    before = [file.read_bytes() for file in authority]
    stock, orders = mesh.serve("stock", echo), mesh.sidecar("orders")
    assert reply_to(orders, "/api/v1/messages/pending") == "pending"
    assert marks(stock) == [False]
    assert who(orders, "audit/v1") == "unknown_agent"
    assert publish(orders, "placed")["subscribers"] == ["agent://audit"]
    assert received(mesh.serve("audit", subscribe=SUBSCRIBE), "/events")[0].json == "placed"
    assert [file.read_bytes() for file in authority] == before


def stored_registry(mesh, sample):
    unpack(f"f25cdb4/{sample}", mesh.folder)
    config = {"state_dir": "registry", "ca": "registry/ca"}
    if sample == "registry_in_redis":
        redis = Redis(mesh).start()
        restore_redis(redis.client, mesh.folder / "redis.json")
        config["redis"] = redis.url
    return Registry(mesh, **config)


def joining(registry, name):
    """The config of a sidecar with a stored token."""
    return {"identity": {"token_file": f"{name}.token"}, "discovery": {"registry": registry.url}}


@pytest.mark.parametrize("sample", ["registry", pytest.param("registry_in_redis", marks=pytest.mark.servers)])
def test_a_registry_keeps_all_its_records(mesh, sample):
    registry = stored_registry(mesh, sample).start()
    known = registry.status()
    for uri, facts in json.loads((mesh.folder / "status.json").read_text()).items():
        assert facts.items() <= known[uri].items()

    for version in ["v1", "v2"]:
        mesh.sidecar(f"stock/{version}", named(mesh, version), **joining(registry, "stock"))
    orders = mesh.sidecar("orders", **joining(registry, "orders"))
    assert who(orders, "stock/v1") == "v1"
    assert {who(orders, "stock/any") for _ in range(10)} == {"v2"}

    assert publish(orders, "placed")["subscribers"] == ["agent://audit"]
    audit = mesh.serve("audit", subscribe=SUBSCRIBE, **joining(registry, "audit"))
    assert received(audit, "/events")[0].json == "placed"

    for name, cause in [("spy", "revoked"), ("late", "expired")]:
        refused = mesh.cli("run", "--agent", name, "--registry", registry.url, "--token-file", f"{name}.token")
        assert refused.returncode != 0 and cause in refused.stderr


@pytest.mark.servers
@pytest.mark.parametrize("sample", ["home", "registry"])
def test_a_stored_key_opens_a_stored_seal(mesh, nats, sample):
    set_back(mesh, MADE + datetime.timedelta(hours=1))
    if sample == "home":
        unpack("f25cdb4/home", mesh.folder)
        config = {}
    else:
        config = joining(stored_registry(mesh, sample).start(), "stock")
    stock = mesh.serve("stock", brokers={"bus": nats.config}, inbound={"seal": "encrypt"}, **config)
    wait_for(lambda: "a2a.agent.stock.v1" in [line["address"] for line in stock.sidecar.logs("consuming")])
    nats.post("a2a.agent.stock.v1", (mesh.folder / "sealed.json").read_bytes())
    [request] = received(stock, "/charge")
    assert (request.json, request.headers["envelope-sender"]) == ("sealed", "agent://shop/v1")
    assert headers_of(request) == HEADERS


@pytest.mark.servers
def test_the_shared_record_gives_a_stored_reply_and_marks_what_may_have_run(mesh):
    unpack("f25cdb4/dedup", mesh.folder)
    redis = Redis(mesh).start()
    restore_redis(redis.client, mesh.folder / "redis.json")
    stock, orders = mesh.serve("stock", delivery={"dedup": redis.url}), mesh.sidecar("orders")
    assert reply_to(orders, post(orders, payload="once", message_id="answered")) == "once"
    reaches(orders, post(orders, "fail", "twice", message_id="failed"))
    assert (payloads(stock), marks(stock)) == (["twice"], [True])

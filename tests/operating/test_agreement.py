"""A seeded mix of calls between two replicas and two others. Every surface must give exactly what the callers got."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from core.support import connect, is_closed
from durable.support import QUICK
from harness import Reply, fetch, wait_for
from monitoring.prometheus import DASHBOARD, RULES, Prometheus
from operating.support import STOCK, Tap, command, get, peer

SHOP = "agent://shop/v1"
OK = "ok"
# Each kind of call, and how it must be counted when it is direct, and at each attempt when it is durable.
KINDS = {
    "work": (OK, [OK]),
    "stream": (OK, None),
    "crash": ("agent_5xx", ["agent_5xx", "agent_5xx"]),
    "flaky": ("agent_5xx", ["agent_5xx", OK]),
    "invalid": ("agent_4xx", ["agent_4xx"]),
    "rpc": ("agent_error", ["agent_error"]),
    "slow": ("timeout", ["timeout", "timeout"]),
    "secret": ("forbidden", ["forbidden"]),
    "abandoned": ("cancelled", None),
}
RESULT = {"jsonrpc": "2.0", "id": 1, "result": {"message": {"parts": []}}}


class Stock:
    """An A2A agent, which does what a call's path says."""

    def __init__(self):
        self.seen, self.lock = Counter(), threading.Lock()

    def __call__(self, request):
        kind, id = request.target[1:], request.headers["envelope-message-id"]
        with self.lock:
            self.seen[id] += 1
        if kind == "stream":
            head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
            request.handler.wfile.write(f"{head}data: {json.dumps(RESULT)}\n\n".encode())
        if kind in ["stream", "slow", "abandoned"]:
            is_closed(request.handler.connection)
            return None
        if kind == "crash" or kind == "flaky" and self.seen[id] == 1:
            return Reply(500, {"id": id})
        if kind == "rpc":
            return {"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": "boom"}}
        return Reply(422 if kind == "invalid" else 200, RESULT)


def call_directly(shop, stock, kind, id):
    """What the caller got, by its own reading."""
    if kind in ["stream", "abandoned"]:
        with connect(shop.outbound) as connection:
            head = f"POST /agent/stock/v1/{kind} HTTP/1.1\r\nHost: localhost\r\nenvelope-message-id: {id}\r\n"
            connection.sendall(f"{head}Content-Length: 2\r\n\r\n{{}}".encode())
            wait_for(lambda: stock.seen[id])
            if kind == "abandoned":
                return "cancelled"
            assert any(b'"result"' in line for line in connection.makefile("rb"))
            return OK
    response = shop.call("POST", f"/agent/stock/v1/{kind}", json={}, headers={"envelope-message-id": id})
    if response.error or response.status != 200:
        return response.error or f"agent_{response.status // 100}xx"
    return "agent_error" if "error" in response.json else OK


def call_durably(shop, kind, id):
    """Whether the caller was told of a success in the end."""
    headers = {"envelope-message-id": id, "envelope-requires-ack": "true"}
    assert shop.call("POST", f"/agent/stock/v1/{kind}", json={"id": id}, headers=headers).status == 202
    status = shop.call("GET", f"/api/v1/messages/{id}?wait=50s").json
    assert status["state"] in ["completed", "dead"]
    return status["state"] == "completed" and "failure" not in status


def drive(world, seed):
    """Makes each kind of call from each replica, and as many again by chance. Gives each call as (id, code)."""
    chance = random.Random(seed)
    every = [(shop, kind, False) for shop in world.shops for kind in KINDS]
    every += [(shop, kind, True) for shop, kind, _ in every if KINDS[kind][1]]
    plan, calls = every + chance.choices(every, k=len(every)), []
    chance.shuffle(plan)

    def make(shop, kind, is_durable, id):
        direct, attempts = KINDS[kind]
        if is_durable:
            assert call_durably(shop, kind, id) == (attempts[-1] == OK)
        else:
            assert call_directly(shop, world.stock, kind, id) == direct
        return [(id, code) for code in (attempts if is_durable else [direct])]

    with ThreadPoolExecutor(8) as pool:
        for made in [pool.submit(make, *call, f"{seed}-{number}") for number, call in enumerate(plan)]:
            calls += made.result()
    return calls


def settle(world, count):
    for sidecars in world.sides.values():
        wait_for(lambda sidecars=sidecars: sum(one.metric("calls_total") for one in sidecars) >= count, "the counts")


@pytest.fixture(scope="module")
def world(shared_mesh):
    stock, delivery = Stock(), QUICK | {"max_attempts": 2}
    actions = {kind: {"http": f"POST /{kind}"} for kind in KINDS}
    actions["secret"]["allow"] = ["agent://boss"]
    config = {"app": {"speaks": "a2a"}, "actions": actions, "delivery": delivery}
    stocks = [shared_mesh.serve("stock", stock, **config).sidecar for _ in range(2)]
    route = {"breaker": {"failures": 1000}, "actions": {"slow": {"timeouts": {"reply": "1s"}}}}
    shops = [shared_mesh.sidecar("shop", outbound={"default": route}, delivery=delivery) for _ in range(2)]
    world = SimpleNamespace(stock=stock, shops=shops, sides={"outbound": shops, "inbound": stocks})
    world.taps = {sidecar: Tap(sidecar) for sidecar in shops + stocks}
    world.calls = drive(world, 1)
    settle(world, len(world.calls))
    assert all(sidecar.metric("calls_total") for sidecar in stocks)
    # Read at once, as the last minute moves on.
    world.peers = {"outbound": [peer(one) for one in shops], "inbound": [peer(one, SHOP, "inbound") for one in stocks]}
    world.graphs, world.text = [get(one, "/graph") for one in shops + stocks], command(stocks[0], "graph")
    return world


def as_seen(calls, side):
    """The recipient is not told why a direct call's caller has left, and so counts its timeout as `cancelled`."""
    attempts = Counter(id for id, _ in calls)
    has_left = {(id, "timeout") for id in attempts if side == "inbound" and attempts[id] == 1}
    return [(id, "cancelled" if (id, code) in has_left else code) for id, code in calls]


def codes(calls):
    return Counter(code for _, code in calls if code != OK)


both_sides = pytest.mark.parametrize("side", ["outbound", "inbound"])


@both_sides
def test_the_metrics(world, side):
    def total(name, **labels):
        return sum(sidecar.metric(name, side=side, **labels) for sidecar in world.sides[side])

    expected = codes(as_seen(world.calls, side))
    assert (total("calls_total"), total("errors_total")) == (len(world.calls), expected.total())
    assert {code: total("errors_total", code=code) for code in expected} == expected


@both_sides
@pytest.mark.parametrize("period", ["recent", "total"])
def test_the_peers(world, side, period):
    figures, expected = [one[period] for one in world.peers[side]], codes(as_seen(world.calls, side))
    assert [sum(one[name] for one in figures) for name in ["calls", "errors"]] == [len(world.calls), expected.total()]
    assert sum((Counter(one["codes"]) for one in figures), Counter()) == expected


@both_sides
def test_the_tap(world, side):
    shown = [world.taps[one].next() for one in world.sides[side] for _ in range(int(one.metric("calls_total")))]
    assert Counter((call["message_id"], call["error"] or OK) for call in shown) == Counter(as_seen(world.calls, side))
    assert all(bool(call["cause"]) == bool(call["error"]) for call in shown)


@both_sides
def test_the_latest_failures(world, side):
    failed, listed = Counter(call for call in as_seen(world.calls, side) if call[1] != OK), Counter()
    for sidecar in world.sides[side]:
        latest = Counter((call["message_id"], call["error"]) for call in get(sidecar, "/status")["failures"])
        assert latest <= failed and latest.total() == min(20, sidecar.metric("errors_total"))
        for id in {id for id, _ in world.calls}:
            known = fetch(sidecar.admin, "GET", f"/messages/{id}").json
            listed.update((id, call["error"]) for call in known.get("failures", []))
    assert listed == failed


def test_the_graph_of_every_sidecar(world):
    expected = codes(world.calls)
    for graph in world.graphs:
        [edge] = graph["edges"]
        assert (edge["from"], edge["to"], edge["counted_by"]) == ("agent://shop", "agent://stock", "caller")
        for figures in [edge["recent"], edge["total"]]:
            assert (figures["calls"], figures["errors"]) == (len(world.calls), expected.total())
            assert figures["codes"] == expected
    listed = ", ".join(f"{count} {code}" for code, count in sorted(expected.items()))
    assert f"errors from agent://shop to agent://stock: {listed}\n" in world.text


@pytest.mark.servers
def test_the_dashboard_and_the_alert(shared_mesh, world):
    """Last, as it makes more calls: a rate needs a sample of each series from before them."""
    names = {"shop": world.shops, "stock": world.sides["inbound"]}
    prometheus = Prometheus(shared_mesh, names, [RULES["A2ACallsFailing"] | {"for": "0s"}])

    def wait_for_scrapes(since):
        wait_for(lambda: prometheus.query(f"min(timestamp(up)) > {since}"), "a scrape of each sidecar")

    # The rates' window has a few quiet scrapes at each end.
    wait_for_scrapes(time.time() + 1)
    start = time.time()
    wait_for_scrapes(start + 2)
    calls = drive(world, 2)
    settle(world, len(world.calls) + len(calls))
    seconds = int(time.time() - start) + 3
    wait_for_scrapes(start + seconds)

    def evaluate(expression):
        expression = expression.replace("$agent", ".*").replace("$peer", ".*")
        expression = expression.replace("$__rate_interval", f"{seconds}s").replace("[5m]", f"[{seconds}s]")
        result = prometheus.get("query", query=expression, time=start + seconds)["result"]
        return [(one["metric"], float(one["value"][1])) for one in result]

    def panel(id):
        return evaluate(next(panel for panel in DASHBOARD["panels"] if panel["id"] == id)["targets"][0]["expr"])

    share = pytest.approx(codes(calls).total() / len(calls), abs=0.4 / len(calls))
    [(_, rate)], [(_, failing)] = panel(1), panel(2)
    assert failing == share
    # A window of N seconds has N samples, and so N - 1 seconds between the first and the last.
    assert round(rate * (seconds - 1)) == len(calls)
    assert {labels["code"]: round(rate * (seconds - 1)) for labels, rate in panel(9)} == codes(calls)
    assert evaluate(RULES["A2ACallsFailing"]["expr"]) == [({"agent": "shop", "peer": STOCK}, share)]
    assert [alert["labels"]["agent"] for alert in prometheus.alerts()] == ["shop"]

"""A workflow with an `allow` is a skill of its sidecar's agent."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from faces.a2a_caller import A2aCaller, remark, result, state
from harness import Reply, wait_for

STOCK = "agent://stock/v1"
STEPS = {
    "reserve": {"call": STOCK, "action": "reserve", "compensate": {"action": "release"}},
    "ship": {"call": STOCK, "action": "ship", "needs": ["reserve"]},
}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ORDER = {"steps": STEPS, "output": {"shipped": "steps.ship.n"}, "description": "Ships an order", "schema": "order.json"}


class Shop:
    """`shop` has no agent. `ship` waits for `may_ship`, and refuses an `n` of 0."""

    def __init__(self, mesh, allow=("agent://orders",)):
        self.may_ship = threading.Event()
        self.may_ship.set()
        self.stock = mesh.agent(self.answer)
        mesh.sidecar("stock", self.stock)
        (mesh.folder / "order.json").write_text(json.dumps(SCHEMA))
        workflows = {"order": ORDER | {"allow": list(allow)}, "private": {"steps": STEPS}}
        self.sidecar = mesh.sidecar("shop", workflows=workflows)
        self.orders = mesh.sidecar("orders")
        self.caller = A2aCaller(self.orders, "shop/v1")

    def answer(self, request):
        if request.target == "/ship":
            self.may_ship.wait(60)
            return request.json if request.json["n"] else Reply(409, {"why": "nothing to ship"})
        return request.json

    def targets(self):
        return [request.target for request in self.stock.requests]

    def start_held(self):
        self.may_ship.clear()
        task = self.caller.start({"n": 2})
        wait_for(lambda: "/ship" in self.targets(), "the second step")
        return task


def test_every_kind_of_caller_runs_it(mesh):
    shop = Shop(mesh)
    orders, output = shop.orders, {"shipped": 2}
    [entry] = [each for each in orders.call("GET", "/api/v1/agents").json["agents"] if "shop" in each["agent"]]
    [skill] = entry["skills"]
    assert (skill["name"], skill["description"], skill["input_schema"]) == ("order", "Ships an order", SCHEMA)
    assert orders.call("POST", "/call/shop/v1/order", json={"n": 2}).json == output
    assert orders.send("agent://shop/v1", "order", {"n": 2}).json["payload"] == output
    location = orders.send("agent://shop/v1", "order", {"n": 2}, requires_ack=True).headers["location"]
    assert orders.call("GET", f"{location}?wait=30s").json["reply"]["payload"] == output
    assert result(shop.caller.send({"n": 2})) == [{"data": output}]
    assert shop.targets() == ["/reserve", "/ship"] * 4


def test_a_failed_run_is_compensated_and_gives_its_cause(mesh):
    shop = Shop(mesh)
    response = shop.orders.call("POST", "/call/shop/v1/order", json={"n": 0})
    assert (response.status, response.json["state"], response.json["error"]["step"]) == (422, "compensated", "ship")
    assert shop.targets() == ["/reserve", "/ship", "/release"]
    task = shop.caller.send({"n": 0})
    assert state(task) == "FAILED" and "nothing to ship" in remark(task)


def test_only_allowed_callers_and_inputs_start_a_run(mesh):
    shop = Shop(mesh, allow=[{"from": "agent://orders", "when": "payload.n != 13"}])
    stranger = mesh.sidecar("stranger")
    assert stranger.call("POST", "/call/shop/v1/order", json={"n": 1}).json["key"] == "workflows.order.allow"
    assert all(not each["skills"] for each in stranger.call("GET", "/api/v1/agents").json["agents"])
    assert shop.orders.call("POST", "/call/shop/v1/order", json={"n": 13}).error == "forbidden"
    refused = shop.orders.call("POST", "/call/shop/v1/order", json={"n": "x"})
    assert (refused.error, refused.json["path"]) == ("invalid_payload", "/n")
    marked = {"sidecar-workflow": "true"}
    assert shop.orders.call("POST", "/call/shop/v1/private", json={"n": 1}, headers=marked).error
    assert shop.targets() == []


def test_a_repeat_gets_its_run_and_each_sender_has_its_own(mesh):
    shop = Shop(mesh, allow=["*"])
    for sender, n in [(shop.orders, 1), (shop.orders, 1), (mesh.sidecar("billing"), 2)]:
        assert sender.send("agent://shop/v1", "order", {"n": n}, message_id="7").json["payload"] == {"shipped": n}
    assert shop.targets() == ["/reserve", "/ship"] * 2


@pytest.mark.parametrize("stop", ["kill", "stop"])
def test_its_task_goes_on_with_the_run_after_a_restart(mesh, stop):
    shop = Shop(mesh)
    shop.sidecar.reload(drain="1s")
    task = shop.start_held()
    getattr(shop.sidecar, stop)()
    shop.sidecar.start()
    shop.may_ship.set()
    assert (result(shop.caller.end_of(task)), shop.targets()) == ([{"data": {"shipped": 2}}], ["/reserve", "/ship"])


def test_cancelling_its_task_cancels_the_run(mesh):
    shop = Shop(mesh)
    task = shop.start_held()
    shop.caller.ask("CancelTask", id=task["id"])
    assert state(shop.caller.end_of(task)) == "CANCELED"
    shop.may_ship.set()
    run = shop.sidecar.call("GET", f"/api/v1/workflows/order/orders:{task['id']}?wait=30s").json
    assert (run["state"], run["error"]["code"], shop.targets()[-1]) == ("compensated", "cancelled", "/release")


def test_runs_whose_steps_call_their_own_agent_do_not_take_its_slots(mesh):
    steps = {"first": {"call": STOCK, "action": "echo"}}
    workflows = {"relay": {"allow": ["*"], "steps": steps, "output": {"first": "steps.first"}}}
    limits = {"inbound": {"concurrency": 1}, "delivery": {"concurrency": 1}}
    mesh.sidecar("stock", mesh.agent(lambda request: request.json), workflows=workflows, actions={"echo": {}}, **limits)
    caller = A2aCaller(mesh.sidecar("orders"))
    assert [skill["id"] for skill in caller.card()["skills"]] == ["echo", "relay"]
    with ThreadPoolExecutor(4) as pool:
        tasks = list(pool.map(lambda n: caller.send({"n": n}, "relay"), range(4)))
    assert [result(task) for task in tasks] == [[{"data": {"first": {"n": n}}}] for n in range(4)]


def test_a_subscription_starts_a_run_for_each_event(mesh):
    shop = Shop(mesh)
    shop.sidecar.reload(subscribe={"topic://orders/placed": "order"})
    wait_for(lambda: shop.orders.call("POST", "/topic/orders/placed", json={"n": 2}).json["subscribers"])
    wait_for(lambda: shop.targets() == ["/reserve", "/ship"], "the run")


def test_an_mcp_client_runs_it_as_a_tool(mesh):
    shop = Shop(mesh)
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "order", "arguments": {"n": 2}}}
    meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    request["params"]["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in meta.items()}
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "order"}
    headers["Accept"] = "application/json, text/event-stream"
    response = shop.orders.call("POST", "/mcp/shop/v1", json=request, headers=headers)
    assert response.json["result"]["structuredContent"] == {"shipped": 2}


def test_a_workflow_and_an_action_cannot_share_a_name(mesh):
    config = {"agent": "a", "actions": {"order": {}}, "workflows": {"order": {"allow": ["*"], "steps": STEPS}}}
    (mesh.folder / "a.yaml").write_text(json.dumps(config))
    outcome = mesh.cli("check", "a.yaml")
    assert outcome.returncode and "`actions` has this name too" in outcome.stderr

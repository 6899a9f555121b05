"""The official A2A clients call each kind of agent through `/a2a/NAME/VERSION`."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from faces.a2a_caller import A2aCaller, message, remark, result, state
from google.protobuf.json_format import MessageToDict, ParseDict
from harness import ROOT, Mesh, free_port, wait_for
from harness.sdks import SDKS

# Each kind's skill, a payload, and the part that it gives.
CALLS = {
    "http": ("add", {"a": 2, "b": 3}, {"data": {"sum": 5}}),
    "envelope": ("add", {"a": 2, "b": 3}, {"data": {"sum": 5}}),
    "mcp": ("add", {"a": 2, "b": 3}, {"data": {"sum": 5}}),
    "a2a": ("message", {"text": "hi"}, {"text": "HI"}),
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("matrix")) as mesh:
        ports = {kind: free_port() for kind in ["http", "mcp", "a2a"]}
        mesh.spawn(sys.executable, Path(__file__).with_name("a2a_backends.py"), *ports.values(), port=ports["a2a"])
        mesh.a2a_port = ports["a2a"]
        mesh.sidecar("http", ports["http"], app={"openapi": "/openapi.json"})
        mesh.sidecar("mcp", ports["mcp"], app={"speaks": "mcp"})
        mesh.sidecar("a2a", ports["a2a"], app={"speaks": "a2a"})
        adder = mesh.agent(lambda request: {"sum": sum(request.json["payload"].values())})
        mesh.sidecar("envelope", adder, app={"speaks": "envelope"}, actions={"add": {}})
        yield mesh, mesh.sidecar("orders")


@pytest.mark.parametrize("sdk", SDKS)
def test_a_client_uses_each_kind_of_agent_in_both_bindings(world, sdk):
    mesh, orders = world
    hook = mesh.agent()
    calls = [[f"{orders.url}/a2a/{kind}/v1", skill, payload] for kind, (skill, payload, _) in CALLS.items()]
    seen = sdk.run(mesh, "a2a_face", json.dumps(calls), f"http://127.0.0.1:{hook.port}/")
    assert len(seen) == 2 * len(CALLS)
    for (_, _, part), each in zip([call for call in CALLS.values() for _ in range(2)], seen, strict=True):
        states = [re.sub("task_state_", "", name.lower()).replace("-", "_") for name in each["states"]]
        assert states == ["completed", "working", "completed", "input_required", "canceled"]
        [got] = each["parts"]
        assert {name: got[name] for name in part} == part
        assert re.search("not.?found|404", each["missing"], re.IGNORECASE)
    wait_for(lambda: len(hook.requests) == len(seen), "the notifications")
    tasks = [request.json["task"] if sdk.major == "current" else request.json for request in hook.requests]
    assert all(task["status"]["state"].lower().endswith("completed") for task in tasks)


def test_a_tools_progress_becomes_updates_and_its_error_a_failure(world):
    caller = A2aCaller(world[1], "mcp/v1")
    events = list(caller.stream("SendStreamingMessage", message=message({"to": 2}, "count")))
    assert [(remark(event), event["metadata"]) for _, event in events[1:3]] == [
        (f"at {n}", {"progress": n, "total": 2}) for n in [1, 2]
    ]
    assert result(caller.get(events[0][1])) == [{"data": {"result": 2}}]
    failed = caller.send({"to": -1}, "count")
    assert state(failed) == "FAILED" and "cannot count down" in remark(failed)


def test_an_a2a_agents_question_is_answered_in_the_same_task(world):
    caller = A2aCaller(world[1], "a2a/v1")
    asked = caller.send("ask")
    assert (state(asked), remark(asked)) == ("INPUT_REQUIRED", "what?")
    assert result(caller.send("this", taskId=asked["id"])) == [{"text": "ASK THIS"}]


def test_only_a_message_that_names_a_task_answers_its_question(world):
    caller = A2aCaller(world[1], "a2a/v1")
    asked = caller.send("ask", contextId="c")
    assert result(caller.send("hello", contextId="c")) == [{"text": "HELLO"}]
    assert result(caller.send("this", taskId=asked["id"])) == [{"text": "ASK THIS"}]


def test_only_an_a2a_agents_own_reply_sets_the_state(world):
    mesh, _ = world
    app, step = {"url": mesh.a2a_port, "speaks": "a2a"}, {"call": "agent://http", "when": "false", "action": "add"}
    caller = A2aCaller(mesh.sidecar("impatient", outbound={"default": {"timeouts": {"wait": "0s"}}}), "late/v1")
    unseen = caller.start({"text": "ask"}, "message")
    mesh.sidecar("late", app=app, workflows={"same": {"allow": ["*"], "steps": {"none": step}, "output": "input"}})
    wait_for(lambda: state(caller.get(unseen)) == "INPUT_REQUIRED", "the question")
    assert result(caller.send({"state": "rejected"}, "same")) == [{"data": {"state": "rejected"}}]


def test_an_a2a_agents_message_stays_a_message(world):
    caller = A2aCaller(world[1], "a2a/v1")
    assert caller.ask("SendMessage", message=message("ping"))["message"]["parts"] == [{"text": "pong"}]
    legacy = caller.ask("message/send", message=message("ping", role="user"))
    assert (legacy["kind"], legacy["role"], legacy["parts"]) == ("message", "agent", [{"text": "pong", "kind": "text"}])


def test_the_guides_commands(mesh):
    mesh.sidecar("stock", mesh.agent(lambda request: {"reserved": request.json["quantity"]}), actions={"reserve": {}})
    page, env = (ROOT / "docs/guides/mesh-as-a2a-agents.md").read_text(), {"A2A_SIDECAR_URL": mesh.sidecar("a").url}
    card, sent = (
        json.loads(subprocess.run(["sh", "-c", script], env=mesh.env | env, capture_output=True, check=True).stdout)
        for script in re.findall("```sh\n(.*?)```", page, re.DOTALL)[:2]
    )
    shown = json.loads(re.findall("```json\n(.*?)```", page, re.DOTALL)[0])
    assert (card["skills"][0]["id"], result(sent["task"])) == ("reserve", result(shown["task"]))


@pytest.mark.parametrize("victim", ["caller", "receiver", "agent"])
def test_a_client_gets_its_result_after_a_kill_in_mid_task(mesh, victim):
    port, journal = free_port(), mesh.folder / "journal"
    journal.touch()
    command = [sys.executable, "-S", ROOT / "tests/durable/worker.py", port, journal]
    agent = mesh.spawn(*command, port=port)
    sidecars = {
        "receiver": mesh.sidecar("stock", port, actions={"pay": {}, "count": {"idempotent": True}}),
        "caller": mesh.sidecar("orders", listen={"outbound": f"127.0.0.1:{free_port()}"}),
    }

    async def start(client, skill):
        sent = message({"id": skill, "seconds": 2, "is_poison": False}, skill)
        request = ParseDict({"message": sent}, types.SendMessageRequest())
        return [event.task.id async for event in client.send_message(request)][0]

    async def end_of(client, id):
        while state(task := MessageToDict(await client.get_task(types.GetTaskRequest(id=id)))) == "WORKING":
            await asyncio.sleep(0.05)
        return task

    async def run():
        async with httpx.AsyncClient(
            timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        ) as http:
            card = await A2ACardResolver(http, f"{sidecars['caller'].url}/a2a/stock/v1").get_agent_card()
            client = ClientFactory(ClientConfig(streaming=False, polling=True, httpx_client=http)).create(card)
            ids = [await start(client, skill) for skill in ["pay", "count"]]
            wait_for(lambda: journal.read_text().count("\n") == 2, "both calls")
            if victim == "agent":
                agent.kill()
                agent.wait()
                mesh.spawn(*command, port=port)
            else:
                sidecars[victim].kill()
                sidecars[victim].start()
            return [await end_of(client, id) for id in ids]

    paid, counted = asyncio.run(run())
    assert (result(counted), journal.read_text().count("pay")) == ([{"text": "count"}], 1)
    expected = ("COMPLETED", None) if victim == "caller" else ("FAILED", "unknown")
    assert (state(paid), paid["metadata"].get("fate")) == expected

"""Skill calls run the tools of servers made with the official MCP SDKs."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from core.conftest import PatientMesh
from harness import ROOT, free_port, program, wait_for
from harness.sdks import SDKS, Sdk
from skills.calling import abandoned, call, durably, events, listed

SERVERS = [pytest.param((sdk.values[0], []), id=sdk.id, marks=sdk.marks) for sdk in SDKS]
SERVERS.append(pytest.param((Sdk("python", "previous"), ["sse"]), id="http+sse"))


@pytest.fixture(scope="module", params=SERVERS)
def world(request, tmp_path_factory):
    (sdk, arguments), port = request.param, free_port()
    with PatientMesh(tmp_path_factory.mktemp("mesh")) as mesh:
        world = SimpleNamespace(mesh=mesh, sdk=sdk, has_sessions=sdk.major == "previous")
        world.start = lambda: sdk.spawn(mesh, "tools_mcp", port, *arguments, port=port)
        world.server = world.start()
        world.tools = mesh.sidecar("tools", port, app={"speaks": "mcp"}, subscribe={"topic://sums": "add"})
        world.caller = mesh.sidecar("caller")
        world.call = lambda *arguments, **fields: call(world.caller, "tools", *arguments, **fields)
        world.history = lambda: world.call("history").json["text"].split()
        yield world


def test_the_tools_are_skills(world):
    entry = listed(world.caller, "tools")
    add = entry["skills"]["add"]
    assert (entry["description"], add["description"]) == ("Does sums", "Adds two numbers")
    assert (add["input_schema"]["required"], add["output_schema"]["required"]) == (["a", "b"], ["sum"])
    hints = [(skill["read_only"], skill["idempotent"]) for skill in [add, entry["skills"]["shout"]]]
    assert hints == [(True, True), (False, False)]


def test_each_kind_of_result_becomes_a_payload(world):
    reply = world.caller.send("agent://tools/v1", "add", {"a": 2, "b": 3}).json
    assert reply["payload"] == {"sum": 5}
    assert (reply["header"]["status"], reply["header"]["action"]) == ("success", "add_response")
    # This argument is also sent as a header, which the server compares.
    assert world.call("shout", {"text": " é\n"}).json == {"text": " É\n"}
    assert world.call("draw").json == {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]}
    failed = world.caller.send("agent://tools/v1", "fail")
    assert (failed.status, failed.json["header"]["status"], list(failed.json["payload"])) == (422, "error", ["text"])
    whole = world.call("add", {"a": 1, "b": 1}, result="whole")
    assert (whole.json["structuredContent"], whole.headers["envelope-result"]) == ({"sum": 2}, "whole")
    if world.sdk == Sdk("python", "current"):
        assert world.call("rounds").json == {"text": "xxx"}


def test_a_bad_call_never_reaches_the_tool(world):
    before = world.history()
    unfit = world.call("add", {"a": 1, "b": "two"})
    assert (unfit.error, unfit.json["path"]) == ("invalid_payload", "/b")
    assert world.call("add", [1, 2]).error == "invalid_payload"
    unknown = world.call("addd")
    assert (unknown.error, unknown.json["detail"].endswith("the nearest is `add`")) == ("unknown_action", True)
    assert world.history() == before


def test_a_durable_message_and_an_event_run_a_tool(world):
    assert durably(world.caller, "tools", "add", {"a": 2, "b": 3})()["reply"]["payload"] == {"sum": 5}
    assert "isError" in durably(world.caller, "tools", "fail")()["failure"]
    before = world.history().count("add")
    assert world.caller.call("POST", "/topic/sums", json={"a": 1, "b": 1}).status == 202
    wait_for(lambda: world.history().count("add") == before + 1, "the event")


def test_progress_comes_to_a_caller_who_asks(world):
    steps = [("progress", {"progress": done, "total": 2, "message": f"step {done}"}) for done in [1, 2]]
    result = ("result", {"status": 200, "payload": {"text": "counted"}})
    assert events(world.call("count", progress="true")) == [*steps, result]
    assert world.call("count").json == {"text": "counted"}
    assert world.call("add", {"a": 1, "b": 1}, progress="true").json == {"sum": 2}


def test_a_tool_is_cancelled_with_its_call(world):
    with abandoned(world.caller, "tools", "hang", {}):
        wait_for(lambda: "hanging" in world.history(), "the tool's start")
    wait_for(lambda: "cancelled" in world.history(), "the cancellation")


def test_no_two_callers_share_a_session(world):
    other = world.mesh.sidecar("other")
    callers = [(world.caller, {}), (world.caller, {"session_id": "s"}), (other, {}), (other, {"session_id": "s"})]

    def session(caller):
        return call(caller[0], "tools", "session", **caller[1]).json["text"]

    with ThreadPoolExecutor(12) as pool:
        sessions = list(pool.map(session, callers * 3))
    assert sessions == sessions[:4] * 3
    assert len(set(sessions)) == 4 if world.has_sessions else set(sessions) == {"none"}


def test_calls_at_once_get_their_own_results(world):
    with ThreadPoolExecutor(8) as pool:
        sums = pool.map(lambda n: world.call("add", {"a": n, "b": n}).json["sum"], range(24))
    assert list(sums) == list(range(0, 48, 2))


def test_the_skills_follow_a_change_and_a_restart(world):
    assert world.call("grow").status == 200
    assert world.call("grown").json == {"text": "new"}
    wait_for(lambda: "grown" in listed(world.caller, "tools")["skills"], "the new tool")
    world.server.kill()
    world.server.wait()
    waiting = durably(world.caller, "tools", "add", {"a": 4, "b": 4})
    world.server = world.start()
    assert waiting()["reply"]["payload"] == {"sum": 8}
    assert world.call("add", {"a": 1, "b": 2}, session_id="s").json == {"sum": 3}
    wait_for(lambda: "grown" not in listed(world.caller, "tools")["skills"], "the tool to go")


@pytest.mark.servers
def test_the_tools_of_server_everything_run_over_stdio(mesh):
    command = [program("node"), ROOT / "target/node-previous/node_modules/.bin/mcp-server-everything"]
    mesh.sidecar("tools", arguments=["--", *command], app={"speaks": "mcp", "stdio": True})
    caller = mesh.sidecar("caller")
    assert durably(caller, "tools", "echo", {"message": "é"})()["reply"]["payload"] == {"text": "Echo: é"}
    assert "temperature" in call(caller, "tools", "get-structured-content", {"location": "Chicago"}).json
    work = call(caller, "tools", "trigger-long-running-operation", {"duration": 0.2, "steps": 2}, progress="true")
    assert [name for name, _ in events(work)] == ["progress", "progress", "result"]
    # This tool runs only as a task.
    assert "tea" in call(caller, "tools", "simulate-research-query", {"topic": "tea"}).json["text"]

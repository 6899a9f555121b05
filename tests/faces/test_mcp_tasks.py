"""Tool calls on a durable route: MCP's tasks extension, and the blocking call that other clients get."""

import socket
import sys
import threading

import pytest
from faces.mcp_wire import STATELESS, TASKS, Client, messages, text
from harness import ROOT, Reply, free_port, wait_for
from harness.sdks import Sdk

ACTIONS = {name: {"http": f"POST /{name}"} for name in ["pay", "quote"]}
ROUTES = {"agent://bank": {"actions": {"pay": {"delivery": "durable"}}}}


@pytest.fixture
def bank(mesh):
    def answer(request):
        bank.may_answer.wait(60)
        return Reply(request.json.get("status", 200), {"paid": request.json})

    bank = mesh.agent(answer)
    bank.may_answer = threading.Event()
    bank.sidecar = mesh.sidecar("bank", bank, actions=ACTIONS)
    bank.caller = mesh.sidecar("caller", outbound=ROUTES)
    bank.client = Client(bank.caller, capabilities=TASKS)
    yield bank
    bank.may_answer.set()


def get(client, task):
    return client.ask("tasks/get", taskId=task["taskId"])["result"]


def end_of(client, task):
    return wait_for(lambda: (now := get(client, task))["status"] != "working" and now, "the task's end", seconds=60)


def test_a_durable_call_is_a_task_and_a_direct_one_is_not(bank):
    assert bank.client.ask("server/discover")["result"]["capabilities"]["extensions"] == TASKS["extensions"]
    task = bank.client.call("bank__pay", n=1)
    assert (task["resultType"], task["ttlMs"], get(bank.client, task)["status"]) == ("task", None, "working")
    bank.may_answer.set()
    done = end_of(bank.client, task)
    assert (done["status"], done["result"]["structuredContent"]) == ("completed", {"paid": {"n": 1}})
    assert done["createdAt"] == task["createdAt"] <= done["lastUpdatedAt"] and done["ttlMs"] > 0
    assert bank.client.call("bank__quote")["resultType"] == "complete"

    refused = end_of(bank.client, bank.client.call("bank__pay", status=402))
    assert (refused["status"], refused["result"]["isError"]) == ("completed", True) and "402" in text(refused["result"])


def test_a_task_is_only_for_a_client_that_declares_the_extension(bank):
    task = bank.client.call("bank__pay")
    response = Client(bank.caller).open("tasks/get", taskId=task["taskId"])
    assert (response.status, next(messages(response))["error"]["data"]) == (400, {"requiredCapabilities": TASKS})
    assert bank.client.ask("tasks/get", taskId="other")["error"]["code"] == -32602
    assert bank.client.ask("tasks/update", taskId=task["taskId"], inputResponses={})["result"]


def test_a_repeated_key_gets_the_first_task(bank):
    client = Client(bank.caller, headers={"Idempotency-Key": "k1"}, capabilities=TASKS)
    assert client.call("bank__pay", n=1)["taskId"] == client.call("bank__pay", n=1)["taskId"]
    assert "id_conflict" in text(client.call("bank__pay", n=2))


@pytest.mark.parametrize("version", ["2025-11-25", STATELESS])
def test_another_client_waits_for_an_agent_that_is_away(bank, version):
    bank.may_answer.set()
    bank.sidecar.stop()
    response = Client(bank.caller, "/mcp/bank/v1", version).open("tools/call", name="pay", arguments={"n": 1})
    bank.sidecar.start()
    assert [reply["result"]["structuredContent"] for reply in messages(response)] == [{"paid": {"n": 1}}]


def test_a_cancelled_call_never_runs(bank):
    bank.may_answer.set()
    bank.sidecar.stop()
    task = bank.client.call("bank__pay", n=1)
    assert bank.client.ask("tasks/cancel", taskId=task["taskId"])["result"]["resultType"] == "complete"
    assert end_of(bank.client, task)["status"] == "cancelled"
    waiting = Client(bank.caller, version="2025-11-25")
    response = waiting.open("tools/call", {"envelope-message-id": "m2"}, id="two", name="bank__pay", arguments={"n": 2})
    waiting.notify("notifications/cancelled", requestId="two")
    assert list(messages(response)) == []
    repeat = bank.client.ask("tools/call", headers={"envelope-message-id": "m2"}, name="bank__pay", arguments={"n": 2})
    assert end_of(bank.client, repeat["result"])["status"] == "cancelled"
    bank.sidecar.start()
    end_of(bank.client, bank.client.call("bank__pay", n=3))
    assert [request.json for request in bank.requests] == [{"n": 3}]


def test_a_tool_that_may_have_run_is_not_run_again(bank):
    task = bank.client.call("bank__pay")
    wait_for(lambda: bank.requests)
    bank.sidecar.kill()
    bank.sidecar.start()
    result = end_of(bank.client, task)["result"]
    assert result["isError"] and "may have run" in text(result) and len(bank.requests) == 1


@pytest.mark.servers
def test_the_sdk_gets_its_result_after_the_callers_sidecar_is_killed(mesh, bank):
    sdk = Sdk("node", "current")
    task = sdk.run(mesh, "face_task", f"{bank.caller.url}/mcp", "start", "bank__pay")["task"]
    wait_for(lambda: bank.requests)
    bank.caller.kill()
    bank.may_answer.set()
    done = sdk.run(mesh, "face_task", f"{bank.caller.start().url}/mcp", "wait", task["taskId"])
    assert (done["result"]["structuredContent"], len(bank.requests)) == ({"paid": {"n": 1}}, 1)


def test_a_shortened_name_finds_its_skill_while_the_agent_is_away(mesh):
    agent = mesh.agent()
    bank = mesh.sidecar("bank", agent, actions={"pay.now": {"http": "POST /pay"}})
    client = Client(mesh.sidecar("caller", outbound={"agent://bank": {"delivery": "durable"}}), capabilities=TASKS)
    [name] = wait_for(client.tools)
    bank.stop()
    task = client.call(name)
    bank.start()
    assert end_of(client, task)["result"]["structuredContent"] == {"ok": True}


def test_a_misspelt_agent_is_not_waited_for(bank):
    client = Client(bank.caller, headers={"envelope-requires-ack": "true"}, capabilities=TASKS)
    assert "`bank__pay`" in client.ask("tools/call", name="bnak__pay")["error"]["message"]


@pytest.mark.parametrize("version", ["2025-11-25", STATELESS])
def test_a_client_that_loses_its_connection_gets_the_result_by_its_key(bank, version):
    client = Client(bank.caller, version=version, headers={"Idempotency-Key": "k1"})
    client.open("tools/call", name="bank__pay", arguments={"n": 1})
    wait_for(lambda: bank.requests)
    client.connection.sock.shutdown(socket.SHUT_RDWR)
    again = client.open("tools/call", name="bank__pay", arguments={"n": 1})
    bank.may_answer.set()
    assert (next(messages(again))["result"]["structuredContent"], len(bank.requests)) == ({"paid": {"n": 1}}, 1)


def test_an_mcp_tools_whole_result_follows_its_progress_into_a_task(mesh):
    port = free_port()
    mesh.spawn(sys.executable, ROOT / "tests/faces/apps/studio.py", port, port=port)
    mesh.sidecar("studio", port, app={"speaks": "mcp", "rpc_path": "/rpc"})
    client = Client(mesh.sidecar("caller", outbound={"agent://studio": {"delivery": "durable"}}), capabilities=TASKS)
    result = end_of(client, client.call("studio__draw"))["result"]
    assert (result["content"][0]["type"], result["structuredContent"]) == ("image", {"layers": 2})
    assert client.ask("resources/read", uri=result["content"][1]["uri"])["result"]["contents"][0]["text"] == "soup"

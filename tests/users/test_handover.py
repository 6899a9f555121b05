"""A sidecar that takes over a shared `state_dir` goes on where the one before it stopped."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from faces.a2a_caller import A2aCaller
from harness import Reply, free_port, wait_for
from harness.sdks import Sdk
from skills.calling import call
from skills.test_conversion import a2a_agent, task
from users.support import DURABLE, Front

SHARED = {"state_dir": "state", "state_shared": True}


def successor(mesh, old):
    return mesh.sidecar(old.config["agent"], app=old.config["app"], **SHARED)


def test_a_users_task_stays_theirs(mesh):
    port = free_port()
    Sdk("python", "current").spawn(mesh, "replicas_a2a", port, port=port)
    old, front = mesh.sidecar("asker", port, app={"speaks": "a2a"}, **SHARED), Front(mesh, "asker")
    alice, bob = A2aCaller(front.alice), A2aCaller(front.bob)
    alice.path = bob.path = "/agent/asker/v1/rpc"
    hers = alice.send("hi")["id"]
    successor(mesh, old)
    assert old.stop() == 0
    assert alice.ask("GetTask", id=hers)["id"] == hers
    assert bob.refusal("GetTask", id=hers)[0] == -32001


def test_an_answer_reaches_the_question_that_the_old_sidecar_passed_on(mesh):
    states = iter({"task": task(state)} for state in ["COMPLETED", "INPUT_REQUIRED", "COMPLETED"])
    agent, caller = a2a_agent(mesh, {"SendStreamingMessage": states}, **SHARED), mesh.sidecar("caller")
    old = agent.sidecar
    for session, said in [("other", "hi"), ("s", "buy")]:
        assert call(caller, "writer", "message", said, session_id=session).status == 200
    successor(mesh, old)
    assert old.stop() == 0
    assert call(caller, "writer", "message", "yes", session_id="s").status == 200
    assert agent.requests[-1].json["params"]["message"]["taskId"] == "t"


def test_ids_are_known_at_once_after_a_roll_and_after_the_next_restart(mesh):
    old = mesh.sidecar("a", mesh.agent(), drain="1s", **SHARED)
    status = old.call("POST", "/agent/absent/v1/work", headers=DURABLE).headers["location"]
    new = successor(mesh, old)
    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(old.stop)
        wait_for(lambda: old.logs("draining"), "the drain")
        wait_for((mesh.folder / "state/leaving").exists, "its mark")
        assert new.call("GET", status).status == 200
        assert stopped.result() == 0
    new.kill(), new.start()
    assert new.call("GET", status).status == 200 and new.call("GET", "/api/v1/messages/none").status == 404
    assert [folder.name for folder in mesh.folder.glob("state*")] == ["state.1"]


@pytest.mark.parametrize(
    ("start", "end"), [("/agent/absent/v1/work", "cancelled"), ("/api/v1/workflows/w", "compensated")]
)
def test_a_cancellation_during_a_roll_is_not_lost(mesh, start, end):
    config = SHARED | {"workflows": {"w": {"steps": {"only": {"call": "agent://absent/v1", "action": "work"}}}}}
    old = mesh.sidecar("a", mesh.agent(), drain="1s", **config)
    status = old.call("POST", start, json={}, headers=DURABLE).headers["location"]
    new = mesh.sidecar("a", app=old.config["app"], **config)
    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(old.stop)
        wait_for((mesh.folder / "state/leaving").exists, "its mark")
        assert new.call("DELETE", f"{status}?wait=30s").json["state"] == end
        assert stopped.result() == 0


def test_a_message_that_the_old_agent_had_begun_does_not_wait_for_failover(mesh):
    busy, idle = mesh.agent(lambda request: Reply(503)), mesh.agent()
    old, sender = mesh.sidecar("b", busy, **SHARED), mesh.sidecar("a")
    status = sender.call("POST", "/agent/b/v1/work", headers=DURABLE).headers["location"]
    wait_for(lambda: busy.requests, "the first attempt")
    mesh.sidecar("b", idle, **SHARED)
    old.kill()
    assert sender.call("GET", f"{status}?wait=50s").json["state"] == "completed"
    assert [request.headers["envelope-redelivered"] for request in idle.requests] == ["true"]

"""Skill calls reach agents made with the official A2A SDKs, in versions 1.0 and 0.3, over both bindings."""

import itertools
from types import SimpleNamespace

import pytest
from core.conftest import PatientMesh
from harness import free_port, listening, wait_for
from harness.sdks import SDKS
from skills.calling import abandoned, call, durably, events, listed

MANNERS = {
    f"{name}-{manner}": f"{binding},{manner}"
    for (name, binding), manner in itertools.product([("rpc", "JSONRPC"), ("rest", "HTTP+JSON")], ["stream", "poll"])
}


@pytest.fixture(scope="module", params=SDKS)
def callers(request, tmp_path_factory):
    ports = {name: free_port() for name in MANNERS}
    with PatientMesh(tmp_path_factory.mktemp("mesh")) as mesh:
        arguments = [f"{port},{MANNERS[name]}" for name, port in ports.items()]
        request.param.spawn(mesh, "skills_a2a", *arguments, port=ports["rpc-stream"])
        wait_for(lambda: all(map(listening, ports.values())), "the agents")
        for name, port in ports.items():
            mesh.sidecar(name, port, app={"speaks": "a2a"})
        yield mesh.sidecar("caller"), mesh.sidecar("other")


@pytest.fixture(params=MANNERS)
def agent(request, callers):
    name, (caller, other) = request.param, callers

    def say(payload, skill="message", sender=caller, **fields):
        return call(sender, name, skill, payload, **fields)

    return SimpleNamespace(name=name, caller=caller, other=other, say=say)


def test_the_card_gives_the_skills(agent):
    entry = listed(agent.caller, agent.name)
    assert (entry["description"], list(entry["skills"])) == ("Obeys", ["message", "shout"])
    shout = entry["skills"]["shout"]
    assert (shout["description"], shout["tags"]) == ("Shouts\nExample: hi", ["text"])
    assert agent.say("skill", "shout").json["text"] == "shout!"


def test_a_task_is_followed_to_its_end(agent):
    reply = agent.say({"text": "hi"}).json
    artifact = {"artifact_id": "a", "name": "result", "parts": [{"text": "HI"}, {"text": "!"}]}
    assert reply.pop("task_id")
    assert reply == {"state": "completed", "text": "HI!", "data": None, "artifacts": [artifact]}
    reply = agent.say({"text": "hi", "sizes": ["S"]}).json
    assert reply["data"] == {"got": {"text": "hi", "sizes": ["S"]}}
    assert reply["artifacts"][0]["parts"][1] == {"url": "https://example.com/a.png", "media_type": "image/png"}
    for said, state in [("fail", "failed"), ("reject", "rejected")]:
        response = agent.caller.send(f"agent://{agent.name}/v1", "message", said)
        assert (response.status, response.json["header"]["status"]) == (422, "error")
        assert (response.json["payload"]["state"], response.json["payload"]["text"]) == (state, "no funds")
    assert durably(agent.caller, agent.name, "shout", "late")()["reply"]["payload"]["text"] == "LATE!"


def test_only_its_senders_session_continues_a_task(agent):
    question = agent.say("ask", session_id="s").json
    assert (question["state"], question["text"]) == ("input_required", "Which one?")
    task = question["task_id"]
    assert agent.say("mine", sender=agent.other, session_id="s").json["task_id"] != task
    assert agent.say({"text": "mine", "task_id": task}, sender=agent.other).json["path"] == "/task_id"
    assert agent.say("elsewhere", session_id="t").json["task_id"] != task
    again = agent.say("ask", session_id="s").json
    assert (again["state"], again["task_id"]) == ("input_required", task)
    answered = agent.say("context", session_id="s").json
    assert (answered["state"], answered["task_id"]) == ("completed", task)
    later = agent.say("context", session_id="s").json
    assert (later["text"], later["task_id"] == task) == (answered["text"], False)

    task = agent.say("ask").json["task_id"]
    answered = agent.say({"text": "red", "task_id": task}).json
    assert (answered["text"], answered["task_id"]) == ("RED!", task)


def test_a_task_reports_its_progress(agent):
    *progress, (name, result) = events(agent.say("hi", progress="true"))
    assert (name, result["status"], result["payload"]["text"]) == ("result", 200, "HI!")
    # Polling may miss a state that lasts a moment.
    assert ("progress", {"message": "thinking"}) in progress or agent.name.endswith("poll")


def test_a_task_is_cancelled_with_its_call(agent):
    with abandoned(agent.caller, agent.name, "message", "hang"):
        wait_for(lambda: agent.say("history").json["text"] == "hanging", "the task's start")
    wait_for(lambda: agent.say("history").json["text"] == "hanging cancelled", "the cancellation")

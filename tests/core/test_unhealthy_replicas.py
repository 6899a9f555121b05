"""An agent's 5xx harms no one else, and new calls leave a frozen replica but not one that thinks."""

import contextlib
import sys
import time

import pytest
from harness import Reply, fetch, free_port, frozen, wait_for

# One thread, and an answer that names its port. /think takes until the file `go` is there.
ONE_THREAD = """
import http.server, os, sys, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        while self.path == "/think" and not os.path.exists("go"):
            time.sleep(0.02)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(sys.argv[1].encode())

http.server.HTTPServer.request_queue_size = 128
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def call(caller, path="/x", session=None, **options):
    headers = {"envelope-session-id": session} if session else {}
    return caller.call("POST", f"/agent/stock/v1{path}", headers=headers, **options)


def picky(name):
    return lambda request: Reply(500, name) if request.target == "/bad" else name


def states(caller):
    peers = fetch(caller.admin, "GET", "/status").json["peers"]
    return {one["address"]: one["state"] for peer in peers for one in peer["instances"]}


def replicas(mesh):
    """Two agents in processes of their own, and a caller that has reached both."""
    agents = []
    for port in [free_port(), free_port()]:
        agent = mesh.spawn(sys.executable, "-c", ONE_THREAD, port, port=port)
        agent.port, agent.sidecar = port, mesh.sidecar("stock", port)
        agents.append(agent)
    caller, seen = mesh.sidecar("caller"), set()
    wait_for(lambda: seen.add(call(caller).json) or len(seen) == 2)
    return *agents, caller


def call_with_short_timeout(caller):
    with contextlib.suppress(TimeoutError):
        return call(caller, timeout=0.5).json


def test_one_sessions_5xx_moves_no_other_session(mesh):
    for name in "ab":
        mesh.serve("stock", picky(name))
    caller, other = (mesh.sidecar(name, outbound={"default": {"breaker": {"open": "1h"}}}) for name in ["c", "d"])
    sessions = [f"s{number}" for number in range(20)]
    # Half of them were placed by another caller.
    homes = [call([caller, other][number % 2], session=session).json for number, session in enumerate(sessions)]
    for session, home in zip(sessions, homes, strict=True):
        assert {call(caller, "/bad", "s0").status for _ in range(8)} == {500}
        assert call(caller, session=session).json == home
    assert caller.logs("breaker opened")


def test_an_ejected_instance_serves_when_the_other_stops(mesh):
    agents = {name: mesh.serve("stock", picky(name)) for name in "ab"}
    caller = mesh.sidecar("caller", outbound={"default": {"breaker": {"open": "1h"}, "timeouts": {"wait": "0s"}}})
    answers = [call(caller, "/bad") for _ in range(60)]
    assert {answer.status for answer in answers} == {500} and caller.metric("breaker_state") == 2
    agents.pop(answers[-1].json).sidecar.stop()
    assert {call(caller).json for _ in range(10)} == set(agents)


def test_a_canarys_5xx_moves_none_of_its_sessions(mesh):
    for version in ["v1", "v2"]:
        mesh.serve(f"stock/{version}", picky(version))
    route = {"split": {"v1": 1, "v2": 1}, "breaker": {"open": "1h"}}
    caller = mesh.sidecar("caller", outbound={"agent://stock": route})
    for number in range(10):
        homes = [caller.send("agent://stock", action, session_id=f"s{number}") for action in ["x", *["bad"] * 8, "x"]]
        assert len({answer.json["header"]["sender"] for answer in homes}) == 1


@pytest.mark.parametrize("what", ["agent", "sidecar"])
def test_new_calls_leave_a_frozen_replica_and_return_when_it_thaws(mesh, what):
    unhealthy, healthy, caller = replicas(mesh)
    with frozen(unhealthy if what == "agent" else unhealthy.sidecar.process):
        wait_for(
            lambda: [call_with_short_timeout(caller), states(caller)[unhealthy.sidecar.inbound]][1] == "unresponsive",
            seconds=15,
        )
        wait_for(lambda: states(caller)[healthy.sidecar.inbound] == "up")
        assert {call(caller).json for _ in range(20)} == {healthy.port}
        assert {call(caller, session=f"new{number}").json for number in range(20)} == {healthy.port}
    wait_for(lambda: call(caller).json == unhealthy.port)
    assert not caller.logs("breaker opened")


def test_callers_that_give_up_before_the_connect_timeout_leave_a_frozen_sidecar_too(mesh):
    unhealthy, healthy, _ = replicas(mesh)
    caller = mesh.sidecar("newcomer")
    with frozen(unhealthy.sidecar.process):
        wait_for(
            lambda: (
                [call_with_short_timeout(caller), states(caller).get(unhealthy.sidecar.inbound)][1]
                in ("unresponsive", "down")
            )
        )
        wait_for(lambda: call(caller).json == healthy.port)
        assert {call(caller).json for _ in range(20)} == {healthy.port}


def test_an_agent_that_thinks_stays_in_rotation_and_sees_no_probe(mesh, stall, background):
    agents = [mesh.serve("stock", stall) for _ in range(2)]
    caller = mesh.sidecar("caller")
    assert call(caller, session="s").status == 200
    slow = background(call, caller, "/slow", "s")
    [thinker] = wait_for(lambda: [agent for agent in agents if len(agent.requests) == 2])
    time.sleep(4)
    assert states(caller)[thinker.sidecar.inbound] == "up"
    assert [request.target for request in thinker.requests] == ["/x", "/slow"]
    stall.release()
    assert slow.result().status == 200


def test_an_agent_whose_one_thread_thinks_keeps_its_call_and_its_session(mesh, background):
    first, second, caller = replicas(mesh)
    home = call(caller, session="s").json
    thinker, free = (first, second) if home == first.port else (second, first)
    thought = background(call, caller, "/think", "s")
    wait_for(lambda: states(caller)[thinker.sidecar.inbound] == "unresponsive")
    queued = background(call, caller, "/x", "s")
    assert {call(caller).json for _ in range(20)} == {free.port}
    wait_for(lambda: caller.metric("open_calls") == 2)
    (mesh.folder / "go").touch()
    assert (thought.result().json, queued.result().json, caller.metric("breaker_state")) == (home, home, 0)


def test_a_closed_grpc_port_makes_the_agent_down(mesh):
    sidecar = mesh.sidecar("stock", mesh.agent(), app={"grpc_url": free_port()})
    wait_for(lambda: sidecar.logs("the agent is down"))
    assert fetch(sidecar.metrics, "GET", "/readyz").status == 503

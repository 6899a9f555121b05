"""Reloads, draining and worker threads."""

import contextlib
import json
import signal

import pytest
from core.support import arrived, connect, load, more, named, refusal
from harness import Link, Reply, fetch, wait_for


def call(caller, path="/x"):
    return caller.call("POST", f"/agent/stock/v1{path}")


def test_policy_reloads_with_no_call_dropped(mesh, stall, background):
    stock, caller = mesh.serve("stock", stall), mesh.sidecar("caller")
    open_call = background(call, caller, "/slow")
    arrived(stock)
    with load(background, lambda: call(caller).status) as statuses:
        more(statuses)
        stock.sidecar.reload(inbound={"allow": ["agent://caller"]})
        caller.reload(hosts={"new.test": "agent://stock"})
        more(statuses)
    stall.release()
    assert set(statuses) == {open_call.result().status} == {200}
    refusal(call(stock.sidecar), "forbidden")
    assert caller.call("GET", "http://new.test/").status == 200


def test_a_reload_moves_the_agent_and_the_recipients(mesh):
    first, second = mesh.serve("stock", named("first")), mesh.serve("stock", named("second"))
    caller = mesh.sidecar("caller", discovery={"static": {"agent://stock/v1": [first.sidecar.inbound]}})
    assert call(caller).json == "first"
    caller.reload(discovery={"static": {"agent://stock/v1": [second.sidecar.inbound]}})
    assert call(caller).json == "second"
    second.sidecar.reload(app={"url": mesh.agent(named("third")).port})
    assert call(caller).json == "third"


def test_a_config_behind_a_link_that_is_swapped_reloads(mesh):
    sidecar = mesh.serve("stock").sidecar
    for count, allow in enumerate([["*"], []], 1):
        version, link = mesh.folder / f"version-{count}", mesh.folder / "link"
        version.write_text(json.dumps(sidecar.config | {"inbound": {"allow": allow}}))
        link.symlink_to(version)
        link.replace(sidecar.file)
        wait_for(lambda n=count: len(sidecar.logs("config reloaded")) >= n)
    wait_for(lambda: call(sidecar).error == "forbidden")


def test_sighup_reloads_and_flags_still_win(mesh):
    sidecar = mesh.serve("stock", named("file"), arguments=["--app", mesh.agent(named("flag")).port]).sidecar
    sidecar.process.send_signal(signal.SIGHUP)
    wait_for(lambda: sidecar.logs("config reloaded"))
    assert (call(sidecar).json, sidecar.metric("reloads_total", result="ok")) == ("flag", 1)


@pytest.mark.parametrize(
    "text, hint", [("agent: stock\ninbond: {}\nx: 1", ".yaml:"), ("agent: other", "restart"), (None, "cannot read")]
)
def test_a_bad_file_leaves_the_old_policy_in_force_and_says_so(mesh, text, hint):
    sidecar = mesh.serve("stock", inbound={"allow": []}).sidecar
    if text:
        sidecar.file.write_text(text)
    else:
        sidecar.file.unlink()
    failure = wait_for(lambda: sidecar.logs("reload failed; the old config stays in force"))[-1]
    assert hint in failure["cause"] and sidecar.metric("reloads_total", result="error") >= 1
    refusal(call(sidecar), "forbidden")
    sidecar.reload(inbound={})
    assert call(sidecar).status == 200


def test_keys_that_need_a_restart_are_named(mesh):
    sidecar = mesh.sidecar("stock")
    sidecar.reload(workers=2)
    assert sidecar.logs("these keys take effect only after a restart")[0]["keys"] == "workers"


def test_a_draining_sidecar_finishes_open_calls_and_takes_no_new_ones(mesh, stall, background):
    stock, peer = mesh.serve("stock", stall, drain="2m"), mesh.serve("peer")
    listed = mesh.sidecar("listed", discovery={"static": {"agent://stock/v1": [stock.sidecar.inbound]}})
    open_call = background(call, peer.sidecar, "/slow")
    arrived(stock)
    stock.sidecar.process.terminate()
    wait_for(lambda: fetch(stock.sidecar.metrics, "GET", "/readyz").status == 503)
    refusal(call(listed), "overloaded")
    wait_for(lambda: call(peer.sidecar).error == "unknown_agent")
    assert stock.sidecar.call("GET", "/agent/peer/v1/").status == 200
    stall.release()
    assert (open_call.result().status, stock.sidecar.process.wait(60), len(stock.requests)) == (200, 0, 1)


def test_a_response_that_is_still_on_a_slow_network_outlasts_the_drain(mesh, background):
    """The caller acknowledges data all along, and a socket that was closed would answer that with a reset."""
    body = bytes(500_000)
    stock = mesh.serve("stock", lambda request: Reply(body=body), drain="2m")
    with contextlib.closing(Link(stock.sidecar.inbound, room=8192)) as link:
        link.delay = 0.02
        caller = mesh.sidecar("caller", discovery={"static": {"agent://stock/v1": [link.address]}})
        download = background(call, caller)
        arrived(stock)
        assert stock.sidecar.stop() == 0
        assert download.result().body == body


def test_open_calls_are_cut_once_drain_has_passed(mesh, stall, background):
    stock = mesh.serve("stock", stall, drain="200ms")
    open_call = background(call, mesh.sidecar("caller"), "/slow")
    arrived(stock)
    assert stock.sidecar.stop() == 0
    refusal(open_call.result(), "unreachable", delivered="maybe")


def test_a_peer_that_falls_silent_is_given_up_with_the_cause(mesh):
    stock, caller = mesh.serve("stock"), mesh.sidecar("caller")
    assert call(caller).status == 200
    stock.sidecar.process.send_signal(signal.SIGSTOP)
    response = call(caller)
    refusal(response, "unreachable", delivered="maybe")
    assert "answered no ping within 20s" in response.json["detail"]


def test_a_second_interrupt_ends_the_drain(mesh, stall, background):
    stock = mesh.serve("stock", stall, drain="10m")
    background(call, mesh.sidecar("caller"), "/slow")
    arrived(stock)
    stock.sidecar.process.send_signal(signal.SIGINT)
    wait_for(lambda: stock.sidecar.logs("draining"))
    stock.sidecar.process.send_signal(signal.SIGINT)
    assert stock.sidecar.process.wait(60) == 0


def test_idle_connections_do_not_hold_up_the_exit(mesh):
    stock = mesh.serve("stock", drain="10m", limits={"header_time": "10m"})
    assert call(mesh.sidecar("caller")).status == 200
    with connect(stock.sidecar.outbound), connect(stock.sidecar.inbound), connect(stock.sidecar.admin):
        assert stock.sidecar.stop() == 0


def test_a_rolling_restart_drops_no_call(mesh, background):
    agents, caller = [mesh.serve("stock") for _ in range(2)], mesh.sidecar("caller")
    with load(background, lambda: call(caller)) as responses:
        for agent in agents * 2:
            more(responses)
            assert agent.sidecar.stop() == 0
            before = len(agent.requests)
            agent.sidecar.start()
            arrived(agent, before + 1)
    assert [response.body for response in responses if response.status != 200] == []
    assert sum(len(agent.requests) for agent in agents) == len(responses)


def test_several_workers_keep_each_reply_with_its_call(mesh, background):
    stock = mesh.serve("stock", lambda request: request.json, workers=2, inbound={"concurrency": 3})
    caller = mesh.sidecar("caller", workers=2)
    replies = [background(caller.send, "agent://stock", "echo", n) for n in range(200)]
    assert [reply.result().json["payload"] for reply in replies] == list(range(200))
    wait_for(lambda: caller.metric("calls_total") == stock.sidecar.metric("calls_total") == 200)
    assert (caller.stop(), stock.sidecar.stop()) == (0, 0)

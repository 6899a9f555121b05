"""The JSON log, and Prometheus metrics."""

import subprocess

import pytest
from harness import BINARY, Reply, fetch, free_port, program, wait_for

EVENTS = ["received", "started", "finished", "answered"]


def by_path(request):
    return Reply(int(request.target[1:4]))


def events(sidecar):
    return [event for event in sidecar.logs() if event["message"] in EVENTS]


def test_each_sidecar_logs_four_events_with_the_calls_ids(mesh):
    stock = mesh.serve("stock", telemetry={"access_log": "all"})
    caller = mesh.sidecar("caller", telemetry={"access_log": "all"})
    message_id = 'm"\n{"timestamp"'
    caller.send("agent://stock/v1", "count", message_id=message_id, session_id="s")
    ids = {"message_id": message_id, "session_id": "s", "trace_id": stock.requests[0].headers["traceparent"][3:35]}
    for sidecar, side, peer in [(caller, "outbound", "stock"), (stock.sidecar, "inbound", "caller")]:
        [answered] = wait_for(lambda s=sidecar: s.logs("answered"))
        assert [event["message"] for event in events(sidecar)] == EVENTS
        expected = ids | {"side": side, "peer": f"agent://{peer}/v1", "action": "count"}
        assert all(event.items() >= expected.items() for event in events(sidecar))
        assert answered["status"] == 200 and answered["duration_ms"] > 0


@pytest.mark.parametrize("telemetry, logged", [({}, ["agent_5xx", "unknown_agent"]), ({"access_log": "off"}, [])])
def test_by_default_only_failures_are_logged(mesh, telemetry, logged):
    mesh.serve("stock", by_path)
    caller = mesh.sidecar("caller", telemetry=telemetry)
    for name, action in [("stock", "200"), ("stock", "404"), ("stock", "500"), ("nobody", "x")]:
        caller.send(f"agent://{name}", action)
    caller.stop()
    assert [event["error"] for event in events(caller)] == logged


def test_no_secret_or_payload_is_logged_or_counted(mesh):
    sidecar = mesh.serve("stock", lambda request: Reply(500, b"SECRET"), telemetry={"access_log": "all"}).sidecar
    sidecar.call("POST", "/agent/stock/v1/users/SECRET?key=SECRET", b"SECRET", headers={"Authorization": "SECRET"})
    sidecar.send("agent://stock", "x", {"password": "SECRET"})
    sidecar.call("POST", "/api/v1/message", b'"SECRET"')
    sidecar.call("POST", "/api/v1/message", b'{"header": "SECRET"}')
    assert b"SECRET" not in fetch(sidecar.metrics, "GET", "/metrics").body
    sidecar.stop()
    assert len(sidecar.logs("answered")) == 6 and "SECRET" not in sidecar.process.log.read_text()


def test_the_log_can_be_text(mesh):
    (mesh.folder / "c.yaml").write_text("agent: a\nlisten: {outbound: 0}\ntelemetry: {log: text}")
    result = mesh.cli("run", "--config", "c.yaml", "--", "true")
    assert "INFO ready agent=agent://a/v1" in result.stderr and result.stdout == ""


def test_a_log_that_nobody_reads_stalls_no_call(mesh):
    port = free_port()
    command = f'"$0" run --agent a --outbound {port} 2>&1 | sleep 600'
    mesh.spawn("sh", "-c", command, BINARY, port=port)
    headers = {"envelope-message-id": "m" * 256, "envelope-session-id": "s" * 256}
    # Each failure logs about 1 KiB, and a pipe holds 64.
    assert {fetch(f"127.0.0.1:{port}", "GET", "/agent/b/v1/", headers=headers).status for _ in range(150)} == {502}


@pytest.fixture(scope="module")
def used(shared_mesh):
    """A caller and a recipient after some calls of each outcome."""
    stock = shared_mesh.serve("stock", by_path, actions={"count": {"http": "GET /200/{id}"}})
    caller = shared_mesh.sidecar("caller")
    for path in ["200/1", "200/2", "404", "500", "200%22%5C%0A"]:
        caller.call("GET", f"/agent/stock/v1/{path}")
    caller.send("agent://nobody", 'quo"te\\\n')
    wait_for(lambda: (caller.metric("calls_total"), stock.sidecar.metric("calls_total")) == (6, 5))
    return caller, stock.sidecar


def test_calls_errors_and_latency_are_counted_by_peer_and_action(used):
    for sidecar, side, peer in zip(used, ["outbound", "inbound"], ["stock", "caller"], strict=True):
        labels = {"side": side, "peer": f"agent://{peer}/v1"}
        assert sidecar.metric("calls_total", action="count", **labels) == 2
        assert sidecar.metric("call_duration_seconds_bucket", action="count", le="+Inf", **labels) == 2
        assert sidecar.metric("call_duration_seconds_sum", action="count", **labels) > 0
        assert [sidecar.metric("errors_total", code=code, **labels) for code in ["agent_4xx", "agent_5xx"]] == [1, 1]
    assert used[0].metric("errors_total", peer="agent://nobody", code="unknown_agent") == 1


@pytest.mark.servers
def test_promtool_finds_no_fault(used):
    for sidecar in used:
        text = fetch(sidecar.metrics, "GET", "/metrics").body
        result = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.servers
def test_prometheus_scrapes_them(mesh, used):
    job = f"{{job_name: sidecar, scrape_interval: 1s, static_configs: [targets: ['{used[0].metrics}']]}}"
    (mesh.folder / "prometheus.yml").write_text(f"scrape_configs: [{job}]")
    port = free_port()
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    mesh.spawn(program("prometheus"), *flags, port=port)

    def total():
        response = fetch(f"127.0.0.1:{port}", "GET", "/api/v1/query?query=sum(a2a_sidecar_calls_total)")
        return response.status == 200 and response.json["data"]["result"]

    assert wait_for(total, seconds=90)[0]["value"][1] == "6"

"""Starting, finding and forgetting runs, and what they report."""

import contextlib
import json
import re
import sqlite3

from core.test_traces import PARENT, SPAN_ID, TRACE_ID, Collector
from harness import Reply, fetch, wait_for
from workflows.support import SHOP, Run, step

ONE = {"a": step("a")}
START = "/api/v1/workflows/w"


def test_a_repeat_of_a_key_starts_nothing(shop):
    orders, key = shop.runner(ONE), "order 7/é?"
    run = Run(orders, 1, id=key.encode())
    assert run.ends("completed")["run_id"] == key
    assert Run(orders, 1, id=key.encode()).location == run.location
    assert orders.call("POST", START, json=2, headers={"Idempotency-Key": key.encode()}).error == "id_conflict"
    assert shop.actions() == ["a"]
    assert orders.metric("calls_total") == orders.metric("calls_total", peer=SHOP) == 1


def test_a_bad_request_is_refused_with_its_cause(shop):
    orders = shop.runner(ONE, limits={"run_data": "1KiB"})
    refusals = [
        ("POST", "/api/v1/workflows/other", b"{}", "not_found", 'no workflow "other"'),
        ("POST", START, b"{'a': 1}", "invalid_payload", "must be JSON"),
        ("POST", START, b"1" * 1025, "too_large", "may have 1KiB"),
        ("POST", START, b"[" * 200 + b"]" * 200, "too_large", "nests deeper"),
        ("GET", START, None, "not_found", "no route"),
        ("GET", f"{START}/none", None, "not_found", 'no run "none"'),
        ("DELETE", f"{START}/none", None, "not_found", 'no run "none"'),
        ("GET", f"{START}/none?wait=soon", None, "invalid_request", "`wait`"),
    ]
    for method, target, body, code, cause in refusals:
        response = orders.call(method, target, body)
        assert (response.error, cause in response.json["detail"]) == (code, True), response.body
    assert fetch(orders.admin, "GET", "/workflows/runs").json == []
    assert fetch(orders.metrics, "GET", "/workflows/runs").status == 404


def test_a_store_that_would_be_lost_takes_no_run(shop):
    assert shop.runner(ONE, state_volatile=True).call("POST", START).error == "not_durable"


def test_a_full_store_refuses_new_runs_and_finishes_its_own(shop):
    shop.hold("a")
    orders, locations = shop.runner(ONE | {"b": step("b", "a")}, limits={"store": "100KiB"}), []
    while (response := orders.call("POST", START, json="x" * 5000)).status == 202:
        locations.append(response.headers["location"])
    assert response.error == "store_full"
    shop.release("a")
    assert {orders.call("GET", f"{location}?wait=50s").json["state"] for location in locations} == {"completed"}


def test_finished_runs_are_forgotten_with_all_that_they_stored(mesh, shop):
    shop.answers = {"b": lambda request: Reply(request.json)}
    steps = {"a": step("a", undo=True, for_each=[1, 2]), "b": step("b", "a")}
    orders = shop.runner(steps, state_dir="state", delivery={"dedup_window": "100ms"})
    runs = [Run(orders, status) for status in [200, 400]]
    wait_for(lambda: orders.metric("store_bytes") == 0, "an empty store")
    assert [orders.call("GET", run.location).status for run in runs] == [404, 404]
    assert [orders.metric("workflow_runs_ended_total", state=state) for state in ["completed", "compensated"]] == [1, 1]
    orders.kill()
    with contextlib.closing(sqlite3.connect(mesh.folder / "state/store.db")) as store:
        tables = ["runs", "run_values", "definitions", "outbox", "blobs", "ledger"]
        assert [row for table in tables for row in store.execute(f"SELECT * FROM {table}")] == []


def test_a_run_is_one_trace_across_a_restart(mesh, shop):
    collector = Collector(mesh).start()
    shop.answers = {"b": Reply(400)}
    shop.hold("a")
    orders = shop.runner({"a": step("a", undo=True), "b": step("b", "a")}, telemetry={"otlp": collector.url()})

    def spans(count):
        fields = r"Trace ID *: (\w+)\s+Parent ID *: (\w+)\s+ID *: (\w+)\s+Name *: (.*)\n"
        found = re.findall(fields, collector.process.log.read_text())
        return len(found) >= count and {name: (trace, parent, span) for trace, parent, span, name in found}

    run = Run(orders, headers={"traceparent": PARENT})
    wait_for(lambda: spans(2))
    orders.kill()
    orders.start()
    shop.release("a")
    run.ends("compensated")
    found = wait_for(lambda: spans(4))
    assert found["start w"][:2] == (TRACE_ID, SPAN_ID)
    for action in ["a", "b", "undo_a"]:
        trace, parent, span = found[f"send {action}"]
        assert (trace, parent) == (TRACE_ID, found["start w"][2])
        assert shop.got(action)[0].headers["traceparent"] == f"00-{TRACE_ID}-{span}-01"


def test_runs_are_listed_newest_first_by_workflow_and_state(mesh, shop):
    shop.hold("held")
    orders = mesh.sidecar("orders", workflows={"w": {"steps": ONE}, "slow": {"steps": {"a": step("held")}}})
    for key in "abc":
        Run(orders, id=key).ends("completed")
    Run(orders, id="a", name="slow")

    def admin(rest):
        return fetch(orders.admin, "GET", f"/workflows{rest}")

    def listed(query=""):
        return [f"{run['workflow']}/{run['run_id']}" for run in admin(f"/runs?{query}").json]

    assert admin("").json == [{"name": "slow", "running": 1, "failed": 0}, {"name": "w", "running": 0, "failed": 0}]
    assert listed() == ["slow/a", "w/c", "w/b", "w/a"]
    assert (listed("state=running"), listed("workflow=w&limit=2")) == (["slow/a"], ["w/c", "w/b"])
    assert listed(f"before={admin('/runs/b').json['seq']}") == ["w/a"]
    assert "name one of slow, w" in admin("/runs/a").json["detail"]
    assert admin("/runs/a?workflow=slow").json["state"] == "running"
    assert admin("/runs?state=done").error == "invalid_request"


def test_the_commands_start_show_cancel_and_retry(mesh, shop):
    def workflow(*arguments, **options):
        return mesh.cli("workflow", *arguments, "--agent", "orders", **options)

    shop.answers = {"b": Reply(202), "undo_a": Reply(409, "\x1b[2J")}
    orders = shop.runner({"a": step("a", undo=True), "b": step("b", "a", when="input.wait")}, output="steps.a")
    assert workflow("list").stdout == "no runs\n"
    done = workflow("start", "w", "-", "--wait", "50s", "--json", input='{"wait": false}')
    assert (done.returncode, json.loads(done.stdout)["output"]) == (0, {"wait": False})
    waiting = workflow("start", "w", '{"wait": true, "note": "\\u009b2J"}', "--id", "order 7", "--wait", "1ms")
    assert (waiting.returncode, waiting.stderr) == (1, "error: the run is running\n")
    shop.got("b")

    assert workflow("cancel", "order 7").returncode == 0
    assert orders.call("GET", f"{START}/order%207?wait=50s").json["state"] == "failed"
    assert re.search(r"order 7 +w +failed .* cancelled", workflow("list", "--state", "failed").stdout)
    shown = workflow("show", "order 7").stdout
    assert re.search(r"^a +call +compensation_failed +1 .* refused: .* 409", shown, re.MULTILINE)
    assert shown.replace("\n", "").isprintable()
    assert json.loads(workflow("retry", "order 7", "--skip", "--json").stdout)["state"] == "compensated"
    assert [run["run_id"] for run in json.loads(workflow("list", "--limit", "1", "--json").stdout)] == ["order 7"]
    assert "no failed compensation" in workflow("retry", "order 7").stderr
    assert "must be JSON" in workflow("start", "w", "{oops").stderr

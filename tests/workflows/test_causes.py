"""What a run tells its operator: why it waits, and what became of each compensation."""

import json

from harness import Reply, wait_for
from operating.support import command, get, row
from workflows.support import SHOP, Run, step

NEAREST = "; the nearest is `agent://shop/v1`"


def test_a_step_that_calls_a_mistyped_agent_gives_the_cause_and_the_nearest_name(shop):
    orders = shop.runner({"pay": step("pay", call="agent://shpo")})
    run = Run(orders)
    shown = wait_for(lambda: (now := run.look()).get("waiting", {}).get("detail", "").endswith(NEAREST) and now)
    assert (shown["state"], shown["waiting"]["code"], shown["waiting"]["step"]) == ("running", "unknown_agent", "pay")
    assert shown["steps"]["pay"]["waiting"] == shown["steps"]["pay"]["calls"][0]["waiting"] == shown["waiting"]
    wait_for(lambda: NEAREST in row(command(orders, "workflow", "list"), run.id)[-1])
    wait_for(lambda: NEAREST in row(command(orders, "workflow", "show", run.id), "pay")[-1])

    shop.hold("pay")
    shop.mesh.sidecar("shpo", shop.agent)
    shop.got("pay")
    wait_for(lambda: "waiting" not in run.look())


def test_a_step_that_times_out_unsent_keeps_the_cause(shop):
    orders = shop.runner({"pay": step("pay", call="agent://shpo", timeout="2s")})
    error = Run(orders).ends("compensated")["error"]
    assert error["code"] == "timeout" and "could not be sent" in error["detail"] and "shpo" in error["detail"]


def test_a_compensation_for_a_mistyped_agent_gives_the_cause(shop):
    shop.answers["ship"] = Reply(409)
    steps = {"pay": step("pay", compensate={"call": "agent://shpo", "action": "refund"}), "ship": step("ship", "pay")}
    run = Run(shop.runner(steps))
    wait_for(lambda: run.look()["steps"]["pay"].get("waiting", {}).get("detail", "").endswith(NEAREST))


def test_an_event_that_reaches_no_one_gives_the_nearest_topic(shop):
    orders = shop.runner({"tell": {"publish": "topic://nwes"}, "told": {"publish": "topic://news"}})
    run = Run(orders)
    steps = run.ends("completed")["steps"]
    assert steps["tell"]["calls"][0]["warning"].endswith("; the nearest is `topic://news`")
    assert "warning" not in steps["told"]["calls"][0]
    assert "no subscribers" in row(command(orders, "workflow", "show", run.id), "tell")[-1]
    published = shop.mesh.cli("publish", "nwes", "--admin", orders.admin)
    assert published.stderr == "warning: topic://nwes has no subscribers; the nearest is `topic://news`\n"


def test_a_run_shows_each_compensation_and_what_each_retry_did(shop):
    shop.answers |= {"ship": Reply(409), "undo_pay": Reply(422, {"token": "s3cret"}), "undo_book": Reply(422)}
    refund = {"action": "undo_pay", "input": {"password": "'s3cret'", "sum": "2 + 3"}}
    steps = {
        "book": step("book", undo=True),
        "pay": step("pay", "book", compensate=refund),
        "ship": step("ship", "pay"),
    }
    orders = shop.runner(steps)
    run = Run(orders)
    assert "compensation" not in run.ends("failed")["steps"]["book"]["calls"][0]
    assert run.retry("?wait=50s").json["state"] == "failed"
    del shop.answers["undo_pay"]
    assert run.retry("?wait=50s").json["state"] == "failed"
    assert run.retry("?skip=true&wait=50s").json["state"] == "compensated"
    assert orders.stop() == 0

    shown = get(orders.start(), f"/workflows/runs/{run.id}")
    pay, book = (shown["steps"][name]["calls"][0]["compensation"] for name in ["pay", "book"])
    assert (pay["to"], pay["action"], pay["payload"]) == (SHOP, "undo_pay", {"password": "hidden", "sum": 5})
    attempts = pay["attempts"] + book["attempts"]
    assert [(one["state"], one["is_retry"], one.get("error", {}).get("reply_status")) for one in attempts] == [
        ("failed", False, 422),
        ("failed", True, 422),
        ("completed", True, None),
        ("failed", False, 422),
        ("skipped", True, None),
    ]
    sent = [request.headers["envelope-message-id"] for request in shop.got("undo_pay")]
    assert [one["message_id"] for one in pay["attempts"]] == sent and pay["message_id"] == sent[-1]
    times = [one[name] for one in attempts for name in ["started_ms", "ended_ms"]]
    assert times == sorted(times) and all(shown["created"] <= one["time"] <= shown["ended"] for one in attempts)

    text = command(orders, "workflow", "show", run.id)
    assert "s3cret" not in text + json.dumps(shown)
    rows = text.split("COMPENSATES")[1].splitlines()[1:]
    assert [row(line, line.split()[0])[6] for line in rows] == [
        "failed",
        "retry failed",
        "retry completed",
        "failed",
        "skipped",
    ]
    assert row(rows[0], "pay")[1:3] == ["undo_pay", SHOP] and sent[0] in rows[0]


def test_compensated_runs_are_listed_with_the_failed_ones(shop):
    shop.answers["ship"] = shop.answers["undo_pay"] = lambda request: Reply(409 if request.target in refused else 200)
    orders = shop.runner({"pay": step("pay", undo=True), "ship": step("ship", "pay")})
    for state, refused in [("completed", []), ("compensated", ["/ship"]), ("failed", ["/ship", "/undo_pay"])]:  # noqa: B007
        Run(orders, id=state).ends(state)
    for runs in [
        get(orders, "/workflows/runs?state=failed,%20Compensated,failed"),
        json.loads(command(orders, "workflow", "list", "--failures", "--json")),
    ]:
        assert [run["run_id"] for run in runs] == ["failed", "compensated"]

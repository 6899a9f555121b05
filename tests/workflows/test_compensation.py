"""Runs that fail, time out or are cancelled."""

import pytest
from brokers.conftest import nats_fleet, running, tls  # noqa: F401
from durable.support import absent_agent, dead_letters, in_turn
from harness import Reply, wait_for
from workflows.support import SHOP, Run, is_marked, states, step

CHAIN = {"a": step("a", undo=True), "b": step("b", "a", undo=True), "c": step("c", "b", undo=True)}


def test_a_refusal_undoes_the_earlier_steps_in_reverse(shop):
    shop.answers = {"c": Reply(402, {"why": "no funds"})}
    run = Run(shop.runner(CHAIN | {"d": step("d", "c")}, output="1"), "order").ends("compensated")
    assert shop.actions() == ["a", "b", "c", "undo_b", "undo_a"]
    assert states(run) == {"a": "compensated", "b": "compensated", "c": "failed", "d": "pending"}
    assert run["error"].items() >= {"step": "c", "code": "refused", "reply": {"why": "no funds"}}.items()
    assert "output" not in run
    done, undone = shop.got("b")[0], shop.got("undo_b")[0]
    assert (undone.json, undone.headers["envelope-compensates"]) == ("order", done.headers["idempotency-key"])


@pytest.mark.parametrize(("replies", "code"), [([500], "agent_failed"), ([500, 409], "refused")])
def test_a_step_that_may_have_run_is_compensated_and_is_no_dead_letter(shop, replies, code):
    shop.answers = {"a": in_turn(*map(Reply, replies))}
    orders = shop.runner({"a": step("a", compensate={"action": "undo", "input": "steps.a.receipt"})})
    assert Run(orders, "order").ends("compensated")["error"]["code"] == code
    assert shop.actions() == ["a", "a", "undo"]
    # There was no reply to take a receipt from.
    assert shop.got("undo")[0].json == "order"
    assert dead_letters(orders).json == []


@pytest.mark.parametrize("has_sidecar", [False, True])
def test_a_step_that_never_reached_its_agent_is_not_compensated(mesh, shop, has_sidecar):
    if has_sidecar:
        absent_agent(mesh)
    steps = CHAIN | {"c": CHAIN["c"] | {"call": "agent://stock/v1", "timeout": "1s"}}
    run = Run(shop.runner(steps)).ends("compensated")
    assert (run["error"]["code"], run["error"]["key"]) == ("timeout", "workflows.w.steps.c.timeout")
    assert (shop.actions(), states(run)["c"]) == (["a", "b", "undo_b", "undo_a"], "failed")


@pytest.mark.parametrize("promises", [False, True])
def test_a_step_that_times_out_at_its_agent_is_compensated(shop, promises):
    if promises:
        shop.answers = {"slow": Reply(202)}
    else:
        shop.hold("slow")
    # The first step opens the connection, so that the timeout does not.
    orders = shop.runner({"first": step("first"), "slow": step("slow", "first", undo=True, timeout="2s")})
    assert Run(orders).ends("compensated")["error"]["code"] == "timeout"
    assert shop.actions()[-1] == "undo_slow"
    assert orders.metric("outbox_backlog") == 0


def test_a_deadline_outlives_a_crash(shop):
    orders = shop.runner({"a": step("a", call="agent://nobody", timeout="2s")})
    run = Run(orders)
    orders.kill()
    orders.start()
    assert run.ends("compensated")["error"]["code"] == "timeout"


def test_cancelling_waits_for_the_call_under_way_and_undoes_it_too(shop):
    shop.hold("b")
    run = Run(shop.runner(CHAIN))
    shop.got("b")
    cancelled = run.cancel()
    assert (cancelled["state"], cancelled["error"]["code"]) == ("running", "cancelled")
    assert states(cancelled) == {"a": "completed", "b": "cancelled", "c": "pending"}
    shop.release("b")
    run.ends("compensated")
    assert shop.actions() == ["a", "b", "undo_b", "undo_a"]


def test_cancelling_a_completed_run_changes_nothing(shop):
    run = Run(shop.runner(CHAIN))
    assert run.ends("completed") == run.cancel()


def test_one_failed_item_undoes_the_others(shop):
    def answer(request):
        shop.got("each", 3)
        return Reply(422) if request.json == "bad" else f"got {request.json}"

    shop.answers = {"each": answer}
    compensate = {"action": "undo", "input": ["index", "item", "steps.each"]}
    Run(shop.runner({"each": step("each", for_each="input", compensate=compensate)}), ["x", "bad", "y"]).ends(
        "compensated"
    )
    assert sorted(request.json for request in shop.got("undo")) == [[0, "x", "got x"], [2, "y", "got y"]]


def test_an_event_is_compensated_by_an_event(shop):
    shop.answers = {"a": Reply(400)}
    tell = {"publish": "topic://news", "input": "'placed'", "compensate": {"action": "retracted", "input": "'no'"}}
    Run(shop.runner({"tell": tell, "a": step("a", "tell")})).ends("compensated")
    assert {request.json for request in shop.got("news", 2)} == {"placed", "no"}


def test_a_failed_compensation_stops_the_run_until_it_is_retried(shop):
    shop.answers = {"c": Reply(400), "undo_b": Reply(423, "locked")}
    orders = shop.runner(CHAIN, delivery={"dedup_window": "1ms"})
    run = Run(orders)
    failed = run.ends("failed")
    assert states(failed) == {"a": "completed", "b": "compensation_failed", "c": "failed"}
    assert failed["steps"]["b"]["calls"][0]["compensation_error"]["reply"] == "locked"
    assert wait_for(lambda: [line for line in orders.logs() if line["level"] == "ERROR"])[0]["run_id"] == run.id
    orders.kill()
    orders.start().reload(delivery={})
    assert orders.metric("workflow_runs", workflow="w", state="failed") == 1

    assert run.retry().status == 200
    run.ends("failed")
    del shop.answers["undo_b"]
    run.retry()
    assert "compensation_error" not in run.ends("compensated")["steps"]["b"]["calls"][0]
    assert shop.actions()[3:] == ["undo_b", "undo_b", "undo_b", "undo_a"]
    assert [is_marked(request) for request in shop.agent.requests[3:]] == [False, True, True, False]
    assert len({request.headers["idempotency-key"] for request in shop.got("undo_b")}) == 1
    assert (run.retry().error, orders.metric("workflow_runs")) == ("invalid_request", 0)


def test_a_compensation_that_cannot_be_made_can_be_skipped(shop):
    shop.answers = {"c": Reply(400)}
    run = Run(shop.runner(CHAIN | {"b": step("b", "a", compensate={"action": "undo", "input": "steps.b.missing"})}))
    assert run.ends("failed")["steps"]["b"]["calls"][0]["compensation_error"]["code"] == "expression"
    run.retry("?skip=true")
    assert states(run.ends("compensated")) == {"a": "compensated", "b": "compensation_skipped", "c": "failed"}


def test_a_compensation_that_no_one_takes_fails_in_time(shop):
    shop.answers = {"b": Reply(400), "undo_a": Reply(202)}
    orders = shop.runner(CHAIN | {"a": CHAIN["a"] | {"timeout": "1m"}}, delivery={"max_age": "3s"})
    assert Run(orders).ends("failed")["steps"]["a"]["calls"][0]["compensation_error"]["code"] == "timeout"


def test_a_loser_whose_compensation_fails_leaves_the_output_standing(shop):
    shop.answers = {"x": lambda request: bool(shop.got("y")), "y": lambda request: bool(shop.got("x"))}
    shop.answers["drop"] = in_turn(Reply(400), "ok")
    race = {"race": [{"call": SHOP, "action": action} for action in "xy"], "compensate": {"action": "drop"}}
    run = Run(shop.runner({"quote": race}, output="steps.quote"))
    assert run.ends("failed")["output"] is True
    run.retry()
    run.ends("completed")


@pytest.mark.servers
def test_steps_and_compensations_go_over_a_broker(nats_fleet):  # noqa: F811
    stock = nats_fleet.receiver(lambda request: Reply(400 if request.target == "/b" else 200, request.json + 1))
    steps = {"a": CHAIN["a"], "b": CHAIN["b"] | {"input": "steps.a"}}
    orders = nats_fleet.sender(
        workflows={"w": {"steps": {n: s | {"call": nats_fleet.stock} for n, s in steps.items()}}}
    )
    assert Run(orders, 1).ends("compensated")["error"]["reply"] == 3
    assert [request.target for request in stock.requests] == ["/a", "/b", "/undo_b", "/undo_a"]
    assert stock.requests[3].headers["envelope-compensates"] == stock.requests[0].headers["envelope-message-id"]


def test_a_bad_value_fails_its_step_and_names_the_key(mesh, shop):
    cases = {
        "missing": ({"input": "input.nothing"}, "expression", "`input`: No such key: nothing"),
        "flag": ({"when": "input.text"}, "expression", "`when`: it is neither true nor false"),
        "list": ({"for_each": "input.text"}, "expression", "`for_each`: it is not a list"),
        "zero": ({"for_each": [1, 0], "input": "1 / item"}, "expression", "Division by zero"),
        "bytes": ({"input": "b'x'"}, "expression", "JSON has no form"),
        "wide": ({"for_each": [1, 2, 3, 4]}, "too_large", "it has 4 items, and may have 3"),
        "payloads": ({"for_each": [1, 2, 3], "input": "input.text"}, "too_large", "`input`: its size"),
        "reply": ({"action": "long"}, "too_large", "replies together"),
    }
    shop.answers = {"a": 1, "long": "x" * 1000}
    workflows = {
        name: {"steps": {"a": step("a", undo=True), "b": step("b", "a") | keys}} for name, (keys, *_) in cases.items()
    }
    workflows["output"] = {"steps": {"a": step("a", undo=True)}, "output": "steps.a.b"}
    cases["output"] = (None, "expression", "`output`: ")
    orders = mesh.sidecar("orders", workflows=workflows, limits={"batch": 3, "run_data": 1024})
    for name, (_, code, detail) in cases.items():
        run = Run(orders, {"text": "x" * 400}, name=name).ends("compensated")
        assert (run["error"]["code"], detail in run["error"]["detail"]) == (code, True), run["error"]
        assert states(run)["a"] == "compensated"
    assert "b" not in shop.actions()
    assert "xxx" not in orders.process.log.read_text()

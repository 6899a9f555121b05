"""Runs that go forward."""

import pytest
from core.test_traces import PARENT, TRACE_ID
from durable.support import post
from harness import Reply, wait_for
from workflows.support import SHOP, Run, states, step


def test_steps_start_as_soon_as_their_needs_are_met(shop):
    steps = {"a": step("a"), "b": step("b"), "after_a": step("after_a", "a"), "last": step("last", "after_a", "b")}
    shop.hold("b")
    run = Run(shop.runner(steps, output="steps"), 7)
    run.reaches(a="completed", after_a="completed", b="running", last="pending")
    shop.release("b")
    assert run.ends("completed")["output"] == dict.fromkeys(steps, 7)
    assert sorted(shop.actions()) == sorted(steps)


def test_expressions_build_payloads_from_the_input_and_earlier_replies(shop):
    shop.answers = {"price": {"each": 2.5, "stock": 3}, "label": Reply(200, b"box", {"Content-Type": "text/plain"})}
    payload = {
        "total": "double(input.count) * steps['unit-price'].each",
        "left": "steps['unit-price'].stock - input.count",
        "fixed": ["'EUR'", 1, True, None],
        "label": "steps.label + '!'",
        "big": "input.tags.filter(tag, tag.startsWith('x')).map(tag, {'n': size(tag)})",
        "gift": "has(input.gift)",
    }
    steps = {"unit-price": step("price"), "label": step("label")}
    steps["buy"] = step("buy", *steps, input=payload, when="steps['unit-price'].each > 0")
    run = Run(shop.runner(steps, output="steps.buy"), {"count": 2, "tags": ["xl", "red"]})
    expected = {"total": 5, "left": 1, "fixed": ["EUR", 1, True, None], "label": "box!", "big": [{"n": 2}]}
    assert run.ends("completed")["output"] == expected | {"gift": False}


def test_a_path_passes_json_on_byte_for_byte(shop):
    item = b'{"z": 123456789012345678901234567890, "a": 1.10, "e": "\\u00e9"}'
    orders = shop.runner({"a": step("a", input="input.item"), "b": step("b", "a", input="steps.a")}, output="steps.b")
    run = Run(orders, body=b'\xef\xbb\xbf{"item": ' + item + b"}\r\n")
    run.ends("completed")
    assert [request.body for request in shop.agent.requests] == [item, item]
    assert b'"output":' + item in orders.call("GET", run.location).body


def test_a_skipped_step_is_null_and_holds_up_nothing(shop):
    steps = {"gift": step("gift", when="input.gift"), "ship": step("ship", "gift", input="[steps.gift]")}
    run = Run(shop.runner(steps, output="steps.ship"), {"gift": False}).ends("completed")
    assert (states(run), run["output"]) == ({"gift": "skipped", "ship": "completed"}, [None])
    assert shop.actions() == ["ship"]


def test_for_each_sends_all_items_at_once_and_keeps_their_order(shop):
    orders = shop.runner({"each": step("each", for_each="input", input=["index", "item + 1"])}, output="steps.each")
    shop.hold("each")
    run = Run(orders, [10, 20, 30])
    shop.got("each", 3)
    shop.release("each")
    assert run.ends("completed")["output"] == [[0, 11], [1, 21], [2, 31]]
    assert Run(orders, []).ends("completed")["output"] == []
    assert Run(orders, list(range(1000))).ends("completed")["output"] == [[n, n + 1] for n in range(1000)]


def race(*actions, **keys):
    return {"race": [{"call": SHOP, "action": action} for action in actions], **keys}


def test_a_race_goes_on_with_its_first_success(shop):
    shop.answers = {"broken": Reply(400), "fast": "won"}
    shop.hold("slow", "fast")
    run = Run(shop.runner({"quote": race("broken", "slow", "fast")}, output="steps.quote"))
    wait_for(lambda: run.look()["steps"]["quote"]["calls"][0]["state"] == "failed")
    shop.release("fast")
    assert run.ends("completed")["output"] == "won"


def test_the_losers_of_a_race_are_compensated_with_their_own_replies(shop):
    shop.answers = {"slow": "late", "fast": "won"}
    shop.hold("slow", "fast")
    steps = {"quote": race("slow", "fast", compensate={"action": "drop", "input": "steps.quote"})}
    run = Run(shop.runner(steps | {"next": step("next", "quote", input="steps.quote")}, output="steps.next"))
    shop.got("slow")
    shop.release("fast")
    run.reaches(next="completed")
    assert (run.look()["state"], run.look()["output"]) == ("running", "won")
    shop.release("slow")
    quote = run.ends("completed")["steps"]["quote"]
    assert [quote["state"], *(call["state"] for call in quote["calls"])] == ["completed", "compensated", "completed"]
    assert [request.json for request in shop.got("drop")] == ["late"]


def test_a_race_fails_when_all_its_calls_have(shop):
    shop.answers = {"a": Reply(400), "b": Reply(404)}
    run = Run(shop.runner({"quote": race("a", "b")})).ends("compensated")
    assert sorted(call["error"]["reply_status"] for call in run["steps"]["quote"]["calls"]) == [400, 404]


def test_an_event_goes_to_those_who_subscribe_at_its_step(mesh, shop):
    shop.hold("a")
    steps = {"a": step("a"), "tell": {"needs": ["a"], "publish": "topic://news"}, "void": {"publish": "topic://none"}}
    run = Run(shop.runner(steps), "hello")
    late = mesh.serve("late", subscribe={"topic://news": None})
    shop.release("a")
    run.ends("completed")
    assert shop.got("news")[0].json == wait_for(lambda: late.requests)[0].json == "hello"


def test_a_step_waits_for_a_promised_reply_longer_than_a_message_would(shop):
    shop.answers = {"approve": {"status": "accepted"}}
    steps = {"ask": step("approve", timeout="1h")}
    orders = shop.runner(steps, output="steps.ask", delivery={"max_age": "3s", "dedup_window": "1ms"})
    run = Run(orders)
    wait_for(lambda: orders.metric("messages_total", outcome="accepted") == 1)
    message = post(orders, "approve", to=SHOP)
    wait_for(lambda: orders.call("GET", message).status == 404, "a later message to be forgotten")
    assert run.look()["state"] == "running"
    asked = shop.got("approve")[0].headers["envelope-message-id"]
    assert shop.agent.sidecar.send("agent://orders/v1", "approved", "yes", correlation_id=asked).status == 200
    assert run.ends("completed")["output"] == "yes"


def test_an_agent_that_speaks_envelopes_gets_documents(mesh):
    def answer(request):
        status = "error" if request.json["header"]["action"] == "b" else "success"
        return {"header": {"status": status}, "payload": {"why": status}}

    agent = mesh.serve("shop", answer, app={"speaks": "envelope"})
    workflow = {"steps": {"a": step("a", undo=True), "b": step("b", "a", undo=True, input="steps.a")}}
    run = Run(mesh.sidecar("orders", workflows={"w": workflow}), 1).ends("compensated")
    a, b, undo = (request.json for request in agent.requests)
    assert (a["payload"], b["payload"], run["error"]["reply"]) == (1, {"why": "success"}, {"why": "error"})
    assert (undo["header"]["action"], undo["header"]["compensates"]) == ("undo_a", a["header"]["message_id"])


def test_messages_have_the_runs_priority_and_trace(shop):
    orders = shop.runner({"a": step("a"), "b": step("b", "a")})
    run = Run(orders, headers={"envelope-priority": "high", "traceparent": PARENT}).ends("completed")
    assert run["trace_id"] == TRACE_ID
    seen = {(r.headers["envelope-priority"], r.headers["traceparent"][3:35]) for r in shop.agent.requests}
    assert seen == {("high", TRACE_ID)}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_run_keeps_the_definition_that_it_started_with(shop, restarts):
    shop.hold("a")
    orders = shop.runner({"a": step("a"), "b": step("old", "a")}, output="'old'")
    old = Run(orders)
    orders.reload(workflows={"w": {"steps": {"z": step("new")}, "output": "'new'"}})
    assert Run(orders).ends("completed")["output"] == "new"
    orders.reload(workflows={})
    if restarts:
        orders.kill()
        orders.start()
    shop.release("a")
    assert old.ends("completed")["output"] == "old"
    assert sorted(shop.actions()) == ["a", "new", "old"]

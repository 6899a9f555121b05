"""`messages list` and `messages cancel`, and their routes."""

import json
import threading

import pytest
from durable.support import QUICK, post, post_all, reaches, status
from harness import Reply, fetch, wait_for
from operating.support import HOSTILE, STOCK, command, get, is_harmless, row

TYPO = "agent://biling"
NEAREST = "; the nearest is `agent://billing/v1`"


def listed(sidecar, query="", limit=1000):
    """Every page's messages."""
    messages, after = [], ""
    while True:
        page = get(sidecar, f"/messages?limit={limit}&{query}{after}")
        assert len(page["messages"]) <= limit
        messages += page["messages"]
        if page["next"] is None:
            return messages
        after = f"&after={page['next']}"


def states(sidecar):
    return {(peer["side"], peer["peer"]): peer["states"] for peer in get(sidecar, "/backlog")}


def cancel(sidecar, rest):
    return fetch(sidecar.admin, "DELETE", f"/messages{rest}")


def test_a_message_for_a_mistyped_agent_shows_the_cause_and_the_nearest_name(mesh):
    mesh.serve("billing")
    orders = mesh.sidecar("orders")
    assert command(orders, "messages", "list") == "no messages wait\n"
    for id in ["first", HOSTILE]:
        post(orders, to=TYPO, message_id=id, session_id="s")
    wait_for(lambda: NEAREST in (get(orders, "/backlog")[0]["error"] or {}).get("detail", ""))

    first, second = listed(orders)
    assert (first["state"], first["error"]["code"], first["peer"]) == ("queued", "unknown_agent", TYPO)
    assert "session" in second["reason"] and "session" not in first["reason"]
    text = wait_for(lambda: NEAREST in (shown := command(orders, "messages", "list")) and shown)
    assert row(text, f"to {TYPO}")[1:3] == ["queued", "2"] and "unknown_agent" in row(text, "first")[-1]
    assert is_harmless(text)


def test_each_state_is_counted_and_listed_at_both_ends(mesh):
    gate = threading.Event()

    def answer(request):
        if request.target == "/promise":
            return Reply(202, headers={"envelope-status": "accepted"})
        return Reply(500) if request.target == "/fail" else gate.wait(60)

    stock = mesh.serve("stock", answer, delivery={"backoff": "1h", "max_backoff": "1h"}).sidecar
    orders = mesh.serve("orders").sidecar
    for id, action, session in [("a", "promise", "1"), ("b", "hold", "2"), ("c", "hold", "2"), ("d", "fail", "3")]:
        post(orders, action, message_id=id, session_id=session)
    wait_for(lambda: states(orders) == {("outbound", STOCK): {"queued": 1, "delivered": 2, "accepted": 1}})
    assert [(message["message_id"], message["state"]) for message in listed(orders)] == [
        ("a", "accepted"),
        ("b", "delivered"),
        ("d", "delivered"),
        ("c", "queued"),
    ]
    assert [message["message_id"] for message in listed(orders, "state=Delivered", limit=1)] == ["b", "d"]

    assert states(stock) == {("inbound", "agent://orders"): {"received": 2}}
    wait_for(lambda: listed(stock)[1]["attempts"] == 1)
    held, failed = listed(stock, "peer=orders", limit=1)
    assert (held["error"], held["cancellable"], failed["error"]["code"]) == (None, False, "agent_5xx")
    assert "500" in failed["error"]["detail"] and listed(stock, "peer=other") == []

    # The inbox confirms that it will not try again. The attempt that is under way cannot be taken back.
    assert command(orders, "messages", "cancel", "d") == "cancelled 1\n"
    assert json.loads(command(orders, "messages", "cancel", "--peer=stock", "--json")) == {
        "cancelled": 2,
        "requested": 1,
    }
    gate.set()
    wait_for(lambda: states(orders) == states(stock) == {})
    ends = [status(orders, f"/api/v1/messages/{id}")["state"] for id in "abcd"]
    assert ends == ["cancelled", "completed", "cancelled", "cancelled"]


@pytest.mark.parametrize("limit", [1, 7, 1000])
def test_pages_have_each_message_once_in_the_order_of_delivery(mesh, limit):
    orders, expected = mesh.sidecar("orders"), []
    for to in ["agent://b/v2", "agent://a", "agent://b/v1"]:
        for rank, priority in enumerate(["low", "normal", "high"]):
            ids = [location.rsplit("/", 1)[1] for location in post_all(orders, range(5), to=to, priority=priority)]
            expected += [(to, -rank, id) for id in ids]
    found = listed(orders, limit=limit)
    assert sorted(message["message_id"] for message in found) == sorted(id for *_, id in expected)
    place = {id: (to, rank) for to, rank, id in expected}
    keys = [(*place[message["message_id"]], message["seq"]) for message in found]
    assert keys == sorted(keys)
    assert [len(listed(orders, f"peer={peer}", limit)) for peer in ["b", "b/v1", "agent://a", "c"]] == [30, 15, 15, 0]


def test_a_backlog_of_several_pages_is_listed_and_cancelled_whole(mesh):
    orders = mesh.sidecar("orders")
    for _ in range(3):
        post_all(orders, range(700), to=TYPO)
    kept = post(orders, to="agent://other")
    assert len(get(orders, "/messages?limit=5000")["messages"]) == 1000
    lines = command(orders, "messages", "list", "--all", "--json", "--peer=biling").splitlines()
    assert len({json.loads(line)["message_id"] for line in lines}) == len(lines) == 2100
    assert command(orders, "messages", "list").endswith("the list stops at 20; --limit N or --all goes on\n")

    assert command(orders, "messages", "cancel", "--peer", TYPO) == "cancelled 2100\n"
    assert states(orders) == {("outbound", "agent://other"): {"queued": 1}}
    billing = mesh.serve("biling")
    reaches(orders, post(orders, to=TYPO))
    assert (len(billing.requests), status(orders, kept)["state"]) == (1, "sending")


def test_cancelling_one_copy_of_an_event_leaves_the_other(mesh):
    agents = [mesh.agent(), mesh.agent()]
    subscribers = [mesh.sidecar(*pair, subscribe={"topic://news": None}) for pair in zip("ab", agents, strict=True)]
    # A sidecar that runs may take a copy even while its agent is down.
    assert [subscriber.stop() for subscriber in subscribers] == [0, 0]
    orders = mesh.sidecar("orders", delivery=QUICK)
    location = post(orders, to="topic://news", message_id="e")
    first, _ = wait_for(lambda: len(found := listed(orders, "state=queued")) == 2 and found)
    refused = cancel(orders, "/e")
    assert refused.status == 400 and f"seq {first['seq']} is to {first['peer']}" in refused.json["detail"]

    assert command(orders, "messages", "cancel", "e", "--seq", first["seq"]) == "cancelled 1\n"
    assert cancel(orders, f"/e?seq={first['seq']}").status == 404
    for subscriber in subscribers:
        subscriber.start()
    wait_for(lambda: [copy["state"] for copy in status(orders, location)["copies"]] == ["cancelled", "completed"])
    assert [len(agent.requests) for agent in agents] == [0, 1]


def test_a_request_that_names_no_message_cancels_none(mesh):
    orders = mesh.sidecar("orders")
    post(orders, to=TYPO)
    for rest, code in [("", 400), ("/", 404), ("?state=queued", 400), ("?peer=biling&state=dead", 400)]:
        assert cancel(orders, rest).status == code
    assert cancel(orders, "?peer=").json == {"cancelled": 0, "requested": 0}
    assert "`after`" in fetch(orders.admin, "GET", "/messages?after=7").json["detail"]
    assert mesh.cli("messages", "cancel", "--admin", orders.admin).returncode == 2
    assert len(listed(orders)) == 1


def test_a_replay_says_what_became_of_the_letter(mesh):
    replies = [Reply(500)]
    mesh.serve("stock", lambda request: replies[0], delivery=QUICK)
    orders = mesh.sidecar("orders", delivery={"max_attempts": 1})
    reaches(orders, post(orders, message_id="m"), "dead")
    assert get(orders, "/dead-letters?count=true") == {"count": 1}

    replies[0] = Reply(502)
    replayed = fetch(orders.admin, "POST", "/dead-letters/m/replay?wait=50s").json
    assert (replayed["replayed"], replayed["message"]["state"]) == (1, "dead")
    [letter] = get(orders, "/dead-letters/m")
    assert letter["replays"] == 1 and "502" in letter["error"]["detail"]
    assert replayed["message"]["error"]["detail"] == letter["error"]["detail"]
    assert "502" in command(orders, "dead-letters", "replay", "m", "--wait=50s", status=1)

    replies[0] = Reply(200)
    assert "completed" in command(orders, "dead-letters", "replay", "m", "--wait=50s")
    assert get(orders, "/dead-letters?count=true") == {"count": 0}

"""`status --message`: where a message is."""

import json

from harness import Reply, fetch, wait_for
from operating.support import STOCK, command, get

ID = "a/b?c 会"


def known(mesh, id=ID):
    """What each sidecar of the local mesh knows of the message, by its agent."""
    lines = mesh.cli("status", "--message", id, "--json").stdout.splitlines()
    return {history["agent"]: history for history in map(json.loads, lines)}


def test_a_durable_message_is_followed_from_the_outbox_to_its_reply(mesh):
    def states():
        return [one["state"] for history in known(mesh).values() for one in history["sent"] + history["received"]]

    agent = mesh.agent(lambda request: {"private": 1})
    agent.stop()
    orders = mesh.sidecar("orders", topics={"topic://a": {"subscribers": [STOCK]}})
    assert orders.send("topic://a", "work", {"private": 2}, message_id=ID).status == 202
    assert states() == ["sending"]
    assert f"{STOCK}: sending, in this outbox" in command(orders, "status", "--message", ID)

    stock = mesh.sidecar("stock", agent, subscribe={"topic://a": "POST /a"})
    wait_for(lambda: states() == ["delivered", "waiting"] and known(mesh)[STOCK]["failures"])
    text = mesh.cli("status", "--message", ID).stdout
    assert "waiting, in this inbox" in text and "app_unreachable" in text

    agent.start()
    wait_for(lambda: states() == ["completed", "completed"])
    assert "completed, the agent answered 200" in command(stock, "status", "--message", ID)
    assert "private" not in json.dumps(known(mesh))


def test_a_dead_letter_has_its_cause_at_both_ends(mesh):
    mesh.serve("stock", lambda request: Reply(500))
    orders = mesh.sidecar("orders", delivery={"max_attempts": 2})
    orders.send(STOCK, "work", requires_ack=True, message_id="m1")
    wait_for(lambda: get(orders, "/messages/m1")["sent"][0]["state"] == "dead")
    there = known(mesh, "m1")[STOCK]
    [received] = there["received"]
    assert (received["state"], received["attempts"], received["error"]["code"]) == ("failed", 2, "agent_failed")
    assert [call["status"] for call in there["failures"]] == [500, 500]
    assert "dead-letters replay" in command(orders, "status", "--message", "m1")


def test_messages_that_share_an_id_are_all_shown(mesh):
    mesh.serve("stock")
    orders = mesh.sidecar("orders")
    for action in ["reserve", "release"]:
        orders.send(STOCK, action, requires_ack=True, message_id="m1")
    assert [sent["action"] for sent in get(orders, "/messages/m1")["sent"]] == ["reserve", "release"]


def test_every_replica_of_a_named_agent_is_asked(mesh):
    for replica in [mesh.sidecar("orders"), mesh.sidecar("orders"), mesh.sidecar("shop")]:
        replica.send("agent://nobody", "work", message_id="m1")
    assert mesh.cli("status", "--message", "m1", "--agent", "orders").stdout.count("unknown_agent") == 2


def test_only_the_last_direct_calls_that_failed_are_remembered(mesh):
    mesh.serve("stock")
    orders = mesh.sidecar("orders")
    orders.send(STOCK, "work", message_id="good")
    orders.send("agent://nobody", "work", message_id="bad")
    assert [call["error"] for call in get(orders, "/messages/bad")["failures"]] == ["unknown_agent"]
    result = mesh.cli("status", "--message", "good")
    assert result.returncode == 1 and "A direct call that succeeded leaves no record" in result.stderr
    for _ in range(1000):
        orders.call("GET", "/no/such/route")
    assert fetch(orders.admin, "GET", "/messages/bad").error == "not_found"

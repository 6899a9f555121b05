"""Dead letters, by the admin routes and by the command."""

import json

import pytest
from durable.support import (
    STOCK,
    absent_agent,
    dead_letters,
    emptied,
    in_turn,
    marks,
    payloads,
    post,
    post_all,
    reaches,
)
from harness import Reply


@pytest.fixture
def stock(mesh):
    return mesh.serve("stock", in_turn(Reply(500)), delivery={"max_attempts": 2})


def test_a_dead_letter_is_kept_with_its_cause_until_it_is_replayed(stock, orders):
    headers = {"envelope-requires-ack": "true", "envelope-message-id": "a/b", "Authorization": "Bearer secret"}
    location = orders.call("POST", "/agent/stock/v1/work", json={"n": 1}, headers=headers).headers["location"]
    reaches(orders, location, "dead")
    orders.kill()
    [letter] = dead_letters(orders.start()).json
    assert {"message_id": "a/b", "to": STOCK, "action": "work", "attempts": 2, "replays": 0}.items() <= letter.items()
    assert (letter["error"]["code"], letter["error"]["key"]) == ("agent_failed", "delivery.max_attempts")
    shown = dead_letters(orders, "/a%2Fb")
    assert shown.json[0]["message"]["payload"] == {"n": 1} and b"secret" not in shown.body

    stock.answer = in_turn("mended")
    assert dead_letters(orders, "/a%2Fb/replay", "POST").json == {"replayed": 1}
    assert reaches(orders, location)["reply"]["payload"] == "mended"
    assert (marks(stock), dead_letters(orders).json) == ([False, True, True], [])
    assert stock.requests[-1].headers["authorization"] == "Bearer secret"


def test_a_session_moves_past_its_dead_letters_and_replays_them_in_order(stock, orders):
    stock.answer = lambda request: Reply(500 if request.json % 2 else 200)
    post_all(orders, range(5), session_id="s")
    emptied(orders)
    stock.answer = in_turn("mended")
    assert dead_letters(orders, "/replay", "POST").json == {"replayed": 2}
    emptied(orders)
    assert payloads(stock) == [0, 1, 1, 2, 3, 3, 4, 1, 3]


@pytest.mark.parametrize("has_sidecar", [False, True])
def test_a_message_that_no_agent_takes_expires(mesh, has_sidecar):
    if has_sidecar:
        absent_agent(mesh)
    orders = mesh.sidecar("orders", delivery={"max_age": "500ms"})
    for location in post_all(orders, range(3), session_id="s"):
        error = reaches(orders, location, "dead")["error"]
        assert (error["code"], error["key"], error["delivered"]) == ("expired", "delivery.max_age", "no")


def test_an_unknown_or_empty_id_touches_nothing(stock, orders):
    reaches(orders, post(orders), "dead")
    for method, rest in [("GET", "/x"), ("DELETE", "/x"), ("DELETE", "/"), ("POST", "/x/replay"), ("POST", "//replay")]:
        assert dead_letters(orders, rest, method).status == 404
    assert len(dead_letters(orders).json) == 1


def test_the_command_lists_shows_replays_and_drops(mesh, stock, orders):
    def command(*arguments):
        result = mesh.cli("dead-letters", *arguments, "--agent", "orders")
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    first, second = (post(orders, payload="hello", message_id=name) for name in ["first", "\x1b[2J"])
    emptied(orders)
    rows = [line.split() for line in command("list").splitlines()]
    assert [(row[0], row[-1]) for row in rows] == [
        ("ID", "CAUSE"),
        ("first", "agent_failed"),
        ("\\u001b[2J", "agent_failed"),
    ]
    assert all(text in command("show", "first") for text in ["hello", "500", STOCK])
    stock.answer = in_turn("mended")
    assert command("replay", "first") == "replayed 1"
    assert json.loads(command("drop", "--all", "--json")) == {"dropped": 1}
    reaches(orders, first)
    reaches(orders, second, "cancelled")
    assert command("list") == "no dead letters"
    missing = mesh.cli("dead-letters", "show", "first", "--agent", "orders")
    assert missing.returncode != 0 and "no dead letter" in missing.stderr


def test_more_dead_letters_than_a_page_are_listed_and_dropped(mesh):
    orders = mesh.sidecar("orders", delivery={"max_age": "1ms"})
    locations = post_all(orders, range(600)) + post_all(orders, range(600))
    emptied(orders)
    listed = json.loads(mesh.cli("dead-letters", "list", "--json", "--agent", "orders").stdout)
    assert [f"/api/v1/messages/{letter['message_id']}" for letter in listed] == locations
    assert dead_letters(orders, method="DELETE").json == {"dropped": 1200}

"""Live calls, in Chromium."""

import re
from urllib.parse import urlencode

import pytest
from durable.support import post, reaches
from harness import Reply, fetch
from playwright.sync_api import expect
from web.support import HOSTILE, rows, tab

pytestmark = pytest.mark.servers


@pytest.fixture
def orders(mesh):
    def answer(request):
        return Reply({"/bad": 500, "/missing": 404}.get(request.target, 200), request.body)

    mesh.serve("stock", answer, delivery={"max_attempts": 2})
    return mesh.sidecar("orders")


def watching(page, count="0 calls"):
    expect(page.get_by_text(f"Watching · {count}")).to_be_visible()


def test_calls_appear_newest_first_and_a_filter_is_kept_in_the_address(orders, visit):
    def send_both():
        watching(page)
        for action in ["good", "bad"]:
            orders.send("agent://stock/v1", action, "a secret")

    page = visit(orders, "tap")
    send_both()
    expect(rows(page)).to_contain_text(["500 agent_5xx", "good"])
    expect(page.locator("main")).not_to_contain_text("a secret")

    page.get_by_label("Status").fill("5xx")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"http://{orders.admin}/#tap?status=5xx")
    page.reload()
    send_both()
    expect(rows(page).locator(".badge")).to_have_text(["500 agent_5xx"])


def test_payloads_show_on_request_and_stay_text(orders, visit):
    page = visit(orders, "tap?payloads=true")
    expect(page.get_by_label("Show payloads")).not_to_be_checked()
    page.get_by_label("Show payloads").check()
    watching(page)
    orders.call("POST", "/agent/stock/v1/good", f"{HOSTILE}\u202e".encode(), headers={"Authorization": "Bearer secret"})
    expect(page.locator("pre")).to_have_text([HOSTILE + "\\u{202e}"] * 2)
    expect(page.locator("main img")).to_have_count(0)
    assert "secret" not in page.content()


def test_a_pause_or_another_view_ends_the_watch(orders, visit):
    page = visit(orders, "tap")
    for leave in [page.get_by_role("button", name="Pause"), tab(page, "Overview")]:
        watching(page)
        with page.expect_event("requestfailed", lambda request: "/tap" in request.url):
            leave.click()
        if page.get_by_text("Paused").is_visible():
            page.get_by_role("button", name="Resume").click()


def test_only_the_last_calls_are_shown_and_back_returns_to_the_same_row(orders, visit):
    page = visit(orders, "tap")
    watching(page)
    for number in range(210):
        orders.send("agent://stock/v1", "good", message_id=f"m{number}")
    watching(page, "210 calls · the last 200 shown")
    expect(rows(page).get_by_role("link")).to_have_text([f"m{number}" for number in range(209, 9, -1)])
    oldest = page.get_by_role("link", name="m10", exact=True)
    oldest.click()
    expect(page.get_by_label("Message id")).to_have_value("m10")
    page.go_back()
    expect(oldest).to_be_in_viewport()


def apply(page, **fields):
    for label in ["Peer", "Action", "Session", "Status"]:
        page.get_by_label(label).fill(fields.get(label.lower(), ""))
    page.keyboard.press("Enter")


def test_a_refused_filter_is_told(orders, visit):
    page = visit(orders, "tap?peer=no+such+name")
    expect(page.get_by_role("alert")).to_contain_text("no such name")
    apply(page, peer="stock")
    watching(page)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_calls_are_kept_across_a_change_of_filter_and_back(orders, visit):
    page = visit(orders, "tap")
    watching(page)
    for action in ["good", "bad"]:
        orders.send("agent://stock/v1", action, message_id=action)
    ids = rows(page).get_by_role("link")
    expect(ids).to_have_text(["bad", "good"])
    apply(page, action="good")
    expect(ids).to_have_text(["good"])
    page.get_by_role("button", name="Pause").click()
    ids.click()
    expect(page.get_by_label("Message id")).to_have_value("good")
    page.go_back()
    expect(page.get_by_text("Paused · 2 calls · 1 filtered out")).to_be_visible()
    page.go_back()
    expect(ids).to_have_text(["bad", "good"])
    page.get_by_role("button", name="Clear").click()
    watching(page)


def test_what_is_typed_is_trimmed_and_the_hints_list_of_statuses_is_taken(orders, visit):
    page = visit(orders, "tap")
    hint = page.get_by_label("Status").get_attribute("placeholder")
    apply(page, peer=" stock ", action=" ", status=f" {hint} ")
    expect(page).to_have_url(f"http://{orders.admin}/#tap?{urlencode({'peer': 'stock', 'status': hint})}")
    watching(page)
    for action in ["missing", "good", "bad"]:
        orders.send("agent://stock/v1", action, message_id=action)
    watching(page, "2 calls")
    expect(rows(page).get_by_role("link")).to_have_text(["bad", "missing"])


def test_kept_calls_are_filtered_as_the_sidecar_filters(orders, visit):
    page = visit(orders, "tap")
    watching(page)
    orders.send("agent://stock/v1", "bad", message_id="a", session_id="s 1")
    orders.send("agent://stock", "missing", message_id="b")
    orders.send("agent://stock/v2", "bad", message_id="c")
    orders.send("agent://stocks/v1", "bad", message_id="d")
    watching(page, "4 calls")
    for fields, ids in [
        ({"peer": "stock"}, "cba"),
        ({"peer": "agent://stock/v1"}, "ba"),
        ({"peer": "Stock/V1"}, "ba"),
        ({"peer": "stock/any"}, "cba"),
        ({"status": "404, agent_5xx"}, "ba"),
        ({"status": "5XX ok", "action": "bad"}, "dca"),
        ({"status": "error,", "session": "s 1"}, "a"),
    ]:
        query = urlencode(fields).replace("+", "%20")
        assert [call["message_id"] for call in fetch(orders.admin, "GET", f"/failures?{query}").json] == list(ids)
        apply(page, **fields)
        expect(rows(page).get_by_role("link")).to_have_text(list(ids))


def test_each_attempt_of_a_durable_message_shows_at_its_sender_with_its_payloads(orders, visit):
    page = visit(orders, "tap")
    page.get_by_label("Show payloads").check()
    watching(page)
    reaches(orders, post(orders, "bad", "my order"), "dead")
    expect(rows(page)).to_have_text([re.compile("to stock/v1.*bad · durable.*500 agent_5xx")] * 2)
    expect(page.locator("pre")).to_have_text(['"my order"'] * 4)

"""Live calls, in Chromium."""

import pytest
from harness import Reply
from playwright.sync_api import expect
from web.support import HOSTILE, rows, tab

pytestmark = pytest.mark.servers


@pytest.fixture
def orders(mesh):
    mesh.serve("stock", lambda request: Reply(500 if request.target == "/bad" else 200, request.body))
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


def test_only_the_last_calls_are_kept(orders, visit):
    page = visit(orders, "tap")
    watching(page)
    for number in range(210):
        orders.send("agent://stock/v1", "good", message_id=f"m{number}")
    watching(page, "210 calls · the last 200 shown")
    expect(rows(page).get_by_role("link")).to_have_text([f"m{number}" for number in range(209, 9, -1)])


def test_a_refused_filter_and_a_broken_stream_are_told(orders, visit):
    page = visit(orders, "tap?peer=no+such+name")
    expect(page.get_by_role("alert")).to_contain_text("no such name")
    page.get_by_label("Peer").fill("stock")
    page.keyboard.press("Enter")
    watching(page)
    orders.kill()
    expect(page.get_by_role("alert")).to_have_text("The sidecar has ended the stream.")

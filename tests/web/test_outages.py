"""The page while its sidecar is away, and after, in Chromium."""

import signal

import pytest
from durable.support import post, reaches
from playwright.sync_api import expect
from web.support import STEPS, answer_dialog, card, rows, start, tab

pytestmark = pytest.mark.servers


def test_every_view_keeps_its_data_through_an_outage_and_resumes_after_a_restart(mesh, stock, visit):
    orders = mesh.sidecar("orders", workflows={"place": {"steps": STEPS}})

    def make(name):
        reaches(orders, post(orders, message_id=f"{name}-dead"), "dead")
        post(orders, to="agent://nobody/v1", message_id=f"{name}-waits")
        start(orders, f"{name}-run", "failed")

    lists = {"overview": "dead", "failures": "dead", "tap": "dead", "waiting": "waits", "dead-letters": "dead"}
    pages = {view: visit(orders, view) for view in [*lists, "workflows", "message?id=old-dead", "workflows?id=old-run"]}
    expect(pages["tap"].get_by_text("Watching")).to_be_visible()

    def expect_rows(name):
        for view, suffix in (lists | {"workflows": "run"}).items():
            expect(rows(pages[view], f"{name}-{suffix}").first).to_be_visible()
        for view in ["message?id=old-dead", "workflows?id=old-run"]:
            expect(rows(pages[view], "agent_failed").first).to_be_visible()
        expect(card(pages["overview"], "Mesh").locator(".node").first).to_be_visible()

    make("old")
    expect_rows("old")
    with pages["overview"].expect_event("requestfailed", lambda request: request.url.endswith("/graph")):
        orders.kill()
    for page in pages.values():
        expect(page.locator("#identity .badge")).to_have_text("no answer")
        expect(page.locator("#notices")).to_contain_text("The sidecar does not answer. What you see is from")
    expect(pages["tap"].get_by_text("Reconnecting")).to_be_visible()
    tab(pages["waiting"], "Dead letters").click()
    expect(pages["waiting"].get_by_text("No answer yet")).to_be_visible()
    pages["waiting"].go_back()
    expect_rows("old")

    orders.start()
    for page in pages.values():
        expect(page.locator("#identity .badge")).to_have_text("calls only")
        expect(page.locator("#notices")).to_be_empty()
    expect(pages["tap"].get_by_text("Watching")).to_be_visible()
    make("new")
    expect_rows("new")
    expect(rows(pages["tap"], "old-dead").first).to_be_visible()


def test_a_letter_that_was_dropped_does_not_come_back_with_the_last_data(stock, orders, visit):
    for name in ["dropped", "kept"]:
        reaches(orders, post(orders, message_id=name), "dead")
    page = visit(orders, "dead-letters")
    answer_dialog(page, accept=True)
    page.get_by_role("button", name="Drop dropped").click()
    expect(rows(page, "Dropped at", "cancelled")).to_have_count(1)
    orders.kill()
    page.get_by_role("button", name="Replay kept").click()
    expect(rows(page, "kept").get_by_role("alert")).to_have_text("The sidecar does not answer.")
    tab(page, "Message").click()
    expect(page.get_by_label("Message id")).to_be_visible()
    page.go_back()
    expect(rows(page).locator(".lead")).to_have_text(["kept"])


def test_a_frozen_sidecar_is_noticed_within_5_s_of_the_pages_clock(orders, visit):
    page = visit(orders, "message")
    page.clock.install(time=0)
    page.reload()
    state = page.locator("#identity .badge")
    expect(state).to_have_text("calls only")
    page.clock.pause_at(3600)
    expect(state).to_have_text("calls only")
    orders.process.send_signal(signal.SIGSTOP)
    for _ in range(10):
        page.clock.run_for(500)
    expect(state).to_have_text("no answer")
    orders.process.send_signal(signal.SIGCONT)
    expect(state).to_have_text("calls only")

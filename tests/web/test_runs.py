"""Workflow runs, in Chromium."""

import re
from urllib.parse import quote

import pytest
from durable.support import in_turn
from harness import Reply
from playwright.sync_api import expect
from web.support import HOSTILE, STEPS, answer_dialog, card, rows, start, summary, tab

pytestmark = pytest.mark.servers


def refusing(release):
    """An agent's answer that fails the second step, and gives the compensation this status."""
    replies = {
        "/reserve": Reply(200, {}),
        "/charge": Reply(402, {"error": "the card has expired"}),
        "/release": Reply(release, {"error": f"release {release}"}),
    }
    return lambda request: replies[request.target]


def test_runs_are_listed_filtered_and_shown(mesh, stock, visit):
    orders = mesh.sidecar("orders", workflows={"place": {"steps": STEPS, "output": "steps.charge"}})
    stock.answer = in_turn({"receipt": "r-1"})
    start(orders, "good", "completed")
    stock.answer = refusing(500)
    start(orders, HOSTILE, "failed")

    page = visit(orders, "workflows")
    expect(rows(page).get_by_role("link")).to_have_text([HOSTILE, "good"])
    expect(page.get_by_role("link", name="place 1 failed")).to_be_visible()
    page.get_by_role("link", name="good").click()
    expect(rows(page, "completed").locator("b")).to_have_text(["reserve", "charge"])
    expect(page.locator(".timeline rect")).to_have_count(2)
    expect(page.locator("pre")).to_contain_text(["<img src=x", "r-1"])
    page.go_back()
    page.get_by_role("link", name="failed", exact=True).click()
    expect(rows(page)).to_have_count(1)
    rows(page, "charge", "refused").get_by_role("link").click()
    expect(rows(card(page, "Steps"), "refused", "the card has expired")).to_have_count(1)
    expect(rows(card(page, "Steps"), "compensation_failed")).to_have_count(1)
    expect(page.locator("main img")).to_have_count(0)


def test_a_run_shows_each_compensation_and_what_each_retry_did(mesh, stock, visit):
    orders = mesh.sidecar("orders", workflows={"place": {"steps": STEPS}})
    stock.answer = refusing(500)
    start(orders, "r", "failed")
    page = visit(orders, "workflows?id=r")
    attempts = card(page, "Compensations")
    expect(rows(attempts, re.compile(r"^\d\d:\d\d:\d\d"), "stock/v1", "release", "release 500")).to_have_count(1)
    expect(attempts.locator(".below")).to_have_text('Payload {"sku":"P1"}')

    stock.answer = refusing(409)
    page.get_by_role("button", name="Retry compensation").click()
    expect(summary(page)).to_have_text(re.compile("Retried at .* now failed as release could not undo reserve: .*409"))
    stock.answer = refusing(200)
    page.get_by_role("button", name="Retry compensation").click()
    expect(summary(page)).to_have_text(re.compile("Retried at .* now compensated$"))
    outcomes = ["reserve.*failed.*release 500", "reserve retry 1.*failed.*release 409", "reserve retry 2.*completed"]
    expect(rows(attempts)).to_contain_text([re.compile(outcome) for outcome in outcomes])
    rows(attempts).last.get_by_role("link").click()
    expect(page.get_by_label("Message id")).to_have_value(stock.requests[-1].headers["envelope-message-id"])


def test_a_compensated_run_is_found_under_failures(mesh, stock, visit):
    orders = mesh.sidecar("orders", workflows={"place": {"steps": STEPS}})
    for key, answer, state in [("good", in_turn({}), "completed"), ("undone", refusing(200), "compensated")]:
        stock.answer = answer
        start(orders, key, state)
    page = visit(orders)
    for view in ["Overview", "Failures"]:
        tab(page, view).click()
        expect(page).to_have_title(re.compile(view))
        expect(rows(card(page, "Runs"))).to_have_text([re.compile("undone.*compensated.*charge refused")])
    tab(page, "Workflows").click()
    page.get_by_role("link", name="all failures", exact=True).click()
    expect(rows(page).get_by_role("link")).to_have_text(["undone"])


def test_a_run_that_waits_is_cancelled(mesh, visit):
    orders = mesh.sidecar("orders", workflows={"place": {"steps": STEPS}})
    start(orders, HOSTILE, "running")
    page = visit(orders, f"workflows?id={quote(HOSTILE)}")
    expect(rows(page).locator(".tight .badge")).to_have_text(["running", "pending"])
    expect(rows(page, "reserve", "Waits: unknown_agent")).to_have_count(1)
    answer_dialog(page, accept=True)
    page.get_by_role("button", name="Cancel run").click()
    expect(summary(page)).to_have_text(re.compile("Cancelled at .* now compensated$"))
    expect(page.get_by_role("button")).to_have_count(0)

"""Waiting messages, in Chromium."""

import re

import pytest
from brokers.conftest import nats_fleet, running, tls  # noqa: F401
from durable.support import absent_agent, post, post_all, reaches, status
from playwright.sync_api import expect
from web.support import HOSTILE, answer_dialog, card, rows, summary, tab

pytestmark = pytest.mark.servers


def test_messages_are_listed_by_peer_and_state_with_why_they_wait_and_one_is_cancelled(mesh, orders, visit):
    absent_agent(mesh, "billing")
    doomed, kept = (post(orders, to="agent://biling/v1", message_id=name) for name in [HOSTILE, "kept"])
    post(orders, to="agent://billing/v1", message_id="other")
    page = visit(orders)
    rows(card(page, "Peers"), "biling/v1").locator("[data-title=Backlog] a").click()
    expect(tab(page, "Waiting")).to_have_text("Waiting 3")
    expect(rows(card(page, "By peer"), "to biling/v1", "queued 2", "unknown_agent")).to_have_count(1)
    messages = card(page, "Messages")
    expect(rows(messages, "queued", "unknown_agent").get_by_role("link")).to_have_text([HOSTILE, "kept"])

    for accept in [False, True]:
        assert status(orders, doomed)["state"] == "sending"
        answer_dialog(page, accept)
        rows(messages).first.get_by_role("button", name="Cancel").click()
    expect(rows(messages).first).to_contain_text(re.compile("Cancelled at .*cancelled"))
    expect(summary(page)).to_have_text("1 message waits for biling/v1")
    assert [status(orders, location)["state"] for location in [doomed, kept]] == ["cancelled", "sending"]
    expect(page.locator("main img")).to_have_count(0)


def test_many_come_in_pages_and_those_of_one_peer_are_counted_and_cancelled(orders, visit):
    first, *_ = post_all(orders, range(130), to="agent://nobody/v1")
    other = post(orders, to="agent://other/v1")
    page = visit(orders, "waiting")
    card(page, "By peer").get_by_role("link", name="queued 130").click()
    expect(rows(card(page, "Messages"))).to_have_count(100)
    page.get_by_role("link", name="Next page").click()
    expect(rows(card(page, "Messages"))).to_have_count(30)
    answer_dialog(page, accept=True)
    page.get_by_role("button", name="Cancel all 130").click()
    expect(summary(page)).to_have_text(re.compile("Cancelled 130 messages at .* Now: 0 messages wait"))
    assert [status(orders, location)["state"] for location in [first, other]] == ["cancelled", "sending"]


def test_a_message_at_a_broker_waits_there_until_its_recipient_comes(nats_fleet, visit):  # noqa: F811
    orders = nats_fleet.sender()
    location = post(orders, to=nats_fleet.stock, message_id="m")
    page = visit(orders, "waiting")
    expect(rows(card(page, "Messages"), "published", "broker")).to_have_count(1)
    nats_fleet.receiver()
    reaches(orders, location)
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    nats_fleet.server.kill()
    expect(page.locator("#notices")).to_contain_text("The broker bus is not connected")

"""A message's history, in Chromium."""

import pytest
from durable.support import absent_agent, post
from playwright.sync_api import expect
from web.support import rows

pytestmark = pytest.mark.servers


def test_a_message_is_followed_from_the_outbox_to_its_reply(mesh, orders, visit):
    page = visit(orders, "message")
    page.get_by_label("Message id").fill(" order-7 ")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No such message here")).to_be_visible()
    post(orders, "reserve", message_id="order-7")
    expect(rows(page, "stock/v1", "reserve", "sending", "unknown_agent")).to_have_count(1)
    stock = absent_agent(mesh).start()
    expect(rows(page, "completed", "The agent answered 200")).to_have_count(1)
    expect(rows(visit(stock.sidecar, "message?id=order-7"), "orders", "reserve", "completed")).to_have_count(1)


def test_an_event_has_a_row_for_each_copy(mesh, visit):
    mesh.serve("stock", subscribe={"topic://placed": None})
    orders = mesh.sidecar("orders", topics={"topic://placed": {"subscribers": ["agent://nobody"]}})
    post(orders, to="topic://placed", message_id="e")
    page = visit(orders, "message?id=e")
    expect(rows(page, "topic://placed → stock", "completed")).to_have_count(1)
    expect(rows(page, "topic://placed → nobody", "sending")).to_have_count(1)

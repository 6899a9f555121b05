"""From what is red to its cause in two clicks, also across sidecars, in Chromium."""

import re

import pytest
from durable.support import STOCK, absent_agent, post, reaches
from harness import Reply
from playwright.sync_api import expect
from registry.conftest import registry  # noqa: F401
from web.support import card, rows, tab

pytestmark = pytest.mark.servers


def test_an_error_code_leads_to_its_calls_though_later_failures_have_pushed_them_off_the_overview(stock, orders, visit):
    orders.send(STOCK, "reserve", message_id="rare")
    for _ in range(25):
        orders.send("agent://nobody/v1", "noise")
    page = visit(orders)
    for place in ["Peers", "Mesh"]:
        card(page, place).get_by_role("link", name="agent_5xx 1").click()
        expect(rows(page)).to_have_text([re.compile("rare.*500 agent_5xx the agent answered 500")])
        page.go_back()


def test_the_attempts_of_one_message_share_a_row_of_the_failures(stock, orders, visit):
    reaches(orders, post(orders, message_id="m"), "dead")
    expect(rows(visit(orders, "failures"))).to_have_text([re.compile("durable.*500 agent_5xx.* and 1 earlier$")])


def test_an_instance_that_is_down_leads_to_why(mesh, orders, visit):
    absent_agent(mesh)
    post(orders)
    page = visit(orders)
    card(page, "Peers").get_by_role("link", name="1 down").click()
    expect(rows(page, "stock/v1 at 127.0.0.1", "Fails at: agent", "app_unreachable")).to_have_count(1)


def test_another_agents_failing_edge_gives_its_codes_and_leads_to_that_agents_page(mesh, stock, orders, visit):
    orders.send(STOCK, "reserve", message_id="m")
    visit.allow(orders)
    page = visit(mesh.sidecar("bystander"))
    card(page, "Mesh").get_by_text("100% fail").click()
    note = page.locator(".edge-note.selected")
    expect(note).to_contain_text(re.compile("orders → stock 1 of 1 call failed.*agent_5xx 1"))
    note.get_by_role("link", name="Causes at orders").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("agent://orders/v1")
    expect(rows(page, "to stock/v1", "the agent answered 500")).to_have_count(1)


def test_with_a_registry_a_replicas_page_is_reached_and_another_agents_is_not(mesh, registry, visit):  # noqa: F811
    stock = registry.sidecar("stock", mesh.agent(lambda request: Reply(500)), delivery={"max_attempts": 1})
    first, second = (registry.sidecar("orders", mesh.agent()) for _ in range(2))
    reaches(second, post(second, message_id="m"), "dead")

    note = visit(stock).locator(".edge-note")
    expect(note).to_contain_text(re.compile("orders → stock .*agent_5xx 1 .*The page of orders cannot be reached"))
    note.get_by_role("link", name="Causes here").click()
    expect(rows(note.page, "from orders/v1", "500 agent_5xx")).to_have_count(1)

    page = visit(first, "dead-letters")
    expect(page.get_by_text("No dead letters")).to_be_visible()
    replicas = page.locator("#replicas")
    expect(replicas).to_contain_text("one of 2 replicas")
    replicas.get_by_role("link", name=second.inbound).click()
    page.get_by_role("button", name="Replay m").click()
    expect(rows(page, "It has failed again")).to_have_count(1)
    tab(page, "Tap").click()
    expect(page.get_by_text("Watching")).to_be_visible()
    second.send(STOCK, "from-the-second")
    expect(rows(page, "from-the-second")).to_have_count(1)
    replicas.get_by_role("link", name=first.inbound).click()
    expect(replicas.locator("[aria-current=true]")).to_contain_text(first.inbound)

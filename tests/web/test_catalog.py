"""The catalog, and trying a skill, in Chromium."""

import json
import re

import pytest
from durable.support import dead_letters, post, reaches
from harness import Reply, fetch
from playwright.sync_api import expect
from web.support import HOSTILE, card, rows

pytestmark = pytest.mark.servers

ORDER = {
    "type": "object",
    "required": ["sku", "quantity", "address"],
    "properties": {
        "note": {"type": "string", "description": HOSTILE},
        "sku": {"type": "string", "examples": ["P1001"]},
        "quantity": {"type": "integer", "minimum": 1},
        "address": {"$ref": "#/$defs/address"},
    },
    "$defs": {"address": {"required": ["country"], "properties": {"country": {"enum": ["NO", "SE"]}}}},
}


@pytest.fixture
def stock(mesh):
    (mesh.folder / "order.json").write_text(json.dumps(ORDER))
    actions = {
        "reserve": {"description": f"Sets goods aside. {HOSTILE}", "schema": "order.json"},
        "count": {"http": "GET /count", "description": "How many products are left\n\nThe small print"},
        "audit": {"description": "Counts the products by hand", "allow": ["agent://auditor"]},
    }
    return mesh.serve("stock", lambda request: Reply(200, request.body), description=HOSTILE, actions=actions)


def run(page, payload=None):
    if payload is not None:
        page.get_by_label("Payload").fill(payload)
    page.get_by_role("button", name="Run").click()
    return card(page, "Try it").get_by_role("status")


def test_a_skill_is_found_by_its_words_and_run_with_the_payload_that_its_schema_suggests(stock, orders, visit):
    page = visit(orders, "catalog")
    expect(rows(card(page, "stock/v1")).get_by_role("link")).to_have_text(["count", "reserve"])
    expect(rows(page).first).to_have_text("countHow many products are left read only")
    page.get_by_label("Search skills").press_sequentially(" goods aside")
    expect(rows(page)).to_have_text([re.compile(f"reserve.*{re.escape(HOSTILE)}")])
    expect(page.get_by_label("Search skills")).to_be_focused()
    expect(page.locator("main img")).to_have_count(0)

    page.get_by_role("link", name="reserve").click()
    expect(rows(page, "required").locator("code")).to_have_text(["sku", "quantity", "address"])
    expect(rows(page, "note", HOSTILE)).to_have_count(1)
    order = {"sku": "P1001", "quantity": 1, "address": {"country": "NO"}}
    assert json.loads(page.get_by_label("Payload").input_value()) == order
    expect(run(page)).to_contain_text(re.compile(r'200.*"sku": "P1001"', re.DOTALL))
    expect(run(page, json.dumps(order | {"id": 2**63 + 1, "note": HOSTILE}))).to_contain_text("9223372036854775809")
    assert [request.json.get("id") for request in stock.requests] == [None, 2**63 + 1]
    expect(page.locator("main img")).to_have_count(0)
    page.go_back()
    expect(page.get_by_label("Search skills")).to_have_value("goods aside")


def test_a_trial_that_fails_shows_its_cause(stock, orders, visit):
    page = visit(orders, "catalog?agent=agent://stock/v1&skill=reserve")
    stock.answer = lambda request: Reply(409, {"error": "sold out"})
    expect(run(page)).to_contain_text(re.compile("409.*The agent's error.*sold out", re.DOTALL))
    bad = page.get_by_label("Payload").input_value().replace('"quantity": 1', '"quantity": 0')
    expect(run(page, bad)).to_contain_text(re.compile("invalid_payload.*/quantity"))
    expect(run(page, "{sku")).to_contain_text("Nothing was sent, as the payload is not JSON")
    assert len(stock.requests) == 1
    page.goto(f"http://{orders.admin}/#catalog?agent=agent://stock/v1&skill=audit")
    expect(page.get_by_text("No such skill")).to_be_visible()


def test_an_agent_gets_nothing_of_the_browsers_and_cannot_steer_it(mesh, stock, visit):
    orders = mesh.sidecar("orders", delivery={"max_age": "1ms"})
    reaches(orders, post(orders, to="agent://nobody/v1"), "dead")
    page = visit(orders, "catalog?agent=agent://stock/v1&skill=reserve")
    page.context.add_cookies([{"name": "login", "value": "secret", "url": f"http://{orders.admin}/"}])
    stock.answer = lambda request: Reply(307, {}, {"Location": "/dead-letters/replay", "Set-Cookie": "login=other"})
    expect(run(page)).to_contain_text("a redirect, which is not followed")
    assert not {"cookie", "origin", "referer"} & {name.lower() for name in stock.requests[0].headers}
    assert [cookie["value"] for cookie in page.context.cookies()] == ["secret"]
    assert dead_letters(orders).json[0]["replays"] == 0


def test_a_trial_on_a_durable_route_leads_to_its_message(mesh, stock, visit):
    orders = mesh.sidecar("orders", outbound={"agent://stock": {"delivery": "durable"}})
    page = visit(orders, "catalog?agent=agent://stock/v1&skill=reserve")
    run(page).get_by_role("link").click()
    expect(rows(page, "reserve", "completed")).to_have_count(1)


def test_a_thousand_skills_come_in_pages_and_are_searched(mesh, orders, visit):
    mesh.serve("big", actions={f"skill{number:03}": {"description": f"Does job{number}x"} for number in range(1000)})
    assert fetch(orders.admin, "GET", "/api/v1/agents/big").status == 200
    page = visit(orders, "catalog")
    expect(rows(page)).to_have_count(8)
    page.get_by_label("Search skills").fill("does")
    expect(page.get_by_text("900 more match")).to_be_visible()
    page.get_by_label("Search skills").fill("")
    page.get_by_role("link", name="All 1,000 skills").click()
    page.get_by_role("link", name="Next page").click()
    expect(rows(page).get_by_role("link")).to_have_text([f"skill{number}" for number in range(100, 200)])
    page.get_by_label("Filter its skills").fill("JOB777x")
    expect(rows(page).get_by_role("link")).to_have_text(["skill777"])


def test_any_schema_gives_a_payload_to_start_from(orders, visit):
    def requiring(**properties):
        return {"type": "object", "required": list(properties), "properties": properties}

    optional = {"anyOf": [{"type": "null"}, {"type": "string", "format": "date"}], "default": None}
    cases = [
        (True, {}),
        (None, {}),
        ({"type": "string"}, ""),
        (requiring(a=optional, b={"type": ["null", "boolean"]}, c=True), {"a": "2030-01-31", "b": False, "c": None}),
        ({"allOf": [requiring(a={"const": 0}), requiring(b={"default": False})]}, {"a": 0, "b": False}),
        (requiring(a={"items": {"type": "number", "exclusiveMinimum": 2}, "minItems": 1}), {"a": [3]}),
        (requiring(a={"$ref": "https://elsewhere.example/a.json"}, b={"$ref": "#/no/where"}), {"a": None, "b": None}),
        ({"type": "object", "required": "a", "properties": 7, "allOf": {}, "enum": "x"}, {}),
    ]
    cycle = requiring(**{name: {"$ref": "#"} for name in "abcdefgh"})
    check = """async (schemas) => {
      const { example, fields } = await import("./web/schema.js");
      return schemas.map((schema) => (fields(schema), JSON.stringify(example(schema))));
    }"""
    *payloads, cyclic = map(json.loads, visit(orders).evaluate(check, [*(schema for schema, _ in cases), cycle]))
    assert payloads == [payload for _, payload in cases]
    assert list(cyclic) == list("abcdefgh")

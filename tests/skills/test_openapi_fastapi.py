"""An unmodified FastAPI application, whose operations are run as skills in every way that a message travels."""

import base64
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from durable.support import post, reaches
from harness import Mesh, fetch, free_port, wait_for

STOCK = "agent://stock/v1"
RESERVED = {"sku": "P1", "urgent": False, "quantity": 2, "note": None}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("mesh")) as mesh:
        port = free_port()
        apps = Path(__file__).parent / "apps"
        mesh.spawn(sys.executable, "-B", "-m", "uvicorn", "warehouse:app", "--port", port, port=port, cwd=apps)
        mesh.sidecar("stock", port, ["--openapi", "/openapi.json"])
        yield SimpleNamespace(mesh=mesh, port=port, caller=mesh.sidecar("orders"))


@pytest.fixture
def stock(shared):
    shared.seen = lambda: fetch(f"127.0.0.1:{shared.port}", "GET", "/seen").json
    shared.run = lambda skill, payload: shared.caller.call("POST", f"/call/stock/v1/{skill}", json=payload)
    shared.seen()
    return shared


def encoded(content):
    return base64.b64encode(content).decode()


@pytest.mark.parametrize(
    "skill, payload, reply",
    [
        ("total_stock_total_get", {}, {"total": 99}),
        (
            "count",
            {"sku": "é ?#&", "site": ["a&b=c", "d"], "exact": True, "x-request-tag": "t"},
            {"sku": "é ?#&", "site": ["a&b=c", "d"], "exact": True, "tag": "t", "session": None, "key": None},
        ),
        ("reserve", {"sku": "P1", "quantity": 2, "urgent": True}, RESERVED | {"urgent": True}),
        (
            "arrange",
            {"id": 7, "body": {"id": "a", "shelves": [{"id": "b"}]}},
            {"id": "7", "shelves": [{"id": "a", "shelves": [{"id": "b", "shelves": []}]}]},
        ),
        ("pack", {"kind": "tube", "length": 3}, {"kind": "tube", "length": 3}),
        ("add", {"body": [2**70, 1]}, 2**70 + 1),
        ("audit", {}, {"got": None}),
        ("audit", {"quantity": 1}, {"got": {"quantity": 1, "note": None}}),
        ("label", {"text": "a+b &c", "sizes": [1, 2]}, {"text": "a+b &c", "sizes": [1, 2]}),
        (
            "upload",
            {
                "caption": "two\r\nlines",
                "front": encoded(b"\0\xff\r\n--"),
                "others": [{"content": encoded(b"a"), "filename": "é.png", "content_type": "image/png"}],
            },
            {
                "caption": "two\r\nlines",
                "files": [["front", "application/octet-stream", "00ff0d0a2d2d"], ["é.png", "image/png", "61"]],
            },
        ),
    ],
)
def test_a_flat_payload_reaches_the_handler(stock, skill, payload, reply):
    response = stock.run(skill, payload)
    assert (response.status, response.json) == (200, reply)


@pytest.mark.parametrize(
    "skill, payload, field",
    [
        ("reserve", {"quantity": 2}, "/sku"),
        ("reserve", {"sku": "P1"}, "/quantity"),
        ("reserve", {"sku": "P1", "quantity": 0}, "/quantity"),
        ("reserve", {"sku": "P1", "quantity": 1, "_method": "DELETE"}, "/_method"),
        ("count", {"sku": "P1", "exatc": True}, "/exatc"),
        ("count", {"sku": "P1", "key": "a credential"}, "/key"),
        ("count", {"sku": "P1", "session": "a cookie"}, "/session"),
        ("count", {"sku": "P1", "x-request-tag": "a\r\nHost: b"}, "/x-request-tag"),
        # The server decodes a path before it routes it, so the first would reach a route that is not described.
        *[("count", {"sku": sku}, "/sku") for sku in ["P1/cost", "\\", "P1%2F", "..", "%2e%2e", "", "total"]],
        ("arrange", {"id": 7, "body": {"id": "a", "shelves": [{"id": 5}]}}, "/body/shelves/0/id"),
        ("pack", {"kind": "box"}, "/width"),
        ("audit", {"note": "x"}, "/quantity"),
        ("upload", {"caption": "", "front": "not base64"}, "/front"),
    ],
)
def test_a_payload_that_does_not_fit_is_refused_with_its_field_and_the_agent_is_not_called(
    stock, skill, payload, field
):
    response = stock.run(skill, payload)
    assert (response.status, response.error, response.json["path"]) == (400, "invalid_payload", field)
    assert stock.seen() == []


def test_an_envelope_runs_an_operation_and_gets_its_error_too(stock):
    assert stock.caller.send(STOCK, "reserve", {"sku": "P1", "quantity": 2}).json["payload"] == RESERVED
    reply = stock.caller.send(STOCK, "count", {"sku": "gone"})
    assert (reply.status, reply.json["payload"]) == (404, {"detail": "no such product"})
    unknown = stock.run("reserv", {})
    assert unknown.error == "unknown_action" and "`reserve`" in unknown.json["detail"]
    assert stock.caller.call("GET", "/agent/stock/v1/docs").status == 200


def test_a_durable_message_runs_an_operation(stock):
    done = reaches(stock.caller, post(stock.caller, "reserve", {"sku": "P1", "quantity": 2}))
    assert done["reply"]["payload"] == RESERVED
    dead = reaches(stock.caller, post(stock.caller, "reserve", {"sku": "P1"}), "dead")
    assert (dead["error"]["code"], dead["error"]["path"]) == ("invalid_payload", "/quantity")
    assert stock.seen() == ["POST /stock/P1/reservations"]


def test_an_event_runs_an_operation(stock):
    stock.mesh.sidecar("shelves", stock.port, app={"openapi": "/openapi.json"}, subscribe={"topic://sold": "reserve"})
    published = stock.caller.call("POST", "/topic/sold", json={"sku": "P2", "quantity": 1})
    reaches(stock.caller, published.headers["location"])
    assert stock.seen() == ["POST /stock/P2/reservations"]


def test_a_workflow_chains_operations(stock):
    steps = {
        "sum": {"call": STOCK, "action": "add", "input": {"body": [1, 1]}},
        "hold": {"call": STOCK, "action": "reserve", "needs": ["sum"], "input": "{'sku': 'P1', 'quantity': steps.sum}"},
    }
    runner = stock.mesh.sidecar("runner", workflows={"order": {"steps": steps, "output": "steps.hold"}})
    location = runner.call("POST", "/api/v1/workflows/order", json={}).headers["location"]
    run = runner.call("GET", f"{location}?wait=30s").json
    assert (run["state"], run["output"]) == ("completed", RESERVED)


def test_the_catalog_has_its_operations_with_schemas_that_stand_alone(stock):
    def listed():
        agents = stock.caller.call("GET", "/api/v1/agents").json["agents"]
        return next((agent for agent in agents if agent["agent"] == STOCK), None)

    entry = wait_for(listed)
    skills = {skill["name"]: skill for skill in entry["skills"]}
    assert entry["description"] == "Knows what is in the warehouse"
    assert skills["count"]["description"] == "How many of a product are left."
    assert list(skills["count"]["input_schema"]["properties"]) == ["sku", "site", "exact", "x-request-tag"]
    assert skills["reserve"]["input_schema"]["required"] == ["sku", "quantity"]
    safety = {name: (skills[name]["read_only"], skills[name]["idempotent"]) for name in ["count", "arrange", "add"]}
    assert safety == {"count": (True, True), "arrange": (False, True), "add": (False, False)}
    output = jsonschema.Draft202012Validator(skills["arrange"]["output_schema"])
    assert output.is_valid({"id": "a", "shelves": [{"id": "b"}]}) and not output.is_valid({"id": "a", "shelves": [{}]})


def test_check_asks_a_running_agent_for_its_description(stock):
    (stock.mesh.folder / "a.yaml").write_text(f"agent: a\napp: {{url: {stock.port}, openapi: /openapi.json}}")
    assert "\n  reserve " in stock.mesh.cli("check", "a.yaml").stdout
    (stock.mesh.folder / "a.yaml").write_text(f"agent: a\napp: {{url: {free_port()}, openapi: /openapi.json}}")
    outcome = stock.mesh.cli("check", "a.yaml")
    assert (outcome.returncode, outcome.stdout) == (0, "a.yaml is valid\n")
    assert "/openapi.json was not checked" in outcome.stderr

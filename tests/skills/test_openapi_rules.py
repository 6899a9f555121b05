"""`actions` merged over operations: rules, schemas and retries, and what happens when the description changes."""

import json
import threading

import pytest
from durable.support import post, reaches
from harness import wait_for
from skills.described import API, Described, description, operation, parameter

ORDERS = {"allow": ["agent://orders"]}
QUANTITY = {"type": "object", "properties": {"quantity": {"type": "integer"}}}


def warehouse(reserve="reserve", **rest):
    sku = parameter("sku", "path", "string")
    paths = {
        "/stock/{sku}": {"get": operation("count", sku, tags=["reading"])},
        "/stock/all": {"get": operation("dump")},
        "/stock/{sku}/hold": {"post": operation(reserve, sku, parameter("days", type="integer"), body=QUANTITY)},
        "/admin/wipe": {"post": operation("wipe")},
    }
    return description(paths, **rest)


def plain(caller, method, path, **options):
    return caller.call(method, f"/agent/api/v1{path}", **options)


def test_a_rule_guards_the_skill_and_its_real_route(mesh):
    api, stranger = Described(mesh, warehouse(), actions={"reserve": ORDERS}), mesh.sidecar("stranger")
    for path in ["/stock/P1/hold", "/stock/P1/hold/", "/Stock/P1/%68old", "/stock/P1%2Fhold"]:
        assert plain(stranger, "POST", path, json={}).json["key"] == "actions.reserve.allow", path
    assert plain(stranger, "GET", "/stock/P1/hold?_method=POST").status == 403
    # A payload that does not fit must not show the schema either.
    assert [api.run("reserve", payload, stranger).error for payload in [{"sku": "P1"}, {}]] == ["forbidden"] * 2
    assert plain(api.caller, "POST", "/reserve").json["key"] == "inbound.unmatched"
    assert api.requests == []
    assert list(api.skills(stranger)) == ["count", "dump", "wipe"]

    assert plain(stranger, "GET", "/stock/P1").status == api.run("count", {"sku": "P1"}, stranger).status == 200
    assert (
        plain(api.caller, "POST", "/stock/P1/hold", json={}).status == api.run("reserve", {"sku": "P1"}).status == 200
    )
    assert [request.headers["envelope-action"] for request in api.requests] == ["count"] * 2 + ["reserve"] * 2


def test_a_wildcard_rule_covers_the_operations_below_it(mesh):
    api = Described(mesh, warehouse(), actions={"admin": {"http": "* /admin/*", "allow": []}})
    assert (
        api.run("wipe", {}).json["key"] == plain(api.caller, "POST", "/admin/wipe").json["key"] == "actions.admin.allow"
    )
    assert list(api.skills()) == ["count", "dump", "reserve"]


def test_with_unmatched_calls_allowed_a_rule_also_guards_the_routes_that_may_reach_its_handler(mesh):
    document = warehouse(servers=[{"url": "/api"}, {"url": "/beta"}])
    api = Described(mesh, document, actions={"count": {"allow": []}}, inbound={"unmatched": "allow"})
    for path in ["/api/stock/P1", "/beta/stock/P1", "/stock/P1", "/api/stock/P1/more"]:
        assert plain(api.caller, "GET", path).status == 403, path
    assert plain(api.caller, "GET", "/api/stock/all").status == plain(api.caller, "GET", "/docs").status == 200


def test_with_unmatched_calls_allowed_a_rule_guards_a_parameter_of_several_segments_within_its_path(mesh):
    paths = {
        "/files/{path}/owner": {"get": operation("owner")},
        "/trees/{path+}/at/{commit}": {"get": operation("tree")},
        "/v1/{name}:cancel": {"get": operation("cancel")},
    }
    actions = {name: {"allow": []} for name in ["owner", "tree", "cancel"]}
    api = Described(mesh, description(paths), actions=actions, inbound={"unmatched": "allow"})
    targets = ["/files/a/b/owner", "/trees/a/b/at/7", "/v1/a/b:cancel", "/docs"]
    assert [plain(api.caller, "GET", target).status for target in targets] == [403, 403, 403, 200]


@pytest.mark.parametrize("unmatched", ["deny", "allow"])
def test_a_rule_holds_under_the_base_path_of_the_agents_url(mesh, unmatched):
    (mesh.folder / "api.json").write_text(json.dumps(warehouse(servers=[{"url": "https://api.example/v2"}])))
    agent, orders, stranger = mesh.agent(), mesh.sidecar("orders"), mesh.sidecar("stranger")
    app = {"url": f"http://127.0.0.1:{agent.port}/v2", "openapi": "api.json"}
    mesh.sidecar("api", agent, app=app, actions={"reserve": ORDERS}, inbound={"unmatched": unmatched})
    for path in ["/stock/P1/hold", "/v2/stock/P1/hold", "/stock/a/b/hold"]:
        assert plain(stranger, "POST", path, json={}).status == 403, path
    assert plain(orders, "POST", "/stock/P1/hold", json={}).status == 200
    assert orders.call("POST", "/call/api/v1/reserve", json={"sku": "P1"}).status == 200
    assert [request.target for request in agent.requests] == ["/v2/stock/P1/hold"] * 2


@pytest.mark.parametrize("schema", [{"type": "object"}, {"properties": {"role": {}}}])
def test_a_plain_call_cannot_hide_an_exploded_object_from_a_condition(mesh, schema):
    parameters = [{"name": "filter", "in": "query", "schema": schema}, parameter("page", type="integer")]
    allow = [{"from": "*", "when": "!has(payload.filter) || payload.filter.role != 'admin'"}]
    paths = {"/users": {"get": operation("find", *parameters)}}
    api = Described(mesh, description(paths), actions={"find": {"allow": allow}})
    assert api.sent("find", {"filter": {"role": "guest"}}).target == "/users?role=guest"
    assert api.run("find", {"filter": {"role": "admin"}}).status == 403
    assert [plain(api.caller, "GET", f"/users?{query}").status for query in ["role=admin", "page=2"]] == [403, 200]


def test_an_actions_schema_is_as_strict_with_a_skill_call_as_with_a_plain_one(mesh):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"sku": {"format": "date"}}}
    (mesh.folder / "hold.json").write_text(json.dumps(schema))
    api = Described(mesh, warehouse(), actions={"reserve": {"schema": "hold.json"}})
    refused = [api.run("reserve", {"sku": "P1"}), plain(api.caller, "POST", "/stock/P1/hold", json={})]
    assert [response.json.get("path") for response in refused] == ["/sku"] * 2
    assert api.sent("reserve", {"sku": "2030-01-31"}).target == "/stock/2030-01-31/hold"


@pytest.mark.parametrize("root", ["term.json", "outer.json"])
def test_a_fault_deep_in_a_payload_is_named_under_an_actions_recursive_schema(mesh, root):
    of = {"type": "array", "items": {"$ref": "#"}}
    choices = [{"type": "object", "properties": {"of": of, "op": {"const": name}}} for name in ["and", "or"]]
    (mesh.folder / "term.json").write_text(json.dumps({"anyOf": [*choices, {"type": "integer"}]}))
    (mesh.folder / "outer.json").write_text(json.dumps({"$ref": "term.json"}))
    mesh.sidecar("api", mesh.agent(), actions={"query": {"schema": root}})
    caller, valid, invalid = mesh.sidecar("orders"), 1, "one"
    for _ in range(25):
        valid, invalid = ({"of": [term], "op": "or"} for term in (valid, invalid))
    assert plain(caller, "POST", "/query", json=valid).status == 200
    assert plain(caller, "POST", "/query", json=invalid).json["path"] == "/of/0" * 25


def test_without_rules_a_plain_call_does_not_wait_for_a_description_that_hangs(mesh):
    released = threading.Event()

    def answer(request):
        if request.target == "/openapi.json":
            released.wait(60)
        return {"ok": True}

    mesh.sidecar("api", mesh.agent(answer), app={"openapi": "/openapi.json"}, actions={"count": {"idempotent": True}})
    try:
        response = plain(mesh.sidecar("orders"), "GET", "/stock/P1", headers={"envelope-timeout-ms": "10000"})
    finally:
        released.set()
    assert response.status == 200


def test_a_condition_reads_the_flat_payload_of_a_skill_call_and_of_a_plain_one(mesh):
    when = "payload.sku == 'P1' && payload.quantity < 5 && (!has(payload.days) || payload.days < 3)"
    api = Described(mesh, warehouse(), actions={"reserve": {"allow": [{"from": "*", "when": when}]}})
    allowed = {"sku": "P1", "quantity": 1, "days": 2}
    changes = [{}, {"sku": "P2"}, {"quantity": 9}, {"days": 9}]
    assert [api.run("reserve", allowed | change).status for change in changes] == [200, 403, 403, 403]
    assert plain(api.caller, "POST", "/stock/P1/hold?days=2", json={"quantity": 1}).status == 200
    for path, more in [
        ("/stock/P2/hold", {}),
        ("/stock/P2/hold", {"sku": "P1"}),
        ("/stock/P1/hold", {"quantity": 9}),
        ("/stock/P1/hold?days=9", {"days": 1}),
        *[(f"/stock/P1/hold?{query}", {}) for query in ["days=9", "days=1&days=9", "Days=9", "a=1;days=9", "days=0_9"]],
    ]:
        assert plain(api.caller, "POST", path, json={"quantity": 1} | more).status == 403, (path, more)
    assert len(api.requests) == 2


def test_a_skill_calls_own_headers_get_past_no_rule(mesh):
    paths = {"/items": {"post": operation("add", parameter("X-Force", "header", "string"))}}
    api = Described(mesh, description(paths), actions={"add": {"allow": [{"from": "*", "when": "size(payload) == 0"}]}})

    def status(**headers):
        return api.caller.call("POST", "/call/api/v1/add", json={}, headers=headers).status

    names = ["X-Other", "X-Force", "x_force", "X-HTTP-Method-Override"]
    assert [status(**{name: "DELETE"}) for name in names] == [200, 403, 403, 400]


def test_an_action_replaces_what_it_declares_of_its_operation(mesh):
    schema = {"required": ["sku"], "properties": {"sku": {"pattern": "^P"}, "quantity": {"maximum": 5}}}
    (mesh.folder / "hold.json").write_text(json.dumps(schema))
    actions = {
        "reserve": {"description": "Holds goods", "schema": "hold.json"},
        "count": {"http": "GET /v2/{sku}"},
        "ping": {},
    }
    api = Described(mesh, warehouse(), actions=actions)
    assert (api.skills()["reserve"]["description"], api.skills()["reserve"]["input_schema"]) == ("Holds goods", schema)
    assert api.run("reserve", {"sku": "Q1"}).json["path"] == "/sku"
    assert plain(api.caller, "POST", "/stock/Q1/hold", json={}).json["path"] == "/sku"
    assert plain(api.caller, "POST", "/stock/P1/hold", json={"quantity": 9}).json["path"] == "/quantity"
    assert plain(api.caller, "POST", "/stock/P1/hold", json={"quantity": 1}).status == 200
    targets = [api.sent(skill, {"sku": "P1"}).target for skill in ["reserve", "count", "ping"]]
    assert targets == ["/stock/P1/hold", "/v2/P1", "/ping"]


def test_an_operation_that_does_not_count_is_no_skill_and_no_payload_reaches_it(mesh):
    app = {"operations": {"include": ["tag:reading", "post /*"], "exclude": ["wi*"]}}
    api = Described(mesh, warehouse(), app=app, actions={"reserve": ORDERS})
    assert list(api.skills()) == ["count", "reserve"]
    assert [api.run("wipe", {}).error, api.run("count", {"sku": "all"}).error] == ["unknown_action", "invalid_payload"]
    assert [plain(api.caller, *request).status for request in [("POST", "/admin/wipe"), ("GET", "/stock/all")]] == [
        403
    ] * 2
    assert api.requests == []


def restart(api, document):
    api.agent.stop()
    wait_for(lambda: api.sidecar.metric("agent_up") == 0, "the health check")
    api.document = document
    api.agent.start()
    wait_for(lambda: api.sidecar.metric("agent_up") == 1, "the health check")


@pytest.mark.parametrize("unmatched", ["deny", "allow"])
def test_a_rule_fails_closed_without_its_operation_or_its_description(mesh, unmatched):
    api = Described(mesh, None, actions={"reserve": ORDERS}, inbound={"unmatched": unmatched})
    stranger = mesh.sidecar("stranger", outbound={"default": {"retry": {"attempts": 1}, "breaker": {"failures": 1000}}})

    def hold():
        return plain(stranger, "POST", "/stock/P1/hold", json={}, headers={"envelope-timeout-ms": "900"})

    refused = hold()
    assert (refused.error, refused.json["key"]) == ("app_unreachable", "app.openapi")
    restart(api, warehouse(reserve="reserve_v2"))
    wait_for(lambda: hold().error == "forbidden")
    assert "names no operation" in hold().json["detail"]
    assert api.run("reserve_v2", {"sku": "P1"}, stranger).error == "forbidden"
    assert "`reserve_v2`" in api.sidecar.logs("the config names no operation")[0]["cause"]
    assert api.skills(stranger) == {}
    restart(api, warehouse())
    wait_for(lambda: api.run("count", {"sku": "P1"}, stranger).status == 200)
    restart(api, b"<html>")
    wait_for(lambda: hold().error == "app_unreachable")
    assert [request.target for request in api.requests] == ["/stock/P1"]


def test_without_rules_plain_calls_need_no_description_and_a_durable_message_waits_for_it(mesh):
    api = Described(mesh, None)
    assert plain(api.caller, "GET", "/stock/P1").status == 200
    location = post(api.caller, "reserve", {"sku": "P1", "quantity": 2}, to=API)
    assert "404" in wait_for(lambda: api.sidecar.logs("the agent's skills cannot be read"))[0]["cause"]
    api.document = warehouse()
    reaches(api.caller, location)
    assert (api.requests[-1].target, api.requests[-1].json) == ("/stock/P1/hold", {"quantity": 2})


def test_a_new_operation_is_found_when_it_is_called_and_a_changed_file_when_it_is_saved(mesh):
    api = Described(mesh, warehouse())
    api.sent("wipe", {})
    api.document = description({"/new": {"post": operation("new")}})
    assert api.sent("new", {}).target == "/new"

    file = mesh.folder / "api.json"
    file.write_text(json.dumps(description({"/one": {"post": operation("a")}})))
    api.sidecar.reload(app={"url": api.agent.port, "openapi": "api.json"})
    assert api.sent("a", {}).target == "/one"
    file.write_text(json.dumps(description({"/two": {"post": operation("a")}})))
    wait_for(lambda: len(api.sidecar.logs("config reloaded")) == 2)
    assert api.sent("a", {}).target == "/two"


@pytest.mark.parametrize(
    "skill, actions, attempts",
    [("count", {}, 2), ("reserve", {}, 1), ("reserve", {"reserve": {"idempotent": True}}, 2)],
)
def test_only_an_operation_that_is_safe_to_repeat_is_retried(mesh, skill, actions, attempts):
    api = Described(mesh, warehouse(), actions=actions)
    api.answer = lambda request: {"ok": True} if len(api.requests) > 1 else None
    assert (api.run(skill, {"sku": "P1"}).status == 200, len(api.requests)) == (attempts == 2, attempts)

"""The catalog: who is in it, what a caller sees, and how it follows the mesh."""

import json
import re
import signal
import time
from urllib.parse import quote

import pytest
import yaml
from core.test_dns import HOST, NameServer, srv
from harness import BINARY, ROOT, fetch, wait_for
from registry.support import Registry


def catalog(caller, query=""):
    response = caller.call("GET", f"/api/v1/agents{query}")
    assert response.status == 200, response.body
    return response.json


def entries(caller):
    return {entry["agent"].removeprefix("agent://"): entry for entry in catalog(caller)["agents"]}


def skills(caller):
    return {name: [skill["name"] for skill in entry["skills"]] for name, entry in entries(caller).items()}


def becomes(caller, wanted):
    wait_for(lambda: skills(caller) == wanted, f"the catalog to be {wanted}")


def test_an_action_is_a_skill_with_its_description_and_schemas(mesh):
    (mesh.folder / "id.json").write_text('{"type": "string"}')
    (mesh.folder / "order.json").write_text('{"type": "object", "properties": {"id": {"$ref": "id.json"}}}')
    actions = {
        "reserve": {"description": "Sets aside", "schema": {"payload": "order.json", "reply": "id.json"}},
        "count": {"http": "GET /stock/{id}"},
        "admin": {"http": "* /admin/*"},
    }
    mesh.sidecar("stock", mesh.agent(), description="The warehouse", actions=actions)
    caller = mesh.sidecar("caller")
    becomes(caller, {"stock/v1": ["count", "reserve"]})
    field = {"id": {"type": ["string", "number", "boolean"]}}
    count = {"type": "object", "properties": field, "required": ["id"]}
    reserve = {"type": "object", "properties": {"id": {"type": "string"}}}
    stock = {"agent": "agent://stock/v1", "description": "The warehouse", "speaks": "http", "up": True}
    stock["skills"] = [
        {"name": "count", "description": "", "input_schema": count, "read_only": True, "idempotent": True},
        {"name": "reserve", "description": "Sets aside", "input_schema": reserve, "output_schema": {"type": "string"}}
        | {"read_only": False, "idempotent": False},
    ]
    assert catalog(caller) == {"agents": [stock]}
    assert catalog(caller, "/stock") == catalog(caller, "/stock/v1") == catalog(caller, "/stock/any") == stock
    assert fetch(caller.admin, "GET", "/api/v1/agents").json == {"agents": [stock]}


def test_a_caller_sees_only_what_it_may_call(mesh):
    actions = {
        "open": {},
        "own": {"allow": ["agent://orders"]},
        "small": {"allow": [{"from": "*", "when": "payload.n < 5"}]},
        "named": {"allow": [{"from": "*", "when": "sender == 'agent://orders/v1'"}]},
    }
    stock = mesh.sidecar("stock", mesh.agent(), actions=actions)
    vault = mesh.sidecar("vault", mesh.agent(), actions={"read": {}}, inbound={"allow": ["agent://orders"]})
    orders, guest = mesh.sidecar("orders"), mesh.sidecar("guest")
    becomes(orders, {"stock/v1": ["named", "open", "own", "small"], "vault/v1": ["read"]})
    becomes(guest, {"stock/v1": ["open", "small"]})
    assert guest.call("GET", "/api/v1/agents/vault").error == "forbidden"
    assert catalog(guest, "?q=own+read") == {"agents": [], "more": 0}
    # Looking at the catalog is no attempt to call.
    assert vault.logs("refused") == []

    stock.reload(inbound={"allow": ["agent://orders"]})
    vault.reload(inbound={"allow": ["*"]})
    becomes(guest, {"vault/v1": ["read"]})


def test_it_follows_reloads_versions_and_outages(mesh):
    agent = mesh.agent()
    first, caller = mesh.sidecar("stock", agent, actions={"a": {}}), mesh.sidecar("caller")
    becomes(caller, {"stock/v1": ["a"]})
    first.reload(actions={"a": {}, "b": {}})
    second = mesh.sidecar("stock/v2", mesh.agent(), actions={"c": {}})
    becomes(caller, {"stock/v1": ["a", "b"], "stock/v2": ["c"]})
    assert catalog(caller, "/stock")["agent"] == "agent://stock/v1"

    agent.stop()
    wait_for(lambda: not entries(caller)["stock/v1"]["up"])
    assert skills(caller)["stock/v1"] == ["a", "b"]
    agent.start()
    wait_for(lambda: entries(caller)["stock/v1"]["up"])

    assert second.stop() == 0
    becomes(caller, {"stock/v1": ["a", "b"]})


def test_replicas_are_one_entry_that_outlives_each_of_them(mesh):
    agent = mesh.agent()
    mesh.sidecar("stock", agent, actions={"old": {}})
    caller = mesh.sidecar("caller")
    becomes(caller, {"stock/v1": ["old"]})
    new = mesh.sidecar("stock", mesh.agent(), actions={"new": {}})
    agent.stop()
    becomes(caller, {"stock/v1": ["new"]})
    assert entries(caller)["stock/v1"]["up"]
    agent.start()
    new.kill()
    becomes(caller, {"stock/v1": ["old"]})


def test_a_frozen_sidecar_does_not_hold_up_the_list(mesh):
    mesh.sidecar("stock", mesh.agent(), actions={"a": {}})
    frozen, caller = mesh.sidecar("frozen", mesh.agent(), actions={"b": {}}), mesh.sidecar("caller")
    frozen.process.send_signal(signal.SIGSTOP)
    becomes(caller, {"stock/v1": ["a"], "frozen/v1": []})
    entry = entries(caller)["frozen/v1"]
    assert not entry["up"] and "no answer" in entry["error"]
    frozen.process.send_signal(signal.SIGCONT)
    becomes(caller, {"stock/v1": ["a"], "frozen/v1": ["b"]})


def test_search_ranks_names_over_descriptions_and_is_limited(mesh):
    actions = {"createInvoice": {}, "remind": {"description": "Mails about an unpaid invoice"}, "refund": {}}
    mesh.sidecar("billing", mesh.agent(), actions=actions)
    mesh.sidecar("archive", mesh.agent(), description="Keeps old invoices", actions={"fetch": {}})
    mesh.sidecar("weather", mesh.agent(), description="天气预报")
    caller = mesh.sidecar("caller")
    wait_for(lambda: len(skills(caller)) == 3)

    def found(query):
        answer = catalog(caller, f"?q={query}")
        agents = [(agent["agent"], [skill["name"] for skill in agent["skills"]]) for agent in answer["agents"]]
        return agents, answer["more"]

    billing, archive = "agent://billing/v1", "agent://archive/v1"
    assert found("INVOICES") == found("invo") == ([(billing, ["createInvoice", "remind"]), (archive, ["fetch"])], 0)
    assert found("unpaid+invoice&limit=1") == ([(billing, ["remind"])], 2)
    assert found(quote("天气")) == ([("agent://weather/v1", [])], 0)
    assert caller.call("GET", "/api/v1/agents?q=x&limit=0").error == "invalid_request"
    assert "`agent://billing/v1`" in caller.call("GET", "/api/v1/agents/biling").json["detail"]


def test_it_works_through_the_registry_and_keeps_its_agents_without_it(mesh):
    registry = Registry(mesh).start()
    registry.sidecar("stock", mesh.agent(), actions={"a": {}})
    caller = registry.sidecar("caller")
    becomes(caller, {"stock/v1": ["a"]})
    registry.sidecar("billing", mesh.agent(), actions={"b": {}})
    becomes(caller, {"billing/v1": ["b"], "stock/v1": ["a"]})
    registry.kill()
    assert "the registry" in wait_for(lambda: catalog(caller).get("error"))
    assert skills(caller) == {"billing/v1": ["b"], "stock/v1": ["a"]}


def with_files(mesh, name, action):
    return mesh.sidecar(name, mesh.agent(), identity=mesh.identity(name), actions={action: {}})


def test_static_addresses_are_listed_under_the_versions_of_their_certificates(mesh):
    addresses = [with_files(mesh, "stock/v1", "a").inbound, with_files(mesh, "stock/v2", "b").inbound]
    listed = {"agent://stock": addresses, "agent://gone/v1": ["127.0.0.1:1"]}
    caller = mesh.sidecar("caller", identity=mesh.identity("caller"), discovery={"static": listed})
    becomes(caller, {"gone/v1": [], "stock/v1": ["a"], "stock/v2": ["b"]})
    assert not entries(caller)["gone/v1"]["up"]


def test_a_replica_that_is_gone_does_not_keep_a_forbidden_agent_in_view(mesh):
    stock = with_files(mesh, "stock/v1", "a")
    listed = {"agent://stock/v1": [stock.inbound, "127.0.0.1:1"]}
    caller = mesh.sidecar("caller", identity=mesh.identity("caller"), discovery={"static": listed})
    becomes(caller, {"stock/v1": ["a"]})
    stock.reload(inbound={"allow": ["agent://orders"]})
    becomes(caller, {})
    stock.reload(inbound={"allow": ["*"]})
    becomes(caller, {"stock/v1": ["a"]})


def test_a_catalog_does_not_hold_up_the_drain_of_an_agent_that_is_down(mesh):
    agent = mesh.agent()
    stock, caller = mesh.sidecar("stock", agent, actions={"a": {}}, drain="5s"), mesh.sidecar("caller")
    becomes(caller, {"stock/v1": ["a"]})
    agent.stop()
    wait_for(lambda: not entries(caller)["stock/v1"]["up"])
    # The next long poll begins after a pause, with no sign.
    time.sleep(0.5)
    assert (stock.stop(), stock.logs("`drain` has passed; open calls are cut")) == (0, [])


@pytest.mark.servers
def test_with_dns_it_has_the_agents_that_the_config_names(mesh):
    dns = NameServer(mesh)
    ports = {name: with_files(mesh, name, "a").inbound.rsplit(":", 1)[1] for name in ["stock", "other"]}
    dns.serve(HOST, *(srv(port, f"{name}-v1.test") for name, port in ports.items()))
    caller = dns.caller()
    caller.reload(hosts={"stock.internal": "agent://stock/v1"})
    becomes(caller, {"stock/v1": ["a"]})
    assert catalog(caller, "/other/v1")["skills"][0]["name"] == "a"


def test_a_skills_text_stays_text_in_the_terminal(mesh):
    hostile = "\x1b[2Jgone\u202e"
    mesh.sidecar("stock", mesh.agent(), description=hostile, actions={"a": {"description": hostile + "\nmore"}})
    caller = mesh.sidecar("caller")
    becomes(caller, {"stock/v1": ["a"]})
    shown = r"\u001b[2Jgone\u202e"
    assert mesh.cli("agents", "--agent", "caller").stdout == f"agent://stock/v1  http  {shown}\n  a()  {shown}\n"
    printed = mesh.cli("agents", "--agent", "caller", "--json").stdout
    assert printed.isascii() and json.loads(printed) == catalog(caller)
    assert mesh.cli("agents", "nothing", "--agent", "caller").stdout == "Nothing matches.\n"


def test_the_guides_example(mesh):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guides/skills.md").read_text(), re.DOTALL))
    config, agent = yaml.safe_load(blocks["yaml"]), mesh.agent(lambda request: {"left": 12})
    del config["app"]
    mesh.sidecar(config.pop("agent"), agent, **config)
    caller = mesh.sidecar("orders")
    becomes(caller, {"stock/v1": ["count", "reserve"]})
    shell = mesh.spawn("sh", "-c", blocks["sh"].replace("a2a-sidecar", BINARY), env={"A2A_SIDECAR_URL": caller.url})
    assert (shell.wait(60), shell.log.read_text()) == (0, blocks["text"].rstrip())
    assert agent.requests[-1].target == "/stock/P1001"

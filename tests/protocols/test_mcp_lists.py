"""An MCP caller is shown what it may use, and may take the steps around that."""

import gzip
import http.client
import json
import threading
import zlib
from types import SimpleNamespace

import pytest
from harness import Reply

BOSS, ALL = {"allow": ["agent://boss"]}, {"allow": ["*"]}
EVENTS = {"Content-Type": "text/event-stream"}
RULES = {
    "tools/call:read": ALL,
    "tools/call:wipe": BOSS,
    "tools/call:pay": {"allow": [{"from": "*", "when": "payload.params.arguments.amount < 5"}]},
    "prompts/get:greeting": ALL,
    "resources/read:note://lunch": ALL,
    "resources/read:file:///*": ALL,
    "resources/read:file:///hr/*": BOSS,
}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def tools(*names, **more):
    return {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": name} for name in names], **more}}


def events(*messages):
    lines = ("".join(f"data: {line}\r\n" for line in json.dumps(one, indent=1).splitlines()) for one in messages)
    return "".join(f"event: message\r\n{data}\r\n" for data in lines).encode()


def messages(body):
    datas = [[line[5:] for line in event.splitlines() if line.startswith("data:")] for event in split(body)]
    return [json.loads("".join(data)) for data in datas if data]


def split(body):
    return body.decode().replace("\r\n", "\n").split("\n\n")


@pytest.fixture(scope="module")
def world(shared, start):
    agent, callers = shared.agent(), {name: start.caller(shared, name) for name in ["guest", "boss"]}
    shared.sidecar("a", agent, app={"speaks": "mcp"}, actions=RULES)

    def ask(message, reply=None, caller="guest", to="a", **options):
        agent.answer = lambda _: reply or {}
        return callers[caller].call("POST" if message else "GET", f"/agent/{to}/v1/mcp", json=message, **options)

    return SimpleNamespace(ask=ask, guest=callers["guest"], agent=agent, mesh=shared)


ALL_TOOLS = tools("read", "wipe", "pay", "undeclared", nextCursor="2", cacheScope="public", ttlMs=9)
SHOWN = tools("read", "pay", nextCursor="2", cacheScope="private", ttlMs=9)


def test_a_list_has_what_its_caller_may_call_and_is_private(world):
    assert world.ask(rpc("tools/list"), ALL_TOOLS).json == SHOWN
    assert world.ask(rpc("tools/list"), tools("wipe", cacheScope="public"), "boss").json == tools(
        "wipe", cacheScope="private"
    )
    assert world.ask(rpc("tools/list"), tools("wipe", nextCursor="3")).json == tools(nextCursor="3")
    assert world.ask([rpc("ping"), rpc("tools/list")], [{"result": {}}, ALL_TOOLS]).json == [{"result": {}}, SHOWN]


def test_a_list_is_filtered_in_events_and_when_compressed(world):
    note = {"jsonrpc": "2.0", "method": "notifications/message"}
    stream = events(note, ALL_TOOLS)
    assert messages(world.ask(rpc("tools/list"), Reply(200, stream, EVENTS)).body) == [note, SHOWN]
    resumed = world.ask(None, Reply(200, stream, EVENTS), headers={"Accept": "text/event-stream", "Last-Event-ID": "1"})
    assert messages(resumed.body) == [note, SHOWN]
    zipped = {"Content-Encoding": "gzip"}
    assert messages(world.ask(rpc("tools/list"), Reply(200, gzip.compress(stream), EVENTS | zipped)).body)[1] == SHOWN
    assert world.ask(rpc("tools/list"), Reply(200, gzip.compress(json.dumps(ALL_TOOLS).encode()), zipped)).json == SHOWN


def test_a_compressed_stream_is_filtered_as_it_comes(world):
    has_arrived = threading.Event()

    def answer(request):
        out, packer = request.handler.wfile, zlib.compressobj(wbits=31)
        out.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Encoding: gzip\r\n")
        out.write(b"Connection: close\r\n\r\n" + packer.compress(events(ALL_TOOLS)) + packer.flush(zlib.Z_SYNC_FLUSH))
        has_arrived.wait(60)
        out.write(packer.flush())

    world.agent.answer, connection = answer, http.client.HTTPConnection(world.guest.outbound, timeout=30)
    connection.request("GET", "/agent/a/v1/mcp", headers={"Accept": "text/event-stream"})
    response, event = connection.getresponse(), b""
    while len(split(event)) < 2:
        event += response.readline() or pytest.fail("the stream has ended")
    has_arrived.set()
    assert messages(event + response.read()) == [SHOWN]


def test_a_list_that_cannot_be_read_is_not_passed_on(world):
    twice = b'{"result": {"tools": [], "tools": [{"name": "wipe"}]}}'
    for reply in [Reply(200, twice), Reply(200, b"...", {"Content-Encoding": "br"})]:
        assert world.ask(rpc("tools/list"), reply).error == "app_unreachable"


@pytest.mark.parametrize(
    "method, member, key, shown, hidden",
    [
        ("prompts/list", "prompts", "name", ["greeting"], ["layoffs"]),
        ("resources/list", "resources", "uri", ["note://lunch", "file:///a"], ["note://hr", "file:///%68r/pay"]),
        (
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate",
            ["note://{name}", "file:///{path}"],
            ["file:///hr/{name}", "db://{table}"],
        ),
    ],
)
def test_prompts_and_resources_are_filtered_too(world, method, member, key, shown, hidden):
    reply = {"result": {member: [{key: name} for name in hidden + shown]}}
    assert [item[key] for item in world.ask(rpc(method), reply).json["result"][member]] == shown


@pytest.mark.parametrize(
    "when, shown",
    [
        ("action != 'tools/call:wipe'", ["read"]),
        ("payload.method != 'tools/call' || payload.params.name == 'read' && payload.params.arguments.n < 5", ["read"]),
        ("action == 'tools/list' || has(payload.params.arguments)", ["read", "wipe"]),
        ("action == 'tools/list' || has(payload.params.arguments.n)", ["read", "wipe"]),
    ],
)
def test_a_condition_hides_only_what_no_arguments_would_let_in(pair, when, shown):
    _, caller = pair("mcp", lambda _: tools("read", "wipe"), inbound={"allow": [{"from": "*", "when": when}]})
    assert caller.call("POST", "/agent/a/v1/mcp", json=rpc("tools/list")).json == tools(*shown)


def test_without_rules_a_list_is_untouched(world):
    world.mesh.sidecar("open", world.agent, app={"speaks": "mcp"})
    assert world.ask(rpc("tools/list"), ALL_TOOLS, to="open").body == json.dumps(ALL_TOOLS).encode()


def listen(*uris):
    return rpc("subscriptions/listen", notifications={"toolsListChanged": True, "resourceSubscriptions": uris})


def complete(**reference):
    return rpc("completion/complete", ref=reference)


@pytest.mark.parametrize(
    "message",
    [
        *(rpc(f"tasks/{verb}", taskId="1") for verb in ["get", "result", "update", "cancel"]),
        rpc("logging/setLevel", level="info"),
        listen(),
        listen("note://lunch"),
        rpc("resources/subscribe", uri="note://lunch"),
        rpc("resources/unsubscribe", uri="note://lunch"),
        complete(name="greeting"),
        complete(uri="file:///sales/{name}"),
    ],
    ids=json.dumps,
)
def test_the_steps_around_a_permitted_call_are_open(world, message):
    assert world.ask(message).error is None


@pytest.mark.parametrize(
    "message",
    [
        listen("note://lunch", "file:///hr/pay"),
        listen("note://undeclared"),
        rpc("resources/subscribe", uri="note://undeclared"),
        complete(name="layoffs"),
        complete(uri="file:///{folder}/{name}"),
        complete(),
        rpc("tasks/list"),
    ],
    ids=json.dumps,
)
def test_no_step_reveals_what_a_rule_guards(world, message):
    assert world.ask(message).error == "forbidden"


def test_tasks_are_listed_for_a_caller_that_may_call_every_tool(pair):
    _, caller = pair("mcp", actions={"tools/call": {"allow": ["agent://caller"]}})
    assert caller.call("POST", "/agent/a/v1/mcp", json=rpc("tasks/list")).error is None


def test_a_tools_stream_brings_no_update_of_a_guarded_resource(world):
    updates = [{"method": "notifications/resources/updated", "params": {"uri": f"file:///{p}"}} for p in ["hr/x", "y"]]
    # Only the reply to a list is filtered as one.
    sent = [*updates, tools("wipe")]
    call, reply = rpc("tools/call", name="read"), Reply(200, events(*sent), EVENTS)
    assert messages(world.ask(call, reply).body) == sent[1:]
    assert world.ask(call, reply, "boss").body == events(*sent)


def test_a_subscription_to_a_folder_brings_no_update_of_a_guarded_resource(world):
    updates = [{"method": "notifications/resources/updated", "params": {"uri": f"file:///{p}"}} for p in ["hr/x", "y"]]
    reply = Reply(200, events(*updates), EVENTS)
    assert messages(world.ask(listen("file:///"), reply).body) == updates[1:]
    assert messages(world.ask(listen("file:///"), reply, "boss").body) == updates

"""The official MCP SDK on both sides, with two replicas behind one name."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import ROOT, wait_for
from mcp import Client, MCPError, SessionNotFoundError

pytestmark = pytest.mark.anyio
both_modes = pytest.mark.parametrize("mode", ["legacy", "auto"], ids=["sessions", "no-sessions"])


@pytest.fixture(scope="module")
def world(shared, start):
    ports = [port for [port] in start.replicas(shared, "mcp/server.py", 1)]

    def serve(name, **config):
        return [shared.sidecar(name, port, app={"speaks": "mcp"}, **config) for port in ports]

    sidecars = serve("notes")
    serve(
        "guarded",
        actions={"tools/call:add_note": {"allow": ["*"]}, "tools/call:erase_notes": {"allow": ["agent://boss"]}},
    )
    caller, boss = start.caller(shared), start.caller(shared, "boss")
    return SimpleNamespace(caller=caller, boss=boss, ports=ports, sidecars=sidecars, serve=serve, mesh=shared)


def url(caller, name):
    return f"{caller.url}/agent/{name}/v1/mcp"


def calls(sidecars, tool):
    return [sidecar.metric("calls_total", action=f"tools/call:{tool}") for sidecar in sidecars]


async def test_a_session_stays_at_its_replica(world):
    for _ in range(4):
        async with Client(url(world.caller, "notes"), mode="legacy") as client:
            counts = [
                (await client.call_tool("add_note", {"text": "x"})).structured_content["result"] for _ in range(8)
            ]
        assert counts == list(range(counts[0], counts[0] + 8))


async def test_calls_without_a_session_are_spread_and_counted_by_tool(world):
    sidecars = world.serve("spread")
    async with Client(url(world.caller, "spread")) as client:
        for _ in range(30):
            assert (await client.call_tool("count_words", {"text": "a"})).structured_content == {"result": 1}
    wait_for(lambda: sum(calls(sidecars, "count_words")) == 30)
    assert all(calls(sidecars, "count_words"))


@both_modes
async def test_successful_runs_have_no_failed_call(world, start, mode):
    name = f"counted-{mode}"
    sidecars, caller = world.serve(name), start.caller(world.mesh, f"caller-{mode}")
    for _ in range(3):
        async with Client(url(caller, name), mode=mode) as client:
            await client.list_tools()
            await client.call_tool("count_words", {"text": "a"})
    wait_for(lambda: sum(one.metric("open_calls") for one in [caller, *sidecars]) == 0)
    assert calls([caller], "count_words") == [3]
    assert [one.metric("errors_total") for one in [caller, *sidecars]] == [0, 0, 0]


@both_modes
async def test_progress_arrives(world, mode):
    seen = []

    async def note(progress, total, message):
        seen.append((progress, total))

    async with Client(url(world.caller, "notes"), mode=mode) as client:
        await client.call_tool("count_words", {"text": "a b c"}, progress_callback=note)
    assert seen == [(1, 3), (2, 3), (3, 3)]


@both_modes
async def test_a_rule_guards_a_single_tool(world, mode):
    async with Client(url(world.caller, "guarded"), mode=mode) as client:
        assert not (await client.call_tool("add_note", {"text": "x"})).is_error
        assert [tool.name for tool in (await client.list_tools()).tools] == ["add_note"]
        refusal = await client.call_tool("erase_notes")
        assert refusal.is_error and "may not call `tools/call:erase_notes`" in refusal.content[0].text
        assert (await client.call_tool("count_words", {"text": "x"})).is_error
    async with Client(url(world.boss, "guarded"), mode=mode) as client:
        assert not (await client.call_tool("erase_notes")).is_error


@pytest.mark.parametrize("survivors", [1, 0])
async def test_a_session_whose_instance_is_gone_is_not_found(world, survivors):
    name = f"fleeting{survivors}"
    sidecars = world.serve(name)
    async with Client(url(world.caller, name), mode="legacy") as client:
        await client.call_tool("add_note", {"text": "x"})
        owner = wait_for(lambda: any(calls(sidecars, "add_note")) and calls(sidecars, "add_note")).index(1)
        for sidecar in [sidecars[owner]] if survivors else sidecars:
            sidecar.kill()
        # A read is tried again, so it cannot fail for having been sent on a connection that just died.
        wait_for(lambda: world.caller.call("GET", f"/agent/{name}/v1/").error or survivors)
        with pytest.raises(SessionNotFoundError):
            await client.list_prompts()
    if survivors:
        async with Client(url(world.caller, name), mode="legacy") as client:
            assert not (await client.call_tool("add_note", {"text": "x"})).is_error


@both_modes
async def test_the_sdk_shows_why_a_server_cannot_be_reached(world, mode):
    with pytest.raises(ExceptionGroup) as failure:
        async with Client(url(world.caller, "absent"), mode=mode):
            pass
    assert failure.group_contains(MCPError, match="unknown_agent: agent://absent/v1")


def test_the_example_works_with_only_its_url_changed(world):
    """The server would answer 421 to the host `notes.agent`."""
    proxy = {"HTTP_PROXY": world.caller.url}
    for target, env in [(f"http://127.0.0.1:{world.ports[0]}/mcp", {}), ("http://notes.agent/mcp", proxy)]:
        argv = [sys.executable, ROOT / "examples/mcp/client.py", target, "two words"]
        output = subprocess.check_output(argv, env=world.mesh.env | env, text=True)
        assert output == "add_note count_words erase_notes\n1 of 2\n2 of 2\n{'result': 2}\n"

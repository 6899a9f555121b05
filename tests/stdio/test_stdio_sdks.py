"""Real stdio servers, unmodified, called by the official clients."""

import json
import re
import shlex

import pytest
from harness import BINARY, ROOT, fetch, free_port, program, wait_for
from harness.sdks import SDKS, Sdk
from stdio.support import PATH, Client

PROGRAMS = ROOT / "target/node-previous/node_modules/.bin"
GUIDE = (ROOT / "docs/guides/stdio.md").read_text()
WORK = "trigger-long-running-operation"
CALLS = {"echo": {"message": "é\n"}, WORK: {"duration": 0.3, "steps": 3}}
PYTHON = Sdk("python", "current")


def converse(mesh, sdk, sidecar, calls, mode="auto"):
    return sdk.run(mesh, "mcp_stdio_client", sidecar.url + PATH, mode, "file:///mine", json.dumps(calls))


def check(seen):
    assert (seen["echo"], seen["progress"]) == ("Echo: é\n", [1, 2, 3])
    assert "completed" in seen[WORK]


@pytest.mark.parametrize("sdk", SDKS)
def test_an_sdks_server_serves_its_own_client_and_both_manners(mesh, serve, caller, sdk):
    serve(sdk.command(mesh, "mcp_stdio"), env={"SDK_MAJOR": sdk.major})
    sidecar = caller()
    check(converse(mesh, sdk, sidecar, CALLS))
    check(converse(mesh, PYTHON, sidecar, CALLS, "legacy" if sdk.major == "current" else "2026-07-28"))


@pytest.mark.servers
def test_an_older_client_answers_the_rounds_of_a_server_without_the_handshake(mesh, serve, caller):
    serve([*Sdk("node", "current").command(mesh, "mcp_stdio"), "reject"], env={"SDK_MAJOR": "current"})
    sidecar = caller()
    for sdk in [Sdk("python", "previous"), Sdk("node", "previous")]:
        seen = converse(mesh, sdk, sidecar, CALLS | {"get-roots-list": {}})
        check(seen)
        assert seen["get-roots-list"] == "file:///mine"


@pytest.mark.servers
@pytest.mark.parametrize("sdk", SDKS)
def test_server_everything_asks_for_roots_sampling_and_input(mesh, serve, caller, sdk):
    serve([program("node"), PROGRAMS / "mcp-server-everything"])
    asking = {"get-roots-list": {}, "trigger-sampling-request": {"prompt": "?"}, "trigger-elicitation-request": {}}
    seen = converse(mesh, sdk, caller(), CALLS | asking)
    check(seen)
    for tool, answer in zip(asking, ["file:///mine", "my sample", "my name"], strict=True):
        assert answer in seen[tool]


@pytest.mark.servers
def test_server_filesystem_keeps_each_callers_roots_apart(mesh, serve, caller):
    serve([program("node"), PROGRAMS / "mcp-server-filesystem"])
    clients = {name: Client(caller(name)).initialize() for name in "ab"}

    def read(client, name):
        return next(client.start("read_text_file", path=str(mesh.folder / name / "note")))["result"]

    for name, client in clients.items():
        (mesh.folder / name).mkdir()
        (mesh.folder / name / "note").write_text(f"of {name}")
        question = next(client.http("GET"))
        assert client.post(id=question["id"], result={"roots": [{"uri": (mesh.folder / name).as_uri()}]}).response
        wait_for(lambda: not read(client, name).get("isError"))  # noqa: B023
    for own, other in ["ab", "ba"]:
        assert read(clients[own], own)["content"][0]["text"] == f"of {own}"
        assert "Access denied" in read(clients[own], other)["content"][0]["text"]


@pytest.mark.servers
def test_the_guides_command_and_config_work(mesh, caller):
    [command, _], [config] = (re.findall(f"```{kind}\n(.*?)```", GUIDE, re.DOTALL) for kind in ["sh", "yaml"])
    (mesh.folder / "files.yaml").write_text(config)
    assert mesh.cli("check", "files.yaml").returncode == 0
    (mesh.folder / "node_modules").symlink_to(PROGRAMS.parent)
    (mesh.folder / "notes").mkdir()
    metrics, words = f"127.0.0.1:{free_port()}", shlex.split(command.splitlines()[0].removesuffix("&"))
    listen = f"listen: {{outbound: '127.0.0.1:0', metrics: '{metrics}'}}"
    server = mesh.spawn(BINARY, "run", "--set", listen, *words[2:], env={"npm_config_offline": "true"})
    wait_for(lambda: "the agent is up" in server.log.read_text(), seconds=120)
    assert fetch(metrics, "GET", "/readyz").status == 200
    sidecar = caller()
    (mesh.folder / "notes/today").write_text("soup")
    reply = sidecar.call("POST", "/call/files/v1/read_text_file", json={"path": str(mesh.folder / "notes/today")})
    assert reply.json == {"content": "soup"}
    url = sidecar.url + re.search(r"/agent/\S+/mcp", GUIDE)[0]
    [[tools]] = PYTHON.run(mesh, "mcp_steps", json.dumps({url: ["tools"]}))
    assert "read_text_file" in tools

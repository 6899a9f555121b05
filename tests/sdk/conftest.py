"""One agent for each SDK, from programs/, behind a real sidecar. All four have these handlers:

echo, header   reply with the message's payload, or its header
fail           raises the class of error that the payload names
crash, hang    fail in a way that has no class; never return
news_flash     sends the event's payload on to agent://peer/v1
call           makes the call that the payload describes, and replies with its reply, id or error.
               With a callback, it then sends `returned` to the same target, before it waits.
"""

import functools

import pytest
from core.conftest import background, mesh, shared_mesh, stall  # noqa: F401
from harness import ROOT, Reply, fetch, free_port
from sdk.packages import PACKAGES


class Subject:
    def __init__(self, world, language, command, sidecar_url=None):
        self.language, self.command, self.port, self.uri = language, command, free_port(), f"agent://{language}/v1"
        if not sidecar_url:
            subscribe = {"topic://news/flash": None}
            self.sidecar = world.sidecar(language, self.port, app={"speaks": "envelope"}, subscribe=subscribe)
        # The SDK must go to its sidecar directly, whatever the proxy variables say.
        env = dict.fromkeys(["HTTP_PROXY", "http_proxy"], f"http://127.0.0.1:{free_port()}")
        env |= {"A2A_SIDECAR_URL": sidecar_url or self.sidecar.url, "NODE_USE_ENV_PROXY": "1"}
        self.process = world.spawn(*command, self.port, env=env, port=self.port)

    @staticmethod
    def order(target, action="work", payload=None, how="request", header=None, **options):
        return {"how": how, "target": target, "action": action, "payload": payload, "header": header or {}, **options}

    def call(self, *arguments, **options):
        """Has the SDK make a call. The order goes straight to the agent, so it is part of no other call."""
        document = {"header": {"action": "call"}, "payload": self.order(*arguments, **options)}
        response = fetch(f"127.0.0.1:{self.port}", "POST", "/api/v1/message", json=document)
        assert response.status == 200, self.process.log.read_text()
        return response.json["payload"]


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """Gives a language's installed SDK."""
    return functools.cache(lambda language: PACKAGES[language](tmp_path_factory.mktemp(language)))


@pytest.fixture(scope="module")
def world(shared_mesh):  # noqa: F811
    shared_mesh.peer = shared_mesh.serve("peer", subscribe={"topic://stock/low": "POST /low"})
    return shared_mesh


@pytest.fixture
def peer(world):
    """A plain agent, `agent://peer/v1`, that echoes until a test gives it another answer."""
    world.peer.requests.clear()
    world.peer.answer = lambda request: Reply(200, request.body, {"Content-Type": "application/json"})
    return world.peer


@pytest.fixture(scope="module")
def subjects(world, package):
    @functools.cache
    def start(language):
        installed = package(language)
        return Subject(world, language, installed.command(ROOT / "tests/sdk/programs" / installed.scenario))

    return start


@pytest.fixture(params=PACKAGES)
def sdk(request, subjects):
    return subjects(request.param)

import pytest
from core.conftest import mesh, shared_mesh  # noqa: F401
from harness import Reply
from payloads.formats import ACTIONS, FORMATS


def echo(request):
    return Reply(200, request.body, {"Content-Type": request.headers["content-type"] or "text/plain"})


@pytest.fixture(scope="module")
def caller(shared_mesh):  # noqa: F811
    return shared_mesh.sidecar("caller")


@pytest.fixture(scope="module")
def started(shared_mesh):  # noqa: F811
    return {str(f): shared_mesh.serve(str(f), app={"accepts": [f.type]}, actions=ACTIONS) for f in FORMATS}


@pytest.fixture
def readers(started):
    """For each format an agent of that name, which reads only that, and answers with what it got."""
    for agent in started.values():
        agent.answer = echo
        agent.requests.clear()
    return started

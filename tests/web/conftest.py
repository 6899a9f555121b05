import pytest
from durable.conftest import mesh, orders  # noqa: F401
from durable.support import in_turn
from harness import Reply
from playwright.sync_api import expect
from web.browser import chromium

expect.set_options(timeout=40_000)


# Not for the whole session: while it lasts, its event loop keeps other tests from running theirs.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def stock(mesh):  # noqa: F811
    return mesh.serve("stock", in_turn(Reply(500, {"error": "the disk is full"})), delivery={"max_attempts": 2})


@pytest.fixture
def visit(browser, mesh):  # noqa: F811
    """Opens a sidecar's page. No page may throw, break its policy, or ask another server for anything.

    `visit.allow(sidecar)` lets a link lead to that one's page.
    """
    context, origins, faults = browser.new_context(), [], []
    context.set_default_timeout(40_000)
    context.on("weberror", lambda error: faults.append(error.error.stack))
    context.on(
        "console", lambda line: line.type != "error" or "Failed to load" in line.text or faults.append(line.text)
    )
    context.on("request", lambda request: request.url.startswith(tuple(origins)) or faults.append(request.url))

    def visit(sidecar, view=""):
        origins.append(f"http://{sidecar.admin}/")
        page = context.new_page()
        page.goto(f"{origins[-1]}#{view}")
        return page

    visit.allow = lambda sidecar: origins.append(f"http://{sidecar.admin}/")
    yield visit
    context.close()
    assert faults == []

"""The frame of the page and its first view, in Chromium."""

import itertools
import re

import pytest
from core.conftest import background  # noqa: F401
from core.support import load
from durable.support import post, reaches
from harness import Reply
from playwright.sync_api import expect
from web.support import HOSTILE, STEPS, card, rows, start, tab, tile

pytestmark = pytest.mark.servers

HTML = {"Content-Type": "text/html"}


def test_a_new_sidecar_says_in_each_view_that_there_is_nothing_yet(mesh, visit):
    page = visit(mesh.sidecar("orders"))
    expect(page.get_by_role("heading", level=1)).to_have_text("agent://orders/v1")
    for text in ["calls only", "No calls yet", "No peers yet", "No call has failed"]:
        expect(page.get_by_text(text)).to_be_visible()
    expect(page.get_by_text("No calls since this page was opened")).to_have_count(2)
    views = {
        "Failures": "No call has failed",
        "Tap": "Watching",
        "Message": "Enter a message",
        "Waiting": "Nothing is waiting",
        "Dead letters": "No dead letters",
        "Workflows": "No workflows",
        "Catalog": "No agents",
    }
    for title, text in views.items():
        tab(page, title).click()
        expect(page.get_by_text(text)).to_be_visible()
        expect(page).to_have_title(f"{title} · orders/v1 · a2a-sidecar")


def test_the_graph_grows_as_agents_call_and_marks_loops_and_failures(mesh, visit):
    agents = {name: mesh.serve(name, lambda request: Reply(int(request.target[1:]))) for name in "abcd"}

    def call(caller, recipient, status=200):
        assert agents[caller].sidecar.send(f"agent://{recipient}/v1", str(status)).status == status

    call("a", "b")
    page = visit(agents["a"].sidecar)
    graph = card(page, "Mesh")
    expect(graph.locator(".node .title")).to_have_text(["a", "b"])
    expect(graph.locator(".node.self .title")).to_have_text("a")
    expect(graph.locator(".loop-note")).to_have_count(0)

    for edge in [("b", "c"), ("c", "b"), ("c", "d", 500), ("a", "d", 404)]:
        call(*edge)
    expect(graph.locator(".edge")).to_have_count(5)
    expect(graph.locator(".node.loop .title")).to_have_text(["b", "c"])
    expect(graph.locator(".loop-note")).to_have_text("loop b, c")
    for kind, edges in [("dashed", ["b → c", "c → b"]), ("failing", ["a → d", "c → d"])]:
        expect(graph.locator(f".way:has(.{kind})")).to_contain_text(edges)
        expect(graph.locator(f".edge.{kind}")).to_have_count(2)

    boxes = [node.bounding_box() for node in graph.locator(".node rect").all()]
    assert all(left["x"] + left["width"] < right["x"] for left, right in itertools.pairwise(boxes))
    graph.get_by_text("As a table").click()
    expect(rows(graph, "loop")).to_have_count(2)


def test_a_chain_that_comes_back_is_named(mesh, visit):
    def call_on(sidecar, request, target):
        chain = {name: request.headers[name] for name in ["traceparent", "tracestate"]}
        return sidecar.call("GET", target, headers=chain).status

    a = mesh.serve("a", lambda request: request.target == "/end" or call_on(a.sidecar, request, "/agent/b/v1/"))
    b = mesh.serve("b", lambda request: call_on(b.sidecar, request, "/agent/a/v1/end"))
    mesh.sidecar("user").call("GET", "/agent/a/v1/")
    expect(visit(a.sidecar).locator(".loop-note")).to_contain_text(["loop a, b", "a/v1 → b/v1 → a/v1 · 1 call"])


def test_any_graph_gets_a_place_for_each_node_and_a_way_for_each_edge(mesh, visit):
    check = """async () => {
      const { layout } = await import("./web/layout.js");
      let [state, checked] = [1, 0];
      const random = (limit) => (state = (state * 48271) % 2147483647) % limit;
      for (; checked < 500; checked++) {
        const ids = Array.from({ length: 1 + random(12) }, (_, index) => `n${index}`);
        const any = () => ids[random(ids.length)];
        const edges = Array.from({ length: random(30) }, () => ({ from: any(), to: any() }));
        const reaches = (from, to, seen = new Set()) =>
          from === to ||
          (!seen.has(from) && edges.some((edge) => edge.from === from && reaches(edge.to, to, seen.add(from))));
        const { columns, routes } = layout(ids, edges);
        const slots = columns.flat();
        const holds =
          slots.filter((slot) => slot.id).length === ids.length &&
          columns.every((slots) => slots.slice(1).every((slot, index) => slot.row - slots[index].row > 0.999)) &&
          routes.every(({ edge, slots, isBackward }) => {
            const [from, to] = isBackward ? [slots.at(-1), slots[0]] : [slots[0], slots.at(-1)];
            const isUnbroken = slots.every((slot, index) => slot.column === slots[0].column + index);
            const isTurnedOnlyInLoop = !isBackward || reaches(edge.to, edge.from);
            return from.id === edge.from && to.id === edge.to && isUnbroken && isTurnedOnlyInLoop;
          });
        if (!holds) return edges;
      }
      return checked;
    }"""
    assert visit(mesh.sidecar("orders")).evaluate(check) == 500


def test_the_plots_points_are_the_differences_of_totals_and_start_anew_at_a_restart(mesh, visit):
    check = """async () => {
      const { record, points } = await import("./web/series.js?apart");
      const take = (uptime_s, calls, errors, latencies) => {
        const peers = [{ side: "outbound", peer: "a", total: { calls, errors, latencies } }];
        record({ uptime_s, peers }, uptime_s);
        return points("outbound");
      };
      take(10, 500, 500, [[1, 100], [10, 400]]);
      return [take(12, 600, 510, [[1, 100], [9, 50], [10, 448], [110, 2]]), take(1, 0, 0, []), take(2, 0, 0, [])];
    }"""
    busy, restarted, idle = visit(mesh.sidecar("orders")).evaluate(check)
    assert busy == [{"time": 12, "calls": 50, "errors": 5, "p50": 9, "p95": 10, "p99": 110}]
    assert (restarted, idle) == ([], [{"time": 2, "calls": 0, "errors": 0, "p50": None, "p95": None, "p99": None}])


def test_plots_peers_and_failures_follow_the_calls(mesh, visit, background):  # noqa: F811
    mesh.serve("stock")
    orders = mesh.sidecar("orders")
    page = visit(orders)
    traffic, figure = card(page, "Traffic"), re.compile(r"[1-9]")
    with load(background, lambda: [orders.send(f"agent://{name}/v1", "count") for name in ["stock", "nobody"]], 1):
        for line in ["calls", "errors", "p50", "p95", "p99"]:
            expect(traffic.locator(f".key.{line} b")).to_have_text(figure)
            expect(traffic.locator(f".line.{line}")).to_have_attribute("d", re.compile(r"^M[\d. ]+h0L"))
        expect(tile(page, "Calls made")).to_have_text(figure)
        traffic.get_by_role("combobox").select_option(label="To stock/v1")
        expect(traffic.locator(".key.errors b")).to_have_text("0/s")
        expect(traffic.locator(".key.calls b")).to_have_text(figure)
    expect(rows(card(page, "Peers"), "stock/v1", "1 up")).to_have_count(1)
    expect(rows(card(page, "Peers"), "nobody/v1", "100%", "unknown_agent")).to_have_count(1)
    expect(rows(card(page, "Latest failures")).first).to_contain_text("502 unknown_agent")


def test_problems_are_shown_at_the_top(mesh, visit):
    stock = mesh.serve("stock", outbound={"agent://billing": {"fault": {"delay": "1s"}}})
    page = visit(stock.sidecar)
    notices = page.locator("#notices")
    expect(notices).to_contain_text("Faults are injected on agent://billing")
    stock.stop()
    stock.sidecar.file.write_text("agent: [")
    expect(notices).to_contain_text("The agent fails its health check")
    expect(notices).to_contain_text("The last reload failed")


def test_the_keyboard_reaches_a_failed_message_and_keeps_its_place_through_a_refresh(mesh, visit):
    orders = mesh.sidecar("orders")
    orders.send("agent://nobody/v1", HOSTILE, message_id=HOSTILE)
    page = visit(orders)
    failed = card(page, "Latest failures").get_by_role("link", name=HOSTILE)
    expect(rows(card(page, "Latest failures")).locator("td").nth(2)).to_have_text(HOSTILE)
    for _ in range(30):
        if not failed.evaluate("link => link === document.activeElement"):
            page.keyboard.press("Tab")
    expect(failed).to_be_focused()
    orders.send("agent://nobody/v1", "later")
    expect(rows(card(page, "Latest failures"))).to_have_count(2)
    expect(failed).to_be_focused()
    # These push its row off the end of the list.
    for number in range(20):
        orders.send("agent://nobody/v1", f"later-{number}")
    expect(rows(card(page, "Latest failures")).first).to_contain_text("later-19")
    expect(failed).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message id")).to_have_value(HOSTILE)
    expect(rows(page, "unknown_agent")).to_have_count(1)
    expect(page.locator("main img")).to_have_count(0)


def test_the_page_follows_the_systems_colours_and_fits_a_narrow_window(mesh, visit):
    orders = mesh.sidecar("orders")
    orders.send("agent://nobody/v1", "a" * 200, message_id="m" * 200)
    page = visit(orders)
    for scheme, colour in [("light", "rgb(244, 246, 249)"), ("dark", "rgb(13, 17, 23)")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
    page.set_viewport_size({"width": 380, "height": 700})
    expect(page.locator(".node")).not_to_have_count(0)
    expect(rows(card(page, "Latest failures"))).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_at_400_px_a_rows_name_cause_and_buttons_are_in_view_together(mesh, stock, visit):
    orders, name = mesh.sidecar("orders", workflows={"place": {"steps": STEPS}}), "a-long-id-" * 10
    reaches(orders, post(orders, message_id=name), "dead")
    post(orders, to="agent://nobody/v1", message_id=f"{name}2")
    start(orders, name, "failed")
    page = visit(orders)
    page.set_viewport_size({"width": 400, "height": 700})
    views = {"dead-letters": 2, "waiting": 1, "workflows": 0, "failures?peer=stock": 0}
    for view, buttons in views.items():
        page.goto(f"http://{orders.admin}/#{view}")
        row = rows(page.locator(f".{view.split('?')[0]}"), name).first
        row.scroll_into_view_if_needed()
        expect(row.get_by_role("button")).to_have_count(buttons)
        for part in [row.locator(".lead"), row.locator(".wide"), *row.get_by_role("button").all()]:
            expect(part).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_not_even_an_allowed_origin_can_frame_it(mesh, browser):
    site = mesh.agent()
    admin = mesh.sidecar("orders", listen={"origins": [f"http://127.0.0.1:{site.port}"]}).admin
    site.answer = lambda request: Reply(200, f'<iframe src="http://{admin}/">'.encode() + b"</iframe>", HTML)
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{site.port}/")
        [frame] = page.main_frame.child_frames
        assert frame.locator("nav").count() == 0

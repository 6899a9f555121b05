"""Order, priority, retries, the redelivered mark, replicas and the drain."""

import shutil

import pytest
from core.support import arrived, targets
from durable.support import (
    absent_agent,
    dead_letters,
    emptied,
    in_turn,
    let_pass,
    marks,
    payloads,
    post,
    post_all,
    reaches,
    status,
)
from harness import Reply, free_port, program, wait_for


def test_a_session_keeps_its_order_through_failures_and_priorities(mesh, orders):
    stock = mesh.serve("stock", lambda request: Reply(500 if len(stock.requests) % 40 == 0 else 200))
    post_all(orders, range(150), session_id="s", priority="low")
    post(orders, payload=150, session_id="s", priority="high", to="agent://stock")
    emptied(orders)
    assert payloads(stock) == sorted(payloads(stock))
    assert [n for n, is_marked in zip(payloads(stock), marks(stock), strict=True) if not is_marked] == [*range(151)]


def test_a_session_that_waits_holds_up_no_other(mesh, orders, stall):
    stock = mesh.serve("stock", stall)
    post(orders, "slow", session_id="s")
    behind = post(orders, "behind", session_id="s")
    reaches(orders, post(orders, "other", session_id="t"))
    assert "/behind" not in targets(stock)
    stall.release()
    reaches(orders, behind)


def test_the_inbox_hands_over_by_priority(mesh, orders, stall):
    stock = mesh.serve("stock", stall, delivery={"concurrency": 1})
    post(orders, "slow")
    arrived(stock)
    for priority in ["low", "normal", "high"]:
        reaches(orders, post(orders, priority, priority=priority), "delivered")
    stall.release()
    emptied(orders)
    assert targets(stock) == ["/slow", "/high", "/normal", "/low"]


def test_high_priority_passes_a_backlog_that_stays_in_the_outbox(mesh, orders, stall):
    stock = mesh.serve("stock", stall, delivery={"concurrency": 1})
    backlog = post_all(orders, range(600), "slow") + post_all(orders, range(600), "slow")
    wait_for(lambda: stock.sidecar.metric("inbox_backlog") == 1024, "a full window")
    reaches(orders, post(orders, priority="high"), "delivered")
    assert status(orders, backlog[-1])["state"] == "sending"


def test_the_agents_4xx_is_the_reply(mesh, orders):
    stock = mesh.serve("stock", lambda request: Reply(409, {"why": "sold out"}))
    done = reaches(orders, post(orders))
    assert (done["reply_status"], done["reply"]["header"]["status"], len(stock.requests)) == (409, "error", 1)


def test_a_busy_agent_uses_up_no_attempts(mesh):
    stock = mesh.serve("stock", in_turn(Reply(408), Reply(429), Reply(503), "done"))
    orders = mesh.sidecar("orders", delivery={"max_attempts": 1})
    assert reaches(orders, post(orders))["reply"]["payload"] == "done"
    assert marks(stock) == [False, True, True, True]


@pytest.mark.parametrize("failure", [Reply(500), None], ids=["error", "crash"])
def test_an_attempt_after_a_failure_is_marked_and_has_the_same_key(mesh, orders, failure):
    stock = mesh.serve("stock", in_turn(failure, "done"))
    assert reaches(orders, post(orders, message_id="m"))["attempts"] == 2
    assert marks(stock) == [False, True]
    assert [request.headers["idempotency-key"] for request in stock.requests] == ["m", "m"]


def test_an_envelope_agent_finds_the_mark_in_its_document(mesh, orders):
    stock = mesh.serve("stock", in_turn(Reply(500), "done"), app={"speaks": "envelope"})
    reaches(orders, post(orders))
    assert [document["header"].get("redelivered") for document in payloads(stock)] == [None, True]


def test_a_timeout_is_a_failed_attempt(mesh, orders, stall):
    stock = mesh.serve("stock", stall, delivery={"max_attempts": 2})
    dead = reaches(orders, post(orders, "slow", timeout_ms=700), "dead")
    assert (dead["error"]["code"], dead["attempts"]) == ("timeout", 2)
    wait_for(lambda: any(marks(stock)), "the marked attempt")


def test_an_agent_that_was_only_down_gets_no_mark(mesh):
    stock, orders = absent_agent(mesh), mesh.sidecar("orders", delivery={"max_attempts": 1})
    location = post(orders)
    wait_for(lambda: stock.sidecar.metric("errors_total", code="app_unreachable") >= 3, "some attempts")
    stock.start()
    reaches(orders, location)
    assert marks(stock) == [False]


def test_waiting_past_failover_for_a_slow_agent_gets_no_mark(mesh, stall):
    stock = mesh.serve("stock", stall, delivery={"concurrency": 1})
    orders = mesh.sidecar("orders", delivery={"failover": "3s"})
    post(orders, "slow")
    arrived(stock)
    reaches(orders, post(orders), "delivered")
    let_pass(3.2)
    stall.release()
    emptied(orders)
    assert marks(stock) == [False, False]


def test_a_senders_crash_runs_nothing_again(mesh, orders, stall):
    stock = mesh.serve("stock", stall)
    location = post(orders, "slow")
    arrived(stock)
    orders.kill()
    stall.release()
    reaches(orders.start(), location)
    assert marks(stock) == [False]


@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_receivers_crash_runs_the_message_again_marked(mesh, orders, stall, is_wiped):
    stock = mesh.serve("stock", stall, state_dir="stock")
    location = post(orders, "slow")
    arrived(stock)
    reaches(orders, location, "delivered")
    stock.sidecar.kill()
    stall.release()
    if is_wiped:
        shutil.rmtree(mesh.folder / "stock")
    stock.sidecar.start()
    reaches(orders, location)
    assert marks(stock) == [False, True]


def test_a_message_waits_for_its_replica_until_failover(mesh, orders, stall):
    first = mesh.serve("stock", stall)
    location = post(orders, "slow")
    arrived(first)
    second = mesh.serve("stock")
    first.sidecar.kill()
    reaches(orders, post(orders, "other"))
    assert targets(second) == ["/other"]
    orders.reload(delivery={"failover": "100ms"})
    reaches(orders, location)
    assert (targets(second), marks(second)[1]) == (["/other", "/slow"], True)


@pytest.mark.parametrize("delivery", [{}, {"backoff": "1h", "max_backoff": "1h"}], ids=["default", "long backoff"])
def test_a_replica_whose_agent_stays_down_hands_its_message_back(mesh, delivery):
    absent_agent(mesh, delivery=delivery)
    orders = mesh.sidecar("orders", delivery={"failover": "2s"})
    location = post(orders)
    reaches(orders, location, "delivered")
    second = mesh.serve("stock")
    reaches(orders, location)
    assert marks(second) == [False]


def test_a_rolling_restart_finishes_what_runs_and_hands_back_the_rest(mesh, orders, stall):
    old = mesh.serve("stock", stall, delivery={"concurrency": 1})
    running = post(orders, "slow")
    arrived(old)
    waiting = post_all(orders, range(5))
    for location in waiting:
        reaches(orders, location, "delivered")
    new = mesh.serve("stock")
    old.sidecar.process.terminate()
    for location in waiting:
        reaches(orders, location)
    stall.release()
    reaches(orders, running)
    assert old.sidecar.process.wait(60) == 0
    assert (marks(old), marks(new)) == ([False], [False] * 5)


def test_an_agent_that_stops_with_its_sidecar_makes_no_dead_letter(mesh, orders, stall):
    stock = mesh.serve("stock", stall, delivery={"max_attempts": 1})
    location = post(orders, "slow")
    arrived(stock)
    stock.sidecar.process.terminate()
    wait_for(lambda: stock.sidecar.metric("agent_up") == 0, "the drain")
    stock.stop()
    assert stock.sidecar.process.wait(60) == 0
    stall.release()
    stock.start().sidecar.start()
    reaches(orders, location)


def test_a_sender_empties_its_outbox_before_it_stops(mesh):
    stock, orders = mesh.serve("stock"), mesh.sidecar("orders", drain="60s")
    post_all(orders, range(30), session_id="s")
    assert orders.stop() == 0
    assert payloads(stock) == [*range(30)]


def test_what_a_drain_cannot_send_stays_for_the_next_start(mesh):
    orders = mesh.sidecar("orders", drain="100ms")
    location = post(orders)
    assert orders.stop() == 0
    mesh.serve("stock")
    reaches(orders.start(), location)
    assert dead_letters(orders).json == []


@pytest.mark.servers
class TestSharedRecord:
    @pytest.fixture
    def redis(self, mesh):
        port = free_port()
        self.delivery = {"dedup": f"redis://127.0.0.1:{port}"}
        return lambda: mesh.spawn(
            program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", port=port
        )

    def test_a_repeat_at_another_replica_gets_the_first_reply(self, mesh, redis):
        redis()
        first, second = (mesh.serve(f"stock/v{n}", in_turn(n), delivery=self.delivery) for n in (1, 2))
        one, two, three = (mesh.sidecar("orders") for _ in range(3))
        reaches(one, post(one, message_id="m"))
        assert reaches(two, post(two, message_id="m", to="agent://stock/v2"))["reply"]["payload"] == 1
        mesh.serve("stock/v3", delivery=self.delivery)
        other = post(three, payload="other", message_id="m", to="agent://stock/v3")
        assert reaches(three, other, "dead")["error"]["code"] == "id_conflict"
        assert (len(first.requests), second.requests) == (1, [])

    def test_a_replica_waits_for_the_one_that_runs_and_marks_what_that_failed(self, mesh, redis, stall):
        redis()
        first = mesh.serve("stock/v1", stall, delivery=self.delivery | {"max_attempts": 1})
        second = mesh.serve("stock/v2", delivery=self.delivery)
        one, two = mesh.sidecar("orders"), mesh.sidecar("orders")
        post(one, "slow", message_id="m")
        arrived(first)
        location = post(two, "slow", message_id="m", to="agent://stock/v2")
        reaches(two, location, "delivered")
        assert second.requests == []
        first.stop()
        reaches(two, location)
        assert marks(second) == [True]

    def test_messages_wait_while_redis_is_away_and_calls_do_not(self, mesh, redis, orders):
        stock = mesh.serve("stock", delivery=self.delivery)
        for _ in range(2):
            stock.requests.clear()
            location = post(orders)
            reaches(orders, location, "delivered")
            assert orders.call("GET", "/agent/stock/v1/direct").status == 200
            assert targets(stock) == ["/direct"]
            server = redis()
            reaches(orders, location)
            server.kill()
            server.wait()

"""The default concurrency limit. Its rules are simulated beside their code, and the benchmark has its figures."""

import contextlib
import math
import resource
import threading
import time
from functools import partial

import pytest
from core.support import arrived, connect, load, more, read_response
from durable.support import post, reaches
from harness import Reply, wait_for


def send(caller, path):
    """Gives the connection of a call, which hangs up when it is closed."""
    connection = connect(caller.outbound)
    connection.sendall(f"GET /agent/stock/v1{path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return connection


def call(caller, path, timeout=60):
    with send(caller, path) as connection, contextlib.suppress(TimeoutError):
        connection.settimeout(timeout)
        return read_response(connection).status
    return None


def limit(stock):
    return stock.sidecar.metric("concurrency_limit")


def with_workers(count, seconds):
    """An agent's answer that serves `count` calls at once, in their order, also those whose callers have left."""
    free_at, lock = [0.0] * count, threading.Lock()

    def answer(request):
        with lock:
            free_at.sort()
            end = free_at[0] = max(free_at[0], time.monotonic()) + seconds
        time.sleep(max(end - time.monotonic(), 0))
        return {}

    return answer


def all_arrive(stock, caller, stall, count):
    """Makes `count` slow calls, and answers none until the agent has them all."""
    stock.answer = stall
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(send(caller, "/slow")) for _ in range(count)]
        wait_for(lambda: sum(request.target == "/slow" for request in stock.requests) == count, "all", seconds=90)
        stall.release()
        assert {read_response(connection).status for connection in connections} == {200}


def test_a_thousand_slow_calls_are_at_the_agent_at_once(mesh, stall):
    # Each takes two of this process's files.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    all_arrive(mesh.serve("stock"), mesh.sidecar("orders"), stall, 1000)


def test_callers_that_hang_up_on_an_overloaded_agent_get_answers_again(mesh, background):
    mesh.serve("stock", with_workers(2, 0.1))
    orders = mesh.sidecar("orders")
    assert [call(orders, "/") for _ in range(10)] == [200] * 10
    # At least 60 calls a second, of which the agent serves 20.
    with load(background, lambda: call(orders, "/", timeout=1), threads=60) as statuses:
        wait_for(lambda: statuses.count(None) >= 60, "callers to hang up")
        answered = statuses.count(200)
        wait_for(lambda: statuses.count(200) >= answered + 60, "answers", seconds=60)
    assert set(statuses) == {200, None}


def test_so_do_those_of_an_agent_that_starts_its_event_stream_before_it_works(mesh, background):
    work = with_workers(2, 0.1)

    def answer(request):
        send = request.handler.wfile.write
        send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n: ping\n\n")
        work(request)
        send(b"data: done\n\n")

    def stream(patience):
        with contextlib.suppress(TimeoutError):
            return orders.call("POST", "/agent/stock/v1/", timeout=patience).body.endswith(b"done\n\n")
        return None

    mesh.serve("stock", answer)
    orders = mesh.sidecar("orders")
    assert all(stream(60) for _ in range(10))
    with load(background, lambda: stream(1), threads=60) as answers:
        wait_for(lambda: answers.count(None) >= 60, "callers to hang up")
        answered = answers.count(True)
        wait_for(lambda: answers.count(True) >= answered + 60, "answers", seconds=60)
    assert set(answers) == {True, None}


@pytest.fixture
def limited(mesh, background):
    """An agent with three workers under 40 patient callers, once its sidecar has found that out.

    The sidecar sees the queue only as it grows. A pause just then hides it, so the load has three starts.
    """
    stock, orders = mesh.serve("stock", with_workers(3, 0.04)), mesh.sidecar("orders")

    def verdict(statuses):
        if limit(stock) <= 8 and stock.sidecar.metric("queue_depth") >= 20:
            return "limited"
        return len(statuses) > 400 and limit(stock) == math.inf and "missed"

    for _ in range(3):
        assert {call(orders, "/") for _ in range(20)} == {200} and limit(stock) == math.inf
        with load(background, lambda: call(orders, "/"), threads=40) as statuses:
            is_limited = wait_for(partial(verdict, statuses), "a low limit", seconds=80) == "limited"
            if is_limited:
                yield stock, orders
        assert set(statuses) == {200}
        if is_limited:
            return
    pytest.fail("the sidecar set no limit")


def test_the_limit_falls_to_the_agents_capacity_and_rises_with_it(limited):
    stock, _ = limited
    stock.answer = with_workers(60, 0.04)
    wait_for(lambda: limit(stock) >= 20, "a high limit", seconds=80)


def test_slow_calls_pass_the_limit_that_quick_ones_have_set(limited, stall):
    quick = limited[0].answer

    def answer(request):
        return stall(request) if request.target == "/slow" else quick(request)

    answer.release = stall.release
    all_arrive(*limited, answer, 300)


def test_calls_that_wait_for_others_to_their_own_agent_finish(limited, background):
    stock, orders = limited
    quick, all_here = stock.answer, threading.Barrier(20)

    def answer(request):
        if request.target != "/?outer":
            return quick(request)
        all_here.wait(60)
        # With no trace context, nothing says that the outer call waits for this one.
        return Reply(call(orders, "/"))

    stock.answer = answer
    outer = [background(call, orders, "/?outer") for _ in range(20)]
    assert [future.result() for future in outer] == [200] * 20


def test_a_durable_message_gets_its_turn_and_a_reload_keeps_the_limit(limited):
    stock, orders = limited
    reaches(orders, post(orders))
    stock.sidecar.reload(inbound={"concurrency": 100})
    assert limit(stock) == 100
    stock.sidecar.reload(inbound={"concurrency": "adaptive"})
    assert limit(stock) < 100


def test_impatient_callers_do_not_throttle_a_slow_agent(mesh, stall):
    stock, orders = mesh.serve("stock", stall), mesh.sidecar("orders")
    with contextlib.ExitStack() as stack:
        patient = [stack.enter_context(send(orders, "/slow")) for _ in range(100)]
        for count in range(101, 161):
            with send(orders, "/slow"):
                arrived(stock, count)
        wait_for(lambda: stock.sidecar.metric("errors_total", code="cancelled") == 60)
        assert limit(stock) == math.inf
        stall.release()
        assert {read_response(connection).status for connection in patient} == {200}


@pytest.mark.parametrize("reply", [Reply(429), Reply(503), None])
def test_an_agents_own_refusals_and_failures_set_no_limit(mesh, background, reply):
    stock, orders = mesh.serve("stock"), mesh.sidecar("orders", outbound={"default": {"breaker": {"failures": 1000}}})
    assert {call(orders, "/") for _ in range(10)} == {200}
    stock.answer = lambda request: time.sleep(0.05) or reply
    with load(background, lambda: call(orders, "/"), threads=20) as statuses:
        more(statuses, 100)
    assert limit(stock) == math.inf

"""`timeouts.reply: adaptive` and `inbound.concurrency: adaptive`. Their rules are simulated beside their code."""

import threading
import time

from core.support import arrived, load, refusal, targets
from durable.support import post, reaches
from harness import Reply, wait_for

ADAPTIVE = {"concurrency": "adaptive"}


def caller(mesh, **timeouts):
    return mesh.sidecar("orders", outbound={"agent://stock": {"timeouts": {"reply": "adaptive", **timeouts}}})


def get(orders, path, **headers):
    return orders.call("GET", f"/agent/stock/v1{path}", headers=headers)


def paced(request):
    """Takes the seconds that the query says."""
    time.sleep(float(request.target.partition("?")[2] or 0))
    return {}


def learn(orders, path):
    """Makes quick calls until the timeout is a short one, and gives that."""

    def learned():
        get(orders, path.format(id=time.monotonic_ns()))
        seconds = orders.metric("reply_timeout_seconds", peer="agent://stock/v1", action=path.split("/")[1])
        return seconds if 0 < seconds < 0.4 else None

    return wait_for(learned, "a short timeout", seconds=90)


def test_the_timeout_follows_each_action_apart_and_ids_in_a_path_make_no_new_one(mesh):
    mesh.serve("stock", paced)
    orders = caller(mesh, min_reply="200ms")
    assert learn(orders, "/items/{id}/count") >= 0.2
    refusal(get(orders, "/items/42/count?60"), "timeout", "outbound.agent://stock/v1.timeouts.reply", "maybe")
    assert get(orders, "/items/42/report?1").status == 200


def test_until_an_action_is_known_the_ceiling_applies(mesh):
    mesh.serve("stock", paced)
    orders = caller(mesh, min_reply="1ms", max_reply="2s")
    assert get(orders, "/work?0.1").status == 200
    assert "within 2s" in refusal(get(orders, "/work?60"), "timeout", delivered="maybe")


def test_the_timeout_recovers_when_the_agent_is_slower_for_good(mesh):
    mesh.serve("stock", paced)
    orders = caller(mesh, min_reply="50ms")
    learn(orders, "/work")
    errors = []
    while (response := get(orders, "/work?0.8")).error:
        errors.append(response.error)
        assert len(errors) < 7
    assert set(errors) == {"timeout"}
    assert orders.metric("reply_timeout_seconds") >= 2.4 and get(orders, "/work?0.8").status == 200


def test_a_durable_message_has_the_ceiling(mesh):
    stock, orders = mesh.serve("stock"), caller(mesh, max_reply="5m")
    reaches(orders, post(orders))
    assert 200_000 < int(stock.requests[0].headers["envelope-timeout-ms"]) <= 300_000


def with_workers(count, seconds):
    """An agent's answer that serves `count` calls at once, and queues the others in their order."""
    free_at, lock = [0.0] * count, threading.Lock()

    def answer(request):
        with lock:
            free_at.sort()
            end = free_at[0] = max(free_at[0], time.monotonic()) + seconds
        time.sleep(max(end - time.monotonic(), 0))
        return {}

    return answer


def test_the_limit_falls_to_the_agents_capacity_and_rises_with_it(mesh, background):
    stock, orders = mesh.serve("stock", with_workers(3, 0.04), inbound=ADAPTIVE), mesh.sidecar("orders")

    def limit():
        return stock.sidecar.metric("concurrency_limit")

    with load(background, lambda: get(orders, "/").status, threads=40) as statuses:
        wait_for(lambda: limit() <= 8 and stock.sidecar.metric("queue_depth") >= 20, "a low limit", seconds=80)
        stock.answer = with_workers(40, 0.04)
        wait_for(lambda: limit() >= 20, "a high limit", seconds=80)
    assert set(statuses) == {200}


def test_the_limit_falls_while_the_agent_refuses_and_a_reload_keeps_it(mesh, background):
    def refuse(request):
        time.sleep(0.1)
        return Reply(503)

    stock, orders = mesh.serve("stock", refuse, inbound=ADAPTIVE), mesh.sidecar("orders")
    with load(background, lambda: get(orders, "/"), threads=60):
        wait_for(lambda: stock.sidecar.metric("concurrency_limit") < 32, "a lower limit", seconds=80)
    learned = stock.sidecar.metric("concurrency_limit")
    stock.sidecar.reload(inbound=ADAPTIVE | {"queue": 5})
    assert stock.sidecar.metric("concurrency_limit") == learned
    stock.sidecar.reload(inbound={"concurrency": 100})
    assert stock.sidecar.metric("concurrency_limit") == 100


def test_a_waiting_call_is_turned_away_after_half_of_its_time(mesh, background, stall):
    stock, orders = mesh.serve("stock", stall, inbound=ADAPTIVE), mesh.sidecar("orders")
    for _ in range(32):
        background(get, orders, "/slow")
    arrived(stock, 32)
    refusal(get(orders, "/late", **{"envelope-timeout-ms": "4000"}), "overloaded", "inbound.concurrency")
    assert "/late" not in targets(stock)

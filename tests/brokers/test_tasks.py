"""Tasks that are not safe to repeat, over a broker: each runs at the one replica whose claim its sender grants."""

import contextlib
import threading

import pytest
from brokers.conftest import Fleet
from brokers.servers import Nats
from durable.support import let_pass, marks, payloads, status
from faces.a2a_caller import A2aCaller, result, state
from harness import Link, wait_for
from operating.support import get

pytestmark = pytest.mark.servers


class Tasks:
    def __init__(self, fleet, route=None, **config):
        self.fleet, self.replicas, self.go_on = fleet, 0, threading.Event()
        self.orders = fleet.sender(route=route or {"delivery": "durable"}, **config)
        self.caller = A2aCaller(self.orders, f"stock-{fleet.tag}/v1")

    def _answer(self, request):
        assert not request.json.get("waits") or self.go_on.wait(120)
        return request.json

    def replica(self, **config):
        self.replicas += 1
        return self.fleet.receiver(self._answer, state_dir=f"replica{self.replicas}", actions={"work": {}}, **config)

    def start(self, payload, **members):
        return self.caller.start(payload, "work", **members)

    def reply(self, task):
        [part] = result(self.caller.end_of(task))
        return part["data"]

    def published(self, count):
        wait_for(lambda: self.orders.metric("broker_messages_total", event="published") == count, "the broker")


@pytest.fixture
def tasks(fleet):
    tasks = Tasks(fleet)
    yield tasks
    tasks.go_on.set()


@pytest.fixture
def nats_tasks(nats_fleet):
    tasks = Tasks(nats_fleet)
    yield tasks
    tasks.go_on.set()


def test_each_runs_once_with_several_replicas_also_if_it_came_before_them(tasks):
    started = [tasks.start({"n": 0})]
    tasks.published(1)
    replicas = [tasks.replica(), tasks.replica()]
    started += [tasks.start({"n": n}) for n in range(1, 12)]
    assert [tasks.reply(task)["n"] for task in started] == list(range(12))
    assert sorted(payload["n"] for replica in replicas for payload in payloads(replica)) == list(range(12))
    assert not any(mark for replica in replicas for mark in marks(replica))


def test_one_whose_replica_crashes_does_not_run_at_another(tasks):
    tasks.orders.reload(delivery={"failover": "1s", "dedup_window": "8s"})
    first = tasks.replica()
    task = tasks.start({"waits": True})
    wait_for(lambda: first.requests, "the task's start", seconds=60)
    first.sidecar.kill()
    second = tasks.replica()
    ended = tasks.caller.end_of(task)
    assert (state(ended), ended["metadata"]["fate"], second.requests) == ("FAILED", "unknown", [])


def test_one_whose_replica_restarts_does_not_run_again_however_short_its_memory(nats_tasks):
    stock = nats_tasks.replica(delivery={"dedup_window": "1s"})
    task = nats_tasks.start({"waits": True})
    wait_for(lambda: stock.requests, "the task's start")
    stock.sidecar.kill()
    nats_tasks.go_on.set()
    stock.sidecar.start()
    assert (state(nats_tasks.caller.end_of(task)), len(stock.requests)) == ("FAILED", 1)


def copy_to_another_replica(tasks, first):
    """Gives a second replica, which has had a copy of the task that runs at the first."""
    server, queue = tasks.fleet.server, tasks.fleet.queue
    # It reads no more, but finishes what it has started.
    first.sidecar.process.terminate()
    second = tasks.replica()
    server.post(queue, server.first_stored(queue))
    wait_for(lambda: second.sidecar.metric("broker_messages_total", event="published") >= 2, "a claim and a return")
    return second


def test_one_that_runs_on_is_not_failed_by_a_copy_at_another_replica(nats_tasks):
    tasks = nats_tasks
    tasks.orders.reload(delivery={"failover": "1s", "dedup_window": "8s"})
    first, task = tasks.replica(drain="2m"), tasks.start({"waits": True})
    wait_for(lambda: first.requests, "the task's start")
    second = copy_to_another_replica(tasks, first)
    let_pass(19)
    tasks.go_on.set()
    assert (tasks.reply(task), second.requests) == ({"waits": True}, [])


def test_a_grant_outlasts_a_lost_confirmation_and_a_crash_of_the_sender(nats_fleet):
    with contextlib.closing(Link(f"127.0.0.1:{nats_fleet.server.port}")) as link:
        link.lose = b'"seq":'
        tasks = Tasks(nats_fleet, broker={"nats": f"nats://{link.address}"})
        task = tasks.start({"waits": True})
        wait_for(lambda: link.lost, "the confirmation")
        link.lose = None
        first = tasks.replica(drain="2m")
        wait_for(lambda: first.requests, "the task's start")
        tasks.orders.kill()
        tasks.orders.start()
        second = copy_to_another_replica(tasks, first)
        let_pass(1)
        tasks.go_on.set()
        assert (tasks.reply(task), second.requests) == ({"waits": True}, [])


def hand_over(tasks, successor):
    """Kills the sender, and goes on with another replica of it."""
    tasks.orders.kill()
    wait_for(lambda: successor.logs("took over the store of a stopped replica"), "the takeover", seconds=60)
    tasks.orders, tasks.caller = successor, A2aCaller(successor, f"stock-{tasks.fleet.tag}/v1")


def test_the_reply_to_a_granted_one_reaches_the_replica_that_took_over_its_sender(tasks):
    successor = tasks.fleet.sender(route={"delivery": "durable"})
    first = tasks.replica(drain="2m")
    task, later = (tasks.start(payload, contextId="one") for payload in [{"waits": True}, {"n": 1}])
    wait_for(lambda: first.requests, "the task's start", seconds=60)
    # A copy could only go to a replica that does not have the task.
    first.sidecar.process.terminate()
    second = tasks.replica()
    hand_over(tasks, successor)
    tasks.go_on.set()
    assert (tasks.reply(task), tasks.reply(later), payloads(second)) == ({"waits": True}, {"n": 1}, [{"n": 1}])


def test_a_claim_at_the_old_address_gets_no_grant_from_the_replica_that_took_over(nats_tasks):
    """Its row has the same number at both stores, but the old address is read only for the granted task."""
    tasks = nats_tasks
    successor = tasks.fleet.sender(route={"delivery": "durable"})
    first = tasks.replica(drain="2m")
    granted = tasks.start({"waits": True}, contextId="a")
    wait_for(lambda: first.requests, "the task's start")
    first.sidecar.process.terminate()
    wait_for(lambda: first.sidecar.logs("draining"), "the drain")
    unclaimed = tasks.start({"n": 1}, contextId="b")
    wait_for(lambda: [peer["states"] for peer in get(tasks.orders, "/backlog")] == [{"published": 2}], "the broker")
    hand_over(tasks, successor)
    wait_for(lambda: [peer["states"] for peer in get(tasks.orders, "/backlog")] == [{"published": 2}], "the copy")
    late = threading.Event()
    second = tasks.fleet.receiver(lambda request: late.wait(120) and request.json, actions={"work": {}})
    wait_for(lambda: second.requests, "the second task's start", seconds=60)
    # The copies of a task go to a third replica from now on.
    second.sidecar.reload(drain="2m")
    second.sidecar.process.terminate()
    tasks.replica()
    tasks.go_on.set()
    assert tasks.reply(granted) == {"waits": True}
    let_pass(6)
    late.set()
    assert (tasks.reply(unclaimed), len(second.requests)) == ({"n": 1}, 1)


def test_an_encrypted_reply_is_read_after_two_takeovers_and_a_restart(nats_fleet):
    route = {"delivery": "durable", "seal": "encrypt"}
    tasks = Tasks(nats_fleet, route)
    stock = tasks.replica()
    assert tasks.reply(tasks.start({"n": 0})) == {"n": 0}
    task = tasks.start({"waits": True})
    wait_for(lambda: len(stock.requests) == 2, "the task's start")
    for _ in range(2):
        successor = nats_fleet.sender(route=route)
        # So that the task's row has another number there.
        for _ in range(3):
            assert successor.send("agent://absent/v1", "work", {}).status == 202
        hand_over(tasks, successor)
    tasks.orders.kill()
    tasks.go_on.set()
    stock.sidecar.stop()
    tasks.orders.start()
    assert (tasks.reply(task), len(stock.requests)) == ({"waits": True}, 2)


def test_one_that_is_cancelled_before_its_claim_never_runs(nats_tasks):
    tasks = nats_tasks
    task, later = (tasks.start({"n": n}, contextId="one") for n in range(2))
    wait_for(lambda: any(peer["states"].get("published") for peer in get(tasks.orders, "/backlog")), "the broker")
    cancelled = tasks.caller.ask("CancelTask", id=task["id"])
    assert (state(cancelled), cancelled["metadata"]["fate"]) == ("CANCELED", "unknown")
    stock = tasks.replica()
    assert (tasks.reply(later), payloads(stock)) == ({"n": 1}, [{"n": 1}])


def test_one_that_is_cancelled_before_its_confirmation_never_runs(nats_fleet):
    with contextlib.closing(Link(f"127.0.0.1:{nats_fleet.server.port}")) as link:
        link.lose = b'"seq":'
        tasks = Tasks(nats_fleet, broker={"nats": f"nats://{link.address}"})
        task = tasks.start({"n": 0})
        wait_for(lambda: link.lost, "the confirmation")
        tasks.caller.ask("CancelTask", id=task["id"])
        link.lose = None
        stock = tasks.replica()
        assert state(tasks.caller.end_of(task)) == "CANCELED"
        assert (tasks.reply(tasks.start({"n": 1})), payloads(stock)) == ({"n": 1}, [{"n": 1}])


def test_one_that_is_cancelled_after_its_grant_no_longer_holds_its_session(nats_tasks):
    tasks, stock = nats_tasks, nats_tasks.replica()
    task = tasks.start({"waits": True}, contextId="one")
    wait_for(lambda: stock.requests, "the task's start")
    stock.sidecar.kill()
    tasks.start({"n": 1}, contextId="one")
    assert state(tasks.caller.ask("CancelTask", id=task["id"])) == "WORKING"
    wait_for(lambda: [peer["states"] for peer in get(tasks.orders, "/backlog")] == [{"published": 2}], "the next")


def test_one_whose_agent_goes_down_before_its_start_runs_at_another_replica(nats_tasks):
    first = nats_tasks.replica(delivery={"failover": "2s"})
    first.stop()
    task = nats_tasks.start({"n": 1})
    wait_for(lambda: first.sidecar.logs("the agent is down"), "the attempt")
    second = nats_tasks.replica()
    assert nats_tasks.reply(task) == {"n": 1} and marks(second) == [False]


def test_one_that_ends_while_the_broker_is_down_is_answered_by_its_own_replica(mesh, tmp_path):
    (tmp_path / "server").mkdir()
    with contextlib.closing(Nats(tmp_path / "server")) as server:
        server.start()
        tasks = Tasks(Fleet(mesh, server))
        first, task = tasks.replica(), tasks.start({"waits": True})
        wait_for(lambda: first.requests, "the task's start")
        server.kill()
        wait_for(lambda: first.sidecar.logs("cannot consume"), "the subscription's end")
        # From now on, only another replica can get the message again.
        first.sidecar.process.terminate()
        tasks.go_on.set()
        wait_for(lambda: first.sidecar.logs("a consumed message waits"), "the reply to fail")
        server.start()
        tasks.replica()
        assert tasks.reply(task) == {"waits": True}


def test_one_ends_after_its_route_has_left_the_broker(nats_tasks):
    task = nats_tasks.start({"n": 1})
    wait_for(lambda: [peer["states"] for peer in get(nats_tasks.orders, "/backlog")] == [{"published": 1}])
    nats_tasks.orders.reload(outbound={})
    nats_tasks.orders.stop()
    nats_tasks.orders.start()
    nats_tasks.replica()
    assert nats_tasks.reply(task) == {"n": 1}


def test_one_runs_at_a_replica_that_lists_several_brokers(nats_tasks, running):
    fleet, agent = nats_tasks.fleet, nats_tasks.fleet.mesh.agent(lambda request: request.json)
    brokers = {"bus": fleet.server.config, "other": running("kafka").config}
    fleet.mesh.sidecar(f"stock-{fleet.tag}", agent, brokers=brokers, actions={"work": {}})
    assert nats_tasks.reply(nats_tasks.start({"n": 1})) == {"n": 1}


def test_a_copy_does_not_run_at_another_replica(nats_tasks):
    tasks, server, queue = nats_tasks, nats_tasks.fleet.server, nats_tasks.fleet.queue
    task = tasks.start({"n": 1})
    tasks.published(1)
    copy = server.first_stored(queue)
    first = tasks.replica()
    assert tasks.reply(task) == {"n": 1}
    first.sidecar.stop()

    second = tasks.replica()
    server.post(queue, copy)
    wait_for(lambda: second.sidecar.metric("broker_messages_total", event="consumed") and not server.stored(queue))
    assert (len(first.requests), second.requests) == (1, [])


def test_those_of_a_sender_that_is_away_run_in_order_once_it_is_back(tasks):
    started = [tasks.start({"n": n}, contextId="one") for n in range(4)]
    tasks.published(1)
    tasks.orders.kill()
    stock = tasks.replica(delivery={"failover": "3s"})
    wait_for(lambda: stock.sidecar.logs("a claim is unanswered; its task goes back"), "a claim's end", seconds=60)
    assert not stock.requests
    tasks.orders.start()
    assert [tasks.reply(task)["n"] for task in started] == [0, 1, 2, 3]
    assert [payload["n"] for payload in payloads(stock)] == [0, 1, 2, 3]


def test_returned_ones_keep_their_order_at_a_sender_with_several_workers(nats_fleet):
    tasks = Tasks(nats_fleet, workers=2)
    started = [tasks.start({"context": c, "n": n}, contextId=f"c{c}") for c in range(8) for n in range(2)]
    # The first of each context.
    tasks.published(8)
    tasks.orders.kill()
    stock = tasks.replica(delivery={"failover": "3s"})
    wait_for(lambda: stock.sidecar.logs("a claim is unanswered; its task goes back"), "a claim's end", seconds=60)
    tasks.orders.start()
    assert all(map(tasks.reply, started))
    assert all([ran["n"] for ran in payloads(stock) if ran["context"] == c] == [0, 1] for c in range(8))


def test_one_that_comes_back_is_not_overtaken_by_a_message_of_its_session(nats_tasks):
    tasks = nats_tasks
    task = tasks.start({"n": 0}, contextId="one")
    tasks.published(1)
    assert tasks.orders.send(tasks.fleet.stock, "work", {"n": 1}, session_id="one", message_id="next").status == 202
    tasks.orders.kill()
    stock = tasks.replica(delivery={"failover": "3s"})
    wait_for(lambda: stock.sidecar.logs("a claim is unanswered; its task goes back"), "a claim's end", seconds=60)
    tasks.orders.start()
    wait_for(lambda: status(tasks.orders, "/api/v1/messages/next")["state"] == "completed", "the message's reply")
    assert (tasks.reply(task), payloads(stock)) == ({"n": 0}, [{"n": 0}, {"n": 1}])


def test_without_a_persistent_store_a_message_behind_one_is_told_why_it_waits(nats_fleet):
    tasks = Tasks(nats_fleet, state_volatile=True)
    tasks.start({"n": 0}, contextId="one")
    response = tasks.orders.send(nats_fleet.stock, "work", {"n": 1}, session_id="one")
    assert response.status != 202 and b"an earlier message of its session has not finished" in response.body


def test_one_that_waits_at_a_replica_that_drains_runs_at_another(nats_tasks):
    tasks = nats_tasks
    first = tasks.replica(delivery={"concurrency": 1})
    running = tasks.start({"waits": True}, contextId="a")
    wait_for(lambda: first.requests, "the first task's start")
    waiting = tasks.start({"n": 1}, contextId="b")
    wait_for(lambda: first.sidecar.metric("inbox_backlog") == 2, "the grant of the second")
    first.sidecar.process.terminate()
    second = tasks.replica()
    assert tasks.reply(waiting) == {"n": 1} and payloads(second) == [{"n": 1}]
    tasks.go_on.set()
    assert tasks.reply(running) == {"waits": True}


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize("seal", [{}, {"seal": "encrypt"}], ids=["default", "encrypt"])
def test_a_skill_and_a_workflow_run_however_they_are_sealed(nats_fleet, is_trusted, seal):
    fleet, broker = nats_fleet, {"trusted": is_trusted}
    flow = {"allow": ["*"], "steps": {"one": {"call": fleet.stock, "action": "work"}}, "output": "steps.one"}
    fleet.receiver(lambda request: {"n": 1}, broker=broker, actions={"work": {}}, workflows={"flow": flow})
    orders = fleet.sender(route={"delivery": "durable"} | seal, broker=broker)
    caller = A2aCaller(orders, f"stock-{fleet.tag}/v1")
    for skill in ["work", "flow"]:
        assert [part["data"] for part in result(caller.send({}, skill))] == [{"n": 1}]
    # A claim and an outcome for each.
    assert orders.metric("broker_messages_total", event="consumed") == 4

"""A2A tasks beside the durable messages that carry them, and the memory of many that are open."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from durable import SECONDS, completed
from figures import Figure, at_most, print_figures, print_targets, take_turns
from load import BODY, CONNECTIONS, PAYLOAD, Load, start_agent
from rig import Failed, Rig, wait_for
from sidecars import Sidecar, SidecarPair, request

TASK, MESSAGE = "a task", "a durable message"
OPEN_TASKS = 10_000
# Not safe to repeat, which is the costlier kind.
ACTIONS: dict[str, object] = {"reserve": {}}
ID = "MESSAGE_ID"


def send_message(message_id: str) -> str:
    message = {"messageId": message_id, "role": "ROLE_USER", "parts": [{"data": PAYLOAD}]}
    params = {"message": message, "configuration": {"returnImmediately": True}}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params})


def cost(load: Load, pair: SidecarPair) -> tuple[float, float]:
    """The pair's CPU for each one that is completed, and the time, until the sender has stored the last reply."""
    before, cpu, start = completed(pair.sender), pair.cpu_seconds(), time.monotonic()
    load.run(SECONDS)
    wait_for(lambda: pair.sender.metric("outbox_backlog") == 0, "the outbox to empty", pause=0.02)
    cpu, elapsed = pair.cpu_seconds() - cpu, time.monotonic() - start
    if not (finished := completed(pair.sender) - before):
        raise Failed("nothing was completed")
    return cpu * 1e6 / finished, elapsed * 1e6 / finished


def compare(rig: Rig) -> list[list[str]]:
    agent = start_agent(rig)
    tasks, messages = (SidecarPair(rig, agent, name, actions=ACTIONS) for name in ["tasks", "messages"])
    tasks.prefix = "/a2a/tasks/v1"
    loads = {
        TASK: (Load(rig, tasks, send_message(ID), path="", numbered=ID), tasks),
        MESSAGE: (Load(rig, messages, BODY, header="envelope-requires-ack: true"), messages),
    }
    for load, pair in loads.values():
        cost(load, pair)
    samples = take_turns(7, loads, lambda contender: cost(*contender))
    for load, _ in loads.values():
        load.finish()
    cpu = Figure.of("CPU", "µs", samples, lambda sample: sample[0])
    elapsed = Figure.of("time", "µs", samples, lambda sample: sample[1])
    print_figures("64 senders of 1 KiB", cpu, elapsed)
    return [figure.ratio(TASK, MESSAGE, at_most(1.3)) for figure in [cpu, elapsed]]


def open_tasks(rig: Rig) -> list[list[str]]:
    """Their agent has answered 202, and owes every reply."""
    receiver = Sidecar(rig, "owing", app={"url": start_agent(rig, '{"status":"accepted"}')}, actions=ACTIONS)
    sender = Sidecar(rig, "owed")
    sidecars = {"caller's sidecar": sender.process, "agent's sidecar": receiver.process}

    def start(number: int) -> None:
        request(sender.outbound, "POST", "/a2a/owing/v1", send_message(str(number)))

    start(0)
    wait_for(lambda: sender.metric("messages_total", 'outcome="accepted"'), "the first promise")
    before = Figure("with one open task", "MiB", {name: [each.memory_mib()] for name, each in sidecars.items()})
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(start, range(1, OPEN_TASKS)))
    wait_for(lambda: sender.metric("messages_total", 'outcome="accepted"') == OPEN_TASKS, "the promises", pause=0.1)
    _, listed = request(sender.outbound, "GET", "/a2a/owing/v1/tasks?status=TASK_STATE_WORKING&pageSize=1")
    if (working := json.loads(listed)["totalSize"]) != OPEN_TASKS:
        raise Failed(f"{working} of {OPEN_TASKS} tasks are working")
    peaks = {name: [each.peak_memory_mib()] for name, each in sidecars.items()}
    peak = Figure(f"peak with {OPEN_TASKS:,} open tasks", "MiB", peaks)
    print_figures("memory", before, peak)
    return [peak.limit(name, at_most(64)) for name in sidecars]


def measure(rig: Rig) -> None:
    print_targets(*compare(rig), *open_tasks(rig))

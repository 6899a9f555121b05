"""Judges the history of a run against the guarantees of durable messages and tasks."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass
class Run:
    """A message at an agent."""

    id: str
    is_marked: bool


@dataclass
class Task:
    """A task at the end of a run."""

    is_repeatable: bool
    # Each task's id that its `messageId` was answered with.
    ids: set
    # `COMPLETED`, `FAILED` and so on, or None if it was not found.
    state: str | None = None
    result: object = None
    is_fate_unknown: bool = False


@dataclass
class History:
    # The ids that got a 202, in the order of sending, by session; under None are those without one.
    acknowledged: dict
    # In the order in which the agents got them.
    runs: list
    # The payload of each reply, by id.
    replies: dict
    dead: set
    poison: set
    # The acknowledged tasks, by `messageId`.
    tasks: dict = field(default_factory=dict)


def violations(history, has_failover=False):
    """Each as (guarantee, id). A replica that was given up may still run its copy, marked, after later messages."""
    return [*endings(history), *repeats(history), *disorder(history, has_failover), *task_endings(history)]


def endings(history):
    ran = {run.id for run in history.runs}
    for id in (id for ids in history.acknowledged.values() for id in ids):
        if id not in history.replies and id not in history.dead:
            yield "lost", id
        elif id in history.dead and id not in history.poison:
            yield "given up", id
        elif id in history.replies and (history.replies[id] != id or id not in ran):
            yield "false reply", id


def task_endings(history):
    runs = Counter(run.id for run in history.runs)
    for id, task in history.tasks.items():
        if len(task.ids) > 1:
            yield "second task", id
        if runs[id] > 1 and not task.is_repeatable:
            yield "ran twice", id
        if task.state == "COMPLETED":
            if task.result != id or not runs[id]:
                yield "false reply", id
        elif task.state != "FAILED":
            yield "lost", id
        elif task.is_repeatable or not task.is_fate_unknown:
            yield "given up", id


def repeats(history):
    seen = set()
    for run in history.runs:
        if run.id in seen and not run.is_marked:
            yield "unmarked", run.id
        seen.add(run.id)


def disorder(history, has_failover):
    sessions = {session: ids for session, ids in history.acknowledged.items() if session}
    places = {id: (session, place) for session, ids in sessions.items() for place, id in enumerate(ids)}
    furthest = defaultdict(lambda: -1)
    for run in (run for run in history.runs if run.id in places):
        session, place = places[run.id]
        is_late = place < furthest[session] and not (has_failover and run.is_marked)
        if is_late or place > furthest[session] + 1:
            yield "out of order", run.id
        furthest[session] = max(furthest[session], place)

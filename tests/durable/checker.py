"""Judges the history of a run against the guarantees of durable messages."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Run:
    """A message at an agent."""

    id: str
    is_marked: bool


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


def violations(history, has_failover=False):
    """Each as (guarantee, id). A replica that was given up may still run its copy, marked, after later messages."""
    return [*endings(history), *repeats(history), *disorder(history, has_failover)]


def endings(history):
    ran = {run.id for run in history.runs}
    for id in (id for ids in history.acknowledged.values() for id in ids):
        if id not in history.replies and id not in history.dead:
            yield "lost", id
        elif id in history.dead and id not in history.poison:
            yield "given up", id
        elif id in history.replies and (history.replies[id] != id or id not in ran):
            yield "false reply", id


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

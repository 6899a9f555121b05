"""Seeded faults on real processes, judged by the checker. FAULT_SEED and FAULT_ROUNDS give other and longer runs."""

import dataclasses
import os
from collections import Counter
from datetime import UTC, datetime

import pytest
from durable.checker import History, Run, Task, violations
from durable.disk import small_disk
from durable.support import post, status
from durable.world import World, set_clock
from harness import wait_for

SEED, ROUNDS = int(os.environ.get("FAULT_SEED", 1)), int(os.environ.get("FAULT_ROUNDS", 2))
KILLS = [World.kill_sender, World.kill_receiver, World.kill_agent]


def endure(world, faults, has_failover=False):
    for fault in world.random.sample(faults * ROUNDS, len(faults) * ROUNDS):
        world.go_on()
        fault(world)
    history = world.history()
    tasks = Counter((task.is_repeatable, task.state) for task in history.tasks.values())
    print(f"{len(history.replies)} replies, {len(history.runs)} runs, tasks: {tasks}")
    assert tasks[False, "COMPLETED"] and tasks[True, "COMPLETED"]
    assert violations(history, has_failover) == []
    assert history.dead == history.poison
    return history


def test_any_process_is_killed(mesh):
    with World(mesh, SEED) as world:
        endure(world, [*KILLS, *KILLS, World.restart_receiver])


def test_lost_acknowledgements_run_nothing_twice(mesh):
    with World(mesh, SEED) as world:
        history = endure(world, [World.lose_acknowledgements, World.lose_acknowledgements, World.kill_sender])
    ids = [run.id for run in history.runs if run.id not in history.poison]
    assert len(ids) == len(set(ids))


def test_receivers_are_wiped_and_cut_off(mesh):
    faults = [World.wipe_receiver, World.cut_off_receiver, World.lose_acknowledgements, *KILLS]
    with World(mesh, SEED, failover="1s") as world:
        endure(world, faults, has_failover=True)


@pytest.mark.servers
def test_the_disk_fills(mesh):
    with small_disk(mesh.folder / "disk") as disk, World(mesh, SEED, disk=disk) as world:
        endure(world, [World.fill_disk, World.kill_receiver])


@pytest.mark.servers
def test_clocks_jump_by_two_days(mesh):
    with World(mesh, SEED, has_clocks=True) as world:
        endure(world, [World.move_clocks, World.move_clocks, World.kill_sender, World.kill_receiver])
        for hours in (-48, 48):
            set_clock(world.clocks[3], f"{hours:+}h")
            created = status(world.sender, post(world.sender, to="agent://nobody"))["created"]
            assert round((datetime.fromisoformat(created) - datetime.now(UTC)).total_seconds() / 3600) == hours


def broken(history, has_failover=False):
    return {guarantee for guarantee, _ in violations(history, has_failover)}


def test_the_checker_finds_a_senders_store_that_was_wiped(mesh):
    with World(mesh, SEED) as world:
        wait_for(lambda: world.acknowledged["a"], "a 202")
        world.wipe(world.sender)
        assert "lost" in broken(world.history())


def test_the_checker_finds_messages_that_were_sent_without_their_session(mesh):
    world = World(mesh, SEED)
    world.names_sessions = False
    for agent in world.agents:
        agent.kill()
    with world:
        wait_for(lambda: all(len(ids) > 5 for ids in world.acknowledged.values()), "a backlog")
        for port in world.agent_ports:
            world.start_agent(port)
        history = world.history()
    assert broken(history) == {"out of order"}
    unmarked = [Run(run.id, False) for run in history.runs]
    assert "unmarked" in broken(dataclasses.replace(history, runs=unmarked))


def runs(text):
    """A capital is a marked run."""
    return [Run(letter.lower(), letter.isupper()) for letter in text]


@pytest.mark.parametrize(
    "change, has_failover, found",
    [
        ({}, False, None),
        ({"replies": {"a": "a"}}, False, "lost"),
        ({"dead": set()}, False, "lost"),
        ({"poison": set()}, False, "given up"),
        ({"replies": {"a": "a", "c": "a"}}, False, "false reply"),
        ({"runs": runs("ab")}, False, "false reply"),
        ({"runs": runs("aabc")}, True, "unmarked"),
        ({"runs": runs("Aabc")}, True, "unmarked"),
        ({"runs": runs("aCB")}, True, "out of order"),
        ({"runs": runs("abcA")}, False, "out of order"),
        ({"runs": runs("abcA")}, True, None),
    ],
)
def test_the_checker_finds_each_broken_guarantee(change, has_failover, found):
    history = History({"s": ["a", "b", "c"]}, runs("abBc"), {"a": "a", "c": "c"}, dead={"b"}, poison={"b"})
    assert broken(dataclasses.replace(history, **change), has_failover) == ({found} if found else set())


@pytest.mark.parametrize(
    "change, ran, found",
    [
        ({}, "a", None),
        ({}, "aA", "ran twice"),
        ({"is_repeatable": True}, "aA", None),
        ({}, "", "false reply"),
        ({"result": "b"}, "a", "false reply"),
        ({"ids": {1, 2}}, "a", "second task"),
        ({"state": None}, "a", "lost"),
        ({"state": "WORKING"}, "a", "lost"),
        ({"state": "FAILED"}, "a", "given up"),
        ({"state": "FAILED", "is_fate_unknown": True}, "a", None),
        ({"state": "FAILED", "is_fate_unknown": True, "is_repeatable": True}, "a", "given up"),
    ],
)
def test_the_checker_finds_each_broken_guarantee_of_a_task(change, ran, found):
    task = dataclasses.replace(Task(False, {1}, "COMPLETED", "a"), **change)
    assert broken(History({}, runs(ran), {}, set(), set(), {"a": task})) == ({found} if found else set())

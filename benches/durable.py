"""Durable messages from end to end, beside our own direct calls and Redis streams."""

import time

from figures import Figure, at_least, print_figures, print_targets, take_turns
from load import CONNECTIONS, Load, start_agent
from redis_streams import RedisStream
from rig import Failed, Rig, wait_for
from sidecars import Sidecar, SidecarPair

DURABLE, DIRECT, REDIS = "durable messages", "direct calls", "Redis streams"
SECONDS = 1


def completed(sender: Sidecar) -> float:
    return sender.metric("messages_total", 'outcome="completed"')


def durable_rate(load: Load, sender: Sidecar) -> float:
    """The clock runs until the sender has stored the last reply, so a growing backlog gains nothing."""
    before, start = completed(sender), time.monotonic()
    sent = load.run(SECONDS).calls
    wait_for(lambda: sender.metric("outbox_backlog") == 0, "the outbox to empty", pause=0.02)
    elapsed = time.monotonic() - start
    finished = completed(sender) - before
    # Up to one call on each connection may fall into the next slice.
    if finished < sent - CONNECTIONS:
        raise Failed(f"only {finished:.0f} of {sent} messages were completed")
    return finished / elapsed


def measure(rig: Rig) -> None:
    agent, stream = start_agent(rig), RedisStream(rig)
    pair = SidecarPair(rig, agent, "durable")
    direct, durable = Load(rig, SidecarPair(rig, agent)), Load(rig, pair, header="envelope-requires-ack: true")
    durable_rate(durable, pair.sender)
    contenders = {
        DURABLE: lambda: durable_rate(durable, pair.sender),
        DIRECT: lambda: direct.run(SECONDS).rate,
        REDIS: lambda: stream.rate(20_000),
    }
    rate = Figure("rate", "/s", take_turns(7, contenders, lambda run: run()))
    direct.finish()
    durable.finish()
    print_figures("64 senders of 1 KiB", rate)
    print_targets(rate.ratio(DURABLE, DIRECT, at_least(0.25)), rate.ratio(DURABLE, REDIS))

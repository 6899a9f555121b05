"""An agent under five times the load that it can serve, with a fixed and with an adaptive concurrency limit.

As a program, this file is that agent.
"""

import asyncio
import contextlib
import heapq
import random
import re
import statistics
import sys
import time
from dataclasses import dataclass

from figures import Figure, at_least, at_most, print_figures, print_targets
from rig import LOAD_CPU, Failed, Pair, Rig, free_port
from sidecars import SidecarPair

WORKERS, CALL_SECONDS = 8, 0.1
CAPACITY = WORKERS / CALL_SECONDS
OVERLOAD, HIGH_SHARE, DEADLINE_SECONDS = 5, 0.05, 2
WARM_UP_SECONDS, SECONDS = 8, 12
FIXED, ADAPTIVE, CALM = "the default limit", "adaptive", "no overload"
HEAD_END = b"\r\n\r\n"

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Call:
    start: float
    seconds: float
    is_high: bool
    is_useful: bool


async def serve(port: int) -> None:
    """Calls take 50 to 150 ms of a worker, in their order. Like most servers, it finishes abandoned ones too."""
    free_at = [0.0] * WORKERS

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(HEAD_END):
                end = max(free_at[0], time.monotonic()) + CALL_SECONDS * random.uniform(0.5, 1.5)
                heapq.heapreplace(free_at, end)
                await asyncio.sleep(end - time.monotonic())
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0" + HEAD_END)

    await (await asyncio.start_server(answer, "127.0.0.1", port, backlog=4096)).serve_forever()


async def call(pair: Pair, idle: list[Connection], due: float, is_high: bool) -> Call:
    reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", pair.port)
    fields = f"envelope-timeout-ms: {DEADLINE_SECONDS * 1000}\r\nenvelope-priority: {'high' if is_high else 'normal'}"
    writer.write(f"POST {pair.prefix}/work HTTP/1.1\r\nhost: localhost\r\n{fields}".encode() + HEAD_END)
    head = await reader.readuntil(HEAD_END)
    await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
    idle.append((reader, writer))
    status, seconds = int(head.split()[1]), time.monotonic() - due
    if status not in (200, 502, 503, 504):
        raise Failed(f"a call failed for another reason than the load:\n{head.decode()}")
    return Call(due, seconds, is_high, status == 200 and seconds <= DEADLINE_SECONDS)


async def offer(pair: Pair, rate: float, high_share: float, warm_up: float, seconds: float) -> list[Call]:
    """Calls arrive at random, whatever becomes of earlier ones. Each is timed from when it was due."""
    idle: list[Connection] = []
    start = due = time.monotonic()
    tasks = []
    while (due := due + random.expovariate(rate)) < start + warm_up + seconds:
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(call(pair, idle, due, random.random() < high_share)))
    calls = await asyncio.gather(*tasks)
    for _, writer in idle:
        writer.close()
    return [call for call in calls if call.start >= start + warm_up]


def start_pair(rig: Rig, name: str, **inbound: object) -> Pair:
    port = free_port()
    rig.serve(LOAD_CPU, port, sys.executable, __file__, port)
    return SidecarPair(rig, port, name, inbound=inbound)


def high_ms(calls: list[Call], percentile: int) -> float:
    """A call that failed counts as one that took its whole deadline."""
    times = [call.seconds if call.is_useful else DEADLINE_SECONDS for call in calls if call.is_high]
    return statistics.quantiles(times, n=100)[percentile - 1] * 1000


def measure(rig: Rig) -> None:
    calm = asyncio.run(offer(start_pair(rig, "calm"), CAPACITY / 2, 1, 0, 4))
    pairs = {FIXED: start_pair(rig, "fixed"), ADAPTIVE: start_pair(rig, "adaptive", concurrency="adaptive")}
    runs = {
        name: asyncio.run(offer(pair, OVERLOAD * CAPACITY, HIGH_SHARE, WARM_UP_SECONDS, SECONDS))
        for name, pair in pairs.items()
    }
    rates = {name: sum(call.is_useful for call in calls) / SECONDS for name, calls in runs.items()}
    useful = Figure("useful throughput", "% of capacity", {name: [rates[name] / CAPACITY * 100] for name in runs})
    p50, p99 = (
        Figure(
            f"high priority, P{at}", "ms", {name: [high_ms(calls, at)] for name, calls in (runs | {CALM: calm}).items()}
        )
        for at in (50, 99)
    )
    print_figures(f"at {OVERLOAD}× the capacity", useful, p50, p99)
    print_targets(useful.limit(ADAPTIVE, at_least(90)), p99.ratio(ADAPTIVE, CALM, at_most(3)))


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))

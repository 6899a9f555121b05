"""Large bodies: throughput and CPU per byte beside the peers, and 1 GiB each way in constant memory."""

import contextlib
import time
from dataclasses import dataclass
from http.client import HTTPConnection

from figures import Figure, at_least, at_most, print_figures, print_targets, take_turns
from peers import ENVOY, PEERS, start_peers
from rig import Failed, Pair, Rig
from sidecars import OURS, SidecarPair
from stream_agent import BLOCK, start_stream_agent

MIB = len(BLOCK)
BULK_MIB = 64


@dataclass
class Transfer:
    mib_per_second: float
    cpu_us_per_mib: float


def transfer(pair: Pair, up_mib: int, down_mib: int, calls: int = 1) -> Transfer:
    scrap, cpu, start = bytearray(MIB), pair.cpu_seconds(), time.monotonic()
    with contextlib.closing(HTTPConnection("127.0.0.1", pair.port, timeout=60)) as connection:
        for _ in range(calls):
            length = str(up_mib * MIB)
            path = f"{pair.prefix}/bytes/{down_mib * MIB}"
            connection.request("POST", path, [BLOCK] * up_mib, {"content-length": length})
            response, received = connection.getresponse(), 0
            while size := response.readinto(scrap):
                received += size
            if (response.getheader("x-received"), received) != (length, down_mib * MIB):
                raise Failed(f"a body was cut short at {pair.url('/')}, with status {response.status}")
    mib = (up_mib + down_mib) * calls
    return Transfer(mib / (time.monotonic() - start), (pair.cpu_seconds() - cpu) * 1e6 / mib)


def measure(rig: Rig) -> None:
    agent = start_stream_agent(rig)
    pairs = {OURS: SidecarPair(rig, agent), **start_peers(rig, agent, streaming=True)}
    uploads = take_turns(7, pairs, lambda pair: transfer(pair, BULK_MIB, 0).mib_per_second)
    downloads = take_turns(7, pairs, lambda pair: transfer(pair, 0, BULK_MIB).mib_per_second)
    exchanges = take_turns(11, pairs, lambda pair: transfer(pair, 1, 1, calls=16).cpu_us_per_mib)
    up, down = Figure("upload", "MiB/s", uploads), Figure("download", "MiB/s", downloads)
    cpu = Figure("CPU per MiB of 1 MiB bodies", "µs", exchanges)
    print_figures("pair", up, down, cpu)

    fresh, peaks = SidecarPair(rig, agent, "fresh"), {}
    for name, mib in [("64 MiB", 64), ("1 GiB", 1024)]:
        transfer(fresh, mib, mib)
        peaks[name] = [max(sidecar.peak_memory_mib() for sidecar in fresh.proxies)]
    peak = Figure("peak memory", "MiB", peaks)
    print_figures("body, each way", peak)
    print_targets(
        up.ratio(OURS, ENVOY, at_least(1)),
        down.ratio(OURS, ENVOY, at_least(1)),
        cpu.ratio(OURS, cpu.lowest(PEERS), at_most(1)),
        peak.ratio("1 GiB", "64 MiB", at_most(1.1)),
    )

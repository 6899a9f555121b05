"""Machines as network namespaces on one bridge. Nothing here touches the network of the machine that runs the test."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

from harness import program

CLONE_NEWNET = 0x40000000
OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    assert result == 0, f"network namespaces need root: {os.strerror(ctypes.get_errno())}"


class Machine:
    """It lasts for as long as its descriptor is open or a process runs in it."""

    def __init__(self, address=None):
        self.address = address
        with _returning():
            _check(_libc.unshare(CLONE_NEWNET))
            self.descriptor = os.open(OWN, os.O_RDONLY)
        self.run("ip", "link set lo up")

    @contextlib.contextmanager
    def inside(self):
        """Moves this thread here. Sockets, threads and processes that it makes stay here."""
        with _returning():
            _check(_libc.setns(self.descriptor, CLONE_NEWNET))
            yield

    def run(self, name, arguments, input=None):
        with self.inside():
            argv = [program(name), *arguments.split()]
            return subprocess.run(argv, input=input, text=True, check=True, stdout=subprocess.PIPE).stdout

    def is_caught_up(self):
        """Whether no TCP socket here has timed out on a segment that it must send again."""
        with self.inside():
            _, *sockets = Path("/proc/thread-self/net/tcp").read_text().splitlines()
        return all(int(line.split()[6], 16) == 0 for line in sockets)

    @contextlib.contextmanager
    def dropping(self, *conditions):
        """Drops the arriving packets that meet any of these nftables conditions, of which there must be some."""
        rules = "".join(f'iifname "eth0" {condition} counter drop\n' for condition in conditions)
        self.run(
            "nft", "-f -", f"table inet fault {{\nchain input {{\ntype filter hook input priority 0\n{rules}}}\n}}\n"
        )
        yield
        assert self.run("nft", "list ruleset").count("packets 0 ") < len(conditions)
        self.run("nft", "delete table inet fault")


@contextlib.contextmanager
def _returning():
    with open(OWN, "rb") as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), CLONE_NEWNET))


class Network:
    """Its machines are 192.0.2.1, 192.0.2.2 and so on, and have no route to anywhere else."""

    def __init__(self):
        self.switch, self.machines = Machine(), []
        self.switch.run("ip", "link add name switch up type bridge")

    def machine(self):
        number = len(self.machines) + 1
        machine = Machine(f"192.0.2.{number}")
        self.machines.append(machine)
        there = f"/proc/{os.getpid()}/fd/{machine.descriptor}"
        self.switch.run("ip", f"link add port{number} type veth peer name eth0 netns {there}")
        self.switch.run("ip", f"link set port{number} master switch up")
        machine.run("ip", f"address add {machine.address}/24 dev eth0")
        machine.run("ip", "link set eth0 up")
        return machine

    def close(self):
        for machine in [self.switch, *self.machines]:
            os.close(machine.descriptor)

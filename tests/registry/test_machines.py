"""A fleet on several machines, with the network between them failing."""

import contextlib
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import BINARY, ROOT, program, wait_for

from .network import Network
from .support import Load, Registry, named, who

pytestmark = pytest.mark.servers


@pytest.fixture
def network():
    with contextlib.closing(Network()) as network:
        yield network


class Fleet:
    """A registry, a caller and each instance of `stock`, all on machines of their own."""

    def __init__(self, mesh, network, **config):
        self.mesh, self.network = mesh, network
        self.hub, self.desk = network.machine(), network.machine()
        with self.hub.inside():
            self.registry = Registry(mesh, self.hub.address, **config).start()
            self.tokens = {name: {"token_file": str(self.registry.token(name))} for name in ["stock", "orders"]}
        with self.desk.inside():
            self.caller = self.registry.sidecar("orders", identity=self.tokens["orders"])

    def stock(self, name):
        machine = self.network.machine()
        with machine.inside():
            config = {"identity": self.tokens["stock"], "listen": {"inbound": "0.0.0.0:15002"}}
            return SimpleNamespace(
                machine=machine, sidecar=self.registry.sidecar("stock", named(self.mesh, name), **config)
            )

    def call(self):
        with self.desk.inside():
            return who(self.caller, "stock/v1")

    def wait_for_states(self, *states):
        def listed():
            instances = self.registry.status().get("agent://stock/v1", {}).get("instances", {})
            return instances == {f"https://{stock.machine.address}:15002": state for stock, state in states}

        with self.hub.inside():
            wait_for(listed, "the registry's list", seconds=90)


def test_the_docs_lead_from_nothing_to_two_machines_in_five_commands(mesh, network):
    page = (ROOT / "docs/guides/registry.md").read_text()
    section = page.split("\n## ")[1]
    first, second, third = (block.replace("\\\n", "") for block in re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    assert len((first + second + third).splitlines()) == 5
    program("curl")
    machines = {"a": network.machine(), "b": network.machine()}

    def shell(name, commands):
        (folder := mesh.folder / name).mkdir(exist_ok=True)
        env = {"PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}", "A2A_SIDECAR_HOME": str(folder / "home")}
        # It stands in for ssh, which runs its command in the other machine's folder.
        ssh = f'ssh() {{ [ "$1" = {machines["b"].address} ] && (mkdir -p ../b && cd ../b && sh -c "$2"); }}\n'
        with machines[name].inside():
            return mesh.spawn("bash", "-e", "-o", "pipefail", "-c", ssh + commands, env=env, cwd=folder)

    assert shell("a", first).wait(60) == 0
    files = shell("b", second)
    wait_for(lambda: '"ready"' in files.log.read_text())
    wait_for(lambda: (call := shell("a", third)).wait(60) == 0 and "Directory listing for /" in call.log.read_text())


def test_calls_go_on_through_partitions_from_the_registry(mesh, network):
    fleet = Fleet(mesh, network, lease="3s")
    one, two = fleet.stock("one"), fleet.stock("two")
    fleet.wait_for_states((one, "up"), (two, "up"))
    wait_for(lambda: fleet.call() == "one")
    with Load(fleet.call) as load:
        with fleet.hub.dropping(f"ip saddr {one.machine.address}"):
            fleet.wait_for_states((one, "lapsed"), (two, "up"))
            wait_for(lambda: {fleet.call() for _ in range(20)} == {"two"})
            fleet.hub.run("nft", f"add rule inet fault input ip saddr {two.machine.address} drop")
            fleet.wait_for_states((one, "lapsed"), (two, "lapsed"))
            wait_for(lambda: fleet.call() == "one", "the last resort to be used")
            load.more()
        fleet.wait_for_states((one, "up"), (two, "up"))
        load.more()
    assert set(load.counts) == {"one", "two"}


def test_a_caller_that_was_cut_off_catches_up(mesh, network):
    fleet = Fleet(mesh, network)
    old = fleet.stock("old")
    wait_for(lambda: fleet.call() == "old")
    with fleet.desk.dropping(f"ip saddr {fleet.hub.address}"):
        new = fleet.stock("new")
        fleet.wait_for_states((old, "up"), (new, "up"))
        assert {fleet.call() for _ in range(20)} == {"old"}
    wait_for(lambda: fleet.call() == "new", seconds=90)


def test_no_call_fails_through_loss_renewals_replacement_and_a_killed_registry(mesh, network):
    fleet = Fleet(mesh, network)
    old = fleet.stock("old")
    wait_for(lambda: fleet.call() == "old")
    mesh.cli("cert", "init", "next").check_returncode()
    # 3%, from the first packet on. By chance, a machine that gets few could lose none.
    loss = "numgen inc mod 33 == 0"
    with fleet.hub.dropping(loss), fleet.desk.dropping(loss), Load(fleet.call) as load:
        load.more(100)
        fleet.registry.kill()
        load.more(50)
        # A new bundle, so that its return has every sidecar renew its certificate.
        with (fleet.registry.ca / "ca.crt").open("ab") as bundle:
            bundle.write((mesh.folder / "next/ca.crt").read_bytes())
        with fleet.hub.inside():
            fleet.registry.start()
        wait_for(lambda: fleet.caller.logs("certificate loaded") and old.sidecar.logs("certificate loaded"), seconds=90)
        fleet.stock("new")
        wait_for(lambda: "new" in load.counts, seconds=90)
        assert old.sidecar.stop() == 0
        load.more(100)
    assert set(load.counts) == {"old", "new"}

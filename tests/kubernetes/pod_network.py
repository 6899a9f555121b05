"""Pods as network namespaces, in IPv4 and IPv6, with a real API server, registry, name server and nftables.

One more namespace is their router, and has the rules that kube-proxy would make. Of an injected pod, only what
concerns its network is run as it was stored: its init container, and its sidecar's group and `pod_network`.
"""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

from harness import BINARY, fetch, program, wait_for
from registry.network import Network
from registry.support import Registry

from .cluster import Cluster, resource
from .pods import named, pod, sidecar_of

ROUTER = {4: "192.0.2.1", 6: "2001:db8::1"}
SERVICE_RANGES = "198.51.100.0/24,2001:db8:5::/112"
PROGRAMS = Path(__file__).parent / "programs"


class PodNetwork:
    def __init__(self, mesh):
        self.mesh, self.network, self.namespace = mesh, Network(), "shop"
        self.router = self.network.machine()
        self.router.run("ip", f"address add {ROUTER[6]}/64 dev eth0 nodad")
        chains = "chain services { type nat hook prerouting priority -100; }"
        chains += "\nchain back { type nat hook postrouting priority 100; ct status dnat masquerade; }"
        self.router.run("nft", "-f -", f"table inet proxy {{\n{chains}\n}}\n")
        self.names = mesh.folder / "names"
        self.names.mkdir()
        with self.router.inside():
            for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"]:
                Path("/proc/sys/net", setting).write_text("1")
            # Or most refusals would come only after a second, with the next SYN.
            for setting in ["ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit"]:
                Path("/proc/sys/net", setting).write_text("0")
            options = ["--no-daemon", "--conf-file=/dev/null", "--no-hosts", "--no-resolv", "--local=/#/"]
            mesh.spawn(program("dnsmasq"), *options, f"--hostsdir={self.names}", port=53)
            self.cluster = Cluster(mesh, flags=[f"--service-cluster-ip-range={SERVICE_RANGES}"])
            self.create(resource("Namespace", self.namespace))
            self.create(resource("ServiceAccount", "default"))
            token = mesh.folder / "admin.token"
            token.write_text((mesh.folder / "tokens.csv").read_text().split(",")[0])
            api = {"api": f"https://127.0.0.1:{self.cluster.port}", "ca": str(self.cluster.ca), "watch": True}
            self.registry = Registry(mesh, "[::]", kubernetes=api | {"token_file": str(token)}).start()

    def close(self):
        self.network.close()

    def kubectl(self, *arguments, input=None):
        with self.router.inside():
            return self.cluster.kubectl(self.namespace, *arguments, input=input)

    def create(self, item):
        return json.loads(self.kubectl("create", "--filename=-", "--output=json", "--validate=false", input=item))

    def add_name(self, name, *addresses):
        draft = self.mesh.folder / "names.new"
        draft.write_text("".join(f"{address} {name}\n" for address in addresses))
        draft.replace(self.names / name)

    def service(self, name, backend, ports, **spec):
        """`ports` maps the Service's ports to those of the pod `backend`. Gives its addresses."""
        listed = [{"name": f"p{port}", "port": port, "targetPort": target} for port, target in ports.items()]
        spec = {"selector": {"app": backend.name}, "ports": listed, "ipFamilyPolicy": "RequireDualStack", **spec}
        addresses = self.create(resource("Service", name, spec=spec))["spec"]["clusterIPs"]
        if addresses == ["None"]:
            addresses, ports = backend.addresses.values(), {}
        self.add_name(f"{name}.{self.namespace}.svc.cluster.local", *addresses)
        for port, target in ports.items():
            target = backend.ports.get(target, target)
            for address, to in zip(addresses, backend.hosts, strict=True):
                family = "ip6" if ":" in address else "ip"
                rule = f"{family} daddr {address} tcp dport {port} dnat {family} to {to}:{target}"
                self.router.run("nft", "-f -", f"add rule inet proxy services {rule}\n")
        return addresses

    @contextlib.contextmanager
    def no_ready_pod(self, address):
        """Meanwhile the router refuses connections to a Service's address by ICMP, as kube-proxy does."""
        family = "ip6" if ":" in address else "ip"
        chain = f"chain refuse {{ type filter hook prerouting priority -150; {family} daddr {address} reject; }}"
        self.router.run("nft", "-f -", f"table inet no_pod {{\n{chain}\n}}\n")
        try:
            yield
        finally:
            self.router.run("nft", "delete table inet no_pod")


class Pod:
    """It has an address in each of `families`. `ports` has its container's ports by name."""

    def __init__(self, network, name, ports=None, families=(4, 6)):
        self.network, self.mesh, self.name, self.ports = network, network.mesh, name, ports or {}
        self.machine = network.network.machine()
        both = {4: self.machine.address, 6: f"2001:db8::{len(network.network.machines)}"}
        self.addresses = {family: both[family] for family in families}
        self.hosts = [bracketed(address) for address in self.addresses.values()]
        if 4 not in families:
            self.machine.run("ip", "-4 address flush dev eth0")
        if 6 in families:
            self.machine.run("ip", f"address add {both[6]}/64 dev eth0 nodad")
        for family in families:
            self.machine.run("ip", f"route add default via {ROUTER[family]}")
        self.router = ROUTER[families[0]]
        resolver = self.mesh.folder / f"resolv.{len(network.network.machines)}.conf"
        search = f"{network.namespace}.svc.cluster.local svc.cluster.local cluster.local"
        resolver.write_text(f"search {search}\nnameserver {self.router}\noptions ndots:5\n")
        enter = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
        self.wrapper = [program("unshare"), "--mount", "sh", "-c", enter, resolver]

    def run(self, *argv, env=None):
        with self.machine.inside():
            argv, env = [*self.wrapper, *map(str, argv)], self.mesh.env | (env or {})
            done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def serve(self, port, *argv):
        """By default, a server on all addresses that answers with the pod's name and the call's sender."""
        with self.machine.inside():
            argv = argv or [sys.executable, PROGRAMS / "agent.py", port, self.name]
            return self.mesh.spawn(*argv, port=port)

    def fetch(self, address, target="/", **options):
        with self.machine.inside():
            return fetch(address, "GET", target, **options)

    def reaches(self, address, port):
        """Whether a connection is accepted. One that is neither accepted nor refused is an error."""
        with self.machine.inside(), contextlib.suppress(ConnectionRefusedError):
            socket.create_connection((address, port), timeout=30).close()
            return True
        return False

    def inject(self, **annotations):
        return self.store(**annotations).start()

    def store(self, labels=None, spec=None, **annotations):
        ports = [{"name": name, "containerPort": port} for name, port in self.ports.items()]
        annotations = {key.replace("_", "-"): value for key, value in annotations.items()}
        given = pod(self.name, {"app": self.name, **(labels or {})}, annotations, {"ports": ports}, **(spec or {}))
        given["metadata"] = {"generateName": f"{self.name}-", **given["metadata"], "name": None}
        self.stored = self.network.create(self.mesh.cli("inject", "-", input=json.dumps(given)).stdout)
        self.pod_name = self.stored["metadata"]["name"]
        addresses = [{"ip": address} for address in self.addresses.values()]
        self._report(podIP=addresses[0]["ip"], podIPs=addresses)
        return self

    def _report(self, **status):
        patch = json.dumps({"status": status})
        self.network.kubectl("patch", "pod", self.pod_name, "--subresource=status", "--type=merge", "-p", patch)

    def start(self, **config):
        """Runs its init container, if it has one, and its sidecar with `config`."""
        if self.stored["spec"]["initContainers"][0]["name"] == "a2a-sidecar-capture":
            self.run_init_container()
        self._start_sidecar(sidecar_of(self.stored), config)
        running = {"name": "a2a-sidecar", "started": True, "state": {"running": {}}}
        self._report(initContainerStatuses=[running])
        return self

    def run_init_container(self):
        container = named(self.stored["spec"]["initContainers"], "a2a-sidecar-capture")
        added = "".join(f",+{name.lower()}" for name in container["securityContext"]["capabilities"]["add"])
        only = [program("setpriv"), f"--bounding-set=-all{added}"]
        self.run(*only, BINARY, *container["args"], env={"PATH": f"{self.mesh.env['PATH']}:/usr/sbin"})

    def _start_sidecar(self, container, config):
        registry, group = self.network.registry, container["securityContext"].get("runAsGroup", 0)
        arguments = [it for it in container["args"] if it.startswith(("--agent=", "--app=", '--set={"pod_network"'))]
        arguments = [it.replace("$(POD_NAMESPACE)", self.network.namespace) for it in arguments]
        agent = next(it for it in arguments if it.startswith("--agent=")).removeprefix("--agent=agent://")
        listen = {"inbound": "[::]:15002", "metrics": "[::]:15090", "advertise": f"{self.hosts[0]}:15002"}
        with self.machine.inside():
            self.sidecar = registry.sidecar(
                agent,
                identity=self.mesh.identity(agent),
                discovery={"registry": f"https://{bracketed(self.router)}:{registry.address.rpartition(':')[2]}"},
                listen=listen,
                arguments=arguments,
                wrapper=[
                    *self.wrapper,
                    program("setpriv"),
                    f"--regid={group}",
                    "--clear-groups",
                    "--bounding-set=-all",
                ],
                **config,
            )
        wait_for(lambda: self.fetch("127.0.0.1:15090", "/readyz").status == 200, f"{self.name} to be ready")

    def agent_port(self):
        return self.fetch(self.sidecar.admin, "/status").json["agent_port"]


def bracketed(address):
    return f"[{address}]" if ":" in address else address

"""Capture and the closed port, in network namespaces. No client here has a proxy variable."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import BINARY, ROOT, Mesh, fetch, program, wait_for
from registry.support import tls

from .cluster import resource
from .pod_network import PROGRAMS, Pod, PodNetwork, bracketed

pytestmark = pytest.mark.servers

CLIENTS = {
    "node": ["node", ROOT / "tests/http/programs/client.mjs"],
    "aiohttp": [sys.executable, PROGRAMS / "aiohttp_client.py"],
    "java": ["java", "-XX:TieredStopAtLevel=1", ROOT / "tests/http/programs/MatrixClient.java"],
}
MESHED = "stock for agent://orders/v1"
RESOLVE = """
import socket, sys
for name in sys.argv[1:]:
    try:
        print(*sorted({found[4][0] for found in socket.getaddrinfo(name, 80)}))
    except socket.gaierror as error:
        print("unknown" if error.errno == socket.EAI_NONAME else error)
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("capture")) as mesh, contextlib.closing(PodNetwork(mesh)) as network:
        yield network


@pytest.fixture(scope="module")
def stock(network):
    """Its Service has the agent's port as 80, and one more that is exposed."""
    stock = Pod(network, "stock", {"http": 8080, "metrics": 9090, "debug": 9091})
    for port in stock.ports.values():
        stock.serve(port)
    stock.service = network.service("stock", stock, {80: "http", 9090: 9090})
    return stock.inject(capture="true", expose="metrics")


@pytest.fixture(scope="module")
def orders(network, stock):
    return Pod(network, "orders").inject(capture="true")


@pytest.fixture(scope="module")
def outsider(network):
    return Pod(network, "outsider")


def get(pod, *urls, client="node"):
    lines = pod.run(*CLIENTS[client], *(f"GET {url} 0" for url in urls)).splitlines()
    return [line.removeprefix("200||") for line in lines]


def resolve(pod, *names, **env):
    return pod.run(sys.executable, "-c", RESOLVE, *names, env=env).splitlines()


def answer_at(pod, address):
    with contextlib.suppress(ConnectionError):
        return pod.fetch(address).body.decode()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_call_to_an_agent_or_its_service_goes_through_the_mesh(network, stock, orders, client):
    hosts = ["stock.agent", "v1.stock.agent:8123", "stock", f"stock.{network.namespace}.svc.cluster.local"]
    hosts += map(bracketed, stock.service)
    answers = get(orders, *(f"http://{host}/" for host in [*hosts, "stock:9090"]), client=client)
    assert answers == [MESHED] * len(hosts) + ["stock for None"]


def test_a_pod_with_only_ipv6_is_captured_too(network):
    alone = Pod(network, "alone", {"http": 8080}, families=[6])
    alone.serve(8080)
    network.service("alone", alone, {80: 8080}, ipFamilyPolicy="SingleStack", ipFamilies=["IPv6"])
    alone.inject(capture="true")
    for client in ["node", "aiohttp"]:
        assert get(alone, "http://alone.agent/", "http://alone/", client=client) == ["alone for agent://alone/v1"] * 2


def test_only_the_sidecars_ports_and_the_exposed_are_open(stock, orders, outsider):
    # As when the kubelet runs it again.
    stock.run_init_container()
    for caller in [outsider, orders]:
        for address in stock.addresses.values():
            reached = [port for port in [8080, 9090, 9091, 15002, 15090] if caller.reaches(address, port)]
            assert reached == [9090, 15002, 15090]
    assert [outsider.reaches(address, 80) for address in stock.service] == [False, False]
    assert all(stock.reaches(address, 9091) for address in stock.addresses.values())
    assert wait_for(stock.agent_port) == {"state": "closed"}


def test_a_server_that_speaks_first_is_reached_without_the_sidecar(network, orders):
    """Its pod is injected with no annotation on its port, as in a labelled namespace."""
    database, data = Pod(network, "database", {"main": 3306}), network.mesh.folder / "mysql"
    data.mkdir()
    options = ["--no-defaults", "--user=root", "--skip-grant-tables", "--skip-name-resolve", "--innodb=OFF"]
    options += ["--default-storage-engine=MyISAM", f"--datadir={data}", f"--socket={data}/socket", "--bind-address=*"]
    database.serve(3306, program("mariadbd"), *options)
    addresses = network.service("database", database, {3306: 3306})
    database.inject(capture="true")

    def query(host):
        return orders.run(program("mariadb"), "--no-defaults", f"--host={host}", "-Ne", "SELECT 6 * 7")

    assert query("database") == "42\n"
    orders.sidecar.process.send_signal(signal.SIGSTOP)
    try:
        assert [query(host) for host in [*addresses, *database.addresses.values()]] == ["42\n"] * 4
        # Its heartbeat lapses, and queries go to the name server again.
        expected = [" ".join(addresses)]
        wait_for(lambda: resolve(orders, "database", RES_OPTIONS="timeout:1 attempts:1") == expected, "DNS")
    finally:
        orders.sidecar.process.send_signal(signal.SIGCONT)
    wait_for(lambda: resolve(orders, "stock.agent.") != ["unknown"], "the sidecar's DNS")


def test_an_exposed_port_that_was_only_guessed_to_be_the_agents_is_left_alone(network, orders):
    guessed, given = Pod(network, "guessed", {"own": 7777}), Pod(network, "given", {"http": 8080})
    for pod, port, annotations in [(guessed, 7777, {}), (given, 8080, {"app_port": "http"})]:
        pod.serve(port)
        pod.service = network.service(pod.name, pod, {80: port})[0]
        pod.inject(capture="true", expose=str(port), **annotations)
    wait_for(lambda: answer_at(orders, given.service) == "given for agent://orders/v1", "the Service")
    assert answer_at(orders, guessed.service) == "guessed for None"


@pytest.mark.parametrize("options", ["", "use-vc"], ids=["udp", "tcp"])
def test_other_names_resolve_as_before(network, stock, orders, outsider, options):
    network.add_name(f"first.agent.{network.namespace}.svc.cluster.local", "203.0.113.1")
    network.add_name("stock.agent.svc.cluster.local", "203.0.113.2")
    network.add_name("outside.example", "203.0.113.3")
    wait_for(lambda: resolve(outsider, "outside.example") == ["203.0.113.3"], "the name server")
    names = ["stock", "first.agent", "stock.agent.svc.cluster.local", "outside.example", "absent", "a.b.c.agent"]
    expected = [" ".join(stock.service), "203.0.113.1", "203.0.113.2", "203.0.113.3", "unknown", "unknown"]
    assert resolve(orders, *names, RES_OPTIONS=options) == resolve(outsider, *names) == expected
    # The namespace `agent` has a Service of that name, and does not get the agent's calls.
    mesh = "127.15.0.1 fda2:a51d:eca2::1"
    assert resolve(orders, "stock.agent", "Stock.Agent.", RES_OPTIONS=options) == [mesh] * 2


def test_lookups_succeed_when_the_agent_and_the_sidecar_use_the_same_source_ports(network, stock):
    busy = Pod(network, "busy", families=[4]).inject(capture="true")
    with busy.machine.inside():
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40019")
    answers = resolve(busy, *["stock", "stock.agent"] * 100, RES_OPTIONS="attempts:1")
    assert answers == [" ".join(stock.service), "127.15.0.1"] * 100


def test_a_workload_joins_the_mesh_and_leaves_it_under_load_with_no_failed_call(network, orders):
    old, new = Pod(network, "late"), Pod(network, "late", {"http": 8080})
    old.serve(8080, sys.executable, PROGRAMS / "agent.py", 8080, "old")
    new.serve(8080, sys.executable, PROGRAMS / "agent.py", 8080, "new")
    address = network.service("late", old, {80: 8080})[0]
    answers, done = [], threading.Event()

    def load():
        while not done.wait(0.02):
            try:
                answers.append(orders.fetch(address).body.decode())
            except (OSError, http.client.HTTPException) as error:
                answers.append(repr(error))

    def expect(answer):
        before = len(answers)
        wait_for(lambda: answers[before:][-5:] == [answer] * 5, answer)

    caller = threading.Thread(target=load)
    caller.start()
    try:
        new.store(capture="true")
        wait_for(lambda: address in orders.machine.run("nft", "list ruleset"), "the Service to be captured")
        expect("old for None")
        new.start()
        expect("new for agent://orders/v1")
        new.sidecar.stop()
        expect("old for None")
        network.kubectl("delete", "pod", new.pod_name)
        expect("old for None")
    finally:
        done.set()
        caller.join()
    assert set(answers) == {"old for None", "new for agent://orders/v1"}


def half_meshed_service(network, name, **timeouts):
    """Its own rule leads to the pod `old`. Gives the meshed pod, its agent, a caller, and the Service's address."""
    old, new = Pod(network, name), Pod(network, name, {"http": 8080})
    old.serve(8080, sys.executable, PROGRAMS / "agent.py", 8080, "old")
    agent = new.serve(8080, sys.executable, PROGRAMS / "agent.py", 8080, "new")
    address = network.service(name, old, {80: 8080})[0]
    new.inject(capture="true")
    # A call that waited for a meshed pod would outlast the test.
    config = {"outbound": {"default": {"timeouts": {"wait": "10m", **timeouts}}}, "telemetry": {"log_level": "debug"}}
    caller = Pod(network, "patient").store(capture="true").start(**config)
    wait_for(lambda: answer_at(caller, address) == "new for agent://patient/v1", "the meshed pod")
    return new, agent, caller, address


def post_as_it_stops(pod, caller, address, path="/"):
    """The response to a call whose body is sent only after the sidecar of `pod` has stopped."""
    with caller.machine.inside(), socket.create_connection((address, 80), timeout=60) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: {pod.name}\r\nContent-Length: 4\r\nExpect: 100-continue\r\n\r\n"
        connection.sendall(head.encode())
        # The sidecar has chosen the mesh by now.
        assert connection.recv(999).startswith(b"HTTP/1.1 100")
        pod.sidecar.stop()
        connection.sendall(b"late")
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response


def test_a_call_goes_to_the_service_if_its_last_meshed_pod_stops_during_the_upload(network):
    new, _, caller, address = half_meshed_service(network, "leaving")
    assert post_as_it_stops(new, caller, address).read() == b"old for None: late"


def test_such_a_call_keeps_its_reply_timeout(network):
    new, _, caller, address = half_meshed_service(network, "silent", reply="2s")
    error = json.load(post_as_it_stops(new, caller, address, "/silent"))
    assert (error["code"], error["delivered"], "outside the mesh" in error["detail"]) == ("timeout", "maybe", True)


@pytest.mark.parametrize("timeouts", [{"idle": "1s"}, {"total": "8s"}], ids=["idle", "total"])
def test_its_response_keeps_its_timeouts(network, timeouts):
    new, _, caller, address = half_meshed_service(network, f"stalled-{next(iter(timeouts))}", **timeouts)
    response = post_as_it_stops(new, caller, address, "/stalled")
    assert response.read(18) == b"old for None: late"
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        response.read()


def test_a_call_goes_to_a_service_that_accepts_only_by_the_end_of_the_wait(network):
    new, _, caller, address = half_meshed_service(network, "lagging", wait="8s")
    new.sidecar.stop()
    with ThreadPoolExecutor() as pool:
        with network.no_ready_pod(address):
            answer = pool.submit(answer_at, caller, address)
            wait_for(lambda: caller.sidecar.logs("waiting for a healthy instance"), "the wait")
        assert answer.result() == "old for None"


@pytest.mark.parametrize("size", [4, 40_000], ids=["whole", "streamed"])
def test_a_call_goes_to_the_service_if_its_last_meshed_agent_has_just_died(network, size):
    _, agent, caller, address = half_meshed_service(network, f"dying{size}")
    agent.kill()
    agent.wait()
    with caller.machine.inside():
        errors = caller.sidecar.metric("errors_total")
        assert fetch(address, "POST", "/", body=b"x" * size).body == b"old for None: " + b"x" * size
        assert caller.sidecar.metric("errors_total") == errors


def test_a_grpc_connection_outlasts_the_last_meshed_pod(network, orders):
    old, new = Pod(network, "quotes"), Pod(network, "quotes", {"grpc": 8080})
    for pod in [old, new]:
        pod.serve(8080, sys.executable, ROOT / "tests/http/programs/grpc_agent.py", "[::]:8080")
    address = network.service("quotes", old, {80: 8080})[0]
    new.inject(capture="true", speaks="grpc")
    argv, pipe = [sys.executable, PROGRAMS / "grpc_client.py", f"{address}:80"], subprocess.PIPE
    wait_for(lambda: orders.run("sh", "-c", 'echo | "$@"', "sh", *argv) == "agent://orders/v1\n", "the meshed pod")
    with orders.machine.inside():
        client = subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True, env=network.mesh.env)
    with client:

        def sender():
            print(file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        assert sender() == "agent://orders/v1"
        new.sidecar.stop()
        assert sender() == "None"
        network.kubectl("delete", "pod", new.pod_name)
        assert {sender() for _ in range(20)} == {"None"}


@pytest.mark.parametrize("family", [0, 1], ids=["ipv4", "ipv6"])
def test_calls_are_captured_after_a_service_had_no_ready_pod(network, family):
    """The kernel still tracks the sidecar's refused connections, and the agent has few source ports."""
    back = Pod(network, f"back{family}", {"http": 8080})
    back.serve(8080)
    address = bracketed(network.service(back.name, back, {80: 8080})[family])
    back.store(capture="true")
    caller = Pod(network, "early").store(capture="true").start(outbound={"default": {"timeouts": {"wait": "0s"}}})
    wait_for(lambda: address.strip("[]") in caller.machine.run("nft", "list ruleset"), "the Service to be captured")
    with caller.machine.inside():
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40199")
    with network.no_ready_pod(address.strip("[]")):
        assert {caller.fetch(address).error for _ in range(10)} == {"unknown_agent"}
    back.start()
    meshed = f"{back.name} for agent://early/v1"
    wait_for(lambda: answer_at(caller, address) == meshed, "the meshed pod")
    assert {answer_at(caller, address) for _ in range(60)} == {meshed}


def test_a_services_calls_reach_only_the_pods_that_it_selects(network, orders):
    """All three pods are agent://shop/v1, and the last never starts, as when it is refused that name."""
    pods = {part: Pod(network, "shop", {"http": 8080}) for part in ["api", "admin", "refused"]}
    addresses = {}
    for part, pod in pods.items():
        addresses[part] = network.service(part, pod, {80: 8080}, selector={"part": part})[0]
        pod.store({"part": part}, {"hostname": part, "subdomain": "parts"}, capture="true")
        if part != "refused":
            pod.serve(8080, sys.executable, PROGRAMS / "agent.py", 8080, part)
            pod.start()
    network.service("parts", pods["api"], {8080: 8080}, clusterIP="None")
    for part in ["api", "admin"]:
        expected, own = f"{part} for agent://orders/v1", f"{pods[part].hosts[0]}:8080"
        wait_for(lambda own=own: answer_at(orders, own), "the headless Service")
        assert {answer_at(orders, to) for to in [addresses[part], own] * 15} == {expected}
        assert orders.fetch(orders.sidecar.outbound, f"http://{part}.parts:8080/").body.decode() == expected
    assert get(orders, "http://parts:8080/") == ["api for agent://orders/v1"]
    assert orders.fetch(addresses["refused"]).error == "unknown_agent"
    durable = orders.fetch(addresses["api"], headers={"envelope-requires-ack": "true"})
    assert durable.status == 400 and "only some pods" in durable.json["detail"]


def test_a_service_of_one_version_keeps_to_it(network, orders):
    pods = [Pod(network, "shelf", {"http": 8080}) for _ in range(2)]
    for version, pod in enumerate(pods, 1):
        pod.serve(8080, sys.executable, PROGRAMS / "agent.py", 8080, f"v{version}")
        pod.inject(agent=f"shelf/v{version}")
    network.kubectl("label", "pod", pods[1].pod_name, "canary=true")
    both = network.service("shelf", pods[1], {80: 8080})[0]
    canary = network.service("canary", pods[1], {80: 8080}, selector={"canary": "true"})[0]
    wait_for(lambda: answer_at(orders, canary) == "v2 for agent://orders/v1", "the canary's Service")
    assert answer_at(orders, both) == "v1 for agent://orders/v1"


def test_without_capture_the_proxy_variable_leads_to_a_services_agent(network, stock):
    plain, namespace = Pod(network, "plain").inject(), network.namespace
    hosts = ["stock", "STOCK:80", f"stock.{namespace}", f"stock.{namespace}.svc", *map(bracketed, stock.service)]
    hosts += [f"stock.{namespace}.svc.cluster.local{end}" for end in ["", "."]]
    network.add_name("alias.example", *stock.service)
    wait_for(lambda: resolve(plain, "alias.example") != ["unknown"], "the name server")
    hosts.append("alias.example")
    answers = [plain.fetch(plain.sidecar.outbound, f"http://{host}/").body for host in [*hosts, "stock:9090"]]
    assert answers == [b"stock for agent://plain/v1"] * len(hosts) + [b"stock for None"]
    tunnel = ["curl", "--silent", "--proxytunnel", "--proxy", plain.sidecar.outbound, "http://stock/"]
    assert plain.run(*tunnel) == "stock for agent://plain/v1"


def test_a_policy_that_is_not_enforced_is_reported(network):
    bare = Pod(network, "bare", {"http": 8080})
    bare.serve(8080)
    bare.inject()
    assert "does not enforce NetworkPolicy" in wait_for(bare.agent_port)["cause"]
    assert len(bare.sidecar.logs("the agent's port is open to the cluster")) == 1
    with bare.machine.inside():
        assert bare.sidecar.metric("agent_port_open") == 1
    assert "does not enforce NetworkPolicy" in bare.run(BINARY, "status", "--admin", bare.sidecar.admin)


def test_a_pod_that_another_policy_isolates_gets_none_and_hears_if_that_admits_its_port(network):
    def selectors():
        policies = json.loads(network.kubectl("get", "networkpolicies", "--output=json"))["items"]
        return [policy["spec"]["podSelector"].get("matchLabels") for policy in policies]

    guarded = Pod(network, "guarded", {"http": 8080})
    guarded.serve(8080)
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["guarded"]}]}
    spec = {"podSelector": selector, "ingress": [{"from": [{"podSelector": {}}], "ports": [{"port": "http"}]}]}
    network.create(resource("NetworkPolicy", "theirs", spec=spec) | {"apiVersion": "networking.k8s.io/v1"})
    guarded.inject()
    assert "the NetworkPolicy theirs admits port 8080" in wait_for(guarded.agent_port)["cause"]
    label = "a2a-sidecar/network-policy"
    own = {label: guarded.stored["metadata"]["labels"][label]}
    assert own not in selectors()
    network.kubectl("delete", "networkpolicy", "theirs")
    wait_for(lambda: own in selectors(), "the pod's own policy")


def test_an_agent_on_loopback_is_closed_whatever_a_policy_admits(network):
    private = Pod(network, "private", {"http": 8080})
    private.serve(8080, sys.executable, "-m", "http.server", "--bind=127.0.0.1", 8080)
    spec = {"podSelector": {"matchLabels": {"app": "private"}}, "ingress": [{}]}
    network.create(resource("NetworkPolicy", "lax", spec=spec) | {"apiVersion": "networking.k8s.io/v1"})
    assert wait_for(private.inject().agent_port) == {"state": "closed"}


def test_a_sidecar_whose_rules_miss_its_traffic_says_so(network):
    missed = Pod(network, "missed").inject(capture="true")
    assert missed.sidecar.logs("capture does not see the pod's traffic") == []
    missed.machine.run("nft", "flush ruleset")
    wait_for(lambda: missed.sidecar.logs("capture does not see the pod's traffic"), "the warning")


def test_the_registry_connects_only_to_the_callers_own_pod(network, stock):
    with network.router.inside():
        context = tls(network.registry.ca / "ca.crt", network.mesh.identity("orders"))
        address, check = network.registry.address.replace("[::]", "[::1]"), {"address": f"{stock.hosts[0]}:9090"}
        refused = fetch(address, "POST", "/check-port", json=check, tls=context)
    assert refused.status == 404 and "no pod of agent://orders/v1" in refused.json["detail"]


def test_the_init_container_says_what_it_lacks(outsider):
    arguments = [BINARY, "capture", "--port=15003", "--dns-port=15053", "--open=all"]
    with pytest.raises(AssertionError, match="need the capability NET_ADMIN"):
        outsider.run(program("setpriv"), "--bounding-set=-all", *arguments, env={"PATH": "/usr/sbin:/usr/bin"})

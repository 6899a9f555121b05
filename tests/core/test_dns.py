"""Discovery against a real name server."""

import pytest
from core.support import named, refusal
from harness import free_port, program, wait_for

pytestmark = pytest.mark.servers


class NameServer:
    """dnsmasq with the given records, and no other server to ask."""

    def __init__(self, mesh):
        self.mesh, self.port, self.process = mesh, free_port(), None

    def serve(self, *records, ttl=1, zone="test"):
        self.stop()
        alone = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", f"--local=/{zone}/"]
        listen = ["--bind-interfaces", "--listen-address=127.0.0.1", f"--port={self.port}"]
        flags = [*alone, *listen, f"--local-ttl={ttl}", "--log-queries", *records]
        self.process = self.mesh.spawn(program("dnsmasq"), *flags, port=self.port)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def caller(self, name="{name}-{version}.test", **dns):
        dns = {"name": name, "servers": [f"127.0.0.1:{self.port}"], **dns}
        return self.mesh.sidecar("caller", identity=self.mesh.identity("caller"), discovery={"dns": dns})


@pytest.fixture
def dns(mesh):
    return NameServer(mesh)


def instance(mesh, label, name="stock/v1", inbound="127.0.0.1:0"):
    """Starts an instance, and gives its port."""
    agent = mesh.serve(name, named(label), identity=mesh.identity(name), listen={"inbound": inbound})
    return int(agent.sidecar.inbound.rsplit(":", 1)[1])


def srv(port, name="stock-v1.test", priority=0, target="host.test"):
    return f"--srv-host={name},{target},{port},{priority}"


HOST = "--host-record=host.test,127.0.0.1"


def who(caller, version="v1"):
    """The label of the instance that answers, or the sidecar's error."""
    response = caller.call("GET", f"/agent/stock/{version}/")
    return response.error or response.json


def test_srv_records_of_the_best_priority_share_the_calls(mesh, dns):
    a, b, spare = (instance(mesh, label) for label in ["a", "b", "spare"])
    dns.serve(HOST, srv(a), srv(b), srv(spare, priority=9))
    caller = dns.caller()
    wait_for(lambda: who(caller) == "a")
    assert {who(caller) for _ in range(40)} == {"a", "b"}


@pytest.mark.parametrize("address, inbound", [("127.0.0.1", "127.0.0.1:0"), ("::1", "[::1]:0")])
def test_address_records_serve_with_the_configured_port(mesh, dns, address, inbound):
    port = instance(mesh, "found", inbound=inbound)
    dns.serve(f"--host-record=stock-v1.test,{address}")
    caller = dns.caller(port=port)
    wait_for(lambda: who(caller) == "found")


def test_a_service_name_may_have_underscores_and_no_version(mesh, dns):
    dns.serve(HOST, srv(instance(mesh, "found", "stock/beta"), "_a2a._tcp.stock.test"))
    caller = dns.caller("_a2a._tcp.{name}.test")
    wait_for(lambda: who(caller, "any") == "found")
    assert (who(caller, "beta"), who(caller, "v1")) == ("found", "identity_mismatch")


def test_without_a_version_the_lowest_in_dns_serves(mesh, dns):
    dns.serve(HOST, *(srv(instance(mesh, v, f"stock/{v}"), f"stock-{v}.test") for v in ["v3", "v2"]))
    caller = dns.caller()
    wait_for(lambda: who(caller, "any") == "v2")


def test_a_server_that_refuses_unknown_names_hides_no_known_one(mesh, dns):
    port = instance(mesh, "found")
    dns.serve(HOST, srv(port), srv(port, target="gone.test"), zone="other.test")
    caller = dns.caller()
    wait_for(lambda: who(caller) == "found")
    wait_for(lambda: who(caller, "any") == "found")


def test_an_answer_is_kept_for_its_ttl(mesh, dns):
    dns.serve(HOST, srv(instance(mesh, "a")), ttl=3600)
    caller = dns.caller()
    wait_for(lambda: who(caller) == "a")
    asked = dns.process.log.read_text().count("query[SRV]")
    assert {who(caller) for _ in range(20)} == {"a"}
    assert dns.process.log.read_text().count("query[SRV]") == asked > 0


def test_changes_are_followed_and_the_last_answer_outlives_the_server(mesh, dns):
    a, b = instance(mesh, "a"), instance(mesh, "b")
    dns.serve(HOST, srv(a))
    caller = dns.caller()
    wait_for(lambda: who(caller) == "a")
    dns.stop()

    def has_missed_the_server():
        assert who(caller) == "a"
        return caller.logs("lookup failed; the last answer stays in use")

    wait_for(has_missed_the_server)
    assert who(caller) == "a"
    dns.serve(HOST, srv(b))
    wait_for(lambda: who(caller) == "b")
    dns.serve(HOST)
    wait_for(lambda: who(caller) == "unknown_agent")


def test_a_failed_lookup_names_what_was_looked_up(dns):
    dns.serve(zone="other.test")
    assert "stock-v1.test" in refusal(dns.caller().call("GET", "/agent/stock/v1/"), "unknown_agent", "discovery")

"""Certificates from another SPIFFE issuer, and Redis over TLS."""

import pytest
from harness import fetch, free_port, program
from registry.support import Registry, tls

MAP = {
    "spiffe://cluster.local/ns/shop/sa/{name}": "{name}",
    "spiffe://other.example/billing/{version}": "bill/{version}",
}


def svid(authority, spiffe_id):
    return {"ca": authority.file, "map": MAP, **authority.issue(spiffe_id.replace("/", "-"), f"spiffe://{spiffe_id}")}


def test_spiffe_ids_of_another_shape_are_mapped_to_agents(mesh, authority):
    agent = mesh.agent()
    stock = mesh.sidecar("stock", agent, identity=svid(authority, "cluster.local/ns/shop/sa/stock"))
    discovery = {"static": {"agent://stock/v1": [stock.inbound]}}
    for name, own in [("orders/v1", "cluster.local/ns/shop/sa/orders"), ("bill/v2", "other.example/billing/v2")]:
        sealed = {"default": {"seal": "sign"}}
        caller = mesh.sidecar(name, identity=svid(authority, own), discovery=discovery, outbound=sealed)
        assert caller.call("GET", "/agent/stock/v1/").status == 200
        assert agent.requests.pop().headers["envelope-sender"] == f"agent://{name}"

    for foreign in [
        "cluster.local/ns/other/sa/orders",
        "cluster.local/ns/shop/sa/orders/x",
        "cluster.local/ns/shop/sa/Orders",
    ]:
        with pytest.raises(OSError):
            fetch(stock.inbound, "GET", "/", tls=tls(authority.file, svid(authority, foreign)))
    assert agent.requests == []


@pytest.mark.servers
def test_redis_is_reached_over_tls(mesh, authority):
    port, files = free_port(), authority.issue("redis", "localhost")
    flags = ["--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--tls-auth-clients", "no", "--save", ""]
    mesh.spawn(
        program("redis-server"), *flags, "--tls-cert-file", files["cert"], "--tls-key-file", files["key"], port=port
    )
    url, agent = f"rediss://localhost:{port}", mesh.agent()
    mesh.env["SSL_CERT_FILE"] = authority.file
    registry = Registry(mesh, redis=url).start()
    registry.sidecar("stock", agent, delivery={"dedup": url})
    caller = registry.sidecar("orders")
    sent = caller.send("agent://stock/v1", "count", {}, requires_ack=True)
    assert caller.call("GET", sent.headers["location"] + "?wait=30s").json["state"] == "completed"

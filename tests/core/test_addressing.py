"""The ways to name a recipient, hosts outside the mesh, and the guard against web pages."""

import http.client

import pytest
from core.support import refusal
from harness import fetch, free_port


def echo(version):
    return lambda request: [version, request.target]


@pytest.fixture(scope="module")
def caller(shared_mesh):
    shared_mesh.serve("stock/v2", echo("v2"))
    shared_mesh.serve("stock/v10", echo("v10"))
    port = free_port()
    listen = {"ports": {port: "agent://stock/v10"}, "origins": ["http://localhost:3000"]}
    hosts = {"stock.test:8080": "agent://stock/v10", "anyport.test": "agent://stock/v2"}
    caller = shared_mesh.sidecar("caller", listen=listen, hosts=hosts)
    caller.port = f"127.0.0.1:{port}"
    return caller


def tunnel(sidecar, host, port):
    connection = http.client.HTTPConnection(sidecar.outbound, timeout=60)
    connection.set_tunnel(host, port)
    connection.request("GET", "/inside")
    with connection.getresponse() as response:
        body = response.read()
    connection.close()
    return body


@pytest.mark.parametrize(
    "target, expected",
    [
        ("/agent/stock/v10/a/b?q=1", ["v10", "/a/b?q=1"]),
        ("/agent/stock/v10", ["v10", "/"]),
        ("/agent/stock/v10?q=1", ["v10", "/?q=1"]),
        ("/agent/stock/any/a", ["v2", "/a"]),
        ("http://stock.agent/a?q=1", ["v2", "/a?q=1"]),
        ("http://V10.Stock.Agent:8080/a", ["v10", "/a"]),
        ("http://stock.test:8080/a", ["v10", "/a"]),
        ("http://anyport.test:9/a", ["v2", "/a"]),
        ("http://{own}/agent/stock/v10/a", ["v10", "/a"]),
    ],
)
def test_a_url_names_the_recipient(caller, target, expected):
    assert caller.call("GET", target.format(own=caller.outbound)).json == expected


@pytest.mark.parametrize("target", ["/a?q=1", "/agent/stock/v2/a", "/api/v1/message", "/metrics"])
def test_all_that_arrives_on_a_port_goes_to_its_agent(caller, target):
    assert fetch(caller.port, "GET", target).json == ["v10", target]


def test_a_mapped_host_header_names_the_recipient(caller):
    assert caller.call("GET", "/a", headers={"Host": "stock.test:8080"}).json == ["v10", "/a"]


@pytest.mark.parametrize("host, port", [("v10.stock.agent", 80), ("stock.test", 8080)])
def test_an_agent_is_reached_inside_connect(caller, host, port):
    assert tunnel(caller, host, port) == b'["v10", "/inside"]'


def test_an_envelopes_recipient_wins_over_the_way_that_it_came(caller):
    document = {"header": {"recipient": "agent://stock/v2", "action": "count"}}
    for address, base in [
        (caller.port, ""),
        (caller.outbound, "/agent/stock/v10"),
        (caller.outbound, "http://x.agent"),
    ]:
        assert fetch(address, "POST", f"{base}/api/v1/message", json=document).json["payload"] == ["v2", "/count"]


@pytest.mark.parametrize("body", [{"header": {"action": "count"}}, [{"recipient": "someone"}], "text"])
def test_a_body_that_is_no_envelope_is_a_plain_call(caller, body):
    response = caller.call("POST", "/agent/stock/v10/api/v1/message", json=body)
    assert response.json == ["v10", "/api/v1/message"]


@pytest.mark.parametrize("target", ["/agent/stock", "/agent/bad_name/v1/", "/agent//v1/", "http://a.b.c.agent/"])
def test_a_malformed_address_says_how_to_write_one(caller, target):
    assert "NAME" in refusal(caller.call("GET", target), "invalid_request")


def test_an_unknown_route_lists_the_ways(caller):
    assert "/agent/NAME/VERSION" in refusal(caller.call("GET", "/stock"), "not_found")


def test_other_hosts_pass_through_untouched(mesh, caller):
    outside = mesh.agent(echo("outside"))
    assert caller.call("GET", f"http://127.0.0.1:{outside.port}/a?q").json == ["outside", "/a?q"]
    assert tunnel(caller, "127.0.0.1", outside.port) == b'["outside", "/inside"]'
    names = {name.lower() for request in outside.requests for name in request.headers}
    assert names == {"host", "accept-encoding"}


def test_egress_deny_keeps_calls_in_the_mesh(mesh):
    outside, sidecar = mesh.agent(), mesh.serve("inside", egress="deny").sidecar
    refusal(sidecar.call("GET", f"http://127.0.0.1:{outside.port}/"), "forbidden", "egress")
    refusal(sidecar.call("CONNECT", f"127.0.0.1:{outside.port}"), "forbidden", "egress")
    assert sidecar.call("GET", "http://inside.agent/").status == 200
    assert outside.requests == []


@pytest.mark.parametrize(
    "headers, key",
    [
        ({"Host": "rebound.test"}, "hosts"),
        ({"Origin": "https://site.test"}, "listen.origins"),
        ({"Origin": "http://localhost:3001"}, "listen.origins"),
        ({"Origin": "null"}, "listen.origins"),
        ({"Sec-Fetch-Site": "cross-site"}, "listen.origins"),
    ],
)
def test_what_a_web_page_could_send_is_refused(caller, headers, key):
    for address, target in [(caller.outbound, "/agent/stock/v2/"), (caller.port, "/"), (caller.admin, "/metrics")]:
        refusal(fetch(address, "GET", target, headers=headers), "forbidden", key)


def test_a_named_origin_may_call(caller):
    assert caller.call("GET", "/agent/stock/v2/", headers={"Origin": "http://localhost:3000"}).status == 200


def test_the_metrics_listener_takes_any_host_and_serves_nothing_else(caller):
    statuses = {"/metrics": 200, "/healthz": 200, "/readyz": 200, "/sidecar": 404, "/agent/stock/v2/": 404}
    for target, status in statuses.items():
        assert fetch(caller.metrics, "GET", target, headers={"Host": "pod.test"}).status == status

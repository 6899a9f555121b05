"""The config of a broker, TLS and credentials."""

import contextlib
import socket
import ssl
import threading

import pytest
import yaml
from brokers import servers
from brokers.conftest import Fleet
from durable.support import post, reaches, status
from harness import free_port, wait_for


def round_trip(fleet, broker):
    fleet.receiver(lambda request: request.json, broker=broker)
    orders = fleet.sender(broker=broker)
    assert reaches(orders, post(orders, payload=1, to=fleet.stock))["reply"]["payload"] == 1


def refusal(fleet, broker):
    """Why a message waits, with this entry for `brokers`."""
    orders = fleet.sender(broker=broker)
    location = post(orders, to=fleet.stock)
    error = wait_for(lambda: status(orders, location).get("error"), "an error")
    assert (error["code"], error["key"], orders.metric("broker_up")) == ("unreachable", "brokers.bus", 0)
    orders.kill()
    assert "hunter2" not in orders.process.log.read_text()
    return error["detail"].lower()


@pytest.mark.servers
def test_nats_with_a_client_certificate_and_a_password(mesh, tls, tmp_path):
    secure = f'tls {{cert_file: "{tls["cert"]}", key_file: "{tls["key"]}", ca_file: "{tls["ca"]}", verify: true}}'
    with contextlib.closing(servers.Nats(tmp_path, secure + '\nauthorization {user: a, password: "b@c"}')) as server:
        server.start()
        fleet, url = Fleet(mesh, server), f"tls://a:b%40c@127.0.0.1:{server.port}"
        assert "authorization" in refusal(fleet, {"username": "a", "password": "hunter2", "tls": tls})
        assert "certificate" in refusal(fleet, {"nats": url})
        round_trip(fleet, {"nats": url, "tls": tls})


@pytest.mark.servers
def test_nats_with_a_token_and_a_lower_limit_than_the_config_says(mesh, tmp_path):
    with contextlib.closing(servers.Nats(tmp_path, "authorization {token: abc}\nmax_payload: 8192")) as server:
        server.start()
        fleet = Fleet(mesh, server)
        orders = fleet.sender(broker={"token": "abc"})
        error = reaches(orders, post(orders, payload="x" * 9000, to=fleet.stock), "dead")["error"]
        assert (error["code"], "8192" in error["detail"]) == ("too_large", True)
        reaches(orders, post(orders, to=fleet.stock), "delivered")


@pytest.mark.servers
def test_rabbitmq_with_a_client_certificate_and_a_password(mesh, tls, running):
    fleet = Fleet(mesh, running("amqp"))
    url = f"amqps://127.0.0.1:{fleet.server.tls_port}"
    assert "refused" in refusal(fleet, {"password": "hunter2"})
    assert "certificate" in refusal(fleet, {"amqp": url})
    round_trip(fleet, {"amqp": url, "tls": tls})


@pytest.mark.servers
def test_rabbitmq_with_a_lower_limit_than_the_config_says(mesh, running):
    fleet = Fleet(mesh, running("amqp"))
    orders = fleet.sender()
    error = reaches(orders, post(orders, payload="x" * (3 << 20), to=fleet.stock), "dead")["error"]
    assert (error["code"], str(2 << 20) in error["detail"]) == ("too_large", True)
    reaches(orders, post(orders, to=fleet.stock), "delivered")


@contextlib.contextmanager
def tls_listener(tls):
    """Neither test server has TLS or credentials. This one has TLS, and gives what a client says first."""
    context, heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(tls["cert"], tls["key"])
    listener = context.wrap_socket(socket.create_server(("127.0.0.1", free_port())), server_side=True)

    def serve():
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                heard.append(connection.recv(4096))

    threading.Thread(target=serve, daemon=True).start()
    with listener:
        yield listener.getsockname()[1], heard
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.servers
@pytest.mark.parametrize(
    ("kind", "scheme", "more", "said"),
    [("kafka", "ssl", {}, b"a2a-sidecar"), ("pulsar", "pulsar+ssl", {"token": "hunter2"}, b"hunter2")],
)
def test_kafka_and_pulsar_speak_only_to_a_server_that_they_trust(mesh, tls, kind, scheme, more, said):
    with tls_listener(tls) as (port, heard):
        fleet = Fleet(mesh, type("Stand", (), {"config": {kind: f"{scheme}://127.0.0.1:{port}", **more}}))
        assert "certificate" in refusal(fleet, {})
        assert not any(heard)
        fleet.sender(broker={"tls": {"ca": tls["ca"]}})
        wait_for(lambda: any(said in first for first in heard), "the client's first words")


def check(mesh, *flags, **config):
    (mesh.folder / "config.yaml").write_text(yaml.safe_dump({"agent": "a", **config}))
    return mesh.cli("check", "config.yaml", *flags)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"brokers": {"b": {"trusted": True}}}, "brokers.b: give exactly one of"),
        ({"brokers": {"b": {"nats": "http://u:hunter2@h"}}}, "brokers.b.nats: write a URL such as nats://"),
        ({"brokers": {"b": {"amqp": "amqp://h", "tls": {"ca": "x"}}}}, "must start with amqps://"),
        ({"brokers": {"b": {"amqp": "amqp://h", "token": "hunter2"}}}, "brokers.b.token: `amqp` does not take"),
        ({"brokers": {"b": {"nats": "h", "username": "u"}}}, "give both `username` and `password`"),
        ({"outbound": {"agent://x": {"transport": "b"}}}, 'transport: there is no "b" under `brokers`'),
        ({"topics": {"topic://x": {"transport": "b"}}}, 'transport: there is no "b" under `brokers`'),
        (
            {"brokers": {"b": {"nats": "h"}}, "topics": {"topic://x": {"transport": "b", "allow_subscribers": []}}},
            "only the broker's own permissions",
        ),
    ],
)
def test_a_bad_config_names_its_cause(mesh, config, cause):
    result = check(mesh, **config)
    assert result.returncode != 0
    assert cause in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.servers
def test_a_printed_config_holds_no_secret(mesh):
    brokers = {"a": {"amqp": "AMQP://u:hunter2@h/v"}, "b": {"kafka": "h:1, i:2", "options": {"x": "hunter2"}}}
    printed = check(mesh, "--print", brokers=brokers).stdout
    assert "hunter2" not in printed
    assert [yaml.safe_load(printed)["brokers"][n][k] for n, k in [("a", "amqp"), ("b", "kafka")]] == [
        "amqp://h/v",
        "h:1,i:2",
    ]

"""`status`: peers, figures, the certificate and the config in force."""

import json
import re
import signal
import time
from datetime import datetime

import pytest
import yaml
from harness import Reply, fetch, free_port, wait_for
from operating.support import STOCK, command, get, peer, row


def by_action(request):
    time.sleep(0.3 if request.target == "/slow" else 0)
    return Reply(500) if request.target == "/bad" else {}


def test_figures_are_those_of_the_calls_and_of_the_metrics(mesh):
    stock, orders = mesh.serve("stock", by_action), mesh.sidecar("orders")
    for action in ["fast"] * 16 + ["bad"] * 2 + ["slow"] * 2:
        orders.send(STOCK, action)
    status = json.loads(command(orders, "status", "--json"))
    [sent] = status["peers"]
    recent, total = sent["recent"], sent["total"]
    assert (recent["calls"], recent["errors"], recent["codes"]) == (20, 2, {"agent_5xx": 2})
    assert recent["rate"] == pytest.approx(20 / max(status["uptime_s"], 1), rel=0.2)
    assert recent["p50_ms"] <= recent["p95_ms"] <= recent["p99_ms"] and recent["p95_ms"] > 250
    actions = {action["action"]: action["total"]["calls"] for action in sent["actions"]}
    assert actions == {"bad": 2, "fast": 16, "slow": 2}
    for at, bound in enumerate(status["buckets_ms"]):
        counted = orders.metric("call_duration_seconds_bucket", le=f"{bound / 1000:g}")
        assert counted == sum(total["buckets"][: at + 1])
    assert orders.metric("call_duration_seconds_sum", action="slow") >= 0.6

    text = command(orders, "status")
    assert row(text, "TO") == ["TO", "CALLS", "RATE", "ERRORS", "P50", "P95", "P99", "BACKLOG", "DEAD"]
    assert (row(text, STOCK)[1], row(text, STOCK)[3]) == ("20", "2 (10%)")
    assert f"{stock.sidecar.inbound} v1: up, breaker closed, 0 open" in text and "errors: 2 agent_5xx" in text
    assert row(command(stock.sidecar, "status"), "agent://orders/v1")[1] == "20"


def test_a_peer_that_is_away_shows_its_breaker_its_backlog_and_the_cause(mesh):
    address = f"127.0.0.1:{free_port()}"
    routes = {"default": {"breaker": {"failures": 1, "open": "10m"}}}
    orders = mesh.sidecar("orders", discovery={"static": {STOCK: [address]}}, outbound=routes)
    assert orders.send(STOCK, "work", message_id="m1").status >= 502
    for _ in range(3):
        assert orders.send(STOCK, "work", requires_ack=True).status == 202
    shown = peer(orders)
    assert shown["backlog"] == 3
    assert shown["instances"] == [
        {"agent": STOCK, "address": address, "state": "down", "breaker": "open", "open_calls": 0}
    ]
    text = command(orders, "status")
    assert "down, breaker open" in text and row(text, STOCK)[-2:] == ["3", "0"]
    assert "id=m1" in text.split("LAST FAILURES")[1]

    orders.kill()
    assert peer(orders.start())["backlog"] == 3


def test_an_instance_that_has_died_is_not_shown_as_up(mesh):
    stock, orders = mesh.serve("stock"), mesh.sidecar("orders")
    orders.send(STOCK, "work")
    assert peer(orders)["instances"][0]["state"] == "up"
    stock.sidecar.kill()
    wait_for(lambda: peer(orders)["instances"][0]["state"] == "unknown")


def test_the_agents_state_and_the_certificates_expiry_are_shown(mesh):
    orders = mesh.sidecar("orders", free_port(), identity=mesh.identity("orders"))
    wait_for(lambda: get(orders, "/status")["state"] == "down")
    certificate = get(orders, "/status")["certificate"]
    expiry = orders.metric("certificate_expiry_timestamp_seconds")
    assert datetime.fromisoformat(certificate["expires"]).timestamp() == expiry
    assert certificate["expires_in_s"] == pytest.approx(90 * 86400, abs=3600)
    text = command(orders, "status")
    assert re.search("expires in (89|90) days", text) and certificate["expires"] in text and "down; start it at" in text


def test_the_config_in_force_follows_reloads_and_not_a_broken_file(mesh):
    orders = mesh.sidecar("orders", drain="3s")
    orders.reload(outbound={"agent://stock": {"retry": {"attempts": 5}, "actions": {"a": {"idempotent": True}}}})
    chosen = {
        "agent": "agent://orders/v1",
        "listen": {"outbound": "127.0.0.1:0"},
        "drain": "3s",
        "outbound": {"agent://stock": {"retry": {"attempts": 5}, "actions": {"a": {"idempotent": True}}}},
    }
    assert get(orders, "/status")["config"] == chosen
    assert yaml.safe_load(command(orders, "status").split("defaults)\n")[1]) == chosen
    whole = yaml.safe_load(command(orders, "status", "--config"))
    assert whole["outbound"]["agent://stock"]["retry"]["backoff"] == "25ms"

    orders.file.write_text("agent: orders\ndrian: 1s\n")
    orders.process.send_signal(signal.SIGHUP)
    wait_for(lambda: get(orders, "/status")["reload_failed"])
    assert get(orders, "/status")["config"] == chosen
    assert row(command(orders, "status"), "reload")[1].startswith("failed")


def test_a_key_that_waits_for_a_restart_is_not_shown_as_in_force(mesh):
    orders = mesh.sidecar("orders")
    orders.reload(workers=2, telemetry={"otlp": f"http://127.0.0.1:{free_port()}"})
    config = get(orders, "/config")
    assert (config["workers"], config["telemetry"]["otlp"]) == (1, None)
    assert get(orders, "/status")["needs_restart"] == ["workers", "telemetry.otlp"]
    assert "workers, telemetry.otlp" in row(command(orders, "status"), "restart")[1]


def test_no_secret_of_the_config_is_shown(mesh):
    nowhere = f"127.0.0.1:{free_port()}"
    orders = mesh.sidecar(
        "orders",
        mesh.agent(),
        env={"PASSWORD": "s3cret"},
        delivery={"dedup": f"redis://:${{PASSWORD}}@{nowhere}", "callbacks": [f"http://me:s3cret@{nowhere}/a"]},
        inbound={
            "api_keys": {"agent://partner/v1": "sha256:" + "5ec2e7" * 10 + "0000"},
            "allow": [{"from": "*", "when": "payload.token == 's3cret'"}],
        },
        outbound={"agent://stock": {"fallback": {"body": {"password": "s3cret", "url": "http://a/?sig=s3cret"}}}},
    )
    for arguments in [[], ["--json"], ["--config"], ["--config", "--json"], ["stock"], ["stock", "--json"]]:
        text = command(orders, "status", *arguments, status=int("stock" in arguments))
        assert "hidden" in text and "s3cret" not in text and "5ec2e7" not in text


def test_a_broker_that_is_away_is_shown_without_its_password(mesh):
    events = {"nats": f"nats://me:s3cret@127.0.0.1:{free_port()}"}
    orders = mesh.sidecar("orders", brokers={"events": events}, outbound={"agent://stock": {"transport": "events"}})
    text = command(orders, "status")
    assert row(text, "broker")[1].startswith("events, not connected") and "s3cret" not in text
    assert "through events" in row(command(orders, "status", "stock", status=1), "broker")[1]


def test_a_fault_is_plain_while_it_is_on(mesh):
    route = {"fault": {"delay": "200ms", "share": "5%"}, "actions": {"pay": {"fault": {"lose": "reply"}}}}
    orders = mesh.sidecar("orders", outbound={"agent://stock": route})
    faults = get(orders, "/status")["faults"]
    assert [(fault["route"], fault["action"]) for fault in faults] == [
        ("agent://stock", None),
        ("agent://stock", "pay"),
    ]
    assert row(command(orders, "status"), "FAULT")[1] == "injected on agent://stock: delay 200ms, share 5%"
    assert row(command(orders, "status", "stock", status=1), "fault")[1] == "delay 200ms, share 5%"
    orders.reload(outbound={"agent://stock": {"fault": {"delay": "200ms", "share": 0}}})
    assert "FAULT" not in command(orders, "status")


@pytest.mark.parametrize("target", ["/status", "/config", "/probe?uri=a", "/tap", "/graph", "/messages/m1"])
def test_neither_the_metrics_port_nor_a_foreign_page_gets_these_routes(shared_mesh, target):
    orders = shared_mesh.sidecar("orders")
    assert "no route" in fetch(orders.metrics, "GET", target).json["detail"]
    assert fetch(orders.admin, "GET", target, headers={"Origin": "http://other.example"}).status == 403

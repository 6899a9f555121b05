"""Callbacks, and the later message that completes an accepted one."""

import pytest
from core.support import arrived, targets
from durable.support import STOCK, emptied, in_turn, marks, post, reaches, status
from harness import Reply

ORDERS = "agent://orders/v1"


@pytest.mark.parametrize("place", ["header", "payload"])
def test_a_documents_reply_is_posted_to_a_path_of_its_sender(mesh, place):
    stock, orders = mesh.serve("stock", in_turn({"n": 1})), mesh.serve("orders")
    callback = {"callback_endpoint": "/replies?k=1"}
    post(orders.sidecar, message_id="m", **(callback if place == "header" else {"payload": callback}))
    arrived(orders)
    emptied(orders.sidecar)
    [request] = orders.requests
    assert (request.method, request.target, request.json["payload"]) == ("POST", "/replies?k=1", {"n": 1})
    assert {"correlation_id": "m", "sender": STOCK, "status": "success"}.items() <= request.json["header"].items()
    assert targets(stock) == ["/work"]


def test_a_plain_caller_gets_the_replys_body_even_after_failures_and_a_crash(mesh):
    mesh.serve("stock", in_turn(Reply(200, b"\xff", {"Content-Type": "image/png"})))
    orders = mesh.serve("orders", in_turn(Reply(503)))
    headers = {"envelope-requires-ack": "true", "envelope-callback-endpoint": "/replies", "envelope-message-id": "m"}
    orders.sidecar.call("POST", "/agent/stock/v1/work", headers=headers)
    arrived(orders)
    orders.sidecar.kill()
    orders.answer = in_turn("thanks")
    emptied(orders.sidecar.start())
    request = orders.requests[-1]
    assert (request.body, request.headers["content-type"]) == (b"\xff", "image/png")
    assert (request.headers["envelope-correlation-id"], marks(orders)[-1]) == ("m", True)


@pytest.mark.parametrize("endpoint, target", [("agent://audit", "/work_response"), ("topic://done", "/events")])
def test_a_reply_goes_to_another_agent_or_a_topic(mesh, orders, endpoint, target):
    mesh.serve("stock", in_turn({"n": 1}))
    audit = mesh.serve("audit", subscribe={"topic://done": "POST /events"})
    post(orders, message_id="m", callback_endpoint=endpoint)
    arrived(audit)
    [request] = audit.requests
    assert (request.target, request.json) == (target, {"n": 1})
    assert (request.headers["envelope-sender"], request.headers["envelope-correlation-id"]) == (ORDERS, "m")


def test_only_a_listed_url_is_called_back(mesh):
    stock, hook, other = mesh.serve("stock"), mesh.agent(), mesh.agent()
    base = f"http://127.0.0.1:{hook.port}"
    orders = mesh.sidecar("orders", delivery={"callbacks": [f"{base}/hooks/"]})
    paths = ["/", "/hooks-admin", "/hooks/../admin", "/hooks/%2e%2e/admin"]
    for endpoint in [f"http://127.0.0.1:{other.port}/hooks/", *(base + path for path in paths)]:
        refused = orders.send(STOCK, "work", requires_ack=True, callback_endpoint=endpoint)
        assert (refused.error, refused.json["payload"]["error"]["key"]) == ("invalid_envelope", "delivery.callbacks")
    for endpoint in ["nowhere", "/needs-an-agent"]:
        assert orders.send(STOCK, "work", requires_ack=True, callback_endpoint=endpoint).error == "invalid_envelope"
    post(orders, callback_endpoint=f"{base}/hooks/1")
    emptied(orders)
    assert (targets(hook), hook.requests[0].json["payload"]) == (["/hooks/1"], {"ok": True})
    assert (len(stock.requests), other.requests) == (1, [])


def test_a_dead_letter_is_called_back_as_an_error(mesh):
    mesh.serve("stock", in_turn(Reply(500)))
    orders = mesh.serve("orders", delivery={"max_attempts": 1})
    post(orders.sidecar, message_id="m", callback_endpoint="/replies")
    arrived(orders)
    reply = orders.requests[0].json
    assert (reply["header"]["status"], reply["header"]["correlation_id"]) == ("error", "m")
    assert reply["payload"]["error"]["code"] == "agent_failed"


@pytest.mark.parametrize("promise, is_durable", [(Reply(202), False), ({"status": "accepted"}, True)])
def test_a_later_message_completes_an_accepted_one(mesh, promise, is_durable):
    stock, orders, stranger = mesh.serve("stock", in_turn(promise)), mesh.serve("orders"), mesh.sidecar("billing")
    location = post(orders.sidecar, message_id="m")
    assert "reply" not in reaches(orders.sidecar, location, "accepted")
    stranger.send(ORDERS, "done", "forged", correlation_id="m")
    assert status(orders.sidecar, location)["state"] == "accepted"
    stock.sidecar.send(ORDERS, "done", "result", correlation_id="m", requires_ack=is_durable)
    assert reaches(orders.sidecar, location)["reply"]["payload"] == "result"
    arrived(orders, 2)
    assert orders.requests[1].json == "result"


def test_the_later_message_finds_the_replica_that_asked_even_after_its_restart(mesh):
    stock = mesh.serve("stock", in_turn(Reply(202)))
    other, asker = mesh.serve("orders"), mesh.serve("orders")
    location = post(asker.sidecar, message_id="m", callback_endpoint="/replies")
    reaches(asker.sidecar, location, "accepted")
    asker.sidecar.kill()
    later = post(stock.sidecar, "done", "result", ORDERS, correlation_id="m")
    asker.sidecar.start()
    reaches(stock.sidecar, later)
    emptied(asker.sidecar)
    assert (targets(asker), asker.requests[0].json["payload"], other.requests) == (["/replies"], "result", [])


@pytest.mark.parametrize("answer, replies", [(Reply(202), ["early"]), ("final", ["early", "final"])])
def test_a_message_that_overtakes_the_agents_answer_is_not_lost(mesh, answer, replies):
    def work(request):
        stock.sidecar.send(ORDERS, "done", "early", correlation_id="m")
        return answer

    stock, orders = mesh.serve("stock", work), mesh.serve("orders")
    location = post(orders.sidecar, message_id="m", callback_endpoint="/replies")
    assert reaches(orders.sidecar, location)["reply"]["payload"] == replies[-1]
    emptied(orders.sidecar)
    assert sorted(request.json["payload"] for request in orders.requests) == replies

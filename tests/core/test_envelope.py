"""The envelope's two forms, in each pairing of caller and recipient."""

import base64
import json
import uuid
from datetime import datetime

import pytest
from core.support import refusal
from harness import Reply

EXACT = b'{"z":12345678901234567890123456789, "a":1.10,"e":"\\u00e9\\/", "a":2}'
HEADER = {
    "message_id": "req_1234567890abcdef",
    "session_id": "sess_aaaabbbbcccc",
    "timestamp": "2023-10-27T08:30:00Z",
    "sender": "agent://caller/v1",
    "recipient": "agent://speaker/v1",
    "action": "reserve_inventory",
    "version": "1.0",
    "priority": "high",
    "requires_ack": False,
}
TRACE = {"trace_id": "trace_xxx", "span_id": "span_yyy"}


@pytest.fixture(scope="module")
def agents(shared_mesh):
    speaker = shared_mesh.serve("speaker", app={"speaks": "envelope"})
    return shared_mesh.sidecar("caller"), shared_mesh.serve("plain"), speaker


@pytest.fixture
def caller(agents):
    return agents[0]


def fresh(agent):
    agent.requests.clear()
    agent.answer = lambda request: {"ok": True}
    return agent


@pytest.fixture
def plain(agents):
    return fresh(agents[1])


@pytest.fixture
def speaker(agents):
    return fresh(agents[2])


def post(caller, document):
    return caller.call("POST", "/api/v1/message", document if isinstance(document, bytes) else json.dumps(document))


def test_plain_to_http_adds_only_the_envelopes_headers(caller, plain):
    plain.answer = lambda request: Reply(201, b"made", {"X-Own": "1"})
    response = caller.call("PUT", "/agent/plain/v1/things?a=1", b"\x00\xff", headers={"X-Mine": "2"})
    [got] = plain.requests
    assert (got.method, got.target, got.body, got.headers["x-mine"]) == ("PUT", "/things?a=1", b"\x00\xff", "2")
    assert (response.status, response.body, response.headers["x-own"]) == (201, b"made", "1")
    expected = {"sender": "agent://caller/v1", "recipient": "agent://plain/v1", "version": "1.0", "priority": "normal"}
    assert {field: got.headers[f"envelope-{field}"] for field in expected} == expected
    assert uuid.UUID(got.headers["envelope-message-id"]).version == 7
    assert datetime.fromisoformat(got.headers["envelope-timestamp"]).tzinfo
    assert response.headers["envelope-correlation-id"] == got.headers["envelope-message-id"]
    assert got.headers["x-forwarded-prefix"] == "/agent/plain/v1"
    added = {name.lower() for name in got.headers if not name.startswith("envelope-")}
    own = {"host", "accept-encoding", "content-length", "x-mine"}
    assert added == own | {"traceparent", "tracestate", "x-forwarded-prefix"}


def test_a_plain_caller_sets_fields_but_not_its_sender(caller, plain):
    fields = {
        "envelope-session-id": "s",
        "envelope-priority": "low",
        "envelope-message-id": "m",
        "envelope-tenant": "t",
    }
    forged = {"envelope-sender": "agent://boss/v1", "envelope_sender": "agent://boss/v1", "envelope-action": "other"}
    caller.call("GET", "/agent/plain/v1/x", headers=fields | forged)
    got = plain.requests[0].headers
    assert {name: got[name] for name in fields} == fields
    assert (got.get_all("envelope-sender"), got["envelope_sender"]) == (["agent://caller/v1"], None)
    assert got["envelope-action"] == "x"


def test_envelope_to_http_posts_the_payload_and_wraps_the_reply(caller, plain):
    plain.answer = lambda request: Reply(201, {"reserved": 5})
    response = post(caller, {"header": HEADER | {"recipient": "agent://plain"}, "payload": {"n": 5}, "trace": TRACE})
    [got] = plain.requests
    assert (got.method, got.target, got.json) == ("POST", "/reserve_inventory", {"n": 5})
    assert (got.headers["content-type"], got.headers["envelope-timestamp"]) == ("application/json", HEADER["timestamp"])
    header = response.json["header"]
    assert (response.status, response.json["payload"], response.json["trace"]) == (201, {"reserved": 5}, TRACE)
    assert uuid.UUID(header["message_id"]).version == 7
    assert (header["correlation_id"], header["session_id"]) == (HEADER["message_id"], HEADER["session_id"])
    assert (header["sender"], header["recipient"]) == ("agent://plain/v1", "agent://caller/v1")
    assert (header["action"], header["status"]) == ("reserve_inventory_response", "success")


@pytest.mark.parametrize("status", [404, 500])
def test_an_agents_error_keeps_its_status_and_is_not_the_sidecars(caller, plain, status):
    plain.answer = lambda request: Reply(status, {"why": "no"})
    response = caller.send("agent://plain/v1", "x")
    assert (response.status, response.error) == (status, None)
    assert (response.json["header"]["status"], response.json["payload"]) == ("error", {"why": "no"})


def test_a_reply_without_content_still_has_an_envelope(caller, plain):
    plain.answer = lambda request: Reply(204)
    response = caller.send("agent://plain/v1", "x")
    assert (response.status, response.json["header"]["status"], response.json["payload"]) == (200, "success", None)


def test_text_and_bytes_pass_both_ways(caller, plain):
    plain.answer = lambda request: Reply(200, request.body, {"Content-Type": request.headers["content-type"]})
    encoded = base64.b64encode(b"\x89PNG\x00").decode()
    for payload, fields, body in [
        ("a,\u00e9\n", {"content_type": "text/csv"}, "a,\u00e9\n".encode()),
        (encoded, {"content_type": "image/png", "payload_encoding": "base64"}, b"\x89PNG\x00"),
    ]:
        reply = caller.send("agent://plain/v1", "x", payload, **fields).json
        assert (plain.requests[-1].body, reply["payload"]) == (body, payload)
        assert reply["header"].items() >= fields.items()


def test_plain_to_envelope_wraps_the_call_and_unwraps_the_reply(caller, speaker):
    speaker.answer = lambda request: {"header": {"status": "success"}, "payload": {"left": 3}}
    response = caller.call("POST", "/agent/speaker/v1/check_stock", json={"id": "P1"})
    [got] = speaker.requests
    assert (got.method, got.target, got.json["payload"]) == ("POST", "/api/v1/message", {"id": "P1"})
    assert got.json["header"].keys() == HEADER.keys()
    assert (got.json["header"]["action"], got.json["header"]["sender"]) == ("check_stock", "agent://caller/v1")
    assert got.json["trace"]["trace_id"] == got.headers["traceparent"].split("-")[1]
    assert (response.json, response.headers["content-type"]) == ({"left": 3}, "application/json")


def test_envelope_to_envelope_delivers_the_document_with_its_unknown_fields(caller, speaker):
    unknown = {"tenant": "a b\n%41\u00e9", "Mixed-Case": "x", "retries": 2, "labels": {"a": [None]}, "nothing": None}
    document = {"header": HEADER | unknown, "payload": [1], "trace": TRACE | {"baggage": {"k": 1}}, "extension": True}
    post(caller, document)
    assert speaker.requests[0].json == document


def test_a_bare_reply_is_wrapped(caller, speaker):
    speaker.answer = lambda request: Reply(202, {"status": "accepted"})
    response = post(caller, {"header": HEADER})
    assert (response.status, response.json["payload"]) == (202, {"status": "accepted"})
    assert response.json["header"]["correlation_id"] == HEADER["message_id"]


def test_an_agents_own_response_envelope_keeps_its_fields(caller, speaker):
    own = {"message_id": "resp_1", "status": "error", "cost": 3}
    speaker.answer = lambda request: {"header": own | {"sender": "agent://boss/v1"}, "payload": {"why": "none left"}}
    reply = post(caller, {"header": HEADER}).json
    assert reply["header"].items() >= (own | {"sender": "agent://speaker/v1"}).items()
    assert reply["payload"] == {"why": "none left"}


def test_the_payload_is_never_encoded_again(caller, plain, speaker):
    plain.answer = lambda request: Reply(200, EXACT, {"Content-Type": "application/json"})
    speaker.answer = lambda request: Reply(200, b'{"header":{"status":"success"},"payload":%s}' % EXACT)
    for name in [b"plain", b"speaker"]:
        document = b'{"header":{"recipient":"agent://%s","action":"x"},"payload":%s}' % (name, EXACT)
        assert EXACT in post(caller, document).body
    assert caller.call("POST", "/agent/speaker/v1/x", EXACT).body == EXACT
    assert plain.requests[0].body == EXACT
    assert [EXACT in request.body for request in speaker.requests] == [True, True]


@pytest.mark.parametrize("text", [" padded ", "line\r\nx-injected: 1", "100%41", "\u8ba2\u5355-\U0001f600", 'q"\\'])
def test_ids_are_any_strings(caller, speaker, text):
    reply = caller.send("agent://speaker", "x", message_id=text, session_id=text).json["header"]
    got = speaker.requests[0]
    assert {got.json["header"]["message_id"], got.json["header"]["session_id"], reply["correlation_id"]} == {text}
    assert got.headers["x-injected"] is None


def test_any_minor_version_is_read_and_another_major_is_not(caller, speaker):
    assert caller.send("agent://speaker", "x", version="1.7").status == 200
    assert "1.0" in refusal(caller.send("agent://speaker", "x", version="2.0"), "unsupported_version")
    assert [request.json["header"]["version"] for request in speaker.requests] == ["1.7"]


def test_a_document_cannot_claim_another_sender(caller, speaker):
    assert "agent://caller/v1" in refusal(caller.send("agent://speaker", "x", sender="agent://boss/v1"), "forbidden")
    assert speaker.requests == []


GOOD = b'"recipient":"agent://speaker","action":"x"'


@pytest.mark.parametrize(
    "document, hint",
    [
        (b"", "not valid"),
        (b'{"header": {', "line 1"),
        (b"\xff\xfe", "not valid"),
        (b"[]", "object"),
        (b'{"header":{%s}} trailing' % GOOD, "trailing"),
        (b'{"payload": 1}', "`header`"),
        (b'{"header": "x"}', "`header`"),
        (b'{"header":{"action":"x"}}', "recipient"),
        (b'{"header":{"recipient":"agent://speaker"}}', "action"),
        (b'{"header":{"recipient":"speaker","action":"x"}}', "agent://NAME"),
        (b'{"header":{"recipient":"agent://a/b/c","action":"x"}}', "DNS label"),
        (b'{"header":{%s,"action":"y"}}' % GOOD, "twice"),
        (b'{"header":{%s,"\\u0061ction":"y"}}' % GOOD, "twice"),
        (b'{"header":{%s},"payload":1,"payload":2}' % GOOD, "twice"),
        (b'{"header":{%s,"Sender":"agent://boss"}}' % GOOD, "`sender`"),
        (b'{"header":{%s,"priority":"urgent"}}' % GOOD, "low, normal or high"),
        (b'{"header":{%s,"message_id":7}}' % GOOD, "string"),
        (b'{"header":{%s,"requires_ack":"perhaps"}}' % GOOD, "true or false"),
        (b'{"header":{%s,"timeout_ms":-1}}' % GOOD, "milliseconds"),
        (b'{"header":{%s,"version":"one"}}' % GOOD, "1.0"),
        (b'{"header":{%s,"content_type":"text/plain"},"payload":{}}' % GOOD, "string"),
        (b'{"header":{%s,"payload_encoding":"base64"},"payload":"!"}' % GOOD, "base64"),
        (b'{"header":{%s},"trace":{"trace_id":1}}' % GOOD, "trace.trace_id"),
    ],
)
def test_a_bad_envelope_gets_an_error_envelope_with_the_cause(caller, speaker, document, hint):
    response = post(caller, document)
    assert hint in refusal(response, "invalid_envelope")
    assert "header" in response.json and speaker.requests == []


def test_a_bad_field_in_header_form_is_refused_too(caller, plain):
    response = caller.call("GET", "/agent/plain/v1/", headers={"envelope-priority": "urgent"})
    assert "low, normal or high" in refusal(response, "invalid_envelope")

"""`app.accepts`: each encoding to each other, against the official libraries."""

import base64
import datetime
import gzip
import itertools
import random
import struct
from decimal import Decimal

import pytest
from core.support import refusal
from durable.support import reaches
from google.protobuf import json_format
from harness import Reply, wait_for
from payloads.conftest import echo
from payloads.formats import (
    ACTIONS,
    AVRO,
    DESCRIPTORS,
    FORMATS,
    JSON,
    MSGPACK,
    ORDER,
    PROTOBUF,
    SPECIAL_AVRO,
    Special,
    fault,
    post,
)


def random_order(rng):
    def integer(bits):
        return rng.choice([0, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, rng.getrandbits(rng.randrange(1, bits))])

    def text():
        return "".join(rng.choices('a"\\\0é🙂 1', k=rng.choice([0, 3, 40, 300])))

    return {
        "order_id": integer(64),
        "note": text(),
        "total": rng.uniform(-1, 1) * 10.0 ** rng.randrange(-320, 308),
        "weight": rng.randrange(-4000, 4000) / 4,
        "paid": rng.random() < 0.5,
        "speed": rng.choice(["NORMAL", "EXPRESS"]),
        "lines": [{"product_id": text(), "quantity": integer(32)} for _ in range(rng.choice([0, 2, 20]))],
        "stock": {text(): integer(64) for _ in range(rng.choice([0, 20]))},
    }


@pytest.mark.parametrize("given, read", list(itertools.permutations(FORMATS, 2)), ids=str)
def test_each_side_gets_the_same_values_in_its_own_encoding(caller, readers, given, read):
    rng = random.Random(15001)
    for order in [ORDER, *(random_order(rng) for _ in range(15))]:
        response = post(caller, read, "order", given, order)
        assert (response.status, response.headers["content-type"]) == (200, given.type), response.body
        request = readers[str(read)].requests[-1]
        assert request.headers["content-type"] == read.type
        assert read.read(request.body) == given.read(response.body) == order
        assert not [name for name in request.headers if name.lower().startswith("sidecar-")]


@pytest.mark.parametrize("given, read", [(JSON, PROTOBUF), (AVRO, JSON), (MSGPACK, AVRO)], ids=str)
@pytest.mark.parametrize("is_durable", [False, True])
def test_a_document_and_its_reply_are_converted(caller, readers, given, read, is_durable):
    header, payload = {"requires_ack": is_durable}, ORDER
    if given != JSON:
        header |= {"content_type": given.type, "payload_encoding": "base64"}
        payload = base64.b64encode(given.write(ORDER)).decode()
    document = {"header": {"recipient": f"agent://{read}", "action": "order", **header}, "payload": payload}
    response = caller.call("POST", "/api/v1/message", json=document, headers={"Accept": "application/json"})
    reply = reaches(caller, response.headers["location"])["reply"] if is_durable else response.json
    assert read.read(readers[str(read)].requests[0].body) == ORDER
    assert reply["header"].get("content_type", JSON.type) == given.type
    assert (reply["payload"] if given == JSON else given.read(base64.b64decode(reply["payload"]))) == ORDER


def test_an_event_is_converted_for_each_subscriber(mesh):
    subscribe = {"topic://order": "POST /events"}
    agents = [mesh.serve(str(f), app={"accepts": [f.type]}, actions=ACTIONS, subscribe=subscribe) for f in FORMATS]
    assert mesh.sidecar("shop").call("POST", "/topic/order", json=ORDER).status == 202
    wait_for(lambda: all(agent.requests for agent in agents), "every copy")
    assert [form.read(agent.requests[0].body) for form, agent in zip(FORMATS, agents, strict=True)] == [ORDER] * 4


@pytest.mark.parametrize(
    "to, kind",
    [
        ("json", "application/merge-patch+json"),
        ("msgpack", "Application/X-MsgPack"),
        ("x-protobuf", "application/protobuf; proto=shop.Order"),
        ("avro", "text/plain"),
    ],
)
def test_what_needs_no_conversion_is_not_even_read(caller, readers, to, kind):
    response = caller.call("POST", f"/agent/{to}/v1/order", b"\xc1 not valid", headers={"Content-Type": kind})
    [request] = readers[to].requests
    assert (request.body, request.headers["content-type"]) == (b"\xc1 not valid", kind)
    assert (response.body, response.headers["content-type"]) == (b"\xc1 not valid", kind)


def test_without_accepts_nothing_is_converted(mesh):
    agent = mesh.serve("any", echo, actions=ACTIONS)
    response = post(mesh.sidecar("caller"), "any", "order", MSGPACK, ORDER, Accept=JSON.type)
    assert agent.requests[0].body == response.body == MSGPACK.write(ORDER)
    assert agent.requests[0].headers["accept"] == JSON.type


@pytest.mark.parametrize(
    "accept, expected",
    [
        ("*/*", MSGPACK),
        ("application/avro", AVRO),
        ("application/avro;q=0.5, application/x-protobuf, application/json;q=0", PROTOBUF),
        ("application/avro, application/json", JSON),
        ("text/html", JSON),
    ],
)
def test_accept_picks_the_encoding_of_the_reply(caller, readers, accept, expected):
    response = post(caller, "json", "order", MSGPACK, ORDER, Accept=accept)
    assert response.headers["content-type"] == expected.type
    assert expected.read(response.body) == ORDER


def test_the_agent_is_asked_for_a_reply_that_can_be_converted(caller, readers):
    post(caller, "json", "free", MSGPACK, {}, **{"Accept": MSGPACK.type, "Accept-Encoding": "gzip", "Digest": "x"})
    headers = readers["json"].requests[0].headers
    assert (headers["accept"].split(",")[0], headers["accept-encoding"], headers["digest"]) == (JSON.type, None, None)


def test_an_agents_error_is_not_taken_for_its_reply_type(caller, readers):
    readers["json"].answer = lambda request: Reply(409, {"error": "sold out"})
    as_it_was, converted = (post(caller, "json", "order", form, ORDER) for form in [PROTOBUF, MSGPACK])
    assert (as_it_was.status, as_it_was.json) == (409, {"error": "sold out"})
    assert (converted.status, MSGPACK.read(converted.body)) == (409, {"error": "sold out"})


def test_a_reply_that_cannot_be_converted_is_an_error_that_says_the_agent_ran(caller, readers):
    readers["json"].answer = lambda request: ORDER | {"order_id": 2**63}
    path, cause = fault(post(caller, "json", "order", AVRO, ORDER), "app.accepts", delivered="maybe")
    assert path == "/order_id" and "the agent's reply" in cause


def test_a_missing_schema_names_its_key(caller, readers):
    refusal(post(caller, "json", "free", PROTOBUF, ORDER), "invalid_payload", "actions.free.protobuf")
    refusal(post(caller, "avro", "free", JSON, ORDER), "invalid_payload", "actions.free.avro")


def test_a_compressed_payload_is_refused_if_it_needs_converting(caller, readers):
    response = post(caller, "msgpack", "free", JSON, gzip.compress(b"{}"), **{"Content-Encoding": "gzip"})
    assert "compressed" in fault(response)[1]


def test_an_empty_protobuf_message_has_its_defaults_spelled_out(caller, readers):
    assert post(caller, "json", "order", PROTOBUF, b"").body == b""
    assert readers["json"].requests[0].json == PROTOBUF.read(b"")


SPECIAL = {
    "serial": 2**64 - 1,
    "blob": "AP8=",
    "nickname": "",
    "card": "visa",
    "names": {"-1": "a"},
    "sizes": [1, 300],
    "placed": "2026-03-01T08:30:00.123456789Z",
    "patience": "-1.500s",
    "details": {"a": [1, 2.5, None, True, {"b": "c"}], "d": None},
    "limit": 0,
    "parts": [],
}


def test_protobufs_own_types_follow_its_json_mapping(caller, readers):
    message = json_format.ParseDict(SPECIAL, Special())
    for spelling in [SPECIAL, json_format.MessageToDict(message)]:
        assert post(caller, PROTOBUF, "special", JSON, spelling).json == SPECIAL
        assert Special.FromString(readers[str(PROTOBUF)].requests[-1].body) == message
    assert MSGPACK.read(post(caller, PROTOBUF, "special", MSGPACK, {"blob": b"\0\xff"}).body)["blob"] == b"\0\xff"
    assert post(caller, PROTOBUF, "order", JSON, {"orderId": "7"}).json["order_id"] == 7


def test_avros_own_types_and_defaults(caller, readers):
    given = b'{"either": "abcd", "blob": "AP8=", "price": -1234567890123456789012.30, "next": {"either": 7}}'
    response = post(caller, "avro", "special", JSON, given)
    epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
    defaults = {"gaps": [], "next": None, "blob": b"", "code": b"ab", "price": None, "placed": epoch}
    own = {"either": "abcd", "blob": b"\0\xff", "price": Decimal("-1234567890123456789012.30")}
    datum = SPECIAL_AVRO.read(readers["avro"].requests[0].body)
    assert datum == defaults | own | {"next": defaults | {"either": 7}}
    assert type(datum["next"]["either"]) is int
    assert b'"price":-1234567890123456789012.30' in response.body and response.json["blob"] == "AP8="


def test_a_short_fraction_fits_a_32_bit_float(caller, readers):
    assert post(caller, "avro", "order", JSON, ORDER | {"weight": 0.1}).json["weight"] == 0.1
    assert AVRO.read(readers["avro"].requests[0].body)["weight"] == struct.unpack("f", struct.pack("f", 0.1))[0]


def test_a_descriptor_set_serves_as_well_as_its_source(mesh):
    (mesh.folder / "shop.binpb").write_bytes(DESCRIPTORS)
    action = {"protobuf": {"file": "shop.binpb", "payload": "shop.Order"}}
    agent = mesh.serve("shop", app={"accepts": [JSON.type]}, actions={"order": action})
    # With no type for the reply, it stays as the agent wrote it.
    assert post(mesh.sidecar("caller"), "shop", "order", PROTOBUF, ORDER).json == {"ok": True}
    assert agent.requests[0].json == ORDER

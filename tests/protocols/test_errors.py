"""A sidecar's error comes in the form that its caller reads."""

import json
import socket

import pytest

ABSENT = "/agent/absent/v1"
JSON = {"Content-Type": "application/json"}


def rpc(id, **more):
    return {"jsonrpc": "2.0", "id": id, "method": "ping", **more}


@pytest.fixture(scope="module")
def caller(shared, start):
    return start.caller(shared)


@pytest.mark.parametrize("id", [0, 'a"é', 2**70])
@pytest.mark.parametrize("padding", [0, 500_000])
def test_a_json_rpc_error_has_the_requests_id(caller, id, padding):
    response = caller.call("POST", ABSENT, json=rpc(id, params={"text": "x" * padding}))
    assert (response.status, response.error, response.json["id"]) == (502, "unknown_agent", id)
    error = response.json["error"]
    assert (error["code"], error["data"]["key"], error["data"]["delivered"]) == (-32603, "discovery", "no")


def test_a_chunked_request_and_one_that_is_refused_at_once_get_their_ids(caller):
    body = json.dumps(rpc(5)).encode()
    assert caller.call("POST", ABSENT, iter([body[:9], body[9:]]), headers=JSON).json["id"] == 5
    refusal = caller.call("POST", "/agent/no_such_name/v1", body, headers=JSON).json
    assert (refusal["id"], refusal["error"]["code"]) == (5, -32600)


def test_each_request_of_a_batch_gets_an_error(caller):
    response = caller.call("POST", ABSENT, json=[rpc(1), {"jsonrpc": "2.0", "method": "note"}, rpc("b")])
    assert [answer["id"] for answer in response.json] == [1, "b"]


def test_a_request_whose_id_cannot_be_read_gets_a_null_one(caller):
    assert caller.call("POST", ABSENT, b'{"jsonrpc": "2.0", "id": 1', headers=JSON).json["id"] is None


def test_a2a_1_0_gets_its_details_as_error_info(caller):
    [info] = caller.call("POST", ABSENT, json=rpc(1), headers={"A2A-Version": "1.0"}).json["error"]["data"]
    error = caller.call("POST", f"{ABSENT}/message:send", json={}).json["error"]
    assert (error["code"], error["status"]) == (502, "UNAVAILABLE")
    assert info["metadata"]["code"] == error["details"][0]["metadata"]["code"] == "unknown_agent"


def test_other_apis_keep_their_problem_details(caller):
    for method, path, body in [("GET", "/tasks/1", None), ("POST", "/pay", {"method": "card", "id": 1})]:
        assert caller.call(method, ABSENT + path, json=body).headers["Content-Type"] == "application/problem+json"


def test_an_mcp_session_is_not_found_only_if_the_call_did_not_run(pair):
    agent, caller = pair("mcp", lambda _: None)
    call, session = rpc(1, method="tools/call", params={"name": "x"}), {"Mcp-Session-Id": "s"}
    assert caller.call("POST", "/agent/a/v1/mcp", json=call, headers=session).status == 502
    agent.stop()
    response = caller.call("POST", "/agent/a/v1/mcp", json=call, headers=session)
    assert (response.status, response.json["id"]) == (404, 1)


def test_an_error_does_not_wait_for_a_stream_to_end(caller):
    head = f"POST {ABSENT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked"
    with socket.create_connection(tuple(caller.outbound.split(":")), timeout=30) as connection:
        connection.sendall(f"{head}\r\n\r\n1\r\n[\r\n".encode())
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 502")

"""What an agent's call takes from the call whose trace context it carries, and when it takes nothing."""

import threading

import pytest
from core.support import arrived, refusal
from durable.support import post, reaches
from harness import Reply, wait_for

HURRIED = {"envelope-session-id": "order-7", "envelope-timeout-ms": "60000"}


def context(request):
    return {name: request.headers[name] for name in ["traceparent", "tracestate"]}


def inherited(headers):
    """Whether a call has the session, and whether it has a deadline."""
    return headers.get("envelope-session-id") == "order-7", "envelope-timeout-ms" in headers


@pytest.fixture(scope="module")
def user(shared_mesh):
    return shared_mesh.sidecar("user")


@pytest.fixture(scope="module")
def last(shared_mesh):
    return shared_mesh.serve("last", lambda request: {name.lower(): text for name, text in request.headers.items()})


@pytest.fixture(scope="module")
def shared_middle(shared_mesh, last):
    return shared_mesh.serve("middle", inbound={"max_visits": 1})


@pytest.fixture
def middle(shared_middle):
    """`middle.onward(headers)` calls the last agent, and gives the headers that it got."""
    shared_middle.requests.clear()
    sidecar = shared_middle.sidecar
    shared_middle.onward = lambda headers: sidecar.call("GET", "/agent/last/v1/", headers=headers).json
    return shared_middle


def ask(user, headers=HURRIED):
    return user.call("GET", "/agent/middle/v1/", headers=headers)


def test_a_calls_own_session_wins_and_so_does_the_earlier_deadline(user, middle):
    def onward(request, millis):
        return middle.onward(context(request) | {"envelope-session-id": "own", "envelope-timeout-ms": millis})

    middle.answer = lambda request: [onward(request, "30000"), onward(request, "900000")]
    shorter, longer = ask(user).json
    assert shorter["envelope-session-id"] == "own"
    assert int(shorter["envelope-timeout-ms"]) <= 30000 < int(longer["envelope-timeout-ms"]) <= 60000


def test_the_first_callers_deadline_ends_the_whole_chain(mesh, stall):
    mesh.serve("last", stall)
    outcomes = []
    middle = mesh.serve("middle")
    middle.answer = lambda request: outcomes.append(
        middle.sidecar.call("GET", "/agent/last/v1/slow", headers=context(request))
    )
    user = mesh.sidecar("user", outbound={"default": {"timeouts": {"total": "3s"}}})
    assert user.call("POST", "/agent/middle/v1/").status in (502, 504)
    refusal(wait_for(lambda: outcomes)[0], "timeout", "timeouts.total", "maybe")


def test_work_that_outlives_its_call_inherits_nothing_even_from_the_next_call(user, middle):
    middle.answer = lambda request: Reply(202)
    traced = HURRIED | {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    ask(user, traced)
    old = context(middle.requests[0])
    assert inherited(middle.onward(old)) == (False, False)

    middle.answer = lambda request: [middle.onward(old), middle.onward(context(request))]
    assert [inherited(headers) for headers in ask(user, traced).json] == [(False, False), (True, True)]


def test_a_call_made_right_after_the_answer_inherits_nothing(user, middle):
    later = []

    def answer_then_call(request):
        request.handler.wfile.write(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        later.append(inherited(middle.onward(context(request))))

    middle.answer = answer_then_call
    assert [ask(user).status for _ in range(30)] == [202] * 30
    wait_for(lambda: len(later) == 30)
    assert set(later) == {(False, False)}


def test_a_call_is_open_while_its_response_streams(user, middle, background):
    may_end = threading.Event()

    def stream(request):
        request.handler.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n")
        may_end.wait(60)
        request.handler.wfile.write(b"0\r\n\r\n")

    middle.answer = stream
    response = background(ask, user)
    arrived(middle)
    assert [inherited(middle.onward(context(middle.requests[0]))) for _ in range(3)] == [(True, True)] * 3
    may_end.set()
    assert response.result(60).body == b"x"
    assert inherited(middle.onward(context(middle.requests[0]))) == (False, False)


@pytest.mark.parametrize(
    "change",
    [
        {"traceparent": f"00-{'3' * 32}-{'4' * 16}-01"},
        {"tracestate": "a2a-sidecar=" + "0" * 24},
        {"tracestate": "a2a-sidecar=" + "f" * 24},
        {"tracestate": "a2a-sidecar=junk,,="},
    ],
)
def test_another_trace_or_a_wrong_handle_inherits_nothing(user, middle, change):
    middle.answer = lambda request: middle.onward(context(request) | change)
    assert inherited(ask(user).json) == (False, False)


def test_a_document_inherits_like_a_plain_call(user, middle):
    document = {"header": {"recipient": "agent://last/v1", "action": "work"}}
    send = middle.sidecar.call
    middle.answer = lambda request: send("POST", "/api/v1/message", json=document, headers=context(request)).json
    assert inherited(ask(user).json["payload"]) == (True, True)


def test_an_agent_cannot_write_the_chain(user, middle):
    middle.answer = lambda request: "served"
    assert ask(user, {"sidecar-chain": "agent://middle/v1"}).json == "served"


def test_an_agent_that_calls_itself_is_a_loop(middle):
    cause = refusal(ask(middle.sidecar), "cycle", "inbound.max_visits")
    assert cause.endswith(": agent://middle/v1 -> agent://middle/v1") and not middle.requests


def test_a_durable_message_inherits_the_session_but_no_deadline_or_chain(user, middle):
    def answer(request):
        if request.target == "/later":
            return dict(request.headers)
        headers = context(request) | {"envelope-requires-ack": "true"}
        return middle.sidecar.call("POST", "/agent/middle/v1/later", headers=headers).headers["location"]

    middle.answer = answer
    reaches(middle.sidecar, ask(user).json)
    headers = middle.requests[-1].headers
    assert headers["envelope-session-id"] == "order-7" and int(headers["envelope-timeout-ms"]) > 60000


def test_a_durable_message_passes_on_its_session_and_starts_a_new_chain(middle, last):
    def back(request):
        return "served" if request.target == "/" else ask(last.sidecar, context(request)).json

    earlier, last.answer, middle.answer = last.answer, back, back
    try:
        status = reaches(middle.sidecar, post(middle.sidecar, to="agent://last/v1", session_id="order-7"))
    finally:
        last.answer = earlier
    assert status["reply"]["payload"] == "served"
    assert middle.requests[0].headers["envelope-session-id"] == "order-7"

"""What several of these tests share."""

import contextlib
import http.client
import socket
import threading

from harness import Response, wait_for

CLASSES = {
    "business": {
        400: ["invalid_envelope", "invalid_request", "unknown_action", "invalid_payload", "unsupported_version"],
        401: ["unauthenticated"],
        403: ["forbidden"],
        404: ["not_found"],
        413: ["too_large"],
        508: ["cycle"],
    },
    "retryable": {429: ["rate_limited"], 503: ["overloaded"]},
    "system": {
        502: ["unknown_agent", "unreachable", "identity_mismatch", "app_unreachable"],
        503: ["circuit_open"],
        504: ["timeout"],
    },
}
MEANINGS = {
    code: (kind, status) for kind, statuses in CLASSES.items() for status, codes in statuses.items() for code in codes
}


def refusal(response, code, key=None, delivered="no"):
    """Checks all that a sidecar's error promises, in either form, and gives its cause."""
    assert response.error == code, (response.status, response.body)
    if response.headers["content-type"] == "application/problem+json":
        error = response.json
    else:
        assert response.json["header"]["status"] == "error"
        error = response.json["payload"]["error"]
    assert (error["class"], response.status) == MEANINGS[code]
    assert error["code"] == code
    assert response.headers["sidecar-delivered"] == error["delivered"] == delivered
    if key:
        assert error["key"].endswith(key)
    if error["class"] == "retryable":
        assert int(response.headers["retry-after"]) >= 1
        assert response.headers["x-ratelimit-retryafter"] == response.headers["retry-after"]
    return error["detail"]


class Stall:
    """An agent's answer that keeps each call for a path under /slow waiting until it is released."""

    def __init__(self):
        self._released = threading.Event()
        self.release = self._released.set

    def __call__(self, request):
        if request.target.startswith("/slow"):
            self._released.wait(120)
        return {"target": request.target}


def named(name):
    """An agent's answer that says who gave it."""
    return lambda request: name


def arrived(agent, count=1):
    wait_for(lambda: len(agent.requests) >= count, f"{count} calls at the agent")


def targets(agent):
    return [request.target for request in agent.requests]


def connect(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=60)


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Response(response.status, response.headers, response.read())


def is_closed(connection):
    """Waits for the other end to send or close, and says which it did."""
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


@contextlib.contextmanager
def load(background, call, threads=4):
    """Repeats `call` in several threads for as long as the block lasts, and collects its results."""
    results, done = [], threading.Event()

    def repeat():
        while not done.is_set():
            results.append(call())

    futures = [background(repeat) for _ in range(threads)]
    try:
        yield results
    finally:
        done.set()
    for future in futures:
        future.result(90)


def more(results, count=20):
    """Waits until a load has made `count` further calls."""
    goal = len(results) + count
    wait_for(lambda: len(results) >= goal, "further calls")

"""An agent's side of its sidecar: calls out, and handlers for calls in."""

import http.client
import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from contextvars import copy_context
from http.server import ThreadingHTTPServer
from typing import Any, TypeVar, overload
from urllib.parse import urlsplit

from ._errors import BusinessError, CallError, SystemFailure, from_agent, from_sidecar
from ._message import MESSAGE_PATH, TRACE_HEADERS, Message, current_trace, encode
from ._server import Handler, Server

Callback = Callable[[Message | None, CallError | None], object]
Trace = Mapping[str, str]
H = TypeVar("H", bound=Handler)

TIMEOUT = 30.0
# Lets the sidecar's own timeout come first, as that knows whether the call was delivered.
GRACE = 2.0


class Agent:
    """Safe to share among threads. `url` is the sidecar's, by default `$A2A_SIDECAR_URL`."""

    def __init__(self, url: str | None = None) -> None:
        self._url = url or os.environ.get("A2A_SIDECAR_URL") or "http://127.0.0.1:15001"
        parts = urlsplit(self._url)
        if parts.scheme != "http" or not parts.netloc:
            raise ValueError(f"the sidecar's URL must be http://HOST:PORT, not {self._url!r}")
        self._address = parts.netloc
        self._handlers: dict[str, Handler] = {}

    def handle(self, action: str) -> Callable[[H], H]:
        """Decorates the function that gets this action's messages, and returns the reply's payload."""

        def register(handler: H) -> H:
            self._handlers[action] = handler
            return handler

        return register

    def server(self, port: int) -> ThreadingHTTPServer:
        """Binds to loopback. `serve_forever()` then runs the handlers, each call on a thread."""
        return Server(port, self._handlers)

    @overload
    def send_request(
        self,
        target: str,
        action: str,
        payload: Any = None,
        callback: None = None,
        *,
        timeout: float = TIMEOUT,
        trace: Trace | None = None,
        **header: Any,
    ) -> Message: ...

    @overload
    def send_request(
        self,
        target: str,
        action: str,
        payload: Any,
        callback: Callback,
        *,
        timeout: float = TIMEOUT,
        trace: Trace | None = None,
        **header: Any,
    ) -> None: ...

    def send_request(
        self,
        target: str,
        action: str,
        payload: Any = None,
        callback: Callback | None = None,
        *,
        timeout: float = TIMEOUT,
        trace: Trace | None = None,
        **header: Any,
    ) -> Message | None:
        """Gives the reply or raises a CallError. `timeout` is in seconds, and other keywords are header fields.

        With a callback it returns at once, and another thread calls `callback(reply, error)` once.
        """
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
        header |= {"recipient": target, "action": action, "timeout_ms": math.ceil(timeout * 1000)}
        request = _request(header, payload, trace)
        if callback is None:
            return self._call(request, timeout)

        def call_back() -> None:
            try:
                reply = self._call(request, timeout)
            except CallError as error:
                callback(None, error)
            else:
                callback(reply, None)

        threading.Thread(target=copy_context().run, args=(call_back,), daemon=False).start()
        return None

    def send_message(
        self, target: str, action: str, payload: Any = None, *, trace: Trace | None = None, **header: Any
    ) -> str:
        """Sends a durable message, and gives its id once the sidecar has it on disk."""
        return self._store(header | {"recipient": target, "action": action}, payload, trace)

    def publish_event(self, topic: str, event: Any = None, *, trace: Trace | None = None, **header: Any) -> str:
        """Like `send_message`, to each subscriber of `a/b` or `topic://a/b`. The action is `a_b`."""
        return self._store(header | {"recipient": topic if "://" in topic else f"topic://{topic}"}, event, trace)

    def _store(self, header: dict[str, Any], payload: Any, trace: Trace | None) -> str:
        request = _request(header | {"requires_ack": True}, payload, trace)
        response, receipt = self._exchange("POST", MESSAGE_PATH, TIMEOUT, *request)
        return str(_reply(response.status, receipt).header["correlation_id"])

    def _call(self, request: tuple[bytes, Trace], timeout: float) -> Message:
        deadline = time.monotonic() + timeout
        response, answer = self._exchange("POST", MESSAGE_PATH, timeout, *request)
        location = response.getheader("location", "")
        if response.status != 202 or not location.startswith(f"{MESSAGE_PATH}s/"):
            return _reply(response.status, answer, _retry_after(response))
        # The sidecar has stored the request, and keeps its reply for us.
        while (left := deadline - time.monotonic()) > 0:
            wait = f"{'&' if '?' in location else '?'}wait={math.ceil(left * 1000)}ms"
            _, status = self._exchange("GET", location + wait, left, None, {})
            match status["state"]:
                case "completed":
                    return _reply(status.get("reply_status", 200), status.get("reply", {}))
                case "dead" if "error" in status:
                    raise from_sidecar(status["error"])
                case "dead" | "cancelled":
                    raise BusinessError(status["state"], f"see {location}")
        raise SystemFailure("timeout", f"there is no reply yet, and the sidecar goes on trying; see {location}")

    def _exchange(
        self, method: str, target: str, timeout: float, body: bytes | None, trace: Trace
    ) -> tuple[http.client.HTTPResponse, Any]:
        try:
            with closing(http.client.HTTPConnection(self._address, timeout=timeout + GRACE)) as connection:
                connection.request(method, target, body, {"Content-Type": "application/json", **trace})
                response = connection.getresponse()
                content = response.read()
        except (OSError, http.client.HTTPException) as cause:
            code = "timeout" if isinstance(cause, TimeoutError) else "sidecar_unreachable"
            error = SystemFailure(code, f"the sidecar at {self._url}: {cause}")
            error.delivered = "no" if body and isinstance(cause, ConnectionRefusedError) else "maybe"
            raise error from cause
        try:
            answer = json.loads(content)
            if "sidecar-error" in response.headers:
                raise from_sidecar(answer.get("payload", {}).get("error", answer), _retry_after(response))
            if ("header" if body else "state") not in answer:
                raise ValueError("it is no sidecar's")
        except (ValueError, TypeError, RecursionError) as cause:
            raise SystemFailure("invalid_reply", f"the answer from {self._url} cannot be read: {cause}") from cause
        return response, answer


def _request(header: dict[str, Any], payload: Any, trace: Trace | None) -> tuple[bytes, Trace]:
    """The document and its HTTP headers."""
    trace = current_trace.get({}) if trace is None else trace
    document = {"header": header, "payload": payload, "trace": {"trace_id": trace.get("trace_id", "")}}
    return encode(document), {name: trace[name] for name in TRACE_HEADERS if name in trace}


def _reply(status: int, document: dict[str, Any], retry_after: int | None = None) -> Message:
    reply = Message(document.get("header", {}), document.get("payload"))
    if status >= 400 or reply.header.get("status") == "error":
        raise from_agent(status, reply.payload, retry_after)
    return reply


def _retry_after(response: http.client.HTTPResponse) -> int | None:
    seconds = response.getheader("retry-after", "")
    return int(seconds) if seconds.isdecimal() and len(seconds) < 10 else None

"""Runs a mix of everyday traffic through sidecars, and fails if any call does. It needs only Python.

    python3 scripts/mixed_load.py BINARY [CALLS]

`scripts/dist` records its profile under this load, which shares no code, client or payload with the benchmark.
"""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

CALLERS = 16
JSON = {"Content-Type": "application/json"}
# The user's settings must not send calls or spans anywhere else.
FOREIGN = re.compile(r"OTEL_.*|A2A_SIDECAR_.*|.*_PROXY|RUST_LOG", re.IGNORECASE)
WORDS = "the agent reads each order and asks a model whether stock should move before Friday".split()
SCHEMA = {
    "type": "object",
    "required": ["user", "messages"],
    "properties": {"user": {"type": "integer"}, "messages": {"type": "array", "items": {"required": ["text"]}}},
}


class Agent(BaseHTTPRequestHandler):
    """Stands for every kind of agent, and for a collector of spans."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def respond(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/stream":
            return self.stream()
        if self.path in ("/mcp", "/a2a"):
            task = {"task": {"id": os.urandom(8).hex(), "status": {"state": "TASK_STATE_COMPLETED"}}}
            result = task if self.path == "/a2a" else {"content": [{"type": "text", "text": "done"}]}
            body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()
        elif self.path == "/v1/traces":
            body = b""
        elif not body:
            body = json.dumps({"path": self.path, "words": WORDS}).encode()
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("Content-Type", self.headers.get("Content-Type", "application/json"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = respond

    def stream(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in [*(f'data: {{"token": "{word}"}}\n\n' for word in WORDS), ""]:
            self.wfile.write(f"{len(event):x}\r\n{event}\r\n".encode())
            self.wfile.flush()

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class AgentServer(ThreadingTCPServer):
    """Not http.server's own, which first asks DNS for its name, and on a Mac may wait long for that."""

    daemon_threads = True
    request_queue_size = 256


@contextlib.contextmanager
def serve_agent() -> Iterator[int]:
    """Gives its port."""
    with AgentServer(("127.0.0.1", 0), Agent) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class Caller:
    """One client on one connection. Each public method makes one kind of call."""

    def __init__(self, port: int, seed: int) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=120)
        self._random = random.Random(seed)

    def _request(
        self, method: str, url: str, body: object = None, headers: dict[str, str] = JSON, status: int = 200
    ) -> bytes:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self._connection.request(method, url, data, headers)
        response = self._connection.getresponse()
        content = response.read()
        if response.status != status:
            raise RuntimeError(f"{method} {url} got {response.status}: {content[:500]!r}")
        return content

    def _chat(self) -> dict[str, object]:
        """From about 100 bytes to 10 KiB, and mostly small."""
        count = min(int(self._random.paretovariate(1)), 40)
        texts = [" ".join(self._random.choices(WORDS, k=self._random.randint(5, 70))) for _ in range(count)]
        return {"user": self._random.randrange(10**6), "messages": [{"text": text, "score": 0.5} for text in texts]}

    def _store(self, url: str, body: object, headers: dict[str, str] = JSON) -> str:
        return str(json.loads(self._request("POST", url, body, headers, 202)).get("message_id"))

    def post(self) -> None:
        body = json.dumps(self._chat()).encode()
        if self._request("POST", "/agent/plain/v1/chat", body) != body:
            raise RuntimeError("a body was changed on its way")

    def get(self) -> None:
        self._request("GET", f"/agent/plain/v1/orders/{self._random.randrange(1000)}?full=1", headers={"Accept": "*/*"})

    def proxied(self) -> None:
        trace = f"00-{self._random.randbytes(16).hex()}-{self._random.randbytes(8).hex()}-01"
        headers = JSON | {"traceparent": trace, "Authorization": "Bearer t", "User-Agent": "mixed-load"}
        self._request("PUT", "http://plain.agent/notes", self._chat(), headers)

    def in_session(self) -> None:
        headers = JSON | {"envelope-session-id": f"s{self._random.randrange(50)}", "envelope-timeout-ms": "100000"}
        self._request("POST", "/agent/plain/v1/chat", self._chat(), headers)

    def document(self) -> None:
        header = {"recipient": "agent://plain/v1", "action": "chat"}
        self._request("POST", "/api/v1/message", {"header": header, "payload": self._chat()})

    def checked(self) -> None:
        accept = self._random.choice(["application/json", "application/msgpack"])
        self._request("POST", "/agent/guarded/v1/chat", self._chat(), JSON | {"Accept": accept})

    def signed(self) -> None:
        self._request("POST", "/agent/sealed/v1/chat", self._chat())

    def mcp(self) -> None:
        params = {"name": "summarize", "arguments": self._chat()}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        self._request("POST", "/agent/mcp/v1/mcp", request, JSON | {"Accept": "application/json, text/event-stream"})

    def a2a(self) -> None:
        params = {"message": {"role": "ROLE_USER", "parts": self._chat()["messages"]}}
        self._request(
            "POST", "/agent/a2a/v1/a2a", {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
        )

    def stream(self) -> None:
        self._request("POST", "/agent/plain/v1/stream", self._chat())

    def upload(self) -> None:
        body = bytes(self._random.randrange(20_000, 2_000_000))
        self._request("PUT", "/agent/plain/v1/file", body, {"Content-Type": "application/octet-stream"})

    def not_found(self) -> None:
        self._request("GET", "/agent/plain/v1/missing", status=404)
        self._connection.close()

    def durable(self) -> None:
        headers = JSON | {"envelope-requires-ack": "true"}
        *_, last = (self._store("/agent/plain/v1/chat", self._chat(), headers) for _ in range(4))
        status = json.loads(self._request("GET", f"/api/v1/messages/{last}?wait=60s"))
        if status["state"] != "completed":
            raise RuntimeError(f"a durable message did not complete: {status}")

    def publish(self) -> None:
        self._store("/topic/chats", self._chat())

    def workflow(self) -> None:
        self._store("/api/v1/workflows/review", self._chat())

    def run(self, calls: int) -> None:
        weights: dict[Callable[[], None], float] = {
            self.post: 42,
            self.get: 16,
            self.proxied: 10,
            self.in_session: 4,
            self.document: 8,
            self.checked: 4,
            self.signed: 2,
            self.mcp: 4,
            self.a2a: 4,
            self.stream: 2,
            self.upload: 0.3,
            self.not_found: 1,
            self.durable: 3,
            self.publish: 1,
            self.workflow: 0.7,
        }
        with contextlib.closing(self._connection):
            for call in self._random.choices(list(weights), list(weights.values()), k=calls):
                call()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def sidecar(binary: Path, folder: Path, name: str, wrapper: Sequence[str] = (), **sections: object) -> Iterator[int]:
    """Gives its outbound port. It is stopped by SIGTERM, as an instrumented binary writes its counts at its exit."""
    outbound, metrics = free_port(), free_port()
    config = folder / f"{name}-{outbound}.yaml"
    config.write_text(json.dumps({"agent": name, "listen": {"outbound": outbound, "metrics": metrics}, **sections}))
    env = {key: value for key, value in os.environ.items() if not FOREIGN.fullmatch(key)}
    env["A2A_SIDECAR_HOME"] = str(folder / "home")
    log = config.with_suffix(".log")
    with log.open("wb") as output:
        process = subprocess.Popen([*wrapper, binary, "run", "--config", config], env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not is_ready(metrics):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not start: {log.read_text()}")
            time.sleep(0.05)
        yield outbound
    finally:
        process.terminate()
        process.wait(60)
    if process.returncode != 0:
        raise RuntimeError(f"{name} exited with {process.returncode}: {log.read_text()[-2000:]}")


def main(binary: Path, calls: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        agent = stack.enter_context(serve_agent())

        def start(name: str, **sections: object) -> int:
            return stack.enter_context(sidecar(binary, folder, name, (), **sections))

        app = {"url": agent}
        (folder / "chat.json").write_text(json.dumps(SCHEMA))
        start("plain", app=app, subscribe={"topic://chats": "POST /chat"})
        start(
            "guarded",
            app=app | {"accepts": ["application/json"]},
            actions={"chat": {"allow": ["agent://caller"], "schema": "chat.json"}},
            telemetry={"otlp": f"http://127.0.0.1:{agent}/v1/traces"},
        )
        start("sealed", app=app, inbound={"seal": "sign"})
        for speaks in ["mcp", "mcp", "a2a"]:
            start(speaks, app=app | {"speaks": speaks, "rpc_path": f"/{speaks}"})
        step = {"call": "agent://plain/v1", "action": "chat"}
        steps = {"draft": step | {"input": "input"}, "judge": step | {"needs": ["draft"], "input": "steps.draft"}}
        workflows = {"review": {"steps": steps, "output": "steps.judge.user"}}
        port = start("caller", workflows=workflows, outbound={"agent://sealed": {"seal": "sign"}})

        # Alone, as an idle sidecar is called, then together, as a busy one is.
        Caller(port, CALLERS).run(calls // 4)
        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(lambda seed: Caller(port, seed).run(calls * 3 // 4 // CALLERS), range(CALLERS)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 60_000)

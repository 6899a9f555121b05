"""An agent in a thread of the test, which records what it gets."""

import contextlib
import json as jsonlib
import socket
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .wait import free_port


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    handler: BaseHTTPRequestHandler

    @property
    def json(self):
        return jsonlib.loads(self.body)


@dataclass
class Reply:
    """A body that is not bytes is sent as JSON."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


class Agent:
    """`answer(request)` gives a Reply, a JSON value, or None to close the connection with nothing more sent."""

    def __init__(self, answer=None):
        self.answer = answer or (lambda request: {"ok": True})
        self.requests = []
        self.port = free_port()
        # An `ssl.SSLContext`, for HTTPS.
        self.tls = None
        self._connections = set()
        self._server = None

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.agent = self
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        """Stops as a crash would: open connections are cut."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        if self.server.agent.tls:
            self.request = self.server.agent.tls.wrap_socket(self.request, True, do_handshake_on_connect=False)
        super().setup()

    def handle(self):
        self.server.agent._connections.add(self.connection)
        with contextlib.suppress(OSError):
            super().handle()
        self.server.agent._connections.discard(self.connection)

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def _read_body(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline().strip() or b"0", 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _serve(self):
        request = Request(self.command, self.requestline.split(" ")[1], self.headers, self._read_body(), self)
        self.server.agent.requests.append(request)
        reply = self.server.agent.answer(request)
        if reply is None:
            self.close_connection = True
            return
        reply = reply if isinstance(reply, Reply) else Reply(body=reply)
        body, headers = reply.body, reply.headers
        if not isinstance(body, bytes):
            body, headers = jsonlib.dumps(body).encode(), {"Content-Type": "application/json", **headers}
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

"""HTTP/1 over bare sockets, for tests that must choose or see every byte."""

import contextlib
import json
import socket
import socketserver
import struct
import threading
from dataclasses import dataclass, field

from harness import free_port

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
EVENTS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


def head(start, *headers):
    return "".join(f"{line}\r\n" for line in (start, *headers, "")).encode("latin-1")


def request(method="GET", target="/", *headers):
    return head(f"{method} {target} HTTP/1.1", "Host: localhost", *headers)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@dataclass
class Message:
    start: list
    headers: list
    body: bytes = b""
    trailers: list = field(default_factory=list)
    is_complete: bool = False

    @property
    def status(self):
        return int(self.start[1])

    @property
    def json(self):
        return json.loads(self.body)

    def all(self, name):
        return [value for key, value in self.headers if key.lower() == name]

    def get(self, name):
        return next(iter(self.all(name)), None)


class Wire:
    """Either end of a connection."""

    def __init__(self, connection):
        connection.settimeout(60)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.input = connection, connection.makefile("rb")

    @classmethod
    def to(cls, port):
        return cls(socket.create_connection(("127.0.0.1", port)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.input.close()
        self.socket.close()

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def send(self, *parts):
        for part in parts:
            self.socket.sendall(part)
        return self

    def wait_for_close(self):
        with contextlib.suppress(ConnectionError):
            while self.input.read1(1 << 16):
                pass

    def read_head(self):
        """The next message without its body, or None if the connection ends first."""
        with contextlib.suppress(EOFError, ConnectionError):
            return Message(self._line().split(" ", 2), self._fields())

    def read_chunk(self):
        size = int(self._line().split(";")[0], 16)
        if not size:
            return b""
        data = self.input.read(size)
        if len(data) == size:
            self.input.readline()
        return data or self._line()

    def read_body(self, message):
        parts = []
        with contextlib.suppress(EOFError, ConnectionError):
            if message.get("transfer-encoding"):
                parts.extend(iter(self.read_chunk, b""))
                message.trailers, message.is_complete = self._fields(), True
            elif message.get("content-length") or not message.start[0].startswith("HTTP/"):
                length = int(message.get("content-length") or 0)
                parts.append(self.input.read(length))
                message.is_complete = len(parts[0]) == length
            else:
                parts.append(self.input.read())
                message.is_complete = True
        message.body = b"".join(parts)
        return message

    def read_response(self, method="GET"):
        while (response := self.read_head()) and response.status in (100, 103):
            pass
        if response and (method == "HEAD" or response.status in (101, 204, 304)):
            response.is_complete = True
            return response
        return response and self.read_body(response)

    def _line(self):
        line = self.input.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return line.rstrip(b"\r\n").decode("latin-1")

    def _fields(self):
        lines = (line.split(":", 1) for line in iter(self._line, ""))
        return [(name, value.strip(" \t")) for name, value in lines]


def exchange(port, *parts):
    """The response to one request, on a connection of its own."""
    with Wire.to(port) as wire:
        return wire.send(*parts).read_response(parts[0].split(b" ", 1)[0].decode())


class RawAgent(socketserver.ThreadingTCPServer):
    """Calls `answer(wire, request)` for each request's head, and keeps the connection if that gives something true."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, answer, port=None):
        self.answer, self.requests, self.port = answer, [], port or free_port()
        super().__init__(("127.0.0.1", self.port), None)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, connection, _):
        with Wire(connection) as wire, contextlib.suppress(OSError):
            while request := wire.read_head():
                self.requests.append(request)
                if not self.answer(wire, request):
                    return

    def stop(self):
        self.shutdown()
        self.server_close()


def replying(*parts, close=False):
    """An answer that reads the request's body, then sends these bytes."""

    def answer(wire, request):
        wire.read_body(request)
        wire.send(*parts)
        return not close

    return answer

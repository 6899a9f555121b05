"""An agent for what nginx cannot serve. It does as little as it can, so that the proxies set the pace.

/bytes/N     reads the request's body, and answers N bytes
/events/N    N events, a millisecond apart, each with the time at which it was sent
/quiet       one event, and then nothing for as long as the agent runs
"""

import contextlib
import re
import socket
import sys
import threading
import time

from rig import LOAD_CPU, Rig, free_port

BLOCK = memoryview(bytes(1 << 20))
EVENT_STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
HEAD_END = b"\r\n\r\n"

quiet_streams: list[socket.socket] = []


def start_stream_agent(rig: Rig) -> int:
    port = free_port()
    rig.serve(LOAD_CPU, port, sys.executable, __file__, port)
    return port


def serve(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            path, received = read_request(connection)
            match path.split("/")[1:]:
                case ["bytes", size]:
                    send_bytes(connection, int(size), received)
                case ["events", count]:
                    send_events(connection, int(count))
                case ["quiet"]:
                    connection.sendall(EVENT_STREAM + event())
                    quiet_streams.append(connection)
                    return
                case _:
                    send_bytes(connection, 0, received)
    connection.close()


def read_request(connection: socket.socket) -> tuple[str, int]:
    """Gives the path, and the size of the body, which it discards."""

    def receive(most: int) -> bytes:
        if data := connection.recv(most):
            return data
        raise EOFError

    start = b""
    while HEAD_END not in start:
        start += receive(4096)
    head, _, body = start.partition(HEAD_END)
    declared = re.search(rb"\ncontent-length: (\d+)", head.lower())
    length, received = int(declared[1]) if declared else 0, len(body)
    while received < length:
        received += len(receive(min(length - received, 1 << 16)))
    return head.split(b" ", 2)[1].decode(), received


def send_bytes(connection: socket.socket, size: int, received: int) -> None:
    head = f"HTTP/1.1 200 OK\r\ncontent-length: {size}\r\nx-received: {received}\r\n\r\n".encode()
    first = min(size, 4096)
    connection.sendall(head + BLOCK[:first])
    for sent in range(first, size, len(BLOCK)):
        connection.sendall(BLOCK[: size - sent])


def send_events(connection: socket.socket, count: int) -> None:
    connection.sendall(EVENT_STREAM)
    for _ in range(count):
        time.sleep(0.001)
        connection.sendall(event())
    connection.sendall(b"0\r\n\r\n")


def event() -> bytes:
    data = b"data: %d\n\n" % time.monotonic_ns()
    return b"%x\r\n%s\r\n" % (len(data), data)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=4096) as listener:
        while True:
            threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

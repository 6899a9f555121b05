"""A WebSocket agent that repeats what it is told."""

import socket

from harness import free_port
from websockets.exceptions import ConnectionClosed


class Echo:
    def __init__(self):
        self.port, self.requests, self.close_codes = free_port(), [], []

    def screen(self, connection, request):
        self.requests.append(request)
        return connection.respond(401, "who?") if request.path == "/private" else None

    def choose(self, _, subprotocols):
        return min(subprotocols, default=None)

    def talk(self, connection):
        try:
            connection.send("welcome")
            while (message := connection.recv()) not in ("leave", "crash"):
                connection.send(message)
            if message == "crash":
                connection.socket.shutdown(socket.SHUT_RDWR)
            connection.close(4001, "asked to")
        except ConnectionClosed as closed:
            self.close_codes.append(closed.rcvd and closed.rcvd.code)

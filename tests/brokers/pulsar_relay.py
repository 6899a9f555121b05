"""Stands before pulsar-lite and adds to its messages the checksum that Apache Pulsar sends and the Rust client needs.

The server listens on the same port of another loopback address, so redirecting a lookup changes no length.
"""

import contextlib
import socket
import struct
import threading

import google_crc32c

FRONT, BACK = "127.0.0.1", "127.0.0.2"
MAGIC = b"\x0e\x01"


def mended(frame):
    """A frame is the size of a command, the command, and for a message its metadata and payload."""
    end = 4 + int.from_bytes(frame[:4], "big")
    command, rest = frame[:end].replace(f"//{BACK}:".encode(), f"//{FRONT}:".encode()), frame[end:]
    if rest and not rest.startswith(MAGIC):
        rest = MAGIC + struct.pack(">I", google_crc32c.value(rest)) + rest
    return struct.pack(">I", len(command) + len(rest)) + command + rest


class Relay:
    def __init__(self, port):
        self._port, self._listener = port, socket.create_server((FRONT, port))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        """The connections end with the server."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection((BACK, self._port)) as server:
            for one in (client, server):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward, args=[client, server], daemon=True).start()
            try:
                with server.makefile("rb") as frames:
                    while size := frames.read(4):
                        client.sendall(mended(frames.read(int.from_bytes(size, "big"))))
            finally:
                client.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _forward(client, server):
        with contextlib.suppress(OSError):
            while data := client.recv(65536):
                server.sendall(data)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_WR)

"""A TCP proxy between two sidecars, which can delay or hold what passes, and lose what the receiver says."""

import contextlib
import socket
import threading
import time

from .wait import free_port


class Link:
    """Leads from its `address` to `target`, both HOST:PORT. Beyond about `room` bytes, data waits at its sender."""

    def __init__(self, target, room=65536):
        host, target_port = target.split(":")
        port = free_port()
        self.target, self.address, self.room = (host, int(target_port)), f"{host}:{port}", room
        self.flowing = threading.Event()
        self.flowing.set()
        self.is_mute = self.is_broken = False
        self.lost = self.delay = 0
        # Bytes after which all is held, until `flowing` is set again.
        self.hold_after = None
        # Bytes for which an answer is lost.
        self.lose = None
        self._sockets = set()
        self._listener = socket.create_server((host, port))
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._shut(*self._sockets)

    def close(self):
        self._shut(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), socket.socket() as far:
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self.room)
            far.connect(self.target)
            self._sockets |= {near, far}
            if not self.is_broken:
                back = threading.Thread(target=self._pump, args=[far, near, True], daemon=True)
                back.start()
                self._pump(near, far, False)
                back.join()
            self._sockets -= {near, far}

    def _pump(self, source, sink, is_answer):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(self.room):
                if is_answer and (self.is_mute or self.lose and self.lose in data):
                    self.lost += len(data)
                else:
                    time.sleep(self.delay)
                    self.flowing.wait()
                    if self.hold_after and self.hold_after in data:
                        self.hold_after = None
                        self.flowing.clear()
                    sink.sendall(data)
        self._shut(source, sink)

    @staticmethod
    def _shut(*sockets):
        for one in sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

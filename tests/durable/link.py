"""A TCP proxy between two sidecars, which can delay what passes and lose what the receiver says."""

import contextlib
import socket
import threading
import time

from harness import free_port


class Link:
    def __init__(self, target_port, host="127.0.0.1"):
        self.target, self.port = (host, target_port), free_port()
        self.is_mute = self.is_broken = False
        self.lost = self.delay = 0
        self._sockets = set()
        self._listener = socket.create_server((host, self.port))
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
        with near, contextlib.suppress(OSError), socket.create_connection(self.target) as far:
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
            while data := source.recv(65536):
                if is_answer and self.is_mute:
                    self.lost += len(data)
                else:
                    time.sleep(self.delay)
                    sink.sendall(data)
        self._shut(source, sink)

    @staticmethod
    def _shut(*sockets):
        for one in sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

"""Answers on all addresses with its name and the call's sender, then with a POST's body. Usage: agent.py PORT NAME

It never answers /silent, and never ends its answer to /stalled.
"""

import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6

    def server_bind(self):
        # Without the lookup of its own name.
        self.socket.bind(self.server_address)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.do_GET(b": " + self.rfile.read(int(self.headers["Content-Length"])))

    def do_GET(self, rest=b""):
        body = f"{sys.argv[2]} for {self.headers['envelope-sender']}".encode() + rest
        if self.path != "/silent":
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) + (self.path == "/stalled")))
            self.end_headers()
            self.wfile.write(body)
        if self.path in ("/silent", "/stalled"):
            threading.Event().wait()


Server(("::", int(sys.argv[1])), Handler).serve_forever()

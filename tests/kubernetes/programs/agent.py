"""Answers on all addresses with its name and the call's sender, then with a POST's body. Usage: agent.py PORT NAME"""

import socket
import sys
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
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


Server(("::", int(sys.argv[1])), Handler).serve_forever()

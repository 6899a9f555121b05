"""An agent as a process of its own: worker.py PORT JOURNAL. It notes each message, then does as that says."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

journal = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        line = [message["id"], self.headers["envelope-redelivered"] == "true"]
        os.write(journal, f"{json.dumps(line)}\n".encode())
        time.sleep(message["seconds"])
        body = json.dumps(message["id"]).encode()
        self.send_response_only(500 if message["is_poison"] else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer.request_queue_size = 1024
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()

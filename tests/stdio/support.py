"""MCP over Streamable HTTP, message by message."""

import http.client
import json
from pathlib import Path

META = "io.modelcontextprotocol/"
STATELESS = {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": {}}
PATH = "/agent/tools/v1/mcp"


class Stream:
    """An open request. It gives the response's messages one by one."""

    def __init__(self, address, method, message, headers):
        self.connection = http.client.HTTPConnection(address, timeout=60)
        self.connection.request(method, PATH, message and json.dumps(message), headers)
        self._response = None

    @property
    def response(self):
        self._response = self._response or self.connection.getresponse()
        return self._response

    def __iter__(self):
        return self

    def __next__(self):
        for line in self.response:
            if line.startswith((b"data: ", b"{")):
                return json.loads(line.removeprefix(b"data: "))
        raise StopIteration

    def close(self):
        self.connection.close()


class Client:
    """Without `initialize`, it calls in the manner of 2026-07-28."""

    def __init__(self, sidecar):
        self.sidecar, self.meta = sidecar, STATELESS
        self.headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    def initialize(self):
        self.meta, info = {}, {"name": "test", "version": "1"}
        opened = self.request("initialize", protocolVersion="2025-11-25", capabilities={"roots": {}}, clientInfo=info)
        self.server = next(opened)["result"]
        self.headers["Mcp-Session-Id"] = opened.response.headers["Mcp-Session-Id"]
        assert self.post(method="notifications/initialized").response.status == 202
        return self

    def http(self, method, message=None):
        return Stream(self.sidecar.outbound, method, message, self.headers)

    def post(self, **message):
        return self.http("POST", {"jsonrpc": "2.0", **message})

    def request(self, method, id=1, meta=None, **params):
        return self.post(id=id, method=method, params={"_meta": self.meta | (meta or {}), **params})

    def start(self, tool, id=1, meta=None, **arguments):
        return self.request("tools/call", id, meta, name=tool, arguments=arguments)

    def call(self, tool="echo", **arguments):
        *_, reply = self.start(tool, **arguments)
        return reply["result"]["structuredContent"]

    @property
    def pid(self):
        return self.call()["pid"]


def received(mesh, pid):
    """The messages that a process of server.py has read."""
    lines = (mesh.folder / f"{pid}.jsonl").read_text().split("\n")[:-1]
    return [{"params": {}} | json.loads(line) for line in lines]


def is_running(pid):
    return Path(f"/proc/{pid}").exists()

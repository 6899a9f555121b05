"""An MCP client that shows what is on the wire."""

import http.client
import itertools
import json

STATELESS = "2026-07-28"
VERSIONS = ["2025-03-26", "2025-06-18", "2025-11-25", STATELESS]
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


def messages(response):
    """Those of a response in either form, as they arrive."""
    if response.headers["content-type"] != "text/event-stream":
        yield from [json.loads(body)] if (body := response.read()) else []
        return
    for line in response:
        if line.startswith(b"data: "):
            yield json.loads(line[6:])


def text(result):
    [block] = result["content"]
    return block["text"]


class Client:
    def __init__(self, sidecar, path="/mcp", version=STATELESS, headers=None, capabilities=None):
        self.sidecar, self.path, self.version, self.capabilities = sidecar, path, version, capabilities or {}
        self.headers, self._ids = dict(headers or {}), itertools.count(1)
        if version != STATELESS:
            info = {"name": "test", "version": "1"}
            response = self.open("initialize", protocolVersion=version, capabilities={}, clientInfo=info)
            [reply] = messages(response)
            self.server = reply["result"]
            self.headers["mcp-session-id"] = response.headers["mcp-session-id"]
            assert self.notify("notifications/initialized").status == 202
        if version != VERSIONS[0]:
            self.headers["mcp-protocol-version"] = version

    def http(self, verb, body=None, headers=None):
        """A header whose value is None is left out."""
        usual = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
        headers = {name: value for name, value in (usual | self.headers | (headers or {})).items() if value}
        self.connection = http.client.HTTPConnection(self.sidecar.outbound, timeout=60)
        self.connection.request(verb, self.path, body if isinstance(body, bytes | None) else json.dumps(body), headers)
        return self.connection.getresponse()

    def message(self, method, id=None, **params):
        if self.version == STATELESS:
            params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": STATELESS,
                "io.modelcontextprotocol/clientCapabilities": self.capabilities,
                **params.get("_meta", {}),
            }
        return {"jsonrpc": "2.0", "id": id or next(self._ids), "method": method, "params": params}

    def open(self, method, headers=None, **params):
        if self.version == STATELESS:
            name = params.get("name") or params.get("uri") or params.get("taskId")
            headers = {"mcp-method": method, "mcp-name": name, **(headers or {})}
        return self.http("POST", self.message(method, **params), headers)

    def notify(self, method, **params):
        return self.http("POST", {"jsonrpc": "2.0", "method": method, "params": params})

    def ask(self, method, **params):
        """The response, with its `result` or `error`."""
        return list(messages(self.open(method, **params)))[-1]

    def tools(self):
        return {tool["name"]: tool for tool in self.ask("tools/list")["result"]["tools"]}

    def call(self, tool, /, **arguments):
        return self.ask("tools/call", name=tool, arguments=arguments)["result"]

    def listen(self):
        """The notifications that tools have changed, from now on."""
        if self.version != STATELESS:
            return messages(self.http("GET"))
        stream = messages(self.open("subscriptions/listen", notifications={"toolsListChanged": True}))
        assert next(stream)["params"]["notifications"] == {"toolsListChanged": True}
        return stream

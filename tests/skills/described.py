"""Small OpenAPI descriptions, and a recording agent that has one."""

import json

from harness import Reply, wait_for

API = "agent://api/v1"


def description(paths, **rest):
    return {"openapi": "3.0.3", "info": {"title": "An API", "version": "1"}, "paths": paths, **rest}


def operation(name, *parameters, body=None, kind="application/json", **rest):
    if body is not None:
        rest["requestBody"] = {"required": True, "content": {kind: {"schema": body}}}
    return {"operationId": name, "parameters": list(parameters), "responses": {}, **rest}


def parameter(name, where="query", type=None, **rest):
    return {"name": name, "in": where, "schema": {"type": type} if type else {}, **rest}


class Described:
    """The agent `api`, which serves `document`, with its sidecar and the caller `orders`."""

    def __init__(self, mesh, document, app=None, **config):
        self.mesh, self.document, self.requests, self.answer = mesh, document, [], lambda request: {"ok": True}
        self.agent = mesh.agent(self._answer)
        self.sidecar = mesh.sidecar("api", self.agent, app={"openapi": "/openapi.json", **(app or {})}, **config)
        self.caller = mesh.sidecar("orders")

    def _answer(self, request):
        if request.target == "/openapi.json":
            return self.document or Reply(404)
        self.requests.append(request)
        return self.answer(request)

    def run(self, skill, payload, caller=None):
        return (caller or self.caller).call("POST", f"/call/api/v1/{skill}", json=payload)

    def sent(self, skill, payload):
        """The request that a skill call becomes."""
        response = self.run(skill, payload)
        assert response.status == 200, response.body
        return self.requests[-1]

    def skills(self, caller=None):
        def listed():
            agents = (caller or self.caller).call("GET", "/api/v1/agents").json["agents"]
            return next((agent for agent in agents if agent["agent"] == API), None)

        return {skill["name"]: skill for skill in wait_for(listed)["skills"]}


def check(mesh, document, app=None, **config):
    """Runs `check` on a config with this description, which is bytes or a JSON value."""
    (mesh.folder / "api.doc").write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
    config = {"agent": "api", "app": {"url": 8080, "openapi": "api.doc", **(app or {})}, **config}
    (mesh.folder / "api.yaml").write_text(json.dumps(config))
    return mesh.cli("check", "api.yaml")


def listed_by(outcome):
    """What `check` printed: the skills' lines, and the reason for each operation that is left out."""
    assert outcome.returncode == 0, outcome.stderr
    skills, _, left_out = outcome.stdout.partition("\nleft out:\n")
    names = [line[2:].split("  ")[0] for line in skills.splitlines()[2:]]
    return names, dict(line[2:].split(": ", 1) for line in left_out.splitlines())

"""Speaks A2A 1.0 over JSON-RPC to the face of one agent."""

import http.client
import json
import uuid

from harness import wait_for

ENDED = {"COMPLETED", "FAILED", "CANCELED", "REJECTED"}


def message(content, skill=None, id=None, **members):
    """`content` is a text, a list of parts, or the object of a data part."""
    parts = content if isinstance(content, list) else [{"text" if isinstance(content, str) else "data": content}]
    metadata = {"metadata": {"skill": skill}} if skill else {}
    return {"messageId": id or str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts, **metadata, **members}


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def remark(task):
    return task["status"].get("message", {"parts": [{"text": ""}]})["parts"][0]["text"]


def result(task):
    assert state(task) == "COMPLETED", task
    [artifact] = task["artifacts"]
    return artifact["parts"]


class A2aCaller:
    def __init__(self, sidecar, agent="stock/v1"):
        self.sidecar, self.path = sidecar, f"/a2a/{agent}"

    def rpc(self, method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.sidecar.call("POST", self.path, json=request, headers={"A2A-Version": "1.0"}).json

    def ask(self, method, **params):
        answer = self.rpc(method, **params)
        assert "result" in answer, answer
        return answer["result"]

    def refusal(self, method, **params):
        answer = self.rpc(method, **params)
        assert "error" in answer, answer
        return answer["error"]["code"], answer["error"]["message"]

    def send(self, *content, configuration=None, **options):
        return self.ask("SendMessage", message=message(*content, **options), configuration=configuration)["task"]

    def start(self, *content, **options):
        return self.send(*content, configuration={"returnImmediately": True}, **options)

    def get(self, task):
        return self.ask("GetTask", id=task["id"])

    def end_of(self, task):
        return wait_for(lambda: state(now := self.get(task)) in ENDED and now, "the task's end", seconds=60)

    def card(self):
        response = self.sidecar.call("GET", f"{self.path}/.well-known/agent-card.json")
        assert response.status == 200, response.body
        return response.json

    def stream(self, method, **params):
        """Yields each event as (name, value), as it comes."""
        connection = http.client.HTTPConnection(self.sidecar.outbound, timeout=60)
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        connection.request("POST", self.path, json.dumps(request), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.headers["content-type"] == "text/event-stream", response.read()
        for line in response:
            if line.startswith(b"data: "):
                yield from json.loads(line[6:])["result"].items()

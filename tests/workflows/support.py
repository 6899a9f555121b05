"""An agent that does as it is told, and a sidecar that runs workflows against it."""

import collections
import threading

from harness import fetch, wait_for

SHOP = "agent://shop/v1"


def step(action, *needs, undo=False, **keys):
    """A call to the shop. With `undo`, the action `undo_ACTION` compensates it."""
    compensation = {"compensate": {"action": f"undo_{action}"}} if undo else {}
    return {"call": SHOP, "action": action, "needs": list(needs), **compensation, **keys}


class Shop:
    """It echoes, unless `answers` has something for the action. An action that is held waits until it is released."""

    def __init__(self, mesh):
        self.mesh, self.answers = mesh, {}
        self._gates = collections.defaultdict(threading.Event)
        self.agent = mesh.serve("shop", self._answer, delivery={"max_attempts": 2}, subscribe={"topic://news": None})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release(*self._gates)

    def _answer(self, request):
        action = request.target[1:]
        if action in self._gates:
            self._gates[action].wait(120)
        answer = self.answers.get(action, lambda request: request.body)
        return answer(request) if callable(answer) else answer

    def hold(self, *actions):
        for action in actions:
            self._gates[action].clear()

    def release(self, *actions):
        for action in actions:
            self._gates[action].set()

    def actions(self):
        return [request.target[1:] for request in self.agent.requests]

    def got(self, action, count=1):
        """Waits for so many requests for `action`, and gives all."""

        def requests():
            return [request for request in self.agent.requests if request.target == f"/{action}"]

        wait_for(lambda: len(requests()) >= count, f"{count} of {action}")
        return requests()

    def runner(self, steps, output=None, **config):
        """A sidecar whose workflow `w` has these steps."""
        return self.mesh.sidecar("orders", workflows={"w": {"steps": steps, "output": output}}, **config)


class Run:
    def __init__(self, sidecar, input=None, id=None, name="w", **options):
        headers = options.pop("headers", {}) | ({"Idempotency-Key": id} if id else {})
        response = sidecar.call("POST", f"/api/v1/workflows/{name}", json=input, headers=headers, **options)
        assert response.status == 202, response.body
        self.sidecar, self.location, self.id = sidecar, response.headers["location"], response.json["run_id"]

    def look(self):
        return self.sidecar.call("GET", self.location).json

    def ends(self, state):
        run = self.sidecar.call("GET", f"{self.location}?wait=50s").json
        assert run["state"] == state, run
        return run

    def reaches(self, **expected):
        """Waits until these steps are in these states."""
        wait_for(lambda: expected.items() <= states(self.look()).items(), str(expected))

    def cancel(self):
        return self.sidecar.call("DELETE", self.location).json

    def retry(self, query=""):
        return fetch(self.sidecar.admin, "POST", f"/workflows/runs/{self.id}/retry{query}")


def states(run):
    return {name: step["state"] for name, step in run["steps"].items()}


def is_marked(request):
    return request.headers["envelope-redelivered"] == "true"

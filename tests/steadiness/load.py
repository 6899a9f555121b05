"""What one agent sends, and what it is told."""

import contextlib
import functools
import http.client
import itertools
import json
import random
import time
from dataclasses import dataclass

from faces.a2a_caller import ENDED, A2aCaller, message, state
from harness import fetch, wait_for
from steadiness.fleet import NAMES, USERS, after, stream_of

BROKEN = (OSError, http.client.HTTPException)


@dataclass
class Call:
    """`outcome` is `whole`, `changed`, `broken`, or the code of a sidecar's error."""

    id: str
    start: float
    end: float
    outcome: str
    is_undelivered: bool = False
    detail: bytes = b""


class Load:
    user = "none"

    def __init__(self, member, seed):
        self.member, self.sidecar, self.random = member, member.sidecar, random.Random(f"{seed} {member.label}")
        self.calls, self.messages, self.events, self.runs = [], [], [], {}
        self.posts, self.tasks = [], []
        # The last status of each message, event, task and run, and how to ask for those that have not ended.
        self.ends, self._open = {}, {}

    def kinds(self):
        durable = [self._message, self._message, self._post, self._task, self._event, self._run]
        return [self._echo] * 5 + [self._stream, self._secret, *durable]

    def run(self, done):
        kinds = self.kinds()
        with self.member.machine.inside():
            for number in itertools.count():
                if done.wait(self.random.uniform(0, 0.3)):
                    break
                with self.member.turn:
                    self.random.choice(kinds)(f"{self.member.label}.{number}")
                    self._collect()
            wait_for(self._collect, f"the ends of what {self.member.label} sent", seconds=200)

    def _call(self, target, **options):
        return self.sidecar.call("POST", target, **options)

    def _direct(self, id, target, is_whole, **options):
        start = time.monotonic()
        try:
            response = self._call(f"/agent/{self.random.choice(NAMES)}/v1{target}", **options)
        except BROKEN as error:
            return self.calls.append(Call(id, start, time.monotonic(), "broken", detail=repr(error).encode()))
        outcome = response.error or ("whole" if is_whole(response) else "changed")
        is_undelivered, detail = response.headers["sidecar-delivered"] == "no", response.body if response.error else b""
        self.calls.append(Call(id, start, time.monotonic(), outcome, is_undelivered, detail))

    def _echo(self, id):
        body = self.random.randbytes(self.random.choice([0, 1000, 1000, 1000, 20_000, 300_000]))
        status, target = self.random.choice([200, 201, 404]), f"/echo?q=%2F{id}"
        headers = {"x-id": id, "x-status": status, "envelope-sender": "agent://forged/v1"}
        sent = (status, body, target, self.user)

        def is_whole(response):
            return (response.status, response.body, response.headers["x-target"], response.headers["x-user"]) == sent

        self._direct(id, target, is_whole, body=body, headers=headers)

    def _stream(self, id):
        self._direct(id, "/stream", lambda response: response.body == b"".join(stream_of(id)), json={"id": id})

    def _secret(self, id):
        self._direct(f"{id}.secret", "/secret", lambda response: response.status == 200, json={"id": f"{id}.secret"})

    def _durable(self, id, target, payload, **headers):
        """Sends again until the 202, as a caller should."""

        def location():
            try:
                response = self.sidecar.call("POST", target, json=payload, headers={"Idempotency-Key": id, **headers})
            except BROKEN:
                return None
            return response.status == 202 and response.headers["location"]

        self._open[id] = functools.partial(self._message_end, wait_for(location, f"a 202 for {id}", seconds=120))

    def _message(self, id):
        headers = {"envelope-requires-ack": "true", "envelope-session-id": self.member.label}
        self._durable(id, f"/agent/{after(self.member.name, 3)}/v1/work", {"id": id}, **headers)
        self.messages.append(id)

    def _post(self, id):
        """Through the broker."""
        self._durable(id, f"/agent/{after(self.member.name, 4)}/v1/post", {"id": id})
        self.posts.append(id)

    def _task(self, id):
        """Directly to one agent, or through the broker to the next."""
        caller = A2aCaller(self.sidecar, f"{after(self.member.name, self.random.choice([5, 6]))}/v1")
        params = {"message": message({"id": id}, "task", id), "configuration": {"returnImmediately": True}}

        def task():
            with contextlib.suppress(*BROKEN):
                return caller.rpc("SendMessage", **params).get("result", {}).get("task")

        self._open[id] = functools.partial(self._task_end, caller, wait_for(task, f"a task for {id}", seconds=120))
        self.tasks.append(id)

    @staticmethod
    def _task_end(caller, task):
        task = caller.get(task)
        return state(task) in ENDED and (state(task), json.dumps(task.get("artifacts")))

    def _message_end(self, location):
        status = self.sidecar.call("GET", location).json
        is_open = status.get("state") in ("sending", "delivered", "running")
        return not is_open and (status.get("state"), status.get("reply", {}).get("payload"))

    def _event(self, id):
        self._durable(id, "/topic/things/made", {"id": id})
        self.events.append(id)

    def _run(self, id):
        self.runs[id] = self.random.random() < 0.3
        self._durable(id, "/api/v1/workflows/both", {"id": id, "is_refused": self.runs[id]})

    def _collect(self):
        """Notes what has ended, and says whether all has."""
        for id, ask in list(self._open.items()):
            try:
                end = ask()
            except BROKEN:
                return False
            if not end:
                return False
            self.ends[id] = end
            del self._open[id]
        return True


class UsersLoad(Load):
    """The calls of a gateway's users, in turns."""

    def kinds(self):
        return [self._echo_as_a_user] * 3 + [self._stream]

    def _echo_as_a_user(self, id):
        self.user = self.random.choice(USERS)
        self._echo(id)

    def _call(self, target, headers=None, **options):
        key = {"Authorization": f"Bearer key-of-{self.user if self.user in USERS else USERS[0]}"}
        return fetch(self.member.address, "POST", target, headers=key | (headers or {}), **options)

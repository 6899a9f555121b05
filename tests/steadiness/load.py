"""What one agent sends, and what it is told."""

import http.client
import itertools
import random
import time
from dataclasses import dataclass

from harness import wait_for
from steadiness.fleet import NAMES, after, stream_of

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
    def __init__(self, member, seed):
        self.member, self.sidecar, self.random = member, member.sidecar, random.Random(f"{seed} {member.label}")
        self.calls, self.messages, self.events, self.runs = [], [], [], {}
        # The last status of each message, event and run, and where to ask for those that have not ended.
        self.ends, self._open = {}, {}

    def run(self, done):
        kinds = [self._echo] * 5 + [self._stream, self._secret, self._message, self._message, self._event, self._run]
        with self.member.machine.inside():
            for number in itertools.count():
                if done.wait(self.random.uniform(0, 0.3)):
                    break
                with self.member.turn:
                    self.random.choice(kinds)(f"{self.member.label}.{number}")
                    self._collect()
            wait_for(self._collect, f"the ends of what {self.member.label} sent", seconds=200)

    def _direct(self, id, target, is_whole, **options):
        start = time.monotonic()
        try:
            response = self.sidecar.call("POST", f"/agent/{self.random.choice(NAMES)}/v1{target}", **options)
        except BROKEN as error:
            return self.calls.append(Call(id, start, time.monotonic(), "broken", detail=repr(error).encode()))
        outcome = response.error or ("whole" if is_whole(response) else "changed")
        is_undelivered, detail = response.headers["sidecar-delivered"] == "no", response.body if response.error else b""
        self.calls.append(Call(id, start, time.monotonic(), outcome, is_undelivered, detail))

    def _echo(self, id):
        body = self.random.randbytes(self.random.choice([0, 1000, 1000, 1000, 20_000, 300_000]))
        status, target = self.random.choice([200, 201, 404]), f"/echo?q=%2F{id}"
        headers = {"x-id": id, "x-status": status, "envelope-sender": "agent://forged/v1"}
        sent = (status, body, target)
        self._direct(
            id, target, lambda r: (r.status, r.body, r.headers["x-target"]) == sent, body=body, headers=headers
        )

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

        self._open[id] = wait_for(location, f"a 202 for {id}", seconds=120)

    def _message(self, id):
        headers = {"envelope-requires-ack": "true", "envelope-session-id": self.member.label}
        self._durable(id, f"/agent/{after(self.member.name, 3)}/v1/work", {"id": id}, **headers)
        self.messages.append(id)

    def _event(self, id):
        self._durable(id, "/topic/things/made", {"id": id})
        self.events.append(id)

    def _run(self, id):
        self.runs[id] = self.random.random() < 0.3
        self._durable(id, "/api/v1/workflows/both", {"id": id, "is_refused": self.runs[id]})

    def _collect(self):
        """Notes what has ended, and says whether all has."""
        for id, location in list(self._open.items()):
            try:
                status = self.sidecar.call("GET", location).json
            except BROKEN:
                return False
            if status.get("state") in ("sending", "delivered", "running"):
                return False
            self.ends[id] = status.get("state"), status.get("reply", {}).get("payload")
            del self._open[id]
        return True

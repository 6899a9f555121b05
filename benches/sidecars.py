"""Our own sidecars, in a local mesh, with default settings but for their ports."""

import contextlib
import json
import re
from collections.abc import Sequence
from http.client import HTTPConnection
from typing import Any

from rig import PROXY_CPU, Pair, Rig, free_port, wait_for

OURS = "a2a-sidecar"


class Sidecar:
    """The keywords are sections of its config, `wrapper` is a command to run it under, and `command` its agent's."""

    def __init__(
        self,
        rig: Rig,
        name: str,
        wrapper: Sequence[str] = (),
        admin: int = 0,
        command: Sequence[str] = (),
        **sections: object,
    ) -> None:
        self.name, self.outbound, self.metrics = name, free_port(), free_port()
        listen = {"outbound": f"127.0.0.1:{self.outbound}", "metrics": f"127.0.0.1:{self.metrics}"}
        listen["admin"] = f"127.0.0.1:{admin}"
        config = rig.write(f"{name}-{self.outbound}.yaml", json.dumps({"agent": name, "listen": listen, **sections}))
        self.process = rig.serve(
            PROXY_CPU, self.metrics, *wrapper, rig.binary, "run", "--config", config, "--", *command
        )
        wait_for(lambda: request(self.metrics, "GET", "/readyz")[0] == 200, f"{name} to be ready")

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the series of `a2a_sidecar_NAME` that have this label."""
        text = request(self.metrics, "GET", "/metrics")[1].decode()
        series = re.findall(rf"^a2a_sidecar_{name}(\{{.*\}})? (\S+)$", text, re.MULTILINE)
        return sum(float(value) for labels, value in series if label in labels)


class SidecarPair(Pair):
    """The sidecar of a caller, and that of the agent `callee`, which listens on the port `agent`."""

    def __init__(
        self,
        rig: Rig,
        agent: int,
        callee: str = "callee",
        wrapper: Sequence[str] = (),
        accepts: object = (),
        **sections: Any,
    ) -> None:
        self.receiver = Sidecar(rig, callee, wrapper, app={"url": agent, "accepts": accepts}, **sections)
        self.sender = Sidecar(rig, f"{callee}-caller", wrapper, **sections)
        super().__init__(self.sender.outbound, [self.sender.process, self.receiver.process], f"/agent/{callee}/v1")
        wait_for(lambda: request(self.port, "GET", f"{self.prefix}/")[0] == 200, "a first call", pause=0.1)


def request(port: int, method: str, path: str, document: str | None = None) -> tuple[int, bytes]:
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, document, {"content-type": "application/json"} if document else {})
        response = connection.getresponse()
        return response.status, response.read()

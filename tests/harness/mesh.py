"""Sidecars as real processes, in a local mesh of their own."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import yaml

from .agent import Agent
from .client import fetch
from .wait import listening, wait_for

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("A2A_SIDECAR_BINARY", str(ROOT / "target/debug/a2a-sidecar"))


class Mesh:
    def __init__(self, folder):
        self.folder = folder
        # Nothing of the user's may send a test's calls or spans anywhere else.
        foreign = re.compile(r"OTEL_.*|RUST_LOG|A2A_SIDECAR_.*|.*_PROXY", re.IGNORECASE)
        self.env = {name: value for name, value in os.environ.items() if not foreign.fullmatch(name)}
        self.env["A2A_SIDECAR_HOME"] = str(folder / "home")
        self._numbers = itertools.count(1)
        self._processes = []
        self._agents = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            # Each leads a group of its own, which outlives it if it has left children.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for agent in self._agents:
            agent.stop()
        for log in sorted(self.folder.glob("*.log")):
            text = log.read_text(errors="replace")
            print(f"--- {log.name}\n{text[-4000:]}")
            assert "panicked at" not in text

    def spawn(self, *argv, env=None, port=None, cwd=None):
        """Starts a process whose output goes to `process.log`. With `port`, waits until it listens there."""
        log = self.folder / f"{next(self._numbers):03}-{Path(argv[0]).name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [str(argument) for argument in argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.env | (env or {}),
                cwd=cwd or self.folder,
                start_new_session=True,
            )
        process.log = log
        self._processes.append(process)
        if port:
            wait_for(lambda: listening(port) or process.poll() is not None, f"port {port}", seconds=60)
            assert process.poll() is None, log.read_text()
        return process

    def cli(self, *arguments, env=None, input=None):
        """Runs a command of the binary to its end."""
        argv, env = [BINARY, *map(str, arguments)], self.env | (env or {})
        return subprocess.run(argv, env=env, input=input, cwd=self.folder, capture_output=True, text=True, timeout=60)

    def agent(self, answer=None):
        agent = Agent(answer)
        self._agents.append(agent)
        return agent.start()

    def sidecar(self, name, agent=None, /, arguments=(), env=None, wrapper=(), **config):
        """Starts a sidecar. `agent` is an Agent or a port, and the keywords are sections of its config."""
        config = {"agent": name, **config}
        config["listen"] = {"outbound": "127.0.0.1:0", **config.get("listen", {})}
        if "identity" in config:
            config["listen"] = dict.fromkeys(["inbound", "admin", "metrics"], "127.0.0.1:0") | config["listen"]
        if agent:
            config["app"] = {"url": getattr(agent, "port", agent), **config.get("app", {})}
        file = self.folder / f"{next(self._numbers):03}.yaml"
        return Sidecar(self, file, config, [*wrapper, BINARY, "run", "--config", file, *arguments], env).start()

    def identity(self, name, ca="ca"):
        """An `identity` section with a new certificate from the authority in the folder `ca`."""
        folder = self.folder / ca
        if not folder.exists():
            self.cli("cert", "init", folder).check_returncode()
        self.cli("cert", "issue", folder, name).check_returncode()
        stem = folder / (name.replace("/", "-") if "/" in name else f"{name}-v1")
        return {"ca": str(folder / "ca.crt"), "cert": f"{stem}.crt", "key": f"{stem}.key"}


class Sidecar:
    """After `start`, `outbound`, `inbound`, `admin` and `metrics` are its addresses as HOST:PORT."""

    def __init__(self, mesh, file, config, argv, env):
        self.mesh, self.file, self.config, self.argv, self.env = mesh, file, config, argv, env
        file.write_text(yaml.safe_dump(config))

    def start(self):
        self.process = self.mesh.spawn(*self.argv, env=self.env)
        wait_for(lambda: self.logs("ready") or self.process.poll() is not None, "the sidecar's start")
        assert self.logs("ready"), self.process.log.read_text()
        ready = self.logs("ready")[0]
        self.outbound, self.inbound, self.admin, self.metrics = (
            ready[listener] for listener in ["outbound", "inbound", "admin", "metrics"]
        )
        self.url = f"http://{self.outbound}"
        return self

    def stop(self):
        """Sends SIGTERM, and gives the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def reload(self, **sections):
        """Replaces sections of the config, and waits until they are in force."""
        before = len(self.logs("config reloaded"))
        self.config |= sections
        draft = self.file.with_suffix(".new")
        draft.write_text(yaml.safe_dump(self.config))
        draft.replace(self.file)
        wait_for(lambda: len(self.logs("config reloaded")) > before, "the reload")

    def logs(self, message=None):
        lines = self.process.log.read_text(errors="replace").split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith('{"timestamp"')]
        return [event for event in events if message in (None, event["message"])]

    def call(self, method, target, body=None, **options):
        """A request to the outbound listener; see `fetch`."""
        return fetch(self.outbound, method, target, body, **options)

    def send(self, recipient, action, payload=None, **header):
        """An envelope to the outbound listener."""
        document = {"header": {"recipient": recipient, "action": action, **header}, "payload": payload}
        return self.call("POST", "/api/v1/message", json=document)

    def metric(self, name, **labels):
        """The sum of the series of `a2a_sidecar_NAME` that have these labels."""
        lines = fetch(self.metrics, "GET", "/metrics").body.decode().splitlines()
        series = [line for line in lines if re.match(f"a2a_sidecar_{name}[{{ ]", line)]
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(line.split()[-1]) for line in series if all(label in line for label in wanted))


@contextlib.contextmanager
def frozen(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)

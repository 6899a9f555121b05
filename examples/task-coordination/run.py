#!/usr/bin/env python3
"""Starts the three agents, each with its sidecar, and starts again any that ends. Ctrl-C stops them."""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def needed(program: str) -> str:
    return shutil.which(program) or sys.exit(f"this example needs `{program}` on the PATH")


def build(*command: str | Path) -> None:
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit("the build failed")


def sidecar_binary() -> str:
    if found := os.environ.get("A2A_SIDECAR_BINARY") or shutil.which("a2a-sidecar"):
        return found
    build(needed("cargo"), "build", "--locked", "--target-dir", "target")
    return str(ROOT / "target/debug/a2a-sidecar")


def bound_port(port: int) -> int:
    """Proves that the port is free. For 0 it gives one that is."""
    with socket.create_server(("127.0.0.1", port)) as probe:
        return int(probe.getsockname()[1])


def stop(process: subprocess.Popen[bytes]) -> None:
    process.wait()
    # A sidecar that was killed leaves its agent running.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="where the dispatcher takes tasks (default: 8000)")
    parser.add_argument("--state", type=Path, default=ROOT / "target/task-coordination", help="where tasks are kept")
    arguments = parser.parse_args()
    try:
        bound_port(arguments.port)
    except (OSError, OverflowError) as error:
        sys.exit(f"port {arguments.port} cannot be used, so give another with --port: {error}")

    state = arguments.state.resolve()
    commands: dict[str, list[str | Path]] = {
        "data-fetcher": [state / "bin/data-fetcher"],
        "image-processor": [needed("node"), HERE / "image-processor/processor.mjs"],
        "task-dispatcher": [sys.executable, HERE / "task-dispatcher/dispatcher.py"],
    }
    build(needed("go"), "build", "-o", state / "bin/data-fetcher", HERE / "data-fetcher/main.go")
    sidecar = sidecar_binary()

    def start(name: str) -> subprocess.Popen[bytes]:
        (state / name).mkdir(mode=0o700, exist_ok=True)
        variables = {
            "PORT": str(bound_port(0)),
            "TASKS_PORT": str(arguments.port),
            "STATE_DIR": str(state / name),
            "PYTHONPATH": str(ROOT / "sdk/python"),
        }
        configs: list[str | Path] = ["--config", HERE / "common.yaml", "--config", HERE / name / "sidecar.yaml"]
        command = [sidecar, "run", *configs, "--", *commands[name]]
        return subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL, start_new_session=True)

    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    running = {name: start(name) for name in commands}
    try:
        while not stopping.is_set():
            for name, process in running.items():
                if process.poll() is not None:
                    stop(process)
                    print(f"{name} has ended with status {process.returncode}; starting it again", flush=True)
                    running[name] = start(name)
            time.sleep(0.5)
    finally:
        for process in running.values():
            process.terminate()
        for process in running.values():
            stop(process)


if __name__ == "__main__":
    main()

"""An MCP server on stdio that does what a test asks, also what no SDK would. Usage: server.py MANNER

MANNER is `handshake`, `stateless` or `both`. Each process logs what it reads to `PID.jsonl` in its folder.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

MANNER = sys.argv[1]
META = "io.modelcontextprotocol/"
CAPABILITIES = {"tools": {"listChanged": True}, "resources": {"subscribe": True}, "logging": {}}
if Path("broken").exists():
    sys.exit("no API key is set")
lock, subscriptions, answers = threading.Lock(), [], {}


def write(data):
    with lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    """The id comes last, as the TypeScript SDK writes it."""
    write(json.dumps({"jsonrpc": "2.0", **dict(sorted(message.items(), reverse=True))}).encode() + b"\n")


def call(request, name, arguments):
    params = request["params"]
    match name:
        case "steps":
            for step in range(arguments["count"]):
                token = params["_meta"]["progressToken"]
                send(method="notifications/progress", params={"progressToken": token, "progress": step, **arguments})
        case "hang":
            threading.Event().wait()
        case "ask" if META + "protocolVersion" in params.get("_meta", {}) and MANNER != "handshake":
            if "inputResponses" not in params:
                questions = {"roots": {"method": "roots/list"}}
                return {"resultType": "input_required", "inputRequests": questions, "requestState": "round 2"}
            arguments = {"answer": params["inputResponses"]["roots"], "state": params["requestState"]}
        case "ask":
            send(id="question", method="roots/list")
            while "question" not in answers:
                time.sleep(0.01)
            arguments = {"answer": answers.pop("question")}
        case "notify":
            for meta in subscriptions or [{}]:
                send(method=arguments["method"], params={"_meta": meta, **arguments.get("params", {})})
        case "print":
            write(arguments["text"].encode("latin-1"))
        case "log":
            sys.stderr.buffer.write(arguments["text"].encode("latin-1") * arguments.get("times", 1))
            sys.stderr.flush()
        case "large":
            arguments = {"text": "x" * arguments["size"]}
        case "exit":
            os._exit(7)
        case "linger":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            arguments = {"child": subprocess.Popen(["sleep", "600"], start_new_session=True).pid}
    return {"content": [], "structuredContent": {"pid": os.getpid(), **arguments}}


def serve(request):
    id, method, params = request["id"], request["method"], request.get("params", {})
    is_stateless = META + "protocolVersion" in params.get("_meta", {}) and MANNER != "handshake"
    if MANNER == "stateless" and not is_stateless:
        return send(id=id, error={"code": -32022, "message": "only 2026-07-28"})
    match method:
        case "initialize":
            info = {"name": "plain", "version": "1"}
            result = {"protocolVersion": params["protocolVersion"], "capabilities": CAPABILITIES, "serverInfo": info}
        case "server/discover" if is_stateless:
            result = {"supportedVersions": ["2026-07-28"], "capabilities": CAPABILITIES}
        case "server/discover" if os.environ.get("UNKNOWN") == "ignore":
            return
        case "server/discover" if os.environ.get("UNKNOWN") == "exit":
            os._exit(1)
        case "subscriptions/listen" if is_stateless:
            subscriptions.append({META + "subscriptionId": id})
            return send(method="notifications/subscriptions/acknowledged", params=params | {"_meta": subscriptions[-1]})
        case "tools/list":
            result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ["echo", "exit"]]}
        case "tools/call":
            result = call(request, params["name"], params["arguments"])
        case "ping" | "resources/subscribe":
            result = {}
        case _:
            return send(id=id, error={"code": -32601, "message": "no such method"})
    send(id=id, result={"resultType": "complete"} | result if is_stateless else result)


# After this signal, the process outlives its input and SIGTERM.
signal.signal(signal.SIGUSR1, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_IGN))
with open(f"{os.getpid()}.jsonl", "w", buffering=1) as log:
    for line in sys.stdin:
        log.write(line)
        message = json.loads(line)
        if "method" not in message:
            answers[message["id"]] = message.get("result") or message["error"]
        elif "id" in message:
            threading.Thread(target=serve, args=[message], daemon=True).start()
if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
    threading.Event().wait()

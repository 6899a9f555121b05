"""Takes tasks over HTTP, sends each to its worker, and gathers the results."""

import json
import os
import sqlite3
import threading
import uuid
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote

from a2a_sidecar import Agent, BusinessError, CallError, Message

WORKERS = {"fetch_data": "agent://data-fetcher/v1", "process_image": "agent://image-processor/v1"}
MAX_TASK = 16 << 20

agent = Agent()


def sql(statement: str, *values: str) -> list[Any]:
    with closing(sqlite3.connect(f"{os.environ['STATE_DIR']}/tasks.db", timeout=30)) as db, db:
        return [json.loads(task) for (task,) in db.execute(statement, values)]


def dispatch(task: Any) -> str:
    if not isinstance(task, dict) or not isinstance(task.get("params"), dict):
        raise BusinessError("invalid_payload", 'a task is {"action": ..., "params": {...}}')
    action, task_id = str(task.get("action")), str(task.get("task_id") or uuid.uuid4())
    if action not in WORKERS:
        raise BusinessError("unknown_action", f"the action must be {' or '.join(WORKERS)}")
    if not (task_id.isascii() and task_id.isprintable() and len(task_id) <= 200):
        raise BusinessError("invalid_payload", "`task_id` must be at most 200 printable ASCII characters")
    agent.send_message(
        WORKERS[action],
        "dispatch_task",
        {"task_id": task_id, "action": action, "params": task["params"]},
        # With the task's id as the message's, a task that is posted twice runs once.
        message_id=task_id,
        # The sidecar brings every ending to a handler below, even that the worker never answered.
        callback_endpoint="/api/v1/message",
    )
    # The result may be here already.
    sql("INSERT OR IGNORE INTO tasks VALUES (?, ?)", task_id, json.dumps({"task_id": task_id, "status": "pending"}))
    return task_id


def gather(message: Message, status: str, result: Any, error: str | None) -> None:
    task_id = message.header["correlation_id"]
    task = json.dumps({"task_id": task_id, "status": status, "result": result, "error": error})
    sql("INSERT INTO tasks VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET task = excluded.task", task_id, task)
    print(f"task-dispatcher: {json.dumps(task_id)} has {status}", flush=True)


@agent.handle("task_completed")
def completed(message: Message) -> None:
    gather(message, message.payload["status"], message.payload["result"], message.payload["error"])


@agent.handle("dispatch_task_response")
def refused(message: Message) -> None:
    """The worker did not accept the task, or the message became a dead letter."""
    gather(message, "failed", None, message.payload["error"]["detail"])


class Tasks(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 <= length <= MAX_TASK:
                return self.refuse(413, "a task may have 16 MiB")
            body = self.rfile.read(length)
            if self.path != "/tasks":
                return self.refuse(404, "post tasks to /tasks")
            # A web page cannot send this type to another origin unasked.
            if self.headers.get_content_type() != "application/json":
                return self.refuse(415, "the Content-Type must be application/json")
            self.answer(202, {"task_id": dispatch(json.loads(body)), "status": "accepted"})
        except (ValueError, RecursionError) as error:
            self.refuse(400, f"the task is not JSON: {error}")
        except CallError as error:
            self.refuse(error.status or (400 if isinstance(error, BusinessError) else 503), str(error))

    def do_GET(self) -> None:
        if self.path == "/tasks":
            self.answer(200, sql("SELECT json_remove(task, '$.result') FROM tasks ORDER BY rowid DESC LIMIT 1000"))
        elif found := sql("SELECT task FROM tasks WHERE id = ?", unquote(self.path.removeprefix("/tasks/"))):
            self.answer(200, found[0])
        else:
            self.refuse(404, "there is no such task; /tasks lists them")

    def refuse(self, status: int, cause: str) -> None:
        self.answer(status, {"error": cause})

    def answer(self, status: int, value: object) -> None:
        body = f"{json.dumps(value)}\n".encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    sql("CREATE TABLE IF NOT EXISTS tasks (id TEXT PRIMARY KEY, task TEXT)")
    threading.Thread(target=agent.server(int(os.environ["PORT"])).serve_forever, daemon=True).start()
    ThreadingHTTPServer.request_queue_size = 128
    outside = ThreadingHTTPServer(("127.0.0.1", int(os.environ["TASKS_PORT"])), Tasks)
    print(
        f"task-dispatcher: ready as process {os.getpid()}, at http://127.0.0.1:{outside.server_port}/tasks", flush=True
    )
    outside.serve_forever()

"""A REST service, an MCP server and an A2A agent, in one process. Usage: a2a_backends.py HTTP_PORT MCP_PORT A2A_PORT"""

import asyncio
import sys

import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server import routes
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from fastapi import FastAPI
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.applications import Starlette

PORTS = [int(port) for port in sys.argv[1:]]
rest, tools = FastAPI(), MCPServer("tools", log_level="WARNING")


@rest.get("/add/{a}", operation_id="add")
@tools.tool()
def add(a: int, b: int) -> dict[str, int]:
    return {"sum": a + b}


@tools.tool()
async def count(to: int, context: Context) -> int:
    if to < 0:
        raise ToolError("cannot count down")
    for number in range(1, to + 1):
        await context.report_progress(number, to, f"at {number}")
    return to


class Shouter(AgentExecutor):
    """Shouts all that it was told in a task. At `ask`, it asks for more, and at `ping` it makes no task."""

    async def execute(self, context, event_queue):
        task, text = context.current_task, context.get_user_input()
        if text == "ping":
            return await event_queue.enqueue_event(new_text_message("pong"))
        if task is None:
            await event_queue.enqueue_event(task := new_task_from_user_message(context.message))
        else:
            text = f"{task.history[0].parts[0].text} {text}"
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        if text == "ask":
            return await updater.requires_input(updater.new_agent_message([new_text_part("what?")]))
        await updater.start_work()
        await updater.add_artifact([new_text_part(text.upper())])
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


interface = {"url": f"http://127.0.0.1:{PORTS[2]}/", "protocol_binding": "JSONRPC", "protocol_version": "1.0"}
card = types.AgentCard(name="shouter", supported_interfaces=[interface], capabilities={"streaming": True})
handler = DefaultRequestHandler(agent_executor=Shouter(), task_store=InMemoryTaskStore(), agent_card=card)
agent = Starlette(routes=[*routes.create_agent_card_routes(card), *routes.create_jsonrpc_routes(handler, "/")])


async def main():
    apps = zip([rest, tools.streamable_http_app(), agent], PORTS, strict=True)
    await asyncio.gather(*(uvicorn.Server(uvicorn.Config(app, port=p, log_level="warning")).serve() for app, p in apps))


asyncio.run(main())

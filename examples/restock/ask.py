"""Runs a skill with the official MCP client, or with the official A2A client.

Usage: python ask.py mcp URL TOOL JSON
       python ask.py a2a URL TEXT
"""

import asyncio
import json
import sys

from a2a.client import create_client
from a2a.helpers import new_text_message
from a2a.types import GetTaskRequest, Role, SendMessageRequest, TaskState
from google.protobuf.json_format import MessageToDict
from mcp import Client


async def over_mcp(url: str, tool: str, arguments: str) -> None:
    async with Client(url) as client:
        result = await client.call_tool(tool, json.loads(arguments))
        print(result.structured_content or result.content)


async def over_a2a(url: str, text: str) -> None:
    client = await create_client(url)
    request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
    events = [event async for event in client.send_message(request)]
    task = await client.get_task(GetTaskRequest(id=events[0].task.id))
    parts = [part for artifact in task.artifacts for part in artifact.parts]
    print(TaskState.Name(task.status.state), *(MessageToDict(part.data) for part in parts))


if __name__ == "__main__":
    asyncio.run(over_mcp(*sys.argv[2:]) if sys.argv[1] == "mcp" else over_a2a(*sys.argv[2:]))

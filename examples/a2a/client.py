"""Gives an A2A agent a task, follows it, and then asks for it again.

Usage: python client.py URL TEXT
"""

import asyncio
import sys

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, new_text_message
from a2a.types import GetTaskRequest, Role, SendMessageRequest, TaskState


async def main(url: str, text: str) -> None:
    async with httpx.AsyncClient(timeout=60) as http:
        client = await create_client(url, ClientConfig(httpx_client=http))
        request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
        events = [event async for event in client.send_message(request)]
        task = await client.get_task(GetTaskRequest(id=events[0].task.id))
        print(TaskState.Name(task.status.state), *map(get_artifact_text, task.artifacts))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2]))

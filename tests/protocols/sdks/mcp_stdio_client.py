"""Calls tools as a client with roots, sampling and elicitation. Usage: mcp_stdio_client.py URL MODE ROOT CALLS

MODE is `auto`, `legacy` or a version, and CALLS is JSON with each tool's arguments. It prints each tool's text, and the
progress that it saw.
"""

import asyncio
import contextlib
import json
import os
import sys

import mcp
from mcp import types
from mcp.client.streamable_http import streamable_http_client

url, mode, root, calls = sys.argv[1:]
seen = {"progress": []}


def answering(kind, result):
    async def callback(*_):
        return kind.model_validate(result)

    return callback


SAMPLE = {"role": "assistant", "model": "test", "content": {"type": "text", "text": "my sample"}}
CALLBACKS = {
    "list_roots_callback": answering(types.ListRootsResult, {"roots": [{"uri": root}]}),
    "sampling_callback": answering(types.CreateMessageResult, SAMPLE),
    "elicitation_callback": answering(types.ElicitResult, {"action": "accept", "content": {"name": "my name"}}),
}


@contextlib.asynccontextmanager
async def connect():
    if os.environ["SDK_MAJOR"] == "current":
        async with mcp.Client(url, mode=mode, **CALLBACKS) as client:
            yield client
        return
    async with streamable_http_client(url) as streams, mcp.ClientSession(*streams[:2], **CALLBACKS) as session:
        await session.initialize()
        yield session


async def on_progress(progress, *_):
    seen["progress"].append(progress)


async def main():
    async with connect() as client:
        await client.list_tools()
        for name, arguments in json.loads(calls).items():
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            seen[name] = " ".join(part.text for part in result.content)


asyncio.run(main())
print(json.dumps(seen))

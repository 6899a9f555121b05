"""Takes steps with each MCP server, and prints what each gave. Usage: face_client.py JSON

JSON is a list of `[server, steps]`. A server is a URL, or a command that speaks stdio. A step is `["tools"]`,
`["prompts"]`, `["resources"]`, `["prompt", NAME]`, `["read", URI]`, `["call", NAME, ARGUMENTS]`, or
`["change", NAME]`, which calls a tool and waits to be told that the tools have changed.
"""

import asyncio
import contextlib
import json
import os
import sys

import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

IS_CURRENT = os.environ["SDK_MAJOR"] == "current"
RpcError = mcp.MCPError if IS_CURRENT else mcp.McpError


@contextlib.asynccontextmanager
async def connect(server, changed):
    if isinstance(server, list):
        server = mcp.StdioServerParameters(command=server[0], args=server[1:], env=dict(os.environ))
    if IS_CURRENT:
        async with mcp.Client(server) as client:
            yield client
        return

    async def on_message(message):
        if isinstance(getattr(message, "root", None), mcp.types.ToolListChangedNotification):
            changed.set()

    transport = streamable_http_client(server) if isinstance(server, str) else stdio_client(server)
    async with transport as streams, mcp.ClientSession(*streams[:2], message_handler=on_message) as session:
        await session.initialize()
        yield session


def plain(model):
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


async def take(client, changed, verb, name=None, arguments=None):
    progress = []

    async def on_progress(done, total, message):
        progress.append([done, total, message])

    match verb:
        case "call":
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            return plain(result) | {"progress": progress}
        case "change" if IS_CURRENT:
            async with client.listen(tools_list_changed=True) as changes:
                await client.call_tool(name, {})
                return bool(await anext(aiter(changes)))
        case "change":
            await client.call_tool(name, {})
            return await changed.wait()
        case "prompt":
            return plain(await client.get_prompt(name))["messages"]
        case "read":
            return plain(await client.read_resource(name))["contents"]
    return plain(await getattr(client, f"list_{verb}")())[verb]


async def run(server, steps):
    results, changed = [], asyncio.Event()
    async with connect(server, changed) as client:
        for step in steps:
            try:
                results.append(await take(client, changed, *step))
            except RpcError as error:
                results.append({"raised": str(error)})
    return results


print(json.dumps([asyncio.run(run(server, steps)) for server, steps in json.loads(sys.argv[1])]))

"""An MCP server with all kinds of content, at a path of its own. Usage: python studio.py PORT [sse]"""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from pydantic import Field

server = MCPServer("studio", log_level="WARNING")


@server.tool()
async def draw(context: Context) -> types.CallToolResult:
    for done in [1, 2]:
        await context.report_progress(done, 2, f"layer {done}")
    image = types.ImageContent(data="iVBORw==", mime_type="image/png")
    link = types.ResourceLink(uri="note://lunch", name="lunch")
    return types.CallToolResult(content=[image, link], structured_content={"layers": 2})


@server.tool()
def add(a: int, b: Annotated[int, Field(json_schema_extra={"x-mcp-header": "B"})]) -> int:
    return a + b


@server.tool()
async def hang(marker: str) -> None:
    try:
        Path(marker).write_text("started")
        await asyncio.Event().wait()
    finally:
        Path(marker).write_text("cancelled")


@server.prompt()
def greeting() -> str:
    return "hello"


@server.prompt()
def layoffs() -> str:
    return "secret"


@server.resource("note://lunch")
def lunch() -> str:
    return "soup"


@server.resource("note://hr")
def hr() -> str:
    return "secret"


@server.resource("menu://{day}")
def menu(day: str) -> str:
    return f"fish on {day}"


@server.completion()
async def complete(reference, argument, context):
    return types.Completion(values=[f"{argument.value}day"])


app = server.sse_app() if sys.argv[2:] else server.streamable_http_app(streamable_http_path="/rpc")
uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")

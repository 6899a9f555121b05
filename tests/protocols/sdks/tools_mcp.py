"""An MCP server with a tool for each kind of result: `tools_mcp.py PORT [sse]`."""

import asyncio
import os
import sys

import uvicorn
from mcp.types import ImageContent, ToolAnnotations
from pydantic import BaseModel, Field

IS_CURRENT = os.environ["SDK_MAJOR"] == "current"

if IS_CURRENT:
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server
    from mcp.types import InputRequiredResult
else:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as Server

server = Server("tools", instructions="Does sums", log_level="WARNING")
log = []


class Sum(BaseModel):
    sum: int


@server.tool(annotations=ToolAnnotations.model_validate({"readOnlyHint": True}))
def add(a: int, b: int) -> Sum:
    """Adds two numbers"""
    log.append("add")
    return Sum(sum=a + b)


@server.tool(structured_output=False)
def shout(text: str = Field(json_schema_extra={"x-mcp-header": "Text"})):
    return text.upper()


@server.tool(structured_output=False)
def draw():
    return ImageContent.model_validate({"type": "image", "data": "AAAA", "mimeType": "image/png"})


@server.tool()
def fail():
    raise ValueError("no funds")


@server.tool(structured_output=False)
async def count(context: Context):
    for done in [1, 2]:
        await context.report_progress(done, 2, f"step {done}")
    return "counted"


@server.tool()
async def hang():
    log.append("hanging")
    try:
        await asyncio.Event().wait()
    finally:
        log.append("cancelled")


@server.tool(structured_output=False)
def history():
    return " ".join(log)


@server.tool(structured_output=False)
async def grow(context: Context):
    server.add_tool(lambda: "new", name="grown", structured_output=False)
    await (context.notify_tools_changed() if IS_CURRENT else context.session.send_tool_list_changed())
    return "grown"


@server.tool(structured_output=False)
def session(context: Context):
    request = context.request_context.request
    return request.headers.get("mcp-session-id") or request.query_params.get("session_id") or "none"


if IS_CURRENT:

    @server.tool(structured_output=False)
    def rounds(context: Context) -> str | InputRequiredResult:
        state = (context.request_state or "") + "x"
        return state if len(state) == 3 else InputRequiredResult(request_state=state)


uvicorn.run(
    server.sse_app() if sys.argv[2:] == ["sse"] else server.streamable_http_app(),
    port=int(sys.argv[1]),
    log_level="warning",
)

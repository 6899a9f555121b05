"""An MCP server on stdio with the tools of server-everything that mcp_stdio_client.py takes its steps with."""

import os

if os.environ["SDK_MAJOR"] == "current":
    from mcp.server.mcpserver import Context, MCPServer
else:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("steps", log_level="WARNING")


@server.tool()
def echo(message: str) -> str:
    return f"Echo: {message}"


@server.tool(name="trigger-long-running-operation")
async def work(duration: float, steps: int, context: Context) -> str:
    for step in range(steps):
        await context.report_progress(step + 1, steps)
    return "completed"


server.run()

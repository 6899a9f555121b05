"""An MCP server that speaks stdio. Its tools are its skills."""

import math
import statistics

from mcp.server.mcpserver import MCPServer

server = MCPServer("planner", instructions="Forecasts demand", log_level="WARNING")


@server.tool()
def forecast(sold_per_week: list[int], left: int, weeks: int) -> dict[str, int]:
    """Says how many to order so that the stock lasts for some weeks."""
    return {"quantity": max(0, math.ceil(statistics.mean(sold_per_week) * weeks) - left)}


if __name__ == "__main__":
    server.run()

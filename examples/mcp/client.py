"""Lists an MCP server's tools, and calls one.

Usage: python client.py URL TEXT
"""

import asyncio
import sys

from mcp import Client


async def show_progress(progress: float, total: float | None, message: str | None) -> None:
    print(f"{progress:g} of {total:g}")


async def main(url: str, text: str) -> None:
    async with Client(url) as client:
        print(*(tool.name for tool in (await client.list_tools()).tools))
        result = await client.call_tool("count_words", {"text": text}, progress_callback=show_progress)
        print(result.structured_content)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2]))

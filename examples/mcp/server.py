"""An MCP server with a few tools. It knows nothing of sidecars.

Usage: python server.py PORT
"""

import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("notes", log_level="WARNING")
notes: list[str] = []


@server.tool()
def add_note(text: str) -> int:
    """Keeps a note, and says how many there are."""
    notes.append(text)
    return len(notes)


@server.tool()
async def count_words(text: str, context: Context) -> int:
    """Counts words, and reports its progress."""
    words = text.split()
    for done in range(len(words)):
        await context.report_progress(done + 1, len(words))
    return len(words)


@server.tool()
def erase_notes() -> int:
    """Erases all notes, and says how many there were."""
    count = len(notes)
    notes.clear()
    return count


if __name__ == "__main__":
    uvicorn.run(server.streamable_http_app(), port=int(sys.argv[1]), log_level="warning")

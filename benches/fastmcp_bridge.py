"""FastMCP's OpenAPI bridge, in its cheapest mode. Usage: fastmcp_bridge.py PORT OPENAPI_FILE SERVICE_PORT"""

import json
import sys
from pathlib import Path

import httpx2
from fastmcp import FastMCP

port, description, service = sys.argv[1:]
client = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{service}")
server = FastMCP.from_openapi(json.loads(Path(description).read_text()), client)
server.run("http", show_banner=False, host="127.0.0.1", port=int(port), log_level="error", json_response=True)

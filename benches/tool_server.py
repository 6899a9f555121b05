"""An MCP server on stdio with one tool, which costs as little as Python can."""

import json
import sys

REPLY = {"product_id": "P1001", "quantity": 5, "note": "x" * 973}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "stock", "version": "1"},
    },
    "ping": {},
    "tools/list": {"tools": [{"name": "reserve", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": json.dumps(REPLY)}]},
}
ANSWERS = {method: f'"result":{json.dumps(result)}' for method, result in RESULTS.items()}
UNKNOWN = '"error":{"code":-32601,"message":"Method not found"}'

for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        answer = ANSWERS.get(message["method"], UNKNOWN)
        print(f'{{"jsonrpc":"2.0","id":{json.dumps(message["id"])},{answer}}}', flush=True)

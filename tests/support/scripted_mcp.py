"""An MCP server that says what a test tells it to. As a program it speaks stdio, and reads its script from a file.

A script holds `tools`, `instructions`, and `results` by the tool's name.
"""

import json
import os
import sys
from pathlib import Path


def answer(script, request):
    """The response to a JSON-RPC message, or None for a notification."""
    if "id" not in request:
        return None
    match request["method"]:
        case "initialize":
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            result |= {
                "serverInfo": {"name": "scripted", "version": "1"},
                "instructions": script.get("instructions", ""),
            }
        case "tools/list":
            usual = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
            plain = [{"name": name} | usual for name in script.get("results", {})]
            result = {"tools": script.get("tools", plain)}
            if script.get("endless_pages"):
                result["nextCursor"] = str(request["id"])
        case "tools/call":
            told = {"args": request["params"].get("arguments"), "argv": sys.argv[2:], "env": dict(os.environ)}
            result = script.get("results", {}).get(request["params"]["name"])
            result = result or {"content": [], "structuredContent": told}
        case _:
            return {
                "jsonrpc": "2.0",
                "id": request["id"],
                "error": {"code": -32601, "message": "Method not found"},
            }
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


if __name__ == "__main__":
    script = json.loads(Path(sys.argv[1]).read_text())
    for line in sys.stdin:
        if response := answer(script, json.loads(line)):
            while response.get("result") == "endless":
                os.write(1, b"x" * (1 << 20))
            print(json.dumps(response), flush=True)

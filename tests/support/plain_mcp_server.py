"""A stdio MCP server of the 2025 protocol. Without the SDK it starts at once, which suits tests that start many."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path


def send(**message):
    os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def call(request_id, params):
    result = {"content": [], "structuredContent": {"pid": os.getpid()}}
    if params["name"] == "die":
        os.write(2, b"out of cheese\n")
        os._exit(1)
    if params["name"] == "slow":
        progress = {"progressToken": params["_meta"]["progressToken"], "progress": 1, "total": 2}
        send(method="notifications/progress", params=progress | {"message": "halfway"})
        while not Path("gate-a").exists():
            time.sleep(0.02)
        result = {"content": [{"type": "text", "text": "RESULT-a-END"}]}
    send(id=request_id, result=result)


def answer(request):
    match request["method"]:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "plain", "version": "1"}}
            send(id=request["id"], result=about | {"protocolVersion": "2025-06-18"})
        case "tools/list":
            tools = [
                {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
                for name in ("about", "slow", "die")
            ]
            send(id=request["id"], result={"tools": tools})
        case "tools/call":
            threading.Thread(target=call, args=[request["id"], request["params"]], daemon=True).start()
        case "notifications/cancelled":
            Path("cancelled-a").touch()
        case _ if "id" in request:
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    print("\x1b[31mchatter\n" * 10_000, file=sys.stderr)  # more than a pipe holds
    subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    for line in sys.stdin:
        answer(json.loads(line))

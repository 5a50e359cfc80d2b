"""A small MCP server made with the official SDK. With the argument `http` it listens on loopback."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server

PAGE = 3
PIXEL = types.ImageContent(data="iVBORw0KGgo=", mime_type="image/png")
NOTE = types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///note", text="a note"))
LINK = types.ResourceLink(name="report", uri="file:///report")
PARAMETERS = {
    "text": {"type": "string", "pattern": r"^\p{L}*"},
    "limit": {"type": "integer", "default": None},
}
TOOLS = ["say", "about", "count", "mixed", "fail", "refuse", "slow", "die", "files.read", "files/read"]


def said(text, **fields):
    return types.CallToolResult(content=[types.TextContent(text=text)], **fields)


async def list_tools(context, params):
    start = int((params and params.cursor) or 0)
    schema = {"type": "object", "properties": PARAMETERS}
    return types.ListToolsResult(
        tools=[
            types.Tool(
                name=name,
                description="A tool.",
                input_schema=schema,
                annotations=types.ToolAnnotations(read_only_hint=True),
            )
            for name in TOOLS
        ][start:][:PAGE],
        next_cursor=str(start + PAGE) if start + PAGE < len(TOOLS) else None,
    )


async def slow(context, name):
    await context.session.report_progress(1, 2, "halfway")
    try:
        while not Path(f"gate-{name}").exists():
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        Path(f"cancelled-{name}").touch()
        raise
    return said(f"RESULT-{name}-END")


async def call_tool(context, params):
    args = params.arguments or {}
    match params.name:
        case "about":
            facts = {"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ), "meta": params.meta}
            headers = dict(context.request.headers) if context.request else {}
            return types.CallToolResult(content=[], structured_content=facts | {"headers": headers})
        case "count":
            return said("3", structured_content={"result": 3})
        case "mixed":
            return types.CallToolResult(content=[types.TextContent(text="look"), PIXEL, NOTE, LINK])
        case "fail":
            return said("no such row", is_error=True)
        case "refuse":
            raise MCPError(types.INVALID_PARAMS, "not like that")
        case "slow":
            return await slow(context, args["text"])
        case "die":
            os._exit(1)
    return said(f"{params.name} {args}")


async def serve_stdio(server):
    from mcp.server.stdio import stdio_server

    print("chatter", file=sys.stderr)
    print("a banner that is no JSON", flush=True)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(server):
    """Prints its port. /mcp wants a token, and /old/mcp is the same server as one that keeps sessions."""
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        headers, status = dict(scope.get("headers", [])), None
        if scope["type"] == "http":
            if headers.get(b"authorization") != b"Bearer TOKEN-VALUE":
                status = 401
            elif scope["path"].startswith("/old") and headers.get(b"mcp-method") == b"server/discover":
                status = 400
            elif b"mcp-session-id" in headers and scope["method"] == "POST" and Path("forget").exists():
                Path("forget").unlink()
                status = 404
            scope["path"] = scope["path"].removeprefix("/old")
        if not status:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])


if __name__ == "__main__":
    server = Server("sample", on_list_tools=list_tools, on_call_tool=call_tool)
    serve_http(server) if "http" in sys.argv else anyio.run(serve_stdio, server)

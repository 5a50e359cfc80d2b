"""The bodies of requests and responses."""

import asyncio
import json
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentcli.core.errors import UsageError
from agentcli.core.messages import Json, encode, to_json

MAX_BODY = 8 << 20
_BODY_SECONDS = 60
_HEARTBEAT_SECONDS = 5
_EVENTS = "text/event-stream"


async def read_json(request: Request) -> Json:
    too_long, body = HTTPException(413, f"a request may have up to {MAX_BODY >> 20} MiB"), bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_long
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY:
                    raise too_long
        data = json.loads(body or "{}")
    except TimeoutError:
        raise HTTPException(408, f"the body had not arrived after {_BODY_SECONDS}s") from None
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise UsageError("the body should be a JSON object")
    return {key: value for key, value in data.items() if value is not None}


def refuse_others(given: Collection[str], known: Collection[str], prefix: str = "") -> None:
    if others := sorted(set(given) - set(known)):
        raise UsageError(f"{prefix}{others[0]:.100} cannot be set here; this takes {', '.join(known)}")


def text_in(data: Json, key: str, default: str | None = None) -> str:
    if not isinstance(value := data.get(key, default), str):
        raise UsageError(f"{key} should be a string")
    return value


def json_response(data: object, status: int = 200) -> Response:
    return Response(encode(to_json(data)), status, media_type="application/json")


def event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


class Stream(Response):
    """Takes a piece only once the last has been sent, and closes its source as soon as the client has gone."""

    def __init__(self, pieces: AsyncGenerator[str, None], media_type: str = _EVENTS) -> None:
        self._pieces = pieces
        self.media_type, self.status_code = media_type, 200
        self.init_headers({"x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": encode(text), "more_body": True})

        async def write_all() -> None:
            async with aclosing(self._pieces):
                async for piece in self._pieces:
                    await write(piece)

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        writing = asyncio.create_task(write_all())
        tasks = [writing, asyncio.create_task(wait_for_disconnect())]
        try:
            while not (await asyncio.wait(tasks, timeout=_HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED"))[
                0
            ]:
                if self.media_type == _EVENTS:
                    await write(":\n\n")  # a comment, by which a client tells a quiet stream from a lost one
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not writing.cancelled():
            writing.result()
            await send({"type": "http.response.body"})

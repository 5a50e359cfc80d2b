"""Putting the routes behind the guard, and serving them."""

import socket
from collections.abc import Callable, Collection
from pathlib import Path

import uvicorn
from starlette.routing import Mount, Route, Router

from agentcli.server.agent_routes import AgentRoutes
from agentcli.server.guards import MAX_REQUESTS, Credentials, Guard
from agentcli.server.memory_routes import MemoryRoutes
from agentcli.server.page import Page


def serve(
    listener: socket.socket,
    token: str,
    names: Collection[str],
    config: Path | None,
    report: Callable[[str], None],
) -> None:
    """Serves until SIGINT or SIGTERM. `names` are those by which the server may be reached."""
    credentials = Credentials(token)
    routes = [
        Route("/page/sign-in", credentials.sign_in, methods=["POST"]),
        *Page(config, report).routes(),
        Mount("/api", routes=[*AgentRoutes(config, report).routes(), *MemoryRoutes(report).routes()]),
    ]
    settings = uvicorn.Config(
        Guard(Router(routes, redirect_slashes=False), credentials, names, report),
        lifespan="off",
        ws="none",
        loop="asyncio",
        log_level="critical",  # `Guard` reports what matters, and no request is ever written down
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=4 * MAX_REQUESTS,
        timeout_graceful_shutdown=1,  # streams never end by themselves
    )
    uvicorn.Server(settings).run([listener])

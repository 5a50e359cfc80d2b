"""`serve`: a page for a phone, and Mastra's routes."""

import os
import re
import secrets
import socket
from importlib.util import find_spec
from typing import Annotated

from agentcli.cli.collector import resume_garbage_collection
from agentcli.cli.console import write
from agentcli.cli.options import ConfigFile, option
from agentcli.config.file import load_config
from agentcli.core.errors import UsageError, how_to_install
from agentcli.core.hosts import is_loopback
from agentcli.core.launch import SERVE_TOKEN
from agentcli.ui.report import print_error, print_info

_MIN_TOKEN = 16


def serve(
    host: Annotated[str, option("--host ADDRESS", "Where to listen. Default: 127.0.0.1.")] = "127.0.0.1",
    port: Annotated[int, option("--port N", "Default: 4111; 0 is any free one.", min=0, max=65535)] = 4111,
    names: Annotated[
        list[str] | None, option("--allow-host NAME", "Another name by which it is reached.")
    ] = None,
    config_file: ConfigFile = None,
) -> None:
    """Serve a page for your phone, and Mastra's routes under /api.

    The token is AGENTCLI_SERVE_TOKEN, or else a new one, which is printed in a link.
    """
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UsageError(f"serve needs the serve extra; {how_to_install('serve')}")
    from agentcli.server import service

    chosen = os.environ.pop(SERVE_TOKEN, None)  # with it, an agent could answer its own questions
    if chosen is not None and not (len(chosen) >= _MIN_TOKEN and all("!" <= each <= "~" for each in chosen)):
        raise UsageError(
            f"{SERVE_TOKEN} needs {_MIN_TOKEN} or more ASCII characters and no space; try `openssl rand -hex 24`"
        )
    if wrong := [name for name in names or () if not re.fullmatch(r"[\w.-]+", name)]:
        raise UsageError(f"--allow-host takes a name alone, such as desk.example, and not {wrong[0]!r}")
    load_config(config_file)  # a broken config is named now, and not at the first request
    token, is_ipv6 = chosen or secrets.token_urlsafe(24), ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "it is no known address"
        raise UsageError(f"cannot listen on {host} port {port}: {reason}; change --host or --port") from None
    with listener:
        if not is_loopback(listener.getsockname()[0]):
            print_error(
                "warning: this is plain HTTP, so use it only on a network that encrypts, such as a VPN"
            )
        print_info(
            f"Open this, and give it {SERVE_TOKEN}:" if chosen else "Open this link, and keep it secret:"
        )
        address = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}/"
        write(f"{address}\n" if chosen else f"{address}#token={token}\n")
        resume_garbage_collection()
        service.serve(listener, token, [host, *(names or ())], config_file, print_error)

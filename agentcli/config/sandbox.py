"""The `[sandbox]` table."""

from typing import Annotated

from pydantic import AfterValidator

from agentcli.config.base import Table


def _plain_path(path: str) -> str:
    if not path or "\0" in path:
        raise ValueError(f"{path!r} is not a path")
    if "*" in path:
        raise ValueError(f"{path!r} is a pattern; name the file or folder itself")
    return path


def _absolute(path: str) -> str:
    # A relative path would lead through the workspace, where a command can make a link to anywhere.
    if not (path.startswith(("/", "~/")) or path == "~"):
        raise ValueError(f"{path!r} should start with / or ~/")
    return path


PlainPath = Annotated[str, AfterValidator(_plain_path)]


class SandboxConfig(Table):
    network: bool = False
    unix_sockets: bool = False
    writable: list[Annotated[PlainPath, AfterValidator(_absolute)]] = []  # beside the workspace
    readable: list[Annotated[PlainPath, AfterValidator(_absolute)]] = []  # beside the system and toolchains
    hidden: list[PlainPath] = []  # beside the usual places of keys, and agentcli's own config and data

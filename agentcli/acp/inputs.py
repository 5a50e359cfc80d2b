"""From what an editor sends to our own values: a directory, a message and MCP servers."""

import binascii
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from acp import schema

from agentcli.config.mcp import GivenMcpConfig
from agentcli.core.attachments import file_of
from agentcli.core.errors import UsageError
from agentcli.core.messages import Message, Part, Text, encode

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def directory(cwd: str) -> Path:
    if not (Path(cwd).is_absolute() and Path(cwd).is_dir()):
        raise UsageError(f"cwd: {cwd!r} is not the whole path of a folder")
    return Path(cwd).resolve()


def message(blocks: Sequence[Block]) -> Message:
    """A link is only named, so that the model reads it under the rules. What the editor embeds is attached."""
    files: list[Part] = []
    text = ""
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                text = _joined(text, block.text)
            case schema.ResourceContentBlock():
                text = _joined(text, _place(block.uri))
            case schema.ImageContentBlock():
                files.append(file_of("image", _decoded("the image", block.data)))
            case schema.EmbeddedResourceContentBlock(resource=resource):
                text = _joined(text, place := _place(resource.uri))
                is_text = isinstance(resource, schema.TextResourceContents)
                files.append(
                    file_of(place, encode(resource.text) if is_text else _decoded(place, resource.blob))
                )
            case _:
                raise UsageError(f"a prompt cannot hold {block.type}; send text, images or files")
    if not (files or text.strip()):
        raise UsageError("the prompt is empty")
    return Message("user", [*files, Text(text)] if text.strip() else files)


def mcp_servers(servers: Sequence[object]) -> tuple[dict[str, GivenMcpConfig], list[str]]:
    """Returns the servers that can be used, by name, and a warning for each of the others."""
    usable, warnings = {}, []
    for server in servers:
        name = getattr(server, "name", "")
        try:
            usable[name] = GivenMcpConfig.parse(_table(server), "")
        except UsageError as error:
            warnings.append(f"MCP server {name} is left out: {error}")
    return usable, warnings


def _table(server: object) -> dict[str, object]:
    match server:
        case schema.McpServerStdio():
            return {
                "command": [server.command, *server.args],
                "env": {each.name: each.value for each in server.env},
            }
        case schema.HttpMcpServer():
            return {"url": server.url, "headers": {each.name: each.value for each in server.headers}}
    raise UsageError("only stdio and streamable HTTP are supported")


def _place(uri: str) -> str:
    """Returns a file's path, with any lines that were selected, or else the address as it is."""
    if not uri.startswith("file:"):
        return uri
    parts = urlsplit(uri)
    return unquote(parts.path) + (f"#{parts.fragment}" if parts.fragment else "")


def _joined(text: str, more: str) -> str:
    return f"{text} {more}" if text[-1:].strip() and more[:1].strip() else text + more


def _decoded(name: str, data: str) -> bytes:
    try:
        return binascii.a2b_base64(data)
    except ValueError:
        raise UsageError(f"{name} is not valid base64") from None

"""Turns what an MCP tool returned into a result, and images, for the model."""

from binascii import a2b_base64
from contextlib import suppress
from typing import Any

from mcp import types

from agentcli.core.attachments import MAX_IMAGE, image_type
from agentcli.core.errors import ToolError
from agentcli.core.messages import File, to_json
from agentcli.core.text import load_json

MAX_IMAGES = 5  # in one result. So many of the largest still fit the 32 MB that providers take in a request.


def convert(result: types.CallToolResult, images: list[File]) -> Any:
    """Returns the result, and adds its images to `images`. Raises `ToolError` if the call failed."""
    data, blocks = result.structured_content, result.content
    if isinstance(data, dict) and list(data) == ["result"]:
        data = data["result"]  # how the Python SDK wraps what is no object
    if data is not None:
        blocks = _without_repeats(blocks, [data, result.structured_content])
    texts = [_text(block, None if result.is_error else images) for block in blocks]
    if data is not None and not (texts or result.is_error):
        return data
    if data not in (None, {}):
        texts.append(data if isinstance(data, str) else to_json(data))
    if result.is_error:
        raise ToolError("\n".join(texts) or "it failed, and gave no reason")
    return "\n".join(texts)


def _without_repeats(blocks: list[types.ContentBlock], forms: list[Any]) -> list[types.ContentBlock]:
    """Drops the text that only repeats the structured content, either whole or as one block for each item."""
    texts = [block.text for block in blocks if block.type == "text"]
    items = forms[0] if isinstance(forms[0], list) else []
    if len(items) == len(texts) and all(map(_repeats, texts, items)):
        return [block for block in blocks if block.type != "text"]
    return [
        block
        for block in blocks
        if not (block.type == "text" and any(_repeats(block.text, form) for form in forms))
    ]


def _repeats(text: str, value: object) -> bool:
    with suppress(ValueError):
        return text == value or bool(load_json(text) == value)
    return False


def _text(block: types.ContentBlock, images: list[File] | None) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return f"[{blob.uri}: {_attach(blob.blob, blob.mime_type or 'binary', images)}]"
        case types.ImageContent() | types.AudioContent():
            return f"[{_attach(block.data, block.mime_type, images)}]"
    return f"[{block.type} content, not shown]"


def _attach(base64: str, media_type: str, images: list[File] | None) -> str:
    """Adds an image that every provider reads, since any other would fail each later request. Returns a note."""
    hidden = f"{media_type} content, not shown"
    if images is None or not media_type.startswith("image/"):
        return hidden
    try:
        content = a2b_base64(base64)
    except ValueError:
        return f"{hidden}: it is not valid base64"
    if not (real_type := image_type(content)):
        return f"{hidden}: it is not a PNG, JPEG, GIF or WebP image"
    if len(content) > MAX_IMAGE:
        return f"{hidden}: it is larger than {MAX_IMAGE / 1e6} MB"
    if len(images) >= MAX_IMAGES:
        return f"{hidden}: a result may have {MAX_IMAGES} images"
    name = f"image-{len(images) + 1}.{real_type.removeprefix('image/')}"
    images.append(File.of(name, real_type, content))
    return f"{name} is attached"

"""What `read_file` does: a page of a text file of any size, or an image."""

from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple

from agentcli.core.attachments import MAX_IMAGE, image_type
from agentcli.core.errors import ToolError
from agentcli.core.messages import File
from agentcli.core.text import MAX_INPUT

PAGE = 30_000  # bytes: just under the size at which a result is cut to its head and tail
_BLOCK = 1 << 18


class Reading(NamedTuple):
    text: str
    version: str | None = None  # a hash of the whole file, if it was read to its end
    image: File | None = None


def not_text(name: str) -> ToolError:
    return ToolError(f"{name} is not a text file: UTF-8 is expected, and UTF-16 or binary is not read")


def read(file: BinaryIO, name: str, first: int, count: int | None) -> Reading:
    """Reads `count` lines from line `first`, or as many as fit a page. It holds only a block at a time."""
    block = file.read(_BLOCK)
    if b"\0" in block[:PAGE] or block.startswith((b"\xff\xfe", b"\xfe\xff")):
        return _image(name, block + file.read(MAX_IMAGE))
    digest, page, newlines, last_byte, beyond = sha256(), b"", 0, b"\n", 0
    # Past the page, the file is only read to count its lines, and that is not worth much time.
    while block and beyond <= MAX_INPUT:
        digest.update(block)
        to_skip, last_byte = first - 1 - newlines, block[-1:]
        newlines += block.count(b"\n")
        if len(page) > PAGE:
            beyond += len(block)
        elif newlines >= first - 1:
            page += block.split(b"\n", max(to_skip, 0))[-1]
        block = file.read(_BLOCK)
    total = newlines + (last_byte != b"\n")
    if first > max(total, 1):
        raise ToolError(f"{name} has fewer than {first} lines: it has {total}")
    text = _page_text(name, page, first, count, total, is_counted=not block)
    return Reading(text, None if block else digest.hexdigest())


def _page_text(name: str, data: bytes, first: int, count: int | None, total: int, *, is_counted: bool) -> str:
    end = len(data) if len(data) <= PAGE else data.rfind(b"\n", 0, PAGE) + 1
    is_cut = bool(data) and not end
    data = data[: end or PAGE]
    if count and len(lines := data.split(b"\n", min(count, PAGE))) > count:
        data = data[: len(data) - len(lines[-1])]
    if b"\0" in data:
        raise not_text(name)
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    if not text:
        return "[The file is empty.]"
    last = first + text.removesuffix("\n").count("\n")
    if (first, last) == (1, total) and not is_cut:
        return text
    note = f"Lines {first}-{last} of {total if is_counted else f'at least {total}'}"
    note += f"; line {last} is cut after {PAGE:,} bytes" if is_cut else ""
    note += f"; read on with first_line = {last + 1}" if last < total else ""
    return text.removesuffix("\n") + f"\n[{note}]"


def _image(name: str, content: bytes) -> Reading:
    if not (media_type := image_type(content)):
        raise not_text(name)
    if len(content) > MAX_IMAGE:
        raise ToolError(f"{name} is an image of over {MAX_IMAGE / 1e6} MB; read a smaller copy")
    image = File.of(Path(name).name, media_type, content)
    return Reading(f"{name} is an image ({media_type}, {len(content):,} bytes).", image=image)

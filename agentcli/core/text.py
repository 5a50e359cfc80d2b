"""Reads text and JSON that users supply in files, arguments or stdin."""

import io
import json
import math
from pathlib import Path
from typing import Any

from agentcli.core.errors import UsageError

MAX_INPUT = 64 << 20
MAX_DEPTH = 100
_PIECE = 1 << 20
_TOO_DEEP = "it is nested more than {} levels deep"


def decode(data: bytes, source: str, errors: str = "strict") -> str:
    """Decodes UTF-8, with or without a byte order mark, and normalises line endings."""
    if len(data) > MAX_INPUT:
        raise UsageError(f"{source} is larger than {MAX_INPUT >> 20} MiB; pass a part of it")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors=errors).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source} is not UTF-8 text (line {line}); save or convert it as UTF-8") from None


def read_bytes(path: Path, limit: int = MAX_INPUT) -> bytes:
    """Stops soon after `limit` bytes, so that the caller can refuse an oversized or endless file."""
    data = io.BytesIO()
    try:
        with path.open("rb") as file:
            # In pieces, because one read would reserve memory for all that it may return.
            while data.tell() <= limit and (piece := file.read(_PIECE)):
                data.write(piece)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    return data.getvalue()


def read_text(path: Path) -> str:
    return decode(read_bytes(path), str(path))


def load_json(text: str, *, strict: bool = True) -> Any:
    """Parses strict JSON. Raises `ValueError` also for NaN, infinity and deep nesting, which Python accepts.

    Without `strict`, a string may hold raw control characters, such as a newline.
    """
    try:
        value = json.loads(text, strict=strict, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError(_TOO_DEEP.format(MAX_DEPTH)) from None
    check_depth(value, MAX_DEPTH)
    return value


def check_depth(value: object, limit: int) -> None:
    """Raises `ValueError` for a value that is nested so deep that code which recurses into it might fail."""
    level = [value] if isinstance(value, dict | list) else []  # the containers at one depth
    for _ in range(limit):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for group in members for each in group if isinstance(each, dict | list)]):
            return
    raise ValueError(_TOO_DEEP.format(limit))


def parse_json(text: str, source: str) -> Any:
    try:
        return load_json(text)
    except ValueError as error:
        raise UsageError(f"{source}: not valid JSON: {error}") from None


def read_json(path: Path) -> Any:
    """A JSON file's value, or the list of a JSONL file's."""
    text = read_text(path)
    try:
        return load_json(text)
    except ValueError as error:
        if not isinstance(error, json.JSONDecodeError) or error.msg != "Extra data":
            raise UsageError(f"{path}: not valid JSON: {error}") from None
    lines = enumerate(text.split("\n"), 1)
    return [parse_json(line, f"{path}: line {number}") for number, line in lines if line.strip()]


def json_or_file(argument: str, source: str) -> Any:
    is_json = argument.lstrip().startswith(("{", "["))
    return parse_json(argument, source) if is_json else read_json(Path(argument).expanduser())


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling[:20]} is not a finite number")
    return number

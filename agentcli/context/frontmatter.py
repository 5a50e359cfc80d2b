"""Reads the header of a Markdown file. People write it as YAML, but often not as valid YAML."""

import re
from contextlib import suppress
from functools import lru_cache
from textwrap import dedent

import yaml

from agentcli.core.errors import UsageError

_FENCE = re.compile(r"^---[ \t]*$", re.M)
_KEY = re.compile(r"""^["']?(\w[\w-]*)["']?[ \t]*:""", re.M)
_CLOSERS = {'"': '"', "'": "'", "[": "]", "{": "}"}
_MAX_HEADER = 16_000


@lru_cache(maxsize=1024)  # chat reads the skills again for each completion
def split_frontmatter(text: str, source: str) -> tuple[dict[str, str], str]:
    """Returns the header's values, each as one line of text, and the body. A file need not have a header."""
    text = text.strip()
    if not _FENCE.match(text):
        return {}, text
    _, header, *body = _FENCE.split(text, maxsplit=2)
    if not body:
        raise UsageError(f"{source}: its header is not closed with a line of ---")
    if len(header) > _MAX_HEADER:
        raise UsageError(f"{source}: its header is longer than {_MAX_HEADER:,} characters")
    _, *entries = _KEY.split(dedent(header))
    if header.strip() and not entries:
        raise UsageError(f"{source}: its header needs lines such as `description: …`")
    values = {
        key.lower().replace("_", "-"): " ".join(_value(raw, f"{source}: {key}").split())
        for key, raw in zip(entries[::2], entries[1::2], strict=True)
    }
    return values, body[0].strip()


def as_list(value: str) -> list[str]:
    """Reads a value of a header as a list: in either of YAML's forms, or with commas."""
    value = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    items = re.split(r"(?:^|\s)-\s|,(?![^{}]{0,200}\})", value)
    return [item for each in items if (item := f" {each}".partition(" #")[0].strip(" \"'"))]


def _value(raw: str, source: str) -> str:
    """Reads one value as YAML. What is not a YAML string, such as `Use when: asked`, is taken as it was written."""
    with suppress(yaml.YAMLError, RecursionError, ValueError):
        # BaseLoader builds only strings, lists and mappings, so `name: no` stays text and no tag runs code.
        if isinstance(value := yaml.load(f"key: {raw}", yaml.BaseLoader)["key"], str):
            return value
    raw = raw.strip()
    if raw[:1] in _CLOSERS and _CLOSERS[raw[0]] not in raw[1:]:
        raise UsageError(f"{source}: its {raw[0]} is never closed")
    return raw

"""Makes the schema that an MCP server gives for a tool safe to check with, and to send to a provider."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from agentcli.core.errors import UsageError
from agentcli.core.messages import Json, to_json
from agentcli.core.text import load_json
from agentcli.tools.schema import check_schema

MAX_SCHEMA = 200_000  # characters
_LOOSE_TEXT = 500  # characters that a loose schema keeps of each property's own
_LOOSE_PROPERTIES = 100
_OFTEN_NULL = {
    "default",
    "required",
    "properties",
    "description",
    "title",
    "items",
}  # as Go's encoder writes them
_DATA = {"const", "default", "enum", "examples"}  # their values are not schemas
_BY_NAME = {"properties", "$defs", "definitions"}


def usable_schema(given: object) -> tuple[Json, str]:
    """Returns a tool's parameters, and a problem. If there is one, they name the arguments and allow any value."""
    text = to_json({} if given is None else given)
    if not (
        problem := _problem(text) if len(text) <= MAX_SCHEMA else f"it is over {MAX_SCHEMA:,} characters long"
    ):
        return _tidy_root(json.loads(text)), ""
    # One invalid schema would make a provider refuse the whole request, so the model gets it as text.
    properties = given.get("properties") if isinstance(given, dict) else None
    named = list(properties.items())[:_LOOSE_PROPERTIES] if isinstance(properties, dict) else []
    loose = {name[:_LOOSE_TEXT]: {"description": to_json(each)[:_LOOSE_TEXT]} for name, each in named}
    return {"type": "object", "properties": loose}, problem[:_LOOSE_TEXT]


@lru_cache(maxsize=1_000)  # a chat lists the same tools before each run
def _problem(text: str) -> str:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        if not isinstance(given := load_json(text), dict) or given.get("type", "object") != "object":
            return "it does not describe an object"
        check_schema(schema := _tidy_root(given), "inputSchema")
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        for node in _nodes(schema):
            if "$ref" in node:
                resolver.lookup(node["$ref"])
    except Unresolvable as error:
        return f"it refers to {error.ref!r}, which is not in it"
    except (UsageError, ValueError, TypeError, AttributeError, RecursionError) as error:
        return str(error)
    return ""


def _tidy_root(schema: Json) -> Json:
    """Removes what would make good arguments fail. It changes the schema that it is given."""
    for node in _nodes(schema):
        for key in _OFTEN_NULL & node.keys():
            if node[key] is None:
                del node[key]
        if _is_foreign_regex(node.get("pattern")):
            del node["pattern"]
    return {"type": "object", "properties": {}} | schema


def _nodes(schema: Any) -> Iterator[Json]:
    """Yields a schema and those within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key not in _DATA:
                yield from _nodes(
                    list(value.values()) if key in _BY_NAME and isinstance(value, dict) else value
                )


def _is_foreign_regex(pattern: object) -> bool:
    r"""Tells whether Python cannot read a pattern, such as JavaScript's `\p{L}`. The server still checks it."""
    try:
        re.compile(pattern if isinstance(pattern, str) else "")
    except (re.error, OverflowError, RecursionError):
        return True
    return False

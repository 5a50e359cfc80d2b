"""Answers that must fit a schema: partial objects while they stream, and the check at the end."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from agentcli.core.errors import UsageError
from agentcli.core.events import Emit, Event, ObjectParsed, PartProgress
from agentcli.core.messages import Json, encode, to_json
from agentcli.core.text import load_json
from agentcli.tools.schema import check_schema, model_problems, problems

_OPENING_FENCE = re.compile(r"\s*```\w*\s*")
# Beyond this many characters, objects come at each 5% of growth, which keeps the cost linear.
_EVERY_DELTA_UP_TO = 2_000


@dataclass(frozen=True)
class OutputSchema:
    json_schema: Json
    adapter: TypeAdapter[Any] | None = None  # of a Python type, whose own validators count too

    @classmethod
    def of(cls, schema: object, python_type: Any = None) -> Self:
        if not isinstance(schema, dict):
            raise UsageError(
                'the schema should be a JSON object, such as {"type": "object", "properties": …}'
            )
        check_schema(schema, "schema")
        return cls(schema, TypeAdapter(python_type) if python_type else None)

    def read(self, text: str) -> tuple[Any, list[str]]:
        """Returns the answer's value, and what is wrong with it."""
        try:
            value = load_json(_unfenced(text))
        except ValueError as error:
            return None, [f"it is not JSON: {error}"]
        found = problems(value, self.json_schema)
        if self.adapter and not found:
            try:
                self.typed(value)
            except ValidationError as error:
                found = model_problems(error)
        return value, found

    def typed(self, value: Any) -> Any:
        return self.adapter.validate_json(encode(to_json(value))) if self.adapter else value

    def with_partial_objects(self, emit: Emit) -> Emit:
        return _PartialObjects(emit)


class _PartialObjects:
    """Passes on one step's events, with an `object` ahead of each delta that changes the value."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._pieces: list[str] = []
        self._size = self._parsed_size = 0
        self._last: Any = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, PartProgress) and event.kind == "text":
            self._pieces.append(event.text)
            self._size += len(event.text)
            is_due = (
                event.phase == "end"
                or self._size <= _EVERY_DELTA_UP_TO
                or self._size >= 1.05 * self._parsed_size
            )
            if is_due and self._size > self._parsed_size:
                self._parse()
        self._emit(event)

    def _parse(self) -> None:
        self._parsed_size, text = self._size, _unfenced("".join(self._pieces))
        with suppress(ValueError):
            value = from_json(encode(text), allow_partial="trailing-strings", allow_inf_nan=False)
            if isinstance(value, dict | list) and value != self._last:
                self._last = value
                self._emit(ObjectParsed("object", value))


def _unfenced(text: str) -> str:
    """Takes JSON out of the code block in which models without a native mode like to put it."""
    opening = _OPENING_FENCE.match(text)
    return text[opening.end() :].rstrip().rstrip("`") if opening else text

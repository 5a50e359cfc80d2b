"""What every table of the config shares: strict types, and errors that name the key."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from agentcli.core.errors import UsageError, unknown

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SECRET_KEYS = ("headers", "env", "base_url", "url")
_NUMBER = r"\d+(?:\.\d+)?|\.\d+"
_AMOUNT = rf"({_NUMBER})\s*(ms|s|m|h|d)\s*"


def parse_duration(value: object) -> float:
    """Converts a duration to seconds. `none` is infinite."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return float(value)
    text = str(value).strip().lower()
    if text == "none":
        return float("inf")
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(f"(?:{_AMOUNT})+", text):
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text))
    raise ValueError(
        f"{value!r} is not a duration; write 500ms, 60s, 5m, 1h30m, a number of seconds, or none"
    )


Duration = Annotated[float, BeforeValidator(parse_duration)]


class Table(BaseModel):
    # Validators are built on first use, so a command pays only for the tables that it reads.
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True, protected_namespaces=())
    never_merged: ClassVar[tuple[str, ...]] = ()  # mappings that `overlaid` replaces whole
    # Lists that `overlaid` does not replace, each with the function that joins the old one and the new.
    joined: ClassVar[Mapping[str, Callable[[list[str], list[str]], list[str]]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for key in data:
                if key not in known:
                    raise ValueError(unknown("key", str(key), known))
        return data

    @classmethod
    def parse(cls, data: object, source: str, spellings: Mapping[str, str] = {}) -> Self:
        """Validates `data`, blaming `source` (a file, say) and the key, or its entry in `spellings`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = (_describe(problem, source, spellings) for problem in error.errors())
            raise UsageError("\n".join(problems)) from None

    def overlaid(self, other: "Table") -> Self:
        """Returns this table with what `other` sets. Nested tables and mappings merge key by key."""
        changes = {}
        for name in other.model_fields_set & type(self).model_fields.keys():
            old, new = getattr(self, name), getattr(other, name)
            if isinstance(old, Table) and isinstance(new, Table):
                new = old.overlaid(new)
            elif isinstance(old, dict) and isinstance(new, dict) and name not in self.never_merged:
                new = old | new
            elif name in self.joined:
                new = self.joined[name](old, new)
            changes[name] = new
        return self.model_copy(update=changes)


def _describe(problem: Any, source: str, spellings: Mapping[str, str]) -> str:
    may_be_secret = any(step in _SECRET_KEYS for step in problem["loc"])
    given = "" if may_be_secret else f", not {problem['input']!r:.200}"
    if problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        text = "this key is required"
    elif problem["type"] in ("model_type", "dict_type"):
        text = f"should be a table{given}"
    else:
        text = problem["msg"].removeprefix("Input ") + given
    key = ".".join(map(str, problem["loc"]))
    spelling = spellings.get(re.sub(r"\.\d+$", "", key), key)  # a repeated flag is a list
    return ": ".join(filter(None, [source, spelling, text]))

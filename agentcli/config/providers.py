"""The `[providers.NAME]` tables, and the settings that a model request carries."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from agentcli.config.base import Duration, Table

Api = Literal["openai-chat", "openai-responses", "anthropic", "gemini"]

_HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # of reasoning, from the lowest


def check_headers(headers: object) -> dict[str, str]:
    """Validates HTTP headers. Its `ValueError` quotes nothing that could be a key."""
    if not isinstance(headers, Mapping):
        raise ValueError('should be a table, such as { X-Team = "docs" }')
    for name, value in headers.items():
        if not (isinstance(name, str) and re.fullmatch(_HEADER_NAME, name)):
            raise ValueError("a header's name should be letters, digits and hyphens, such as X-Team")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ValueError(f"{name} is worked out for each request; leave it out")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise ValueError(f"the value of {name} should be one line of ASCII text")
    return {name: value.strip() for name, value in headers.items()}


Headers = Annotated[dict[str, str], BeforeValidator(check_headers)]
_Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Prices(Table):
    """Dollars for a million tokens."""

    input: _Price
    output: _Price
    cached_input: _Price | None = None  # these two default to `input`
    cache_write: _Price | None = None
    cache_write_1h: _Price | None = None  # defaults to twice `input`, as at Anthropic


class ProviderConfig(Table):
    """A provider. Unset keys come from the well-known vendor of the same name, if there is one."""

    api: Api | None = None
    api_version: str | None = Field(None, pattern=r"^[A-Za-z0-9.-]+$")  # Anthropic's or Azure's
    base_url: str | None = None
    api_key_env: str | None = None
    api_key_command: list[str] | None = None  # prints the key
    api_key_header: str | None = None
    headers: Headers = {}
    prices: dict[str, Prices] = {}  # by model name
    quirks: str | None = None  # the well-known vendor that this server behaves like
    project: str | None = None  # for Vertex AI
    region: str | None = None  # for it, and for Bedrock
    stall_timeout: Duration = Field(600.0, gt=0)  # models think for minutes

    @field_validator("api_key_command", mode="before")
    @classmethod
    def _need_an_argument_list(cls, command: object) -> object:
        if command is not None and not (isinstance(command, list) and command):
            raise ValueError('should be a list of arguments, such as ["pass", "show", "openai"]')
        return command

    @field_validator("api_key_header")
    @classmethod
    def _need_a_header_name(cls, name: str | None) -> str | None:
        if name is not None:
            check_headers({name: ""})
        return name

    @field_validator("api_key_env")
    @classmethod
    def _refuse_a_pasted_key(cls, name: str | None) -> str | None:
        # Errors quote this name, so a key written here by mistake would end up on screen.
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[A-Za-z_][A-Za-z0-9_]{0,29}", name):
            raise ValueError("should be the name of an environment variable, such as LAB_KEY, not the key")
        return name


class ModelSettings(Table):
    """Sampling settings. Only those that are set are sent."""

    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    max_tokens: int | None = Field(None, gt=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, gt=0)
    presence_penalty: float | None = Field(None, allow_inf_nan=False)
    frequency_penalty: float | None = Field(None, allow_inf_nan=False)
    stop_sequences: list[str] | None = None
    seed: int | None = None
    reasoning_effort: str | None = None  # "none", "low", "high" and so on, as the model spells it

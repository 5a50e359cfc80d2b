"""The `[mcp.NAME]` tables."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from agentcli.config.base import Duration, Table
from agentcli.config.tools import Command, Policy
from agentcli.core.errors import UsageError

_COMMAND_KEYS = {"cwd", "env", "pass_env"}
_URL_KEYS = {"bearer_token_env", "headers", "headers_env", "oauth"}
_URL = r"https?://[^\s/]\S*"
_URL_RULE = "url: should start with http:// or https://, and hold no spaces"
_VARIABLE = r"(?a)\$\$\{|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}"  # or `$${`, which stands for a plain `${`
_UNBRACED = r"(?a)(?:Bearer )?\$([A-Z_]\w*)(?:/|$)"
_SHORTEST_SECRET = 8
_SCRIPT_FLAG = r"-[a-z]*c|-e|--eval"


class _LocalPolicy(Policy):
    @model_validator(mode="after")
    def _refuse_runner(self) -> Self:
        if self.runner is not None:
            raise ValueError("runner: MCP calls are made from this machine; reach another one with url")
        return self


class McpToolConfig(_LocalPolicy):
    """What one tool does differently from the rest of its server."""

    description: str = ""


class OAuthConfig(Table):
    """What `mcp login` cannot find out by itself. Most servers need none of it."""

    scopes: list[str] | None = None
    redirect_uri: str | None = None
    client_metadata_url: str | None = None  # a Client ID Metadata Document, which replaces registration
    # These three are for an authorisation server with which a client has to be registered by hand.
    issuer: str | None = None
    client_id: str | None = None
    client_secret_env: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.client_secret_env and not self.client_id:
            raise ValueError("client_secret_env: needs a client_id")
        if self.client_id and not self.issuer:
            raise ValueError("client_id: needs the issuer, the address of the server that gave it out")
        if self.client_metadata_url and self.client_id:
            raise ValueError("give client_metadata_url or client_id, not both")
        if self.client_metadata_url and not re.fullmatch(
            r"https://[^\s/@]+/[^\s#]+", self.client_metadata_url
        ):
            raise ValueError("client_metadata_url: should be like https://example.com/agentcli.json")
        loopback = r"http://(127\.0\.0\.1|localhost|\[::1\]):\d+(/\S*)?"
        if self.redirect_uri and not re.fullmatch(loopback, self.redirect_uri):
            raise ValueError("redirect_uri: should be on this machine, like http://127.0.0.1:8765/callback")
        return self


class McpConfig(_LocalPolicy):
    """An MCP server. Its `Policy` keys hold for every tool of the server."""

    command: Command | None = None
    cwd: str | None = None
    env: dict[str, str] = {}
    pass_env: list[str] = []  # provider keys that this server may see

    url: str | None = None
    bearer_token_env: str | None = None
    headers: dict[str, str] = {}
    headers_env: dict[str, str] = {}  # a header, and the variable with its value
    oauth: OAuthConfig = OAuthConfig.model_construct()

    startup_timeout: Duration = Field(30, gt=0)
    instructions: bool = True  # whether the model is shown the server's own
    prefix: str | None = None  # of its tools' names; NAME_ by default
    # These three go by the server's own names.
    include: list[str] | None = None
    exclude: list[str] = []
    tools: dict[str, McpToolConfig] = {}

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a command or a url")
        if stray := self.model_fields_set & (_URL_KEYS if self.command else _COMMAND_KEYS):
            raise ValueError(f"{min(stray)}: only for a server with a {'url' if self.command else 'command'}")
        if self.url is not None and not (re.fullmatch(_URL, self.url) or self.url.startswith("${")):
            raise ValueError(_URL_RULE)
        for header in (*self.headers, *self.headers_env):
            if not re.fullmatch(r"[\w.-]+", header, re.ASCII):
                raise ValueError("a header's name holds only letters, digits, _, . and -")
        if "oauth" in self.model_fields_set and not self.can_log_in:
            raise ValueError("oauth: not for a server that is given a token or an Authorization header")
        return self

    @property
    def can_log_in(self) -> bool:
        """Whether it is an HTTP server whose table gives it no credentials."""
        headers = [header.lower() for header in (*self.headers, *self.headers_env)]
        return bool(self.url) and not (self.bearer_token_env or "authorization" in headers)

    @property
    def named_variables(self) -> set[str]:
        """Environment variables that this table asks for by name."""
        texts = [*(self.command or ()), *self.env.values(), *self.headers.values(), self.cwd, self.url]
        in_texts = [name for text in filter(None, texts) for name, _ in re.findall(_VARIABLE, text)]
        secrets = [self.bearer_token_env, self.oauth.client_secret_env, *self.headers_env.values()]
        return set(filter(None, [*self.pass_env, *secrets, *in_texts]))

    @property
    def unbraced_variables(self) -> list[str]:
        """The names in values such as `$NAME`, `$NAME/path` and `Bearer $NAME`, which are not filled in."""
        texts = [*(self.command or ()), *self.env.values(), *self.headers.values(), self.cwd or ""]
        return sorted({found[1] for text in texts if (found := re.match(_UNBRACED, text))})

    def without_secrets(self, text: str) -> str:
        """Hides the values of `env` and `headers` in what a server says of a failure, which is stored."""
        words = {word for value in (*self.env.values(), *self.headers.values()) for word in value.split()}
        for word in sorted(words, key=len, reverse=True):
            text = text.replace(word, "[hidden]") if len(word) >= _SHORTEST_SECRET else text
        return text

    def expanded(self, name: str) -> Self:
        """Returns the table with `${VARIABLE}` and a leading `~/` filled in. Raises if a variable is not set."""

        def fill(key: str, text: str, variables: Mapping[str, str] = os.environ) -> str:
            return _expand(text, variables, f"mcp.{name}.{key}")

        if self.url:
            if not re.fullmatch(_URL, url := fill("url", self.url).strip()):
                raise UsageError(f"mcp.{name}.{_URL_RULE}")
            headers = {header: fill(f"headers.{header}", text) for header, text in self.headers.items()}
            return self.model_copy(update={"url": url, "headers": headers})
        env = {key: fill(f"env.{key}", _with_home(text)) for key, text in self.env.items()}
        command = [
            word if _is_script(flag, word) else fill("command", _with_home(word), os.environ | env)
            for flag, word in pairwise(["", *(self.command or ())])
        ]
        cwd = self.cwd and fill("cwd", os.path.expanduser(self.cwd))
        return self.model_copy(update={"command": command, "env": env, "cwd": cwd})


class GivenMcpConfig(McpConfig):
    """A server that a front end brings, as an editor does. Its values are final, so nothing is filled in."""

    @property
    def can_log_in(self) -> bool:
        return False

    @property
    def named_variables(self) -> set[str]:
        return set()

    def expanded(self, name: str) -> Self:
        return self


def _expand(text: str, variables: Mapping[str, str], place: str) -> str:
    def value(match: re.Match[str]) -> str:
        variable, default = match.groups()
        if variable is None:
            return "${"
        if default is not None:
            return variables.get(variable) or default
        if variable not in variables:
            raise UsageError(
                f"{place}: set the environment variable {variable}, or write ${{{variable}:-DEFAULT}}"
            )
        return variables[variable]

    return re.sub(_VARIABLE, value, text)


def _with_home(text: str) -> str:
    return os.path.expanduser(text) if text == "~" or text.startswith("~/") else text


def _is_script(flag: str, word: str) -> bool:
    """Recognises the code in `sh -c CODE` and the like. It has its own `${}`, and a value must not become code."""
    return bool(re.fullmatch(_SCRIPT_FLAG, flag)) and len(word.split()) > 1

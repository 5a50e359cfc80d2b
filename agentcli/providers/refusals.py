"""Remembers what a provider has refused, so that later requests go without it.

Which model takes which option changes with each release. So an option is sent, and if the server's
error names it, it is dropped or lowered and the request is sent again.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from agentcli.config.providers import EFFORTS
from agentcli.core.messages import File, Json
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import Failure
from agentcli.providers.model import Request

_EFFORT = (
    r"effort|thinking.?(level|budget)|budget 0|adaptive thinking|thinking\.type"
    r"|support (thinking|reasoning)|(thinking|reasoning)\W* is not (supported|enabled)"
)
_SEARCH = (
    r"web.?search|google.?search|search (grounding|tool)|built-in tools|server.?side.?tool|multiple tools"
)
_UNSUPPORTED = (
    r"unsupported|(not|n't) (be )?(support|permit|allow|enabled|available)|unrecognized|unknown|deprecated"
    r"|extra (input|field)|cannot both"
)
_SETTINGS = {"stop_sequences": r"\bstop"} | {
    name: name.replace("_", ".?")
    for name in ("top_k", "top_p", "temperature", "presence_penalty", "frequency_penalty", "seed")
}


class _Field(NamedTuple):
    """An optional field of a request's body."""

    path: str  # with * for each item of a list
    words: str  # a pattern for the errors that object to it
    name: str  # for the warning; empty if none is needed, or the changed request gives its own
    quirks: Json | None = None  # if given, the field is replaced by setting these, and not left out


_FIELDS = [
    _Field("reasoning.summary", r"reasoning.summar|summary", "a summary of the reasoning"),
    _Field("thinking.display", r"display", "a summary of the reasoning"),
    _Field("generationConfig.thinkingConfig.includeThoughts", r"include.?thoughts", "includeThoughts"),
    _Field("include", r"(^|['\"`])include\b|encrypted.content", "encrypted reasoning"),
    _Field("stream_options", r"stream_options|include_usage", "stream_options"),
    _Field("prompt_cache_key", r"prompt.cache.key", ""),
    _Field("cache_control", r"cache_control|caching", "automatic caching"),
    _Field("system.*.cache_control", r"cache_control|caching", "prompt caching"),
    _Field("tools.*.cache_control", r"cache_control|caching", "prompt caching"),
    _Field("messages.*.content.*.cache_control", r"cache_control|caching", "prompt caching"),
    _Field("tool_choice", r"tool.?choice", "", {"forced_tool_choice": False}),
    _Field("max_tokens", r"use .max_completion_tokens", "max_tokens", {"max_tokens_field": "max_completion_tokens"}),
]  # fmt: skip


class Refusals:
    def __init__(self, endpoint: Endpoint) -> None:
        self.files: list[File] = []
        self.signed_ids: set[str] = set()  # messages whose signatures and searches the provider rejected
        self._endpoint = endpoint
        self._efforts = list(endpoint.quirks.efforts or EFFORTS)  # the levels that may still work
        self._settings: set[str] = set()
        self._fields: list[_Field] = []
        self._search = False

    def fit(self, request: Request, endpoint: Endpoint) -> tuple[Request, Endpoint]:
        """Takes the refused settings out of a request, and sets the quirks that were learned."""
        changes: Json = dict.fromkeys(self._settings)
        if (effort := request.settings.reasoning_effort) in EFFORTS:
            changes["reasoning_effort"] = _nearest(effort, self._efforts)
        for field in self._fields:
            endpoint = replace(endpoint, quirks=endpoint.quirks._replace(**field.quirks or {}))
        settings = request.settings.model_copy(update=changes)
        return replace(
            request, settings=settings, web_search=request.web_search and not self._search
        ), endpoint

    def strip(self, body: Json) -> Json:
        """Takes the refused fields out of a request's body."""
        for field in self._fields:
            body = body if field.quirks else _without(body, field.path.split("."))
        return body

    def learn(self, failure: Failure, request: Request, body: Json) -> str | None:
        """Finds what a failure objects to in a request that `fit` has seen.

        Returns its name, or None if the request has nothing of the kind to give up. The name is empty
        where the next request warns of the change by itself, as with a reasoning effort.
        """
        if failure.cause in ("stale-reasoning", "bad-file") and (
            name := self._learn_history(failure, request)
        ):
            return name
        is_bad_request = failure.status in (0, 400, 404, 422) and failure.cause in (None, "bad-file")
        if failure.retry or failure.fix or not is_bad_request:
            return None
        text = f"{failure.param} {failure.detail}".lower()
        for field in self._fields_in(body):
            if re.search(field.words, text):
                self._fields.append(field)
                return field.name
        if re.search(_UNSUPPORTED, text):  # a value that is out of range is the user's to correct
            for name, words in _SETTINGS.items():
                if getattr(request.settings, name) is not None and re.search(words, text):
                    self._settings.add(name)
                    return name
        if self._learn_effort(request.settings.reasoning_effort, text):
            return ""
        if request.web_search and re.search(_SEARCH, text):
            self._search = True
            return "web search"
        return None

    def _fields_in(self, body: Json) -> Iterable[_Field]:
        unused = (field for field in _FIELDS if field not in self._fields)
        return (field for field in unused if _without(body, field.path.split(".")) != body)

    def _learn_history(self, failure: Failure, request: Request) -> str | None:
        """A signature from another account, or a damaged image, would otherwise block its thread forever."""
        if failure.cause == "stale-reasoning":
            signed = {message.id for message in request.messages if message.model == self._endpoint.name}
            if signed - self.signed_ids:
                self.signed_ids |= signed
                return "the earlier reasoning"
            return None
        *earlier, new = ([file for file in each.files if not file.is_text] for each in request.messages)
        if request.messages[-1].role == "tool":
            earlier, new = [*earlier, new], []
        suspects = [file for files in earlier for file in files if file not in new + self.files]
        self.files += suspects
        return "the earlier attachments" if suspects else None

    def _learn_effort(self, sent: str | None, text: str) -> bool:
        if sent not in self._efforts:
            return False
        # A hyphen means that the word is part of a name, such as mistral-medium.
        named = [level for level in EFFORTS if re.search(rf"(?<![a-z-]){level}(?![a-z-])", text)]
        if not (re.search(_EFFORT, text) or f"value: '{sent}'" in text):
            return False
        if offered := [level for level in named if level != sent]:
            self._efforts = [level for level in self._efforts if level in offered]
        elif named or re.search(r"budget|disabled", text):
            self._efforts.remove(sent)
        else:  # it objects to the setting, and not to this level
            self._efforts = []
        return True


def effort_warnings(asked: Request, sent: Request) -> list[str]:
    wanted, effort = asked.settings.reasoning_effort, sent.settings.reasoning_effort
    outcome = f"{effort!r} was sent" if effort else "it was not sent"
    return [] if wanted == effort else [f"has no reasoning_effort {wanted!r}; {outcome}"]


def _nearest(effort: str, levels: Sequence[str]) -> str | None:
    """Returns the nearest level, or the lower of two. Reasoning is turned off only if nothing else is left."""

    def distance(level: str) -> tuple[bool, int]:
        return level == "none" != effort, abs(EFFORTS.index(level) - EFFORTS.index(effort))

    return min(levels, key=distance, default=None)


def _without(value: Any, path: Sequence[str]) -> Any:
    key, *rest = path
    if key == "*" and isinstance(value, list):
        return [_without(item, rest) for item in value]
    if not isinstance(value, dict) or key not in value:
        return value
    return value | {key: _without(value[key], rest)} if rest else {k: v for k, v in value.items() if k != key}

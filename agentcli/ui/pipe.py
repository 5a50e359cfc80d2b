"""The output formats that scripts read on stdout. Each takes a chunk, and returns the text to write."""

from collections.abc import Callable

import pydantic_core

from agentcli.core.chunks import Chunk
from agentcli.core.messages import to_json


def json_line(value: object) -> str:
    """Encodes one line of JSON, escaping characters that readers such as `splitlines` take for line ends."""
    try:
        line = pydantic_core.to_json(
            value, fallback=str, inf_nan_mode="null"
        ).decode()  # several times faster than `to_json`
    except ValueError:  # a lone surrogate
        line = to_json(value)
    if not line.isascii():
        line = line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")
    return line + "\n"


def json_summary(chunk: Chunk) -> str:
    return json_line(chunk.payload) if chunk.type == "run-end" else ""


class PlainText:
    """Streams the answer, with a blank line between the text of different steps."""

    _last = ""
    _gap = ""

    def format(self, chunk: Chunk) -> str:
        text = ""
        if chunk.type == "text-delta":
            self._last = chunk.payload["text"]
            text, self._gap = self._gap + self._last, ""
        elif chunk.type in ("step-finish", "error", "run-end") and self._last:
            text = "" if self._last.endswith("\n") else "\n"
            self._last, self._gap = "", "\n"
        return text


class Answers:
    """Prints each answer once it is known to be one. What the model says in a step with calls goes to `aside`."""

    def __init__(self, aside: Callable[[str], None]) -> None:
        self._aside = aside
        self._pieces: list[str] = []
        self._has_calls = False
        self._gap = ""

    def format(self, chunk: Chunk) -> str:
        if chunk.type == "text-delta":
            self._pieces.append(chunk.payload["text"])
        elif chunk.type in ("tool-call", "step-finish", "error", "run-end"):
            text, self._pieces = "".join(self._pieces), []
            is_talk = self._has_calls or chunk.type == "tool-call"
            self._has_calls = chunk.type == "tool-call"
            if text.strip() and is_talk:
                self._aside(text.strip())
            elif text and not is_talk:
                text, self._gap = self._gap + text.removesuffix("\n") + "\n", "\n"
                return text
        return ""


class FinalText:
    """Prints only the last message, and only if it is an answer, with no calls."""

    _text = ""

    def format(self, chunk: Chunk) -> str:
        if chunk.type in ("start", "step-start"):
            self._text = ""
        elif chunk.type == "step-finish" and chunk.payload["stepResult"]["reason"] != "tool-calls":
            self._text = chunk.payload["output"]["text"]
        return self._text.removesuffix("\n") + "\n" if chunk.type == "run-end" and self._text else ""


class FinalObject:
    """Prints only the last valid object."""

    _line = ""

    def format(self, chunk: Chunk) -> str:
        if chunk.type == "object-result":
            self._line = json_line(chunk.object)
        return self._line if chunk.type == "run-end" and chunk.payload["reason"] != "invalid-output" else ""

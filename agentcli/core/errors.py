"""Failures that a user can act on. Each message names the cause and the fix."""

import os
import sys
from collections.abc import Iterable
from typing import ClassVar, Literal

Reason = Literal[
    "done",
    "error",
    "usage",
    "incomplete",
    "needs-input",
    "invalid-output",
    "idle-timeout",
    "timeout",
    "aborted",
]

EXIT_CODES: dict[Reason, int] = {
    "done": 0,
    "error": 1,
    "usage": 2,
    "incomplete": 3,
    "needs-input": 4,
    "invalid-output": 5,
    "idle-timeout": 124,
    "timeout": 124,
    "aborted": 130,
}


class AgentError(Exception):
    """The base of every error that is shown as a message, without a traceback."""

    reason: ClassVar[Reason] = "error"
    withdrew_prompt = False  # the prompt could never be sent, so it was taken out of the conversation
    is_about_account = False  # a key or a quota is at fault, so every other request would fail too


class UsageError(AgentError):
    """A bad flag, config or input."""

    reason = "usage"


class NoKey(UsageError):
    """A provider's key is missing, or cannot be used."""

    is_about_account = True


class StorageError(AgentError):
    """Stored data cannot be read or written."""


class Conflict(AgentError):
    """A worktree's changes do not fit the checkout, so none was applied."""

    def __init__(self, message: str, paths: list[str]) -> None:
        super().__init__(message)
        self.paths = paths


class ProviderError(AgentError):
    """A model request failed."""

    is_temporary = False  # a rate limit or an outage, so the same request may work later
    retry_after: float | None = None  # the seconds for which the provider asked us to wait


class ContextOverflow(ProviderError):
    """The request is longer than the model can take."""


class RefusedAttachment(ProviderError):
    """The provider cannot read an attached file."""


class LoginRequired(AgentError):
    """An MCP server cannot be used until the user has logged in to it."""


class InvalidOutput(AgentError):
    """The answer does not fit the schema."""

    reason = "invalid-output"


class TimedOut(AgentError):
    """The run's own time limit was reached."""

    reason = "timeout"


class Stopped(AgentError):
    """The user has stopped the thread, and has not spoken to it since."""

    reason = "aborted"


class Tripwire(AgentError):
    """Raised by an output processor to stop the run."""

    reason = "incomplete"


class ToolError(AgentError):
    """A tool call failed. The model is told, and the run goes on."""


def explain(error: BaseException) -> AgentError:
    """Turns any failure into one that can be shown to the user."""
    if isinstance(error, AgentError):
        return error
    if isinstance(error, OSError):
        name = (
            error.filename.decode(errors="replace") if isinstance(error.filename, bytes) else error.filename
        )
        place = f"{name}: " if name else ""
        explained: AgentError = StorageError(f"{place}{error.strerror or error}")
    elif isinstance(error, MemoryError):
        explained = AgentError("out of memory; give it less input, or raise the limit with `ulimit -v`")
    else:
        explained = AgentError(f"{type(error).__name__}: {error}")
    explained.__cause__ = error
    return explained


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Says that a name does not exist, and offers the nearest one that does."""
    from difflib import get_close_matches

    names = sorted(known)
    problem = f"unknown {kind} {name!r}"
    if nearest := get_close_matches(name, names, n=1):
        return f"{problem}; did you mean {nearest[0]!r}?"
    if not names:
        return f"{problem}; there are none"
    return f"{problem}; choose from {', '.join(names[:20])}{', …' if len(names) > 20 else ''}"


def how_to_install(extra: str) -> str:
    """Says how to add an extra. The user's own `pip` would not reach the environment that pipx keeps."""
    has_pipx = os.path.exists(os.path.join(sys.prefix, "pipx_metadata.json"))
    installer = "pipx install --force" if has_pipx else "pip install"
    return f"run `{installer} '.[{extra}]'` in a clone of agentcli"

"""How a rule of `allow` or `deny` is written. What it matches is in `tools/rules/`."""

import re
import shlex
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from agentcli.core.hosts import HOST_PATTERN

EVERYTHING = "*"
# The kind of pattern that is about each tool.
KINDS = {
    "shell": "shell",
    "write_file": "edit",
    "edit_file": "edit",
    "read_file": "read",
    "grep": "read",
    "glob": "read",
    "web_fetch": "web_fetch",
}
# These are about what a call of `shell` asks of the sandbox.
NET, UNSANDBOXED = "net", "unsandboxed"
# What to say of a kind that is written as if it were a tool.
NEEDS_PATTERN = {
    "read": "a pattern of paths, as in read(src/**)",
    "edit": "a pattern of paths, as in edit(src/**)",
    NET: "a host, as in net(example.org), net(*.example.org) or net(localhost:5432)",
    UNSANDBOXED: "a command, as in unsandboxed(make serve)",
}
_EXAMPLES = "shell(git log *), edit(src/**), read(~/notes/**) or web_fetch(docs.python.org)"


class Rule(NamedTuple):
    name: str  # a tool, "*", or a kind of pattern
    pattern: str = ""

    def __str__(self) -> str:
        return f"{self.name}({self.pattern})" if self.pattern else self.name


def parse_rule(text: str) -> Rule:
    """Parses a rule. Raises a `ValueError` that says how to mend it."""
    match = re.fullmatch(r"(\*|[\w.-]+)(?:\(([^\0\n]*)\))?", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a rule; write one tool's name, or a pattern such as {_EXAMPLES}")
    name, pattern = match[1], (match[2] or "").strip()
    if match[2] is not None and (problem := _problem(name, pattern)):
        raise ValueError(f"{text!r}: {problem}")
    return Rule(name, pattern)


RuleText = Annotated[str, AfterValidator(lambda text: str(parse_rule(text)))]


def joined_allow(old: list[str], new: list[str]) -> list[str]:
    """Adds a stronger source's rules. Its names of tools replace the old names, and an empty list replaces all."""
    has_names = any(not parse_rule(rule).pattern for rule in new)
    kept = [rule for rule in old if new and (parse_rule(rule).pattern or not has_names)]
    return list(dict.fromkeys([*kept, *new]))


def joined_deny(old: list[str], new: list[str]) -> list[str]:
    """Adds a stronger source's rules. Nothing takes a deny rule away."""
    return list(dict.fromkeys([*old, *new]))


def _problem(kind: str, pattern: str) -> str | None:
    if kind not in (*KINDS.values(), NET, UNSANDBOXED):
        if kind in KINDS:
            return f"write {KINDS[kind]}({pattern or 'PATH'})"
        return f"{kind} takes no pattern; write a tool's name alone, or a pattern such as {_EXAMPLES}"
    if not pattern:
        return f"the pattern is empty; write one such as {_EXAMPLES}"
    if kind in ("shell", UNSANDBOXED):
        return _shell_problem(pattern)
    if kind in ("web_fetch", NET):
        match = re.fullmatch(HOST_PATTERN, pattern)
        if kind == NET and match and not 0 < int(match[2] or 1) < 1 << 16:
            return "a port is a number from 1 to 65535"
        return None if match else "give only a host, as in docs.python.org, *.python.org or [::1]:8080"
    if re.search(r"\{.*,.*\}|^!|\$\{?[A-Z]", pattern):
        return "braces, ! and variables mean nothing in a path; write each path out, in a rule of its own"
    return None


def _shell_problem(pattern: str) -> str | None:
    try:
        shlex.split(pattern)
    except ValueError:
        return "close the quotation, or put a backslash before the quote"
    if re.search(r"[;&|<>()`$]", re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "", pattern)):
        return (
            "a rule is the words of one command, with no operator or variable; write a rule for each command"
        )
    return None

"""Matches calls against the rules of `allow` and `deny`. Each kind of pattern has a module, imported on use."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Protocol

from agentcli.config.rules import EVERYTHING, KINDS, NET, UNSANDBOXED, Rule, parse_rule
from agentcli.core.errors import ToolError
from agentcli.core.questions import Question
from agentcli.tools.rules import paths
from agentcli.workspace.workspace import Workspace

_MODULES = {"read": "paths", "edit": "paths", "web_fetch": "hosts"}  # any other has the name of its kind
# What malformed arguments of a call can raise.
_UNREADABLE = (ToolError, ValueError, OSError, LookupError, TypeError, AttributeError)


class _Kind(Protocol):
    def allows(self, patterns: Sequence[str], call: Question, workspace: Workspace) -> bool:
        """Tells whether the patterns together certainly cover a call."""

    def denies(self, pattern: str, call: Question, workspace: Workspace) -> bool:
        """Tells whether a pattern may cover a call."""

    def offer(self, patterns: Sequence[str], call: Question, workspace: Workspace) -> list[str]:
        """Proposes narrow patterns that, with those given, would cover a call."""


def patterns(rules: Iterable[str], kind: str) -> list[str]:
    return [rule.pattern for rule in map(parse_rule, rules) if rule.name == kind and rule.pattern]


def names_tool(rules: Collection[str], tool_name: str) -> bool:
    """Tells whether a rule is about every call of a tool."""
    return any(not rule.pattern and rule.name in (tool_name, EVERYTHING) for rule in map(parse_rule, rules))


def allows(allow: Collection[str], call: Question, workspace: Workspace) -> bool:
    with suppress(*_UNREADABLE):
        if call.hosts and not _module(NET).allows(_host_patterns(allow), call, workspace):
            return False
        return _allows_apart_from_hosts(allow, call, workspace)
    return False


def open_hosts(allow: Collection[str], call: Question) -> list[str]:
    """Returns those of a call's hosts that the rules allow. Raises a `ToolError` if one is malformed."""
    if not call.hosts:
        return []
    from agentcli.tools.rules import net

    return net.open_hosts(_host_patterns(allow), call)


def _allows_apart_from_hosts(allow: Collection[str], call: Question, workspace: Workspace) -> bool:
    if _reaches_private_address(allow, call):
        return False
    if call.is_secret:
        naming = [*patterns(allow, "read"), *patterns(allow, _kind(call))]
        if not (call.path and paths.naming(naming, workspace)(Path(call.path))):
            return False
    if call.leaves_sandbox:
        if names_tool(allow, EVERYTHING):
            return True
    elif names_tool(allow, call.tool_name) or (call.hosts and call.is_contained):
        return True
    given = patterns(allow, kind := _kind(call))
    return bool(given) and _module(kind).allows(given, call, workspace)


def _kind(call: Question) -> str:
    """Returns the kind of pattern that can allow a call."""
    return UNSANDBOXED if call.leaves_sandbox else KINDS.get(call.tool_name, "")


def _host_patterns(allow: Collection[str]) -> list[str]:
    return patterns(allow, NET) + (["*"] if names_tool(allow, EVERYTHING) else [])


def denial(deny: Collection[str], call: Question, workspace: Workspace) -> str | None:
    """Says why the rules forbid a call, if they do. They forbid one whose arguments they cannot read."""
    try:
        open_hosts([], call)
    except ToolError as error:
        return str(error)
    kinds = {KINDS.get(call.tool_name), _kind(call), NET if call.hosts else None}
    # A change shows what was there before, so a file that may not be read may not be changed.
    kinds |= {"read"} if "edit" in kinds else set()
    for rule in map(parse_rule, deny):
        forbidden = f"the user's rule forbids it: deny {rule}. Do not look for another way to do the same."
        if not rule.pattern and rule.name in (call.tool_name, EVERYTHING):
            return forbidden
        if not (rule.pattern and rule.name in kinds):
            continue
        try:
            if _module(rule.name).denies(rule.pattern, call, workspace):
                return forbidden
        except ToolError as error:
            return str(error)
        except _UNREADABLE:
            return f"its arguments cannot be checked against the user's rule: deny {rule}"
    return None


def offer(allow: Collection[str], call: Question, workspace: Workspace) -> list[str]:
    """Proposes narrow rules that would allow a call. If only a wide one would, they are just for its hosts."""
    for_hosts: list[str] = []
    with suppress(*_UNREADABLE):
        hosts = _module(NET).offer(_host_patterns(allow), call, workspace) if call.hosts else []
        for_hosts = [str(Rule(NET, host)) for host in hosts]
        if (kind := _kind(call)) and not (hosts and _allows_apart_from_hosts(allow, call, workspace)):
            proposed = _module(kind).offer(patterns(allow, kind), call, workspace)
            rules = [*(str(Rule(kind, pattern)) for pattern in proposed), *for_hosts]
            if all(map(str.isprintable, rules)) and allows([*allow, *rules], call, workspace):
                return rules
    return for_hosts


def _reaches_private_address(allow: Collection[str], call: Question) -> bool:
    """Tells whether a call would fetch from a private address that no rule names."""
    # A user's own tool of that name has other arguments, and is allowed by its name like any other.
    if call.tool_name != "web_fetch" or not call.args.keys() >= {"url", "page", "address"}:
        return False
    from agentcli.tools.rules.hosts import unnamed_private_sites

    return bool(unnamed_private_sites(patterns(allow, "web_fetch"), call.args))


def read_denial(deny: Sequence[str], workspace: Workspace) -> Callable[[Path], bool]:
    """Returns a test of whether the deny rules forbid reading a resolved path."""
    if not (denied := patterns(deny, "read")):
        return lambda path: False
    tests = [paths.denial(pattern, workspace) for pattern in denied]
    return lambda path: any(test(path) for test in tests)


def _module(kind: str) -> _Kind:
    module: _Kind = import_module(f"{__name__}.{_MODULES.get(kind, kind)}")
    return module

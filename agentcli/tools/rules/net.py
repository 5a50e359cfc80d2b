"""`net(…)`: patterns of the hosts that a command in the sandbox may ask for."""

from collections.abc import Sequence

from agentcli.core.errors import ToolError
from agentcli.core.hosts import Site, parse_host
from agentcli.core.questions import Question
from agentcli.workspace.workspace import Workspace

_MAX_HOSTS = 20  # a question shows them all


def sites_of(call: Question) -> list[Site]:
    """Returns the hosts that a call asks for. Raises a `ToolError` if they are malformed."""
    if len(call.hosts) > _MAX_HOSTS:
        raise ToolError(f"a call may ask for at most {_MAX_HOSTS} hosts")
    return [Site.parse(parse_host(host)) for host in call.hosts]


def open_hosts(patterns: Sequence[str], call: Question) -> list[str]:
    return [
        host for host, site in zip(call.hosts, sites_of(call), strict=True) if site.is_opened_by(patterns)
    ]


def allows(patterns: Sequence[str], call: Question, workspace: Workspace) -> bool:
    return not offer(patterns, call, workspace)


def denies(pattern: str, call: Question, workspace: Workspace) -> bool:
    return any(site.is_closed_by([pattern]) for site in sites_of(call))


def offer(patterns: Sequence[str], call: Question, workspace: Workspace) -> list[str]:
    return list(dict.fromkeys(site.authority for site in sites_of(call) if not site.is_opened_by(patterns)))

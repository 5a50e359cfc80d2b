"""`unsandboxed(…)`: patterns of the commands that may leave the sandbox, written like those of `shell(…)`."""

from collections.abc import Sequence

from agentcli.core.questions import Question
from agentcli.tools.rules import shell
from agentcli.tools.rules.shell import denies, offer
from agentcli.tools.rules.shell_line import plain_commands
from agentcli.workspace.workspace import Workspace

__all__ = ["allows", "denies", "offer"]


def allows(patterns: Sequence[str], call: Question, workspace: Workspace) -> bool:
    if not shell.allows(patterns, call, workspace):
        return False
    programs = [command[0].text for command in plain_commands(call.args["command"]) or []]
    return not (workspace.sandbox and any(map(workspace.sandbox.may_have_written, programs)))

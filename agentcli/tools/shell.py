"""The built-in `shell` tool."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from agentcli.core.errors import ToolError
from agentcli.core.hosts import parse_host
from agentcli.core.launch import Launch
from agentcli.core.messages import Json, encode
from agentcli.core.questions import Preview
from agentcli.tools.schema import object_schema
from agentcli.tools.setup import ToolSetup
from agentcli.tools.tool import Tool
from agentcli.workspace.sandbox.hints import finish_removal, likely_cause
from agentcli.workspace.workspace import Workspace, find_program, writable_projects

_DESCRIPTION = (
    "Run a bash command in the working directory, and get its stdout and stderr. "
    "Each call is a new shell, with no terminal and no input."
)
_OUTSIDE = {
    "type": "boolean",
    "description": "Run without the sandbox. The user must approve, so use it only where the sandbox is in the way.",
}
_HOSTS = {
    "type": "array",
    "items": {"type": "string"},
    "maxItems": 20,
    "description": "Hosts that it needs, as HOST or localhost:PORT. The user is asked once, and they stay open.",
}
_SANDBOX = (
    " A sandbox shows it only the project and toolchains, with a private home, /tmp and localhost that last "
    "from call to call."
)
_IF_IN_THE_WAY = (
    "If that is why it failed and the task needs it, call shell with outside_sandbox: true, "
    "which the user must approve."
)
_IN_PLAN = "If that is why it failed, have it write to $TMPDIR, do without it, or make it a step of the plan."
_DAY = 86400
# Nobody could answer an editor, a pager or a password dialog. Git's editor accepts the message as it is, so that
# `git commit --amend` and `git rebase --continue` finish; any other editor fails.
_NO_PROMPTS = {
    **dict.fromkeys(["GIT_EDITOR", "GIT_SEQUENCE_EDITOR"], "true"),
    **dict.fromkeys(["EDITOR", "VISUAL"], "false"),
    **dict.fromkeys(["PAGER", "GIT_PAGER", "MANPAGER"], "cat"),
    **dict.fromkeys(["SSH_ASKPASS_REQUIRE", "GCM_INTERACTIVE"], "never"),
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
}


def shell_tool(setup: ToolSetup) -> Tool:
    policy = setup.policy(approval=True, background="auto", description=_DESCRIPTION)
    sandbox = None if policy.runner else setup.workspace.sandbox  # a worker runs it under its own config
    description, parameters = policy.description, object_schema({"command": {"type": "string"}})
    may_leave = not setup.settings.plan
    if sandbox:
        description += _SANDBOX
        if may_leave:
            parameters["properties"]["outside_sandbox"] = _OUTSIDE
        if not sandbox.config.network:
            description += " It has no network, except to `hosts`."
            parameters["properties"]["hosts"] = _HOSTS

    def is_inside(args: Json) -> bool:
        return bool(sandbox) and not (may_leave and args.get("outside_sandbox"))

    def workspace(args: Json) -> Workspace:
        return setup.workspace if is_inside(args) else replace(setup.workspace, sandbox=None)

    def launch(args: Json) -> Launch:
        if sandbox and is_inside(args) and args.get("hosts"):  # by now they have been approved
            sandbox.keep_hosts([parse_host(each) for each in args["hosts"]])
        return shell_launch(workspace(args), args["command"], policy.pass_env)

    return Tool(
        name="shell",
        description=description,
        parameters=parameters,
        policy=policy,
        changes_files=True,
        max_timeout=None if "timeout" in policy.model_fields_set else _DAY,
        launch=launch,
        preview=lambda args: Preview(args["command"], "sh"),
        is_contained=lambda args: bool(sandbox and sandbox.is_auto and is_inside(args)),
        is_risky=lambda args: bool(sandbox and (args.get("outside_sandbox") or args.get("hosts"))),
        explain_failure=lambda args, error: explain_in_sandbox(
            workspace(args), error, _IF_IN_THE_WAY if may_leave else _IN_PLAN
        ),
    )


def shell_launch(workspace: Workspace, command: str, pass_env: Sequence[str]) -> Launch:
    """Makes the process of a shell line, inside the workspace's sandbox if it has one."""
    if "\0" in command:
        raise ToolError("a command cannot hold a NUL character")
    settings = {name: value for name, value in _NO_PROMPTS.items() if name not in pass_env}
    # Models write bash. Many programs report on stderr, and a person at a terminal would see that too.
    shell = _shell(workspace.project, os.getenv("PATH"))
    argv = [shell, "-c", "--", encode(command).decode(), os.path.basename(shell)]
    return replace(workspace.launch(argv, pass_env, settings), merges_output=True)


@cache
def _shell(project: Path, path: str | None) -> str:
    """Finds bash on a PATH, but not one that a command has put in the project."""
    return find_program("bash", writable_projects(project)) or "/bin/sh"


def explain_in_sandbox(workspace: Workspace, error: str, advice: str) -> str:
    """Adds a note to the error of a shell line if the workspace's sandbox is its likely cause."""
    if (view := workspace.commands_view) and (note := finish_removal(view, error)):
        return f"{error}\n{note}"
    if not workspace.sandbox:
        return error
    cause = likely_cause(workspace.sandbox, error)
    return f"{error}\n[This ran in the sandbox, where {cause}. {advice}]" if cause else error

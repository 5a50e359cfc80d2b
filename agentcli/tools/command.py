"""Tools that are a command: an argument list, never a shell line."""

import shlex

from agentcli.config.tools import PLACEHOLDER, ToolConfig
from agentcli.core.errors import ToolError
from agentcli.core.messages import Json, as_text, encode, to_json
from agentcli.core.questions import Preview
from agentcli.tools.schema import object_schema
from agentcli.tools.shell import explain_in_sandbox
from agentcli.tools.tool import Tool
from agentcli.workspace.workspace import Workspace

_IF_IN_THE_WAY = "If that is why it failed, tell the user, who can set `sandbox = false` for this tool."


def command_tool(name: str, config: ToolConfig, workspace: Workspace) -> Tool:
    assert config.command
    command = config.command
    return Tool(
        name=name,
        description=config.description,
        parameters=object_schema(config.parameters),
        policy=config,
        suits_plan=bool(workspace.sandbox and not config.runner),
        launch=lambda args: workspace.launch(
            _fill(command, args), config.pass_env, stdin=to_json(args) + "\n"
        ),
        explain_failure=lambda args, error: explain_in_sandbox(workspace, error, _IF_IN_THE_WAY),
        preview=lambda args: Preview(shlex.join(_fill(command, args)), "sh"),
    )


def _fill(command: list[str], args: Json) -> list[str]:
    argv: list[str] = []
    for position, template in enumerate(command):
        word = PLACEHOLDER.sub(
            lambda found: _spell(args[found[1]]) if found[1] in args else found[0], template
        )
        if "\0" in word:
            raise ToolError("an argument cannot hold a NUL character")
        has_string = any(isinstance(args.get(name), str) for name in PLACEHOLDER.findall(template))
        became_option = word.startswith("-") and not template.startswith("-")
        if has_string and became_option and "--" not in command[:position]:
            raise ToolError(f"{word[:80]!r} starts with '-', so the command would take it for an option")
        argv.append(word)
    return argv


def _spell(value: object) -> str:
    # JSON Schema counts 3.0 as an integer, and commands do not.
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return encode(f"{value:.0f}" if whole else as_text(value)).decode()

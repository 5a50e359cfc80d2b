"""The shell lines that a run starts on the user's word, with no call of the model's: the check and the set-up."""

import re

from agentcli.config.tools import Policy
from agentcli.core.messages import ToolCall, new_id
from agentcli.jobs.job import Job
from agentcli.loop.dispatch import Dispatcher
from agentcli.loop.disposition import Disposition
from agentcli.loop.run_context import RunContext
from agentcli.tools.tool import Tool

TIMEOUT = 3600


def own_tool(context: RunContext, name: str, advice: str = "", *, background: bool = False) -> Tool:
    """Makes a tool that runs a line as the agent's shell would. `advice` is for when the sandbox is in the way."""
    from agentcli.tools.shell import explain_in_sandbox, shell_launch

    workspace, shell = context.agent.check_workspace, context.agent.config.tools.get("shell")
    return Tool(
        name=name,
        description="",
        parameters={},
        policy=Policy.model_construct(background=background),
        launch=lambda args: shell_launch(workspace, args["command"], shell.pass_env if shell else []),
        explain_failure=lambda args, error: explain_in_sandbox(workspace, error, advice),
    )


async def run_in_foreground(context: RunContext, tool: Tool, command: str) -> Job:
    # With a dispatcher of its own it is never handed over, which would make its result one for the model.
    call, dispatcher = (
        ToolCall(f"{tool.name}_{new_id()}", tool.name, {"command": command}),
        Dispatcher(context),
    )
    try:
        return await dispatcher.run(tool, call, Disposition("foreground", TIMEOUT, 0))
    finally:
        dispatcher.discard(call.id)


def exit_code(job: Job) -> int | None:
    """Returns None if the command did not exit by itself."""
    match = re.match(r"exit code (\d+)", job.error or "")
    return 0 if job.status == "completed" else int(match[1]) if match else None

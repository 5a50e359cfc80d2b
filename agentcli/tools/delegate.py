"""A sub-agent as a tool."""

from pathlib import Path

from agentcli.config.settings import AgentConfig, Settings
from agentcli.config.tools import AGENT_PREFIX
from agentcli.core.launch import Launch
from agentcli.core.messages import Json
from agentcli.core.questions import Preview
from agentcli.tools.schema import object_schema
from agentcli.tools.tool import Tool

_PROMPT = {"type": "string", "description": "The whole task. It sees nothing else."}


def agent_tool(name: str, agent: AgentConfig, config_path: Path, caller: Settings) -> Tool:
    """Makes the tool that hands a prompt to an agent. An agent that names no model takes its caller's."""
    request = {"config": str(config_path), "agent": name, "inherited": callers_model(caller)}
    return Tool(
        name=AGENT_PREFIX + name,
        description=agent.description or f"Hands a task to the agent {name}, and gives its answer.",
        parameters=object_schema({"prompt": _PROMPT}),
        policy=agent.sub_agent_policy,
        launch=lambda args: Launch.of_module("agentcli.subagent", request | {"prompt": args["prompt"]}, []),
        is_agent=True,
        suits_plan=not agent.runner,  # it plans too, which a worker might not honour
        preview=lambda args: Preview(args["prompt"]),
    )


def callers_model(caller: Settings) -> Json:
    return {
        "model": caller.model,
        "base_url": caller.storable_base_url,
        "provider_options": caller.provider_options,
    }

"""Checks a config without calling a tool or a model."""

from agentcli.app.runtime import Runtime
from agentcli.core.errors import UsageError
from agentcli.providers import catalog
from agentcli.tools.mcp.server import config_warnings
from agentcli.tools.schema import check_schema


def check_config(runtime: Runtime) -> list[str]:
    """Raises `UsageError` for what is wrong. Returns warnings, as for a missing key."""
    config, path, loader = runtime.config, runtime.config_path, runtime.loader()
    for name, tool in config.tools.items():
        if tool.function:
            loader.tool(name)
        for parameter, schema in tool.parameters.items():
            check_schema(schema, f"{path}: tools.{name}.parameters.{parameter}")
    warnings = []
    for table, agent in config.agent_tables.items():
        own = [agent.model] if agent.model and not agent.base_url else []
        try:
            for key, models in (("model", own), ("fallback_models", agent.fallback_models)):
                place = f"{table}.{key}"
                for model in models:
                    warnings += [f"{table}: {each}" for each in catalog.check_model(model, config.providers)]
            place = table
            loader.check(agent)
        except UsageError as error:
            raise UsageError(f"{path}: {place}: {error}") from None
    return [*warnings, *config_warnings(config)]

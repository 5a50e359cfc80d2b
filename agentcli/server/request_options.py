"""The options that a request may give a run. Only those on these lists count, so a new setting is closed by default."""

from collections.abc import Iterable

from agentcli.compat.options import snake_case
from agentcli.config.settings import Settings
from agentcli.core.errors import UsageError
from agentcli.core.messages import Json
from agentcli.server.bodies import refuse_others

_SHARED = (
    *("messages", "memory", "runId", "instructions", "context", "requestContext"),
    *("maxSteps", "maxRetries", "toolChoice", "clientTools", "savePerStep"),
)
CURRENT = (*_SHARED, "modelSettings", "structuredOutput", "untilIdle", "maxIdleMs")
LEGACY = (
    *(*_SHARED, "threadId", "resourceId", "memoryOptions", "output", "experimental_output"),
    *(
        "temperature",
        "maxTokens",
        "topP",
        "topK",
        "presencePenalty",
        "frequencyPenalty",
        "stopSequences",
        "seed",
    ),
)
# In a config these may be the paths of files, and others of memory's options name models.
_OBJECTS = ("clientTools", "output", "experimental_output", "structuredOutput", "memory", "memoryOptions")
_MEMORY_OPTIONS = ("lastMessages",)


def options_in(body: Json, known: tuple[str, ...]) -> Json:
    """Returns all but the messages. Raises `UsageError`, naming the option, for one that a request cannot set."""
    refuse_others(body, known)
    for key in _OBJECTS:
        _object(body, key)
    _object(_object(body, "structuredOutput"), "schema")
    refuse_others(_object(body, "structuredOutput"), ["schema"], "structuredOutput.")
    refuse_others(memory := _object(body, "memory"), ["thread", "resource", "options"], "memory.")
    refuse_others(_object(memory, "options"), _MEMORY_OPTIONS, "memory.options.")
    refuse_others(_object(body, "memoryOptions"), _MEMORY_OPTIONS, "memoryOptions.")
    return snake_case({key: value for key, value in body.items() if key != "messages"})


def refuse_widening(given: Settings, table: Settings, agents: Iterable[Settings]) -> None:
    """A request may lower the limits of an agent's table, and add to the context that it and its sub-agents get."""
    limits = {
        "maxSteps": (given, table, "max_steps"),
        "maxRetries": (given, table, "max_retries"),
        "maxTokens": (given.model_settings, table.model_settings, "max_tokens"),
    }
    if "max_idle" in table.model_fields_set & given.model_fields_set and given.max_idle > table.max_idle:
        raise UsageError(
            f"maxIdleMs may be at most {table.max_idle * 1000:.0f}, which is the agent's max_idle"
        )
    for name, (asked, allowed, key) in limits.items():
        if key in asked.model_fields_set and (limit := getattr(allowed, key)) is not None:
            value = getattr(asked, key)
            if value is None or value > limit:
                raise UsageError(f"{name} may be at most {limit}, which is the agent's {key}")
    configured = {key for each in (table, *agents) for key in each.request_context}
    if fixed := sorted(configured.intersection(given.request_context)):
        raise UsageError(f"requestContext.{fixed[0]} is set by the config, and a request cannot change it")


def _object(data: Json, key: str) -> Json:
    if not isinstance(value := data.get(key, {}), dict):
        raise UsageError(f"{key} should be an object")
    return value

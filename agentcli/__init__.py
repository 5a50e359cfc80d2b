"""Agents that start long jobs, keep talking, and are woken when the jobs finish.

Names are imported on first use, because every process of ours starts by importing this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentcli.app.agent import Agent, tool
    from agentcli.app.doctor import Finding, doctor
    from agentcli.app.legacy_stream import LegacyStream
    from agentcli.app.session import Session
    from agentcli.app.streams import Output, Stream
    from agentcli.app.threads import Threads
    from agentcli.core.chunks import Chunk
    from agentcli.core.errors import (
        AgentError,
        Conflict,
        ContextOverflow,
        InvalidOutput,
        ProviderError,
        StorageError,
        TimedOut,
        ToolError,
        Tripwire,
        UsageError,
    )
    from agentcli.core.messages import Message, ToolCall, ToolResult, Usage
    from agentcli.core.questions import Answer, Question, UnseenQuestion
    from agentcli.tools.hook_call import HookCall
    from agentcli.tools.tool import ToolContext

__all__ = [
    "Agent",
    "AgentError",
    "Answer",
    "Chunk",
    "Conflict",
    "ContextOverflow",
    "Finding",
    "HookCall",
    "InvalidOutput",
    "LegacyStream",
    "Message",
    "Output",
    "ProviderError",
    "Question",
    "Session",
    "StorageError",
    "Stream",
    "Threads",
    "TimedOut",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Tripwire",
    "UnseenQuestion",
    "Usage",
    "UsageError",
    "doctor",
    "tool",
]

_MODULES = """core.errors core.messages core.chunks core.questions tools.tool tools.hook_call app.streams
    app.agent app.threads app.doctor"""


def __getattr__(name: str) -> object:
    for module in _MODULES.split() if name in __all__ else ():
        if found := getattr(import_module(f"agentcli.{module}"), name, None):
            return found
    raise AttributeError(f"module 'agentcli' has no attribute {name!r}")

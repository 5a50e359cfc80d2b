"""The order of a step's calls. They run at once, except that built-in calls never overtake a change to files."""

import asyncio
from collections.abc import Sequence

from agentcli.core.messages import Message
from agentcli.tools.tool import Tool

READERS = ("read_file", "grep", "glob", "explore")

Answering = asyncio.Task[Message | None]


class CallOrder:
    def __init__(self) -> None:
        # The calls that were meant to finish in this step and did not, each with the job that is the cause.
        self.unfinished: dict[str, str] = {}
        self._last_change: list[Answering] = []
        self._reads: list[Answering] = []  # since that change

    def before(self, tool: Tool | None) -> Sequence[Answering]:
        """Returns the calls that must have their results before the next call, of this tool, begins."""
        if tool and tool.changes_files:
            return [*self._last_change, *self._reads]
        return self._last_change if tool and tool.name in READERS else ()

    def add(self, tool: Tool | None, answering: Answering) -> None:
        if tool and tool.changes_files:
            self._last_change, self._reads = [answering], []
        elif tool and tool.name in READERS:
            self._reads.append(answering)

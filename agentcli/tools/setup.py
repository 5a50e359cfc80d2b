"""What a built-in tool is told of the run that it serves."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from agentcli.config.settings import Settings
from agentcli.config.tools import ToolConfig
from agentcli.threads.thread import Thread
from agentcli.workspace.workspace import Workspace


class ToolSetup(NamedTuple):
    workspace: Workspace
    settings: Settings
    thread: Thread | None  # None without memory
    adjustments: ToolConfig | None  # the user's `[tools.NAME]` table
    readable: Callable[[], list[Path]] = list  # lists the folders outside the project that are free to read

    def policy(self, **defaults: object) -> ToolConfig:
        """Returns the tool's own defaults with the user's adjustments."""
        config = ToolConfig.model_construct(None, **defaults)
        return config.overlaid(self.adjustments) if self.adjustments else config

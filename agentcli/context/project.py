"""Project context: the environment, instruction files and skills that an agent is told of."""

import asyncio
import os
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

from agentcli.config.settings import Settings
from agentcli.context import environment, instruction_files, skills
from agentcli.context.project_files import ProjectFiles
from agentcli.core.concurrency import in_thread
from agentcli.core.messages import ToolCall
from agentcli.workspace.workspace import Workspace

_SMALL_MODEL_BYTES = 2_000


class Project:
    """Reads a project's context, afresh each time. It lasts as long as its agent, and gives each warning once."""

    def __init__(
        self, workspace: Workspace, settings: Settings, config: Path, *, is_small_model: bool
    ) -> None:
        self._files = ProjectFiles(workspace, settings.deny, self._warn)
        self._config = config
        self._warnings: dict[str, bool] = {}  # whether each has been given
        # A token is about four bytes, so instructions take at most a quarter of `context_tokens`.
        limit = _SMALL_MODEL_BYTES if is_small_model else instruction_files.MAX_BYTES
        self.limit = min(limit, settings.context_tokens or limit)

    def skills(self) -> dict[str, skills.Skill]:
        return skills.find_skills(self._files)

    def environment(self) -> str:
        return environment.environment(self._files.workspace)

    async def git_state(self) -> str:
        """Asks git, and meanwhile loads the HTTP client, which is needed next."""
        directory = self._files.workspace.directory
        state, _ = await asyncio.gather(
            in_thread(lambda: environment.git_state(directory)), _load_http_client()
        )
        return state

    def instructions(self, also: Iterable[Path]) -> dict[Path, str]:
        """The instructions from the root down to the working directory, and of the project's folders in `also`."""
        files, root = self._files, self._files.root
        deeper = (each for each in also if each.is_relative_to(root) and os.path.realpath(each) == str(each))
        folders = [*files.folders_down_to(files.workspace.directory), *deeper]
        return instruction_files.instructions(files, self._config, folders, self.limit)

    def touched_folders(self, call: ToolCall) -> list[Path]:
        return list(dict.fromkeys(instruction_files.touched_folders(self._files, call)))

    def report(self, warn: Callable[[str], None]) -> None:
        """Passes on the warnings that have not been given yet."""
        for warning in [each for each, is_given in self._warnings.items() if not is_given]:
            self._warnings[warning] = True
            warn(warning)

    def _warn(self, warning: str) -> None:
        self._warnings.setdefault(warning, False)


async def _load_http_client() -> None:
    import_module("agentcli.providers.connection")

"""Project context: the environment, instruction files and skills that an agent is told of."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from importlib import import_module
from pathlib import Path

from agentcli.config.settings import Settings
from agentcli.context import environment, instruction_files, skills
from agentcli.context.built_in_skills import with_built_in
from agentcli.context.instruction_files import InstructionFile
from agentcli.context.project_files import ProjectFiles
from agentcli.context.skills import Skill
from agentcli.core.concurrency import in_thread
from agentcli.core.messages import ToolCall
from agentcli.workspace.workspace import Workspace

_SMALL_MODEL_BYTES = 2_000


class Project:
    """Reads a project's context, afresh each time. It lasts as long as its agent, and gives each warning once."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        config: Path,
        *,
        is_small_model: bool,
        threads_patch: Callable[[], Awaitable[bytes]] | None = None,
    ) -> None:
        self._files = ProjectFiles(workspace, settings.deny, self._warn)
        self._config = config
        self._threads_patch = threads_patch
        self._warnings: dict[str, bool] = {}  # whether each has been given
        # A token is about four bytes, so instructions take at most a quarter of `context_tokens`.
        limit = _SMALL_MODEL_BYTES if is_small_model else instruction_files.MAX_BYTES
        self.limit = min(limit, settings.context_tokens or limit)

    def skills(self) -> dict[str, Skill]:
        return with_built_in(skills.find_skills(self._files))

    def environment(self) -> str:
        return environment.environment(self._files.workspace)

    async def git_state(self) -> str:
        """Asks git, and meanwhile loads the HTTP client, which is needed next."""
        directory = self._files.workspace.directory
        state, _ = await asyncio.gather(
            in_thread(lambda: environment.git_state(directory)), _load_http_client()
        )
        return state

    def skill_listing(self, offered: Mapping[str, Skill]) -> str:
        return skills.listing(offered, self.limit // 4, self._warn)

    def instructions(
        self, touched: Collection[Path] = (), sent: Collection[Path] = ()
    ) -> list[InstructionFile]:
        """The instruction files in reach of the working directory and the paths `touched`, and those `sent`."""
        return instruction_files.instructions(self._files, self._config, touched, sent, self.limit)

    def touched_paths(self, call: ToolCall) -> list[Path]:
        return list(instruction_files.touched_paths(self._files, call))

    async def review_diff(self, arguments: str) -> str:
        from agentcli.context.review import review_diff

        return await review_diff(self._files, arguments, self._threads_patch, 2 * self.limit)

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def report(self, warn: Callable[[str], None]) -> None:
        """Passes on the warnings that have not been given yet."""
        for warning in [each for each, is_given in self._warnings.items() if not is_given]:
            self._warnings[warning] = True
            warn(warning)

    def _warn(self, warning: str) -> None:
        self._warnings.setdefault(warning, False)


async def _load_http_client() -> None:
    import_module("agentcli.providers.connection")

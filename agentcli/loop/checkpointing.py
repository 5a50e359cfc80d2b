"""When a run records the files of its workspace: before and after each call that can change them."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from agentcli.core.concurrency import in_thread
from agentcli.core.events import Emit, Notice
from agentcli.core.files import file_name
from agentcli.core.messages import Json, Message
from agentcli.jobs.job import Job
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread
from agentcli.tools.tool import Tool
from agentcli.workspace.dependencies import holds_dependencies, is_cache
from agentcli.workspace.workspace import Workspace

if TYPE_CHECKING:
    from agentcli.loop.change_recorder import ChangeRecorder

# Looking at a large folder takes a while, so there calls that follow each other closely share one checkpoint.
_LARGE_FOLDER = 5000
_SHARED_WITHIN = 0.2
_WORD = re.compile(r"""'([^'\n]*)'|"([^"\n]*)"|([^\s'"<>|;&()=`]+)""")
_MAX_WORDS = 200


class Checkpointer:
    """A run that makes no such call starts no git, and does not even import the code that would."""

    def __init__(self, workspace: Workspace, thread: Thread | None, emit: Emit) -> None:
        self._workspace = workspace
        self._thread = thread
        self._emit = emit
        self._recorder: ChangeRecorder | None = None
        self._warned: set[str] = set()
        self._lock = asyncio.Lock()
        self._running = 0
        self._idle_since = 0.0
        self._watching: asyncio.Task[None] | None = None  # set from the start of a checkpoint to its end

    @asynccontextmanager
    async def turn(self, messages: list[Message]) -> AsyncIterator[None]:
        """Surrounds a turn. Its jobs' changes must be recorded before their results leave the inbox."""
        await self._catch_up()
        try:
            yield
        finally:
            await self._end()
            await self._catch_up()
            if self._recorder and self._recorder.checkpoints.state.ignored:
                await in_thread(self._recorder.release)

    async def why_unsaved(self, tool: Tool, args: Json, *, is_next: bool) -> str | None:
        """Says why a file tool's change could not be taken back. If the call `is_next`, its checkpoint is tried now."""
        path = tool.changed_path(args)
        if not (path and os.path.isfile(path) and self._is_recorded(tool) and self._is_real(path)):
            return None
        async with self._lock:
            recorder = await self._open()
            if not recorder or (
                recorder.checkpoints.is_worktree and path.is_relative_to(recorder.checkpoints.top)
            ):
                return None  # the checkout has the user's version
            if (why := recorder.why_unsaved(path)) or not is_next:
                return why
            await self._begin(recorder, tool, args)
            return recorder.failure

    @asynccontextmanager
    async def call(self, tool: Tool, args: Json) -> AsyncIterator[Callable[[Job], None]]:
        """Surrounds an approved call, until it has ended or has become a job. A sub-agent records its own.

        It gives a function that is to be told the call's job.
        """
        jobs: list[Job] = []
        path, number = tool.changed_path(args), None
        if not self._is_recorded(tool) or (path and not self._is_real(path)):
            yield jobs.append
            return
        async with self._lock:
            recorder = await self._open()
            unsaved = recorder and path and recorder.why_unsaved(path)
            if recorder and not unsaved:
                await self._begin(recorder, tool, args)
                number = recorder.start_call(
                    str(path.relative_to(recorder.checkpoints.top)) if path else None
                )
            self._running += number is not None
        try:
            yield jobs.append
        finally:
            if recorder and number is not None:
                recorder.finish_call(number, jobs[0] if jobs else None)
                self._running -= 1
                self._idle_since = asyncio.get_running_loop().time()
                if recorder.checkpoints.snapshots.file_count < _LARGE_FOLDER:
                    await self._end()
            elif recorder and path and unsaved and not (jobs and jobs[0].status == "failed"):
                await in_thread(partial(recorder.note_unsaved, path, unsaved))

    def _is_recorded(self, tool: Tool) -> bool:
        if self._workspace.sandbox and self._workspace.sandbox.is_read_only:
            return False
        return bool(self._thread) and _may_change_files(tool) and self._workspace.directory.is_dir()

    def _is_real(self, path: Path) -> bool:
        """Tells a file of the user's from one in the sandbox's own home, /tmp or overlays."""
        if self._thread and path.is_relative_to(self._thread.root.resolve() / "sandbox"):
            return False
        with suppress(OSError):  # the call will fail in the same way, and say why
            return self._workspace.locate(path) == path
        return False

    async def _begin(self, recorder: "ChangeRecorder", tool: Tool, args: Json) -> None:
        assert self._thread
        top, path = recorder.checkpoints.top, tool.changed_path(args)
        named = [str(path.relative_to(top))] if path else _paths_in(args, self._workspace.directory, top)
        if recorder.checkpoints.state.is_too_large and not path:
            return
        if not recorder.covers(tool.name, named):
            self._watching = self._watching or asyncio.create_task(self._watch())
            await in_thread(partial(recorder.begin, self._thread.id, tool.name, named))
        self._idle_since = asyncio.get_running_loop().time()

    async def _watch(self) -> None:
        """Ends the checkpoint when no call has come for a moment."""
        now = asyncio.get_running_loop().time
        while self._running or self._lock.locked() or now() < self._idle_since + _SHARED_WITHIN:
            await asyncio.sleep(_SHARED_WITHIN / 2)
        await self._end()

    async def _end(self) -> None:
        async with self._lock:
            if self._recorder and self._watching and not self._running:
                watching, self._watching = self._watching, None
                if watching is not asyncio.current_task():
                    watching.cancel()
                await in_thread(self._recorder.end)

    async def _catch_up(self) -> None:
        owner = self._owner()
        has_any = owner and (owner.root / "checkpoints" / file_name(owner.id)).exists()
        if has_any and (recorder := await self._open()):
            await in_thread(recorder.catch_up)

    async def _open(self) -> "ChangeRecorder | None":
        if not self._recorder and (owner := self._owner()):
            from agentcli.loop.change_recorder import ChangeRecorder, folder_to_record
            from agentcli.workspace.checkpoints import Checkpoints

            top = await in_thread(partial(folder_to_record, self._workspace.directory))
            warn = partial(self._warn, asyncio.get_running_loop())
            self._recorder = ChangeRecorder(Checkpoints.of(owner.root, owner.id, top), owner.root, warn)
        return self._recorder

    def _owner(self) -> Thread | None:
        """Finds the user's thread, to which the changes of its sub-agents belong too."""
        return self._thread and ThreadStore(self._thread.root).owner_of(self._thread)

    def _warn(self, loop: asyncio.AbstractEventLoop, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._emit, Notice("warning", message))


def _paths_in(args: Json, directory: Path, top: Path) -> list[str]:
    """Finds the project's files and folders that a command names, apart from dependencies and caches."""
    text = "\n".join(value for value in args.values() if isinstance(value, str))
    found = []
    for word in {match[match.lastindex or 0] for match in islice(_WORD.finditer(text), _MAX_WORDS)}:
        fixed, *pattern = re.split(r"[*?\[{]", word, maxsplit=1)
        path = Path(os.path.normpath(directory / (os.path.dirname(fixed) if pattern else fixed)))
        if os.path.lexists(path) and top in path.parents:
            folders = (top / each for each in path.relative_to(top).parents[:-1])
            if not any(holds_dependencies(each) or is_cache(each) for each in folders):
                found.append(str(path.relative_to(top)))
    return found


def _may_change_files(tool: Tool) -> bool:
    """A configured command counts if it asks for approval. The others stay as cheap as they were meant to be."""
    is_local_command = tool.launch and not (tool.is_agent or tool.policy.runner)
    return tool.changes_files or bool(is_local_command and (tool.policy.approval or tool.name == "shell"))

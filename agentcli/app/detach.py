"""Starting a detached run: a process of its own, with no terminal, that takes a thread until it is idle."""

import asyncio
import json
import pickle
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agentcli.config.file import Config
from agentcli.config.resolve import Options
from agentcli.config.settings import Settings
from agentcli.core.chunks import Chunk
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.messages import Message
from agentcli.threads.state import StateFile
from agentcli.threads.tasks import Task
from agentcli.threads.thread import Thread
from agentcli.tools.function import import_location
from agentcli.workspace.processes import end_process, start_module
from agentcli.workspace.saved_environment import restored

_START_TIMEOUT = 300  # it may have to start MCP servers first


class SessionSnapshot(NamedTuple):
    """A detached run with the config and options of a session of this process, which may not all be stored."""

    config: Config
    config_path: Path
    directory: Path
    agent: str
    options: Options


class Resumption(NamedTuple):
    """A detached run that takes the thread's own directory, config and agent, as `attach` does."""

    given: Settings
    config: str | None = None
    agent: str | None = None


class DetachedSpec(NamedTuple):
    """All that the new process needs. It may hold headers, so it goes through a pipe and never to disk."""

    thread: Thread
    source: SessionSnapshot | Resumption
    prompt: Sequence[Message] = ()

    async def start(self) -> list[Chunk]:
        """Returns the run's `run-start` once its prompt is stored, or all its chunks if it ended before that."""
        if self.prompt:
            StateFile(self.thread).lift_stop()
        snapshot = self.source if isinstance(self.source, SessionSnapshot) else None
        # Functions are pickled by name, so the new process needs our import path first.
        request = {
            "path": sys.path if snapshot and snapshot.options.python.callables() else [],
            "spec": pickle.dumps(self).hex(),
        }
        # A session that detaches has the right variables already.
        task = None if snapshot else Task.load(self.thread)
        label = "--detach", self.thread.id  # only for people who read `ps`
        started: list[subprocess.Popen[bytes]] = []

        def start_and_read() -> bytes:
            process = start_module(
                "agentcli.app.detached_run",
                request,
                *label,
                directory=snapshot and str(snapshot.directory),
                stdout=subprocess.PIPE,
                environment=restored(task.environment, task.keys, task.secrets) if task else None,
            )
            started.append(process)
            assert process.stdout
            with process.stdout:
                return process.stdout.readline()

        try:
            report = await asyncio.wait_for(in_thread(start_and_read), _START_TIMEOUT)
        except TimeoutError:
            for process in started:
                await in_thread(partial(end_process, process.pid))
            raise AgentError(
                f"the detached run did not begin in {_START_TIMEOUT}s; run it without --detach to see why"
            ) from None
        if not report:
            raise AgentError("the detached run died before it began; run it without --detach to see why")
        return [Chunk.load(each) for each in json.loads(report)]


def require_importable(options: Options) -> None:
    """Refuses to detach without a hook, tool or processor that only this process has."""
    for function in options.python.callables():
        if not import_location(function):
            raise UsageError(
                f"cannot detach: another process cannot import {function!r}; move it to a module"
            )

"""Letting the user into a thread's sandbox: running a command there, and reaching a server in it."""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any

from agentcli.app.runtime import Runtime
from agentcli.app.workspaces import open_workspaces
from agentcli.app.worktrees import enter_worktree, sandbox_of, worktree_of
from agentcli.config.resolve import with_inherited
from agentcli.config.settings import Settings
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError, UsageError
from agentcli.threads import work
from agentcli.threads.origin import Origin
from agentcli.threads.thread import Thread
from agentcli.tools.rules import patterns
from agentcli.tools.rules.saved import SavedRules
from agentcli.workspace.sandbox.entering import Entrance
from agentcli.workspace.sandbox.lease import Lease, Request
from agentcli.workspace.workspace import Workspace


async def run_inside(thread: Thread, argv: Sequence[str], warn: Callable[[str], object]) -> int:
    """Runs a command, by default the user's shell, as the thread's commands run but on this process's streams."""
    workspace, settings, passed = await in_thread(partial(_workspace_of, thread))
    view, argv = workspace.commands_view, list(argv or [os.environ.get("SHELL") or "/bin/sh"])
    assert view
    allow = [*settings.allow, *SavedRules(thread.root, workspace.project).read()]
    allow += workspace.sandbox.kept_rules() if workspace.sandbox else []
    launch = workspace.launch(argv, passed).with_network(
        patterns(allow, "net"), patterns(settings.deny, "net")
    )
    environment = {
        name: value for name, value in os.environ.items() if name not in launch.withheld
    } | launch.variables
    await view.sync_git(warn)
    try:
        if not launch.view:
            return await _wait(argv, cwd=workspace.directory, env=environment)
        with closing(
            Entrance(launch.view, workspace.directory, argv, environment, dies_with_us=True)
        ) as entrance:
            code = await _wait(entrance.argv, env=entrance.environment, pass_fds=entrance.descriptors)
            if hosts := entrance.lease.refused_hosts():
                warn(f"the sandbox blocked the network to {', '.join(hosts)}; a net(…) rule opens a host")
            return code
    except OSError as error:
        raise AgentError(f"cannot start {argv[0]}: {error.strerror or error}") from None
    finally:
        view.rest()
        await view.sync_git(warn)
        if workspace.worktree:
            work.outdate(thread)


@asynccontextmanager
async def forwarded(thread: Thread, port: int, local_port: int) -> AsyncIterator[int]:
    """Has a port of this machine's loopback lead to one of the sandbox's. Gives that port, which 0 leaves open."""
    if not (0 < port < 1 << 16 and 0 <= local_port < 1 << 16):
        raise UsageError("a port is a number from 1 to 65535")
    sandbox = (await in_thread(partial(_workspace_of, thread)))[0].sandbox
    if not sandbox or sandbox.config.network or not sandbox.is_mounted:
        raise UsageError(f"thread {thread.id!r} has no localhost of its own, so there is nothing to forward")
    holding = sandbox.holding
    try:
        lease = Lease(holding.folder.path, holding.bwrap, Request(forward=(port, local_port)))
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {local_port} ({error}); choose another, as in {port}:0"
        ) from None
    finally:
        sandbox.rest()
    with closing(lease):
        yield lease.grant["port"]


def _workspace_of(thread: Thread) -> tuple[Workspace, Settings, list[str]]:
    """Opens the workspace in which a thread last worked. Also returns its settings, and the secrets that it passes."""
    folder, origin = sandbox_of(thread), Origin.load(thread.root, thread.id)
    is_confined = bool(folder and folder.read().is_kept)
    if not (origin and (is_confined or worktree_of(thread) or work.Pruned.load(thread))):
        raise UsageError(
            f"thread {thread.id!r} has no sandbox and no worktree; --auto and --worktree give it those"
        )
    runtime = Runtime.load(origin.config, thread.root)
    config, given = (
        runtime.config,
        with_inherited(origin.settings, Settings.model_construct(), f"thread {thread.id}"),
    )
    base, _ = enter_worktree(runtime.loader(origin.directory, thread).workspace, thread, is_wanted=False)
    base.require_directory()
    name = origin.agent if origin.agent in config.own_tables else None
    settings = runtime.table(name, given, origin.directory).model_copy(update={"auto": False, "plan": False})
    opened, _ = open_workspaces(base, thread, settings, config, runtime.config_path, is_confined=is_confined)
    return opened.tools, settings, config.tools["shell"].pass_env if "shell" in config.tools else []


async def _wait(argv: Sequence[str], **options: Any) -> int:
    """Runs a command in the foreground of our terminal, and returns its exit code as a shell would."""
    process = subprocess.Popen(argv, **options)
    try:
        code = await in_thread(process.wait)
    finally:
        process.kill()
        _take_terminal_back()
    return code if code >= 0 else 128 - code


def _take_terminal_back() -> None:
    """A shell in the sandbox cannot name our process group, and so leaves the terminal with its own."""
    held = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    with suppress(OSError):
        try:
            os.killpg(os.tcgetpgrp(0), 0)
        except ProcessLookupError:
            os.tcsetpgrp(0, os.getpgrp())
    signal.pthread_sigmask(signal.SIG_SETMASK, held)

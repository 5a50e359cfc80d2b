"""Starting our own detached processes, and stopping a tree of processes, even those that left its group."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from agentcli.core.launch import module_command
from agentcli.core.messages import Json
from agentcli.workspace import process_table
from agentcli.workspace.process_table import Process

MARK_VARIABLE = "AGENTCLI_JOBS"  # the marks of the trees that a process belongs to, outermost first

_KILL_TIMEOUT = 2
_SANDBOX = "bwrap"  # it would die of TERM at once, and take its command along before that could clean up
_PID_REUSE = 3600  # seconds within which a pid is taken not to have come round again


class Leader(NamedTuple):
    """The first process of a session, named so that a later process with its pid is not taken for it."""

    pid: int
    started: float
    boot: str

    @classmethod
    def of(cls, pid: int) -> Self | None:
        process = process_table.look_up(pid)
        return cls(pid, process.started, process_table.boot_id()) if process else None

    def owns(self, session: list[Process]) -> bool:
        """Tells whether the processes whose session has its pid are really its own, even if it has exited."""
        if not session or self.boot != process_table.boot_id():
            return False
        if first := next((process for process in session if process.pid == self.pid), None):
            return first.started == self.started
        return 0 <= min(process.started for process in session) - self.started < _PID_REUSE


def start_module(
    module: str,
    request: Json,
    *arguments: str,
    directory: str | None = None,
    stdout: int = subprocess.DEVNULL,
    environment: dict[str, str] | None = None,
) -> "subprocess.Popen[bytes]":
    """Starts one of our modules with no terminal. Its request may hold keys, so it is written to a pipe."""
    cwd = directory if directory and os.path.isdir(directory) else None
    process = subprocess.Popen(
        [*module_command(module), *arguments],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=subprocess.DEVNULL,
        cwd=cwd,
        env=environment,
        start_new_session=True,
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write(json.dumps(request, default=str).encode())
    threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie
    return process


def end_process(pid: int, grace: float = 5) -> Literal["terminated", "killed", "survived"]:
    """Ends one process, even a suspended one: TERM, then KILL after `grace` seconds. Blocks, and says what it took.

    Pids are reused, so the caller must know that the process is still ours, as from a lock that it holds.
    """
    process = process_table.look_up(pid)
    if not (alive := _terminate([process] if process else [], grace)):
        return "terminated"
    return "survived" if _wait(_signal(alive, signal.SIGKILL), _KILL_TIMEOUT) else "killed"


def is_suspended(pid: int) -> bool:
    process = process_table.look_up(pid)
    return bool(process and process.is_suspended)


def describe_suspended(pids: Iterable[int], role: str) -> str | None:
    """Names the first of some processes that is suspended, as by Ctrl-Z, and says how to continue it."""
    pid = next(filter(is_suspended, pids), None)
    return f"process {pid}, which {role}, is suspended; `kill -CONT {pid}` continues it" if pid else None


def stop_tree(marks: Collection[str], *, leader: int | None = None, grace: float = 2) -> list[int]:
    """Stops a `Tree`. Only a parent that has not reaped its child may pass it as `leader`, as pids are reused."""
    return Tree(marks, filter(None, [Leader.of(leader) if leader else None])).stop(grace)


class Tree:
    """The sessions of some leaders, each session in which a process has one of the marks, and all descendants."""

    def __init__(self, marks: Collection[str], leaders: Iterable[Leader] = ()) -> None:
        self._marks = set(marks)
        self._leaders = list(leaders)
        self._members: list[Process] = []

    def is_alive(self) -> bool:
        """Tells whether any of it runs. This is cheap for as long as a process that was found before does."""
        return bool(_signal(self._members, 0) or _signal(self.members(), 0))

    def stop(self, grace: float) -> list[int]:
        """Sends TERM, then KILL after `grace` seconds. Blocks, and returns the pids that survived."""
        if not (members := self.members()):
            return []
        _terminate(members, grace)
        deadline = time.monotonic() + _KILL_TIMEOUT
        # Each round looks again, as some may have forked since the last one.
        while (alive := _signal(self.members(), signal.SIGKILL)) and time.monotonic() < deadline:
            _wait(alive, 0.1)
        return [process.pid for process in _wait(alive, 0.1)]

    def members(self) -> list[Process]:
        """Lists its processes. Parents come first: a shell that outlived its child would print "Terminated"."""
        sessions: dict[int, list[Process]] = {}
        children: dict[int, list[Process]] = {}
        ours = set()
        known = {(process.pid, process.started) for process in self._members}
        for process in filter(None, map(process_table.look_up, process_table.pids())):
            sessions.setdefault(process.session, []).append(process)
            children.setdefault(process.parent, []).append(process)
            marks = process_table.variable(process.pid, MARK_VARIABLE).split()
            if (process.pid, process.started) in known or not self._marks.isdisjoint(marks):
                ours.add(process.session)
        ours |= {leader.pid for leader in self._leaders if leader.owns(sessions.get(leader.pid, []))}
        found = {process.pid: process for session in ours for process in sessions[session]}
        members = [process for process in found.values() if process.parent not in found]
        for process in members:
            members.extend(children.pop(process.pid, ()))
        self._members = [process for process in dict.fromkeys(members) if process.pid != os.getpid()]
        return self._members


def _terminate(processes: list[Process], grace: float) -> list[Process]:
    """Asks processes to exit, and returns those that have not after `grace` seconds."""
    _signal([process for process in processes if process.name != _SANDBOX], signal.SIGTERM)
    _signal([process for process in processes if process.is_suspended], signal.SIGCONT)
    return _wait(processes, grace)


def _wait(processes: list[Process], seconds: float) -> list[Process]:
    deadline = time.monotonic() + seconds
    while (processes := _signal(processes, 0)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes


def _signal(processes: Iterable[Process], number: int) -> list[Process]:
    """Signals the processes, and returns those that were alive. Signal 0 only checks."""
    alive = []
    for process in processes:
        if (now := process_table.look_up(process.pid)) and now.started == process.started:
            alive += [] if now.is_zombie else [process]
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)
    return alive

"""Moving the journals that earlier versions kept in `runs/`, one for each detached run, into the run logs."""

import fcntl
import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from agentcli.app.run_log import RunLog, parse_entry
from agentcli.app.run_notes import NotesWriter
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.files import file_name, is_locked, names_in
from agentcli.core.messages import Json, new_id
from agentcli.threads import endings
from agentcli.threads.endings import LastEnding
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread

_NAME = re.compile(r"([^.]+)\.([0-9]+)\.([0-9]+)")
_BATCH_SIZE = 1 << 18


def import_journals(root: Path, report: Callable[[str], None] = lambda _: None) -> None:
    """Moves every journal whose run has ended. One that cannot be moved now stays for the next time."""
    store, last_ends = ThreadStore(root), dict[str, Json]()
    for path, name, started_ns, pid in _journals(root):
        if thread := store.at(root / "threads" / f"{name}.jsonl"):
            try:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(file.fileno()).st_nlink:  # else another process has just moved it
                        last_ends[thread.id] = _copy(file, thread, started_ns, pid)
                        path.unlink()
            except BlockingIOError:
                report(_still_running(thread, pid))
            except OSError:
                continue
    for thread_id, end in last_ends.items():  # the first version stored no ending
        with suppress(AgentError):
            if not LastEnding.load(thread := store.open(thread_id)):
                endings.record(thread, end["reason"], "", message=end.get("message"))


def refuse_older_run(thread: Thread) -> None:
    """Raises `UsageError` while a detached run of an earlier version works on the thread."""
    for path, _, _, pid in _journals(thread.root, thread):
        if is_locked(path):
            raise UsageError(_still_running(thread, pid))


def remove_journals(thread: Thread) -> None:
    for path, *_ in _journals(thread.root, thread):
        path.unlink(missing_ok=True)


def _journals(root: Path, thread: Thread | None = None) -> list[tuple[Path, str, int, int]]:
    """Lists each journal's path, thread file name, start and pid, oldest first."""
    found = [
        (root / "runs" / name, parts[1], int(parts[2]), int(parts[3]))
        for name in names_in(root / "runs")
        if (parts := _NAME.fullmatch(name)) and (not thread or parts[1] == file_name(thread.id))
    ]
    return sorted(found, key=lambda each: each[2])


def _copy(journal: BinaryIO, thread: Thread, started_ns: int, pid: int) -> Json:
    """Logs a journal's chunks, and returns how its run ended."""
    log, writer, end = RunLog(thread), new_id(), {"reason": endings.UNFINISHED}
    if not (first := parse_entry(journal.readline())):
        return end
    journal.seek(0)
    with closing(NotesWriter(thread, first.chunk, writer, started_ns=started_ns, pid=pid)) as notes:
        while entries := [each for each in map(parse_entry, journal.readlines(_BATCH_SIZE)) if each]:
            if log.append([each._replace(writer=writer) for each in entries]) < len(entries):
                notes.path.unlink()
                raise OSError("the disk is full")
            if entries[-1].chunk.type == "run-end":
                notes.end(end := entries[-1].chunk.payload, os.fstat(journal.fileno()).st_mtime)
    return end


def _still_running(thread: Thread, pid: int) -> str:
    return (
        f"a detached run of an earlier agentcli is still working on thread {thread.id}; "
        f"let it end, or end it with `kill {pid}`"
    )

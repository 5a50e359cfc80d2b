"""Following the listing of `status` as it changes. While nothing does, it only looks at the times of a few files."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path

from agentcli.app.status import NOTABLE_FOLDERS, notable_names
from agentcli.core.messages import Json
from agentcli.threads.leases import lease_holders

_POLL = 0.25
# Seconds after which it is read in any case, for what touches none of those files, such as a job that dies.
_REREAD_IF_ACTIVE, _REREAD_IF_IDLE = 3, 30
_REST = 4  # times as long as a reading took, so that a busy night does not cost a core


async def listings(root: Path, read: Callable[[], Awaitable[list[Json]]]) -> AsyncGenerator[list[Json], None]:
    """Yields what `read` returns, at once and then whenever that has changed."""
    lines, signs, due = None, None, 0.0
    while True:
        began, present = time.process_time(), _signs_of_change(root)
        if present != signs or time.monotonic() >= due:
            signs, latest = present, await read()
            spent = time.process_time() - began
            is_active = any(
                each["jobs"] or each["state"] in ("working", "waiting", "queued") for each in latest
            )
            due = time.monotonic() + (_REREAD_IF_ACTIVE if is_active else _REREAD_IF_IDLE)
            if latest != lines:
                yield (lines := latest)
            await asyncio.sleep(min(spent * _REST, _REREAD_IF_ACTIVE))
        await asyncio.sleep(_POLL)


def _signs_of_change(root: Path) -> object:
    """Files of state are replaced and never edited, so their folder's time tells of each change."""
    paths = [f"{root}/{folder}" for folder in (*NOTABLE_FOLDERS, "threads", "work/sizes")]
    for name in notable_names(root):
        paths += [f"{root}/threads/{name}.jsonl", f"{root}/inbox/{name}", f"{root}/worktrees/{name}.state"]
    return [*map(_changed_at, paths)], lease_holders(root)


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0

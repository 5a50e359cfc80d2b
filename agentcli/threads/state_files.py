"""The small JSON files that say how a thread stands, apart from its conversation. docs/storage.md lists them."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentcli.core.errors import StorageError
from agentcli.core.files import file_name, read_versioned, try_lock, with_fix, write_private
from agentcli.core.messages import Json

FORMAT = 2
_LOCK_POLL = 0.005
_LOCK_TIMEOUT = 20
_Value = TypeVar("_Value")

Purpose = Literal["paused", "send", "wake"]
Time = Annotated[float, Field(ge=0, lt=1e11)]


class Record(BaseModel):
    """The content of such a file, or a part of it."""

    model_config = ConfigDict(strict=True, defer_build=True)


class Approvals(Record):
    """What a run may do unasked."""

    allow: list[str] = []
    auto: bool = False


def path_in(root: Path, folder: str, thread_id: str) -> Path:
    return root / folder / f"{file_name(thread_id)}.json"


def lock_path(root: Path, thread_id: str, purpose: Purpose) -> Path:
    return root / "locks" / f"{file_name(thread_id)}.{purpose}"


def read(path: Path, build: Callable[[Json], _Value], newest: int = FORMAT) -> _Value | None:
    """Builds a value from a file. Returns None if there is no such file."""
    try:
        data = read_versioned(path, newest)
        return build(data)
    except FileNotFoundError:
        return None
    except (IsADirectoryError, PermissionError) as error:
        raise StorageError(f"{path}: {with_fix(error, path).strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise StorageError(f"{path} is damaged ({_cause(error)}); delete it to go on without it") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def encoded(data: Json) -> bytes:
    return json.dumps({"format": FORMAT} | data, default=str).encode()


def write_durably(path: Path, data: Json | None) -> None:
    """Replaces a file, or with None removes it, so that the change outlasts a power cut."""
    if data is None:
        path.unlink(missing_ok=True)
    else:
        write_private(path, encoded(data), sync=True)
    try:
        folder = os.open(path.parent, os.O_RDONLY)
    except FileNotFoundError:  # the file has already been delivered, and its empty folder removed
        return
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@asynccontextmanager
async def locked(root: Path, thread_id: str, purpose: Purpose) -> AsyncIterator[None]:
    """Holds one of a thread's short-lived locks. Unlike the thread's own lock, they are free during a turn."""
    path, deadline = lock_path(root, thread_id, purpose), time.monotonic() + _LOCK_TIMEOUT
    while True:
        if (lock := try_lock(path)) is not None:
            if os.fstat(lock).st_nlink:  # else its last holder removed it between our open and our lock
                break
            os.close(lock)
        if time.monotonic() > deadline:
            raise StorageError(
                f"another agentcli has held {path} for {_LOCK_TIMEOUT}s; if it is suspended, resume or end it"
            )
        await asyncio.sleep(_LOCK_POLL)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(lock)

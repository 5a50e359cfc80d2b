"""What the system says about running processes.

Linux is asked through /proc, because importing psutil would delay every supervisor's first job.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    started: float  # in seconds, on a clock that is only comparable within one boot
    parent: int
    session: int
    name: str
    is_zombie: bool
    is_suspended: bool


if sys.platform == "linux":
    _TICKS = os.sysconf("SC_CLK_TCK")

    def pids() -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]

    def look_up(pid: int) -> Process | None:
        start, _, rest = _read(f"{pid}/stat").rpartition(b") ")
        if not (facts := rest.split()):
            return None
        name, state = os.fsdecode(start.partition(b"(")[2]), facts[0]
        started, parent, session = int(facts[19]) / _TICKS, int(facts[1]), int(facts[3])
        return Process(pid, started, parent, session, name, state in b"ZX", state == b"T")

    def variable(pid: int, name: str) -> str:
        """Returns a variable of a process's environment, or nothing if it is unset or hidden from us."""
        _, _, rest = (b"\0" + _read(f"{pid}/environ")).partition(f"\0{name}=".encode())
        return os.fsdecode(rest.partition(b"\0")[0])

    @cache
    def boot_id() -> str:
        return _read("sys/kernel/random/boot_id").decode().strip()

    def _read(name: str) -> bytes:
        gone_or_hidden = suppress(FileNotFoundError, ProcessLookupError, PermissionError)
        with gone_or_hidden, open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.read()
        return b""

else:
    import psutil

    def pids() -> list[int]:
        return psutil.pids()

    def look_up(pid: int) -> Process | None:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            status = process.status()
            state = status == psutil.STATUS_ZOMBIE, status == psutil.STATUS_STOPPED
            # `create_time()` shifts when the clock is set. By this value psutil itself tells processes apart.
            started = process._ident[1] or 0  # type: ignore[attr-defined]
            return Process(pid, started, process.ppid(), os.getsid(pid), process.name(), *state)
        return None

    def variable(pid: int, name: str) -> str:
        with suppress(psutil.Error, OSError):
            return psutil.Process(pid).environ().get(name, "")
        return ""

    def boot_id() -> str:
        return ""  # start times count from 1970 here, so they differ between boots

"""Leases on a thread's holder, which is started by the first and exits after the last."""

import errno
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from agentcli.core.files import file_name, make_directory, open_private, wait_for_lock

_TIMEOUT = 20
_TRIES = 5
_START = (
    "import sys; sys.path.append(sys.argv.pop(1)); import agentcli.workspace.sandbox.holder as it; it.main()"
)
_KEPT_VARIABLES = ("HOME", "LANG", "LC_ALL", "LC_CTYPE")


class Request(TypedDict, total=False):
    overlays: list[str]  # the folders to make private copies of
    stand_ins: list[str]
    network: tuple[list[str], list[str], dict[str, str]]  # the fields of `proxy.NetworkRules`
    forward: tuple[int, int]  # a port of the thread's localhost, and the machine's port that is to lead there


class Grant(TypedDict):
    pid: int
    nsenter: list[str]  # the options with which a command joins the namespaces
    overlays: dict[str, str]  # where the holder sees each private copy that it could make
    port: int  # of the proxy, or the one that is forwarded
    socket_table: str | None


class Lease:
    """Keeps the holder and what was asked of it, until every copy of its descriptor is closed."""

    def __init__(self, folder: Path, bwrap: str | None, request: Request) -> None:
        """Blocks. Raises `OSError` with the cause if there can be no holder."""
        for _ in range(_TRIES):  # a holder that is just leaving does not answer
            self._socket = _connect(folder, bwrap)
            with suppress(ConnectionError), self._socket.makefile("rb") as lines:
                self._socket.sendall(json.dumps(request).encode() + b"\n")
                if line := lines.readline():
                    break
            self.close()
        else:
            raise OSError("the process that holds the sandbox does not answer")
        if "error" in (reply := json.loads(line)):
            self.close()
            raise OSError(reply["error"])
        self.grant: Grant = reply
        self._received = b""
        self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def is_lost(self) -> bool:
        """Tells whether the holder has been killed."""
        try:
            while data := self._socket.recv(1 << 16):
                self._received += data
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def refused_hosts(self) -> list[str]:
        self.is_lost()
        return self._received.decode(errors="replace").split()

    def close(self) -> None:
        self._socket.close()


def is_held(folder: Path) -> bool:
    """Tells whether a holder is running, as it is while any command uses the sandbox."""
    if not folder.is_dir():
        return False
    with socket.socket(socket.AF_UNIX) as connection, _address(folder) as address:
        return not connection.connect_ex(address)


def _connect(folder: Path, bwrap: str | None) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_TIMEOUT)
    with _address(folder) as address:
        if not connection.connect_ex(address):
            return connection
        with open(open_private(lock := folder / "start.lock"), "rb") as starting:
            wait_for_lock(starting.fileno(), lock)
            if connection.connect_ex(address) in (errno.ENOENT, errno.ECONNREFUSED):
                with suppress(FileNotFoundError):
                    os.unlink(address)
                with socket.socket(socket.AF_UNIX) as listener:
                    listener.bind(address)
                    listener.listen()
                    connection.connect(address)
                    _start_holder(folder, bwrap, listener)
    return connection


@contextmanager
def _address(folder: Path) -> Iterator[str]:
    """Gives a path for the holder's socket, which may have only about a hundred bytes."""
    make_directory(folder)
    if sys.platform == "darwin":  # there, only the user can enter the temporary folder
        yield os.path.join(os.confstr(65537) or "", f"agentcli-{file_name(str(folder))[-32:]}")
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def _start_holder(folder: Path, bwrap: str | None, listener: socket.socket) -> None:
    """It runs outside the sandbox, so it gets no key, and imports nothing from the user's PYTHONPATH."""
    packages = Path(__file__).parents[3]
    subprocess.run(
        [sys.executable, "-I", "-S", "-c", _START, packages, folder, *filter(None, [bwrap])],
        stdin=listener.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
        start_new_session=True,
    )

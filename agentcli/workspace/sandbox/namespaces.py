"""The Linux namespaces that a thread's commands share: one for overlays, and one for their localhost."""

import ctypes
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

_MS_NOSUID, _MS_NODEV = 2, 4
_libc = ctypes.CDLL(None, use_errno=True)


class Namespaces:
    """Moves this process into new user and mount namespaces, and one of its threads into a new network.

    The other threads keep the machine's network, so the proxy can listen inside and dial outside. It must be made
    before any thread has started.
    """

    def __init__(self, bwrap: str) -> None:
        made = _make(bwrap)
        new = {
            name
            for name in made
            if not os.path.samestat(os.fstat(made[name]), os.stat(f"/proc/self/ns/{name}"))
        }
        if not new >= {"mnt", "net"}:
            raise OSError("bwrap made no namespaces")
        self._has_user = "user" in new
        if self._has_user:
            _join(made["user"])
        _join(made["mnt"])
        self._network = made["net"]
        self._inside = ThreadPoolExecutor(1, initializer=_join, initargs=(self._network,))

    def nsenter_options(self, *, with_network: bool) -> list[str]:
        ours = f"/proc/{os.getpid()}"
        return [
            *([f"--user={ours}/ns/user", "--preserve-credentials"] if self._has_user else []),
            f"--mount={ours}/ns/mnt",
            *([f"--net={ours}/fd/{self._network}"] if with_network else []),
        ]

    def socket(self, family: int) -> socket.socket:
        """Makes a TCP socket in the thread's network."""
        return self._inside.submit(socket.socket, family).result()

    def socket_table(self) -> str:
        """The file that lists the Unix sockets of the thread's commands."""
        return f"/proc/{self._inside.submit(os.readlink, '/proc/thread-self').result()}/net/unix"

    def overlay(self, lower: str, folder: Path) -> Path:
        """Mounts a private copy of `lower`, whose changes are kept in `folder`. Returns its path."""
        for name in ("upper", "work", "merged"):
            (folder / name).mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            options = ["userxattr"]
            for key, path in {
                "lowerdir": Path(lower),
                "upperdir": folder / "upper",
                "workdir": folder / "work",
            }.items():
                # By descriptor, because a comma or a colon in a path would be read as syntax.
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
                options.append(f"{key}=/proc/self/fd/{descriptor}")
            target, flags = os.fsencode(folder / "merged"), ctypes.c_ulong(_MS_NOSUID | _MS_NODEV)
            _check(_libc.mount(b"overlay", target, b"overlay", flags, ",".join(options).encode()))
        (folder / "work" / "work").chmod(
            0o700
        )  # the kernel leaves it so that not even its owner could remove it
        return folder / "merged"


def _make(bwrap: str) -> dict[str, int]:
    """Has bubblewrap make the namespaces, as some systems let nothing else do that. Returns a descriptor of each."""
    problem = ""
    # Root does without a user namespace if it can: in one, it could not touch the files of other users.
    for options in ([], ["--unshare-user"]) if os.geteuid() == 0 else (["--unshare-user"],):
        command = [
            bwrap,
            *options,
            "--unshare-net",
            "--dev-bind",
            "/",
            "/",
            "--",
            "/bin/sh",
            "-c",
            "echo $$; read _",
        ]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            assert process.stdout
            if line := process.stdout.readline():
                pid = int(line)
                return {
                    name: os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in ("user", "mnt", "net")
                }
            problem = process.communicate()[1].decode(errors="replace").strip()[-500:]
    raise OSError(problem or "bwrap failed")


def _join(namespace: int) -> None:
    _check(_libc.setns(namespace, 0))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

"""Telling the model when the sandbox is the likely cause of a command's failure."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentcli.workspace.sandbox.sandbox import Sandbox
    from agentcli.workspace.sandbox.view import View

_BLOCKED = "[The sandbox blocked the network to"
_EXAMINED = 8000  # characters, from the end
_READ_ONLY = re.compile(r"read-?only (file ?system|database)|\bEROFS\b", re.IGNORECASE)
_BUSY = re.compile(r"resource busy|\bEBUSY\b", re.IGNORECASE)
_GIT_FILE = re.compile(r"/git/repository/(config|packed-refs)")
_NOT_PERMITTED = re.compile(r"operation not permitted|\bEPERM\b|no new privileges", re.IGNORECASE)
_OFFLINE = re.compile(
    r"network is unreachable|(could not|couldn't|unable to) resolve host|name resolution|no such host|dns error"
    r"|name or service not known|temporary failure resolving|\b(ENOTFOUND|EAI_AGAIN|ENETUNREACH)\b"
    r"|nodename nor servname|network (was|connectivity is) disabled",
    re.IGNORECASE,
)
_REFUSED = re.compile(
    r"connection refused|(couldn't|failed to|unable to) connect|\bECONNREFUSED\b", re.IGNORECASE
)
_OWN = ((), ("dev",), ("proc",))  # every sandbox has these
_PATH = re.compile(r"""(?<![\w.:/-])(?:~|\.\.)?/[^\s'"`:,;()]+""")


def blocked_hosts(hosts: list[str]) -> str:
    return (
        f"{_BLOCKED} {', '.join(hosts)}. If the task needs that, ask the user by calling shell with hosts.]"
    )


def finish_removal(view: "View", output: str) -> str | None:
    """If a command failed to remove a large ignored folder, does that for it and says so."""
    if not (_BUSY.search(output[-_EXAMINED:]) and (removed := view.remove_emptied())):
        return None
    return f"[{', '.join(removed)} was a mount point, and has now been removed. Run the command again.]"


def likely_cause(sandbox: "Sandbox", output: str) -> str | None:
    """Says which of the sandbox's limits the output points to, if any."""
    output = output[-_EXAMINED:]
    if _BLOCKED in output:
        return None
    if sandbox.is_read_only and _READ_ONLY.search(output):
        return "plan mode keeps the project read-only, and only $TMPDIR and your private home are writable"
    if _READ_ONLY.search(output) or (_BUSY.search(output) and _GIT_FILE.search(output)):
        git = "git can change only your own branch" if sandbox.worktree else ".git is not"
        return f"only the project, your private home and $TMPDIR are writable, and {git}"
    if _BUSY.search(output):
        return "protected files and large ignored folders are mount points, which cannot be moved or replaced"
    if _OFFLINE.search(output) and not sandbox.config.network:
        return "the only way to the network is the proxy in $HTTPS_PROXY, to the hosts that shell's `hosts` asks for"
    if _REFUSED.search(output) and not sandbox.config.network:
        return "localhost is this thread's own; for a port of the user's machine, put localhost:PORT in shell's `hosts`"
    if _NOT_PERMITTED.search(output):
        return "a command cannot gain privileges"
    for name in dict.fromkeys(_PATH.findall(output.replace("\0", " "))):
        if cause := _unseen(sandbox, name):
            return cause
    named = (each for each in sandbox.withheld_files if os.path.basename(each) in output)
    return next((f"{each} is withheld as a secret" for each in named), None)


def _unseen(sandbox: "Sandbox", name: str) -> str | None:
    try:
        path = sandbox.resolve(Path(sandbox.start, os.path.expanduser(name)))
        if sandbox.may_write(path) or sandbox.shows(path) or not path.exists() or path.parts[1:2] in _OWN:
            return None
    except (OSError, ValueError):
        return None
    is_log = path.parent.parent.name == "jobs"
    return f"{name} is hidden" + ", though read_file and grep can read your own jobs' logs" * is_log

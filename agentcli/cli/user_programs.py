"""The user's own programs that we hand text to: their pager and their clipboard."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from agentcli.core.messages import encode
from agentcli.workspace.workspace import find_program, trusted_folders, writable_projects

_COPY_SECONDS = 3
# Each with the variable that says that it has a clipboard to reach.
_CLIPBOARDS = [
    ("WAYLAND_DISPLAY", "wl-copy"),
    ("DISPLAY", "xclip -selection clipboard"),
    ("DISPLAY", "xsel --clipboard --input"),
    ("HOME", "pbcopy"),
]


def page(text: str, directory: Path) -> bool:
    """Shows text in `$PAGER` or `less`, and blocks until that ends. Returns False if there is none, or it failed."""
    if not (pager := os.environ.get("PAGER", "less")):
        return False
    # The pager runs outside the sandbox, so it must not come from a folder that the agent can write.
    folders = trusted_folders(os.get_exec_path(), writable_projects(directory))
    environment = os.environ | {"PATH": os.pathsep.join(folders), "LESS": f"-R {os.getenv('LESS', '')}"}
    command = ["/bin/sh", "-c", f"trap : INT; {pager}"]  # Ctrl-C is the pager's to handle
    done = subprocess.run(command, input=encode(text), env=environment, stderr=subprocess.DEVNULL)
    return done.returncode == 0


def copy(text: str, directory: Path) -> bool:
    """Gives text to tmux and to this machine's clipboard. Returns whether that clipboard took it."""
    if os.getenv("TMUX"):  # by default it passes on only its own buffers, and drops a program's OSC 52
        _feed("tmux load-buffer -w -", text, directory) or _feed("tmux load-buffer -", text, directory)
    if os.getenv("SSH_CONNECTION") or os.getenv("SSH_TTY"):  # the user sits at another machine
        return False
    return any(_feed(command, text, directory) for variable, command in _CLIPBOARDS if os.getenv(variable))


def _feed(command: str, text: str, directory: Path) -> bool:
    name, *words = command.split()
    if program := find_program(name, avoiding=writable_projects(directory)):
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                [program, *words],
                input=encode(text),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_COPY_SECONDS,
                start_new_session=True,  # xclip stays to serve the text, and must outlive the terminal
            )
            return done.returncode == 0
    return False

"""A real terminal for tests: one tmux pane, on a socket of its own."""

import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.home import wait_for

# Without `default-shell`, SHELL would be the account's login shell, which may be `nologin`.
SETTINGS = """\
set -g history-limit 50000
set -g status off
set -g default-terminal screen-256color
set -g default-shell /bin/bash
"""


class Terminal:
    """Runs a shell script in the home. When that ends, the pane stays and shows `[exit N]`."""

    def __init__(self, home, script, width=80, height=24):
        if not shutil.which("tmux"):
            pytest.skip("tmux is not installed")
        self._home = home
        self._tmux = shutil.which("tmux")
        self._dir = Path(tempfile.mkdtemp(prefix="tmux-"))  # a socket's path must be short
        (self._dir / "conf").write_text(SETTINGS)
        script = f'trap : INT; {script}; echo "[exit $?]"; read -r _'
        self.tmux("new-session", "-d", "-x", str(width), "-y", str(height), "bash", "-c", script)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def tmux(self, *args, check=True):
        command = [self._tmux, "-u", "-S", self._dir / "socket", "-f", self._dir / "conf", *args]
        options = {"env": self._home.env, "cwd": self._home.dir, "stdin": subprocess.DEVNULL}
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=check, **options).stdout

    @property
    def text(self):
        """Scrollback and screen, as a selection would copy them."""
        return self.tmux("capture-pane", "-p", "-J", "-S", "-").rstrip("\n")

    @property
    def lines(self):
        return self.text.split("\n")

    @property
    def styled(self):
        """The same, with its style codes, less those that only restore a default colour."""
        return re.sub(r"\x1b\[[34]9m", "", self.tmux("capture-pane", "-p", "-J", "-e", "-S", "-"))

    def ask(self, variable):
        return self.tmux("display-message", "-p", f"#{{{variable}}}").strip()

    @property
    def cursor_is_visible(self):
        return self.ask("cursor_flag") == "1"

    def wait_for(self, text, times=1):
        self.wait_until(lambda: self.text.count(text) >= times, repr(text))

    def wait_until(self, condition, what="the condition"):
        try:
            wait_for(condition, what)
        except AssertionError as error:
            error.add_note(self.text[-2000:])
            raise

    def finish(self, code=0):
        self.wait_for("[exit ")
        assert f"[exit {code}]" in self.text and "Traceback (most recent" not in self.text, self.text

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, text):
        self.tmux("send-keys", "-l", text)

    def send(self, line):
        self.tmux("send-keys", "-l", "--", line, ";", "send-keys", "Enter")

    def paste(self, text):
        self.tmux("set-buffer", "--", text, ";", "paste-buffer", "-p")

    def resize(self, width, height):
        self.tmux("resize-window", "-x", str(width), "-y", str(height))

    def close(self):
        """Closes the window, as a user would."""
        if self._dir.exists():
            self.tmux("kill-server", check=False)
            shutil.rmtree(self._dir)


class Chat(Terminal):
    """`agentcli chat`, from the moment that its prompt is up."""

    def __init__(self, home, arguments="", before="", **size):
        super().__init__(home, f"{before} agentcli chat {arguments}", **size)
        self.wait_for(" tok")

    @property
    def draft(self):
        """The row that the cursor is on."""
        # One request, because the screen may scroll between two.
        row, *screen = self.tmux("display-message", "-p", "#{cursor_y}", ";", "capture-pane", "-p").split(
            "\n"
        )
        return screen[int(row)].rstrip().removeprefix("›").strip()

    def wait_for_draft(self, text):
        self.wait_until(lambda: self.draft == text, f"the draft {text!r}")

    def wait_for_answer(self, expected, times=1):
        """Waits until `expected` is there and no turn is running. An answer shows before its turn ends."""
        self.wait_until(
            lambda: (text := self.text).count(expected) >= times and "Esc stops" not in text, expected
        )

    def exchange(self, line, expected):
        """Sends a line, and waits until `expected` has appeared once more and no turn is running."""
        before = self.text.count(expected)
        self.send(line)
        self.wait_for_answer(expected, before + 1)

    def leave(self):
        self.press("C-u", "C-d")
        self.finish()


def wait_until_gone(home, word):
    """Until no process of the home has this word among its arguments."""

    def gone():
        with suppress(psutil.Error):  # one ended as we looked
            return not any(word in process.cmdline() for process in home.processes())

    wait_for(gone, f"the end of {word}")


def pieces(text, size=40):
    """Deltas with pauses between, so that the text spans many frames."""
    return [piece for start in range(0, len(text), size) for piece in (text[start : start + size], 0.002)]


def marks(text):
    return [int(number) for number in re.findall(r"M(\d+)X", text)]

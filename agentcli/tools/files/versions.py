"""Which version of each file the model has seen, so that it cannot overwrite what it has not."""

import time
from datetime import datetime
from pathlib import Path
from weakref import WeakValueDictionary

from agentcli.core.messages import Json, Message, as_text
from agentcli.tools.setup import ToolSetup

_by_agent: "WeakValueDictionary[int, SeenVersions]" = WeakValueDictionary()


class SeenVersions:
    """A version is a hash of a file's bytes. It is stored with the call's result, where later runs find it."""

    def __init__(self, setup: ToolSetup) -> None:
        self._setup = setup
        self._recent: dict[str, str] = {}
        self.loaded_at = time.time()  # when a conversation with no thread began

    @staticmethod
    def of(setup: ToolSetup) -> "SeenVersions":
        """Returns the record that one loaded agent's tools share. They are all made with the same settings object."""
        return _by_agent.setdefault(id(setup.settings), SeenVersions(setup))

    def record(self, path: Path, version: str, details: Json) -> None:
        self._recent[path.as_uri()] = version
        details["seen"] = {path.as_uri(): version}

    def has_changed(self, path: Path, version: str, text: str, changed_at: float) -> bool:
        """Tells whether the model may know a file only as it was before its last change.

        It may have seen the file by any means, such as `cat`. So only a file that is older than the conversation
        counts as unchanged without proof.
        """
        key, thread = path.as_uri(), self._setup.thread
        if self._recent.get(key) == version or not (text := _plain(text).strip()):
            return False
        began_at, is_later = self.loaded_at, True
        for message in thread.newest_first() if thread else ():
            # A call that wrote the file comes just before the first message that is later than the change.
            was_later, is_later = is_later, _time(message) >= changed_at - 0.001  # its time is rounded down
            if (is_later or (was_later and message.calls)) and _shows(message, text):
                return False
            match message.metadata:  # any Python tool can give details, of any shape
                case {"details": {"seen": dict(seen)}} if key in seen:
                    return bool(seen[key] != version)
            # A worktree's files are made after the first prompt.
            if message.role == "assistant" or not self._setup.workspace.source:
                began_at = _time(message)
        return key in self._recent or changed_at > began_at + 0.001


def _shows(message: Message, text: str) -> bool:
    """Tells whether a prompt, a result or a command holds all of a text."""
    results = (as_text(each.result) for each in message.results)
    commands = (str(each.args.get("command", "")) for each in message.calls)
    prompt = message.text if message.role == "user" else ""
    return any(text in _plain(each) for each in (prompt, *results, *commands))


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _time(message: Message) -> float:
    return datetime.fromisoformat(message.created_at).timestamp()

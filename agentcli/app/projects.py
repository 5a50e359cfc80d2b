"""Threads and the directories that they were used in."""

from contextlib import suppress
from pathlib import Path

from agentcli.config.file import load_config
from agentcli.core.errors import StorageError
from agentcli.core.files import has_git, project_of
from agentcli.core.messages import Message
from agentcli.loop import wording
from agentcli.threads.origin import Origin
from agentcli.threads.replay import is_prompt
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread


def known_projects(store: ThreadStore, config: Path | None) -> list[Path]:
    directories = []
    for thread in store.newest_first():
        with suppress(StorageError):  # `status` names the damage
            if not thread.parent and (origin := Origin.load(store.root, thread.id)):
                directories.append(origin.directory)
    directories += load_config(config)[0].projects
    paths = (Path(each).expanduser().resolve() for each in dict.fromkeys(directories))
    return [
        each for each in dict.fromkeys(project_of(path) for path in paths if path.is_dir()) if has_git(each)
    ]


def other_directory(thread: Thread | None, here: Path) -> Path | None:
    """Returns the directory in which a thread was last used, if that is known and is not `here`."""
    origin = Origin.load(thread.root, thread.id) if thread else None
    return Path(origin.directory) if origin and Path(origin.directory) != here else None


def with_note_of_move(prompt: list[Message], old: Path, new: Path) -> list[Message]:
    """Tells the model, just ahead of the prompt, that the working directory has changed."""
    if not is_prompt(prompt[-1]):  # nothing may come between a call and its result
        return prompt
    return [*prompt[:-1], Message.user(wording.moved(str(old), str(new)), "note"), prompt[-1]]


def mistaken_prefix(thread: Thread) -> str | None:
    """Warns if a thread is new and its id is the start of an old one's, which the user may have meant."""
    if thread.path.exists() or not (longer := ThreadStore(thread.root).starting_with(thread.id)):
        return None
    return f"this is a new thread, {thread.id}; to go on with {longer[0].id}, give that whole id"

"""`run`."""

import asyncio
from pathlib import Path

from agentcli.app import projects
from agentcli.app.session import Session
from agentcli.cli.flags import Flags, with_flags
from agentcli.cli.presenter import Presenter
from agentcli.cli.read_prompt import Words, read_prompt
from agentcli.core.chunks import Chunk
from agentcli.core.events import Notice, RunEnded
from agentcli.core.messages import Message
from agentcli.loop.run_context import Frontend
from agentcli.ui.report import attach_command, print_error


@with_flags()
def run(flags: Flags, words: Words = None) -> int:
    """Send one prompt, and print the answer.

    With --until-idle, stay until every job's result has been answered.
    """
    flags.at_most_one("detach", "no_memory")
    flags.at_most_one("detach", "final")
    presenter, thread = Presenter(flags), flags.thread()
    prompt = read_prompt(words, flags)
    session = flags.session(thread, Frontend("detached") if flags["detach"] else presenter.frontend("run"))
    if thread and (flags["continue"] or flags["thread"]):
        prompt = _tell_of_surprises(session, prompt, is_latest=bool(flags["continue"]))
    return (
        _detach(session, prompt, presenter, flags)
        if flags["detach"]
        else presenter.run(session, "prompt", prompt)
    )


def _tell_of_surprises(session: Session, prompt: list[Message], *, is_latest: bool) -> list[Message]:
    """Warns if the thread may not be the one that the user meant. Returns the prompt, with a note if it has moved."""
    thread, here, notices = (
        session.require_thread(),
        Path(session.agent.origin.directory),
        session.loader.notices,
    )
    if warning := projects.mistaken_prefix(thread):
        notices.append(Notice("warning", warning))
    if old := projects.other_directory(thread, here):
        notices.append(Notice("warning", f"thread {thread.id} was last used in {old}"))
    return projects.with_note_of_move(prompt, old, here) if old and is_latest else prompt


def _detach(session: Session, prompt: list[Message], presenter: Presenter, flags: Flags) -> int:
    """Returns once the prompt is stored, so a run that cannot begin still fails in front of its caller."""
    chunks, thread_id = asyncio.run(session.detach(prompt)), session.require_thread().id
    if chunks[-1].type == "run-end":
        return presenter.replay(chunks)
    if not flags["quiet"]:
        for notice in session.loader.notices:
            print_error(notice.message)
        print_error(f"the run goes on; follow it with: {attach_command(thread_id)}")
    if not (flags["jsonl"] or flags["json"]):
        from agentcli.cli.console import write

        write(f"{thread_id}\n")
        return 0
    end = RunEnded("done", thread_id=thread_id).chunk().payload | {"detached": True}
    return presenter.replay([chunks[0], Chunk("run-end", end, chunks[0].run_id, 1)])

"""`send`, `approve` and `deny`: reaching a thread with no terminal attached to it."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Annotated

from agentcli.app.threads import Threads
from agentcli.cli import complete
from agentcli.cli.options import argument, option
from agentcli.cli.presenter import in_foreground
from agentcli.cli.stdin import read_piped, typed_text
from agentcli.core.errors import UsageError
from agentcli.core.messages import encode
from agentcli.core.questions import Answer, Question, UnseenQuestion
from agentcli.ui.pipe import json_line
from agentcli.ui.question import ask_on_terminal
from agentcli.ui.report import print_error
from agentcli.ui.sanitize import strip_controls

ThreadId = Annotated[str, option("--thread ID", "The thread, or the start of its id.", complete.threads)]
AskingThread = Annotated[str | None, option("--thread ID", "In place of the argument.", complete.threads)]
_TARGET = "A question's id, or a thread's for the question that you were shown."
_RUN = "For a run that this starts"


def send(
    thread: ThreadId,
    words: Annotated[list[str] | None, argument("TEXT", "Piped stdin is added to it.")] = None,
    queue: Annotated[bool, option("--queue", "Wait for the end of the running turn.")] = False,
    no_wake: Annotated[bool, option("--no-wake", "Start no run.")] = False,
    key: Annotated[str | None, option("--key K", "Drop the message if this key was sent before.")] = None,
    sender: Annotated[
        str | None, option("--from NAME", "Send it as an outside event, not as your word.")
    ] = None,
    no_stdin: Annotated[bool, option("--no-stdin", "Do not read piped input.")] = False,
    as_json: Annotated[bool, option("--json", "Print what was done.")] = False,
    auto: Annotated[
        bool, option("--auto", "Work in the sandbox without asking.", rich_help_panel=_RUN)
    ] = False,
    allow: Annotated[
        list[str] | None, option("--allow RULE", "Do not ask; repeatable.", rich_help_panel=_RUN)
    ] = None,
    yes: Annotated[bool, option("--yes -y", "Run every tool without asking.", rich_help_panel=_RUN)] = False,
    config: Annotated[
        Path | None, option("--config PATH", "In place of the thread's.", rich_help_panel=_RUN)
    ] = None,
) -> None:
    """Put a message into a thread.

    A running turn gets it at its next step, and an idle thread is woken.
    """
    if no_wake and (auto or allow or yes or config):
        raise UsageError("--no-wake starts no run, so --auto, --allow, -y and --config would have no effect")
    piped = "" if no_stdin or os.isatty(0) else read_piped()
    text = "\n\n".join(filter(str.strip, [typed_text(words), piped]))
    rules = [*(allow or ()), *["*"] * yes]
    receipt = asyncio.run(
        Threads(print_error).send(
            thread,
            text,
            sender=sender,
            key=key,
            queue=queue,
            wake=not no_wake,
            allow=rules,
            auto=auto,
            config=config,
        )
    )
    if receipt.is_repeat:
        print_error("that key was sent before, so this message was dropped")
    elif (auto or rules) and not receipt.has_started_run:
        print_error("the thread already has a run; if that is still at work, it keeps its own approvals")
    if as_json:
        ids = {"threadId": receipt.thread_id, "messageId": receipt.message_id}
        _print(json_line(ids | {"repeat": receipt.is_repeat, "startedRun": receipt.has_started_run}))


def approve(
    target: Annotated[str | None, argument("ID", _TARGET, complete.threads)] = None,
    thread: AskingThread = None,
) -> None:
    """Approve an open question.

    The work goes on with no terminal.
    """
    if target and thread:
        raise UsageError("give an ID or --thread, not both")
    _answer(target or thread, Answer())


def deny(
    words: Annotated[
        list[str] | None, argument("ID [REASON]", f"{_TARGET} The agent reads the reason.", complete.threads)
    ] = None,
    thread: AskingThread = None,
) -> None:
    """Refuse an open question.

    The work goes on with no terminal.
    """
    target, *reason = [thread, *(words or ())] if thread else words or [""]
    _answer(target, Answer(approved=False, reason=typed_text(reason)))


def _answer(target: str | None, answer: Answer) -> None:
    if not target:
        raise UsageError("name a question or its thread; `agentcli status` lists them")
    threads = Threads(print_error)
    try:
        question = asyncio.run(threads.answer(target, answer))
    except UnseenQuestion as unseen:
        if not (in_foreground() and (given := asyncio.run(ask_on_terminal(unseen.question)))):
            raise
        if not (given.approved or given.reason):
            given = Answer(approved=False, reason=answer.reason)
        asyncio.run(threads.answer(unseen.question.question_id, given))
    else:
        verb = "Approved" if answer.approved else "Refused"
        _print(strip_controls(f"{verb} {_in_full(question)}".rstrip()) + "\n")


def _in_full(question: Question) -> str:
    if not question.preview:
        return f"this: {question.summary}"
    return f"{question.tool_name}{question.purpose}:\n{question.preview}"


def _print(text: str) -> None:
    sys.stdout.buffer.write(encode(text))

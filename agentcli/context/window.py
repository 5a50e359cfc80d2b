"""Selects the messages of a thread that a turn sends. Nothing older is read."""

from collections.abc import Iterator
from dataclasses import replace

from agentcli.core.messages import EVENT, Message, Text, open_calls
from agentcli.threads.replay import SUMMARY, carries_jobs
from agentcli.threads.thread import Thread

# Metadata keys whose text is sent just before their message. They are stored, so later turns send the same text.
BRIEFING, WORKING_MEMORY, RECALLED, KEPT = ATTACHED_KEYS = (
    "projectContext",
    "workingMemory",
    "recalled",
    "kept",
)
EXPANDED = "skillPrompt"  # the key of the text that is sent in place of the message's own
FRESH = "freshPrompt"  # likewise, but only for its own turn, which is sent nothing earlier
PLAN = "plan"  # marks an answer that was given in plan mode


def load(thread: Thread, limit: int | None) -> list[Message]:
    """Loads the last `limit` messages, or all. A summary replaces the messages that it covers.

    The window grows to keep a result with its call, and to hold job results, events and calls that await an answer.
    """
    messages = _newest_until_summary(thread, windowed=limit is not None)
    if limit is None:
        return list(messages)[::-1]
    read: list[Message] = []
    answered = waiting = False
    for message in messages:
        answered = answered or is_answer(message)
        if answered and len(read) >= limit and not (read and read[-1].role == "tool"):
            break
        if message.calls and all(newer.role == "tool" for newer in read):
            waiting = bool(open_calls([message, *read]))
        read.append(message)
        if not answered and (waiting or carries_jobs(message) or message.kind == EVENT):
            limit = max(limit, len(read))
    while 0 < limit < len(read) and read[limit - 1].role == "tool":
        limit += 1
    return read[:limit][::-1]


def as_sent(messages: list[Message]) -> Iterator[Message]:
    """Yields the messages, each preceded by what is attached to it. What a tool's result carries follows its step."""
    held: list[Message] = []
    for message in messages:
        attached = _attached(message) if message.metadata else []
        if message.role == "tool":  # nothing may come between the results of one step
            held += attached
        else:
            yield from held + attached
            held = []
        yield expanded(message)
    yield from held


def expanded(message: Message) -> Message:
    """Returns a prompt with the instructions of its skill in place of the `/NAME` that was typed."""
    text = message.metadata.get(EXPANDED)
    return replace(message, parts=[*message.files, Text(text)]) if isinstance(text, str) else message


def _attached(message: Message) -> list[Message]:
    found = []
    for key in ATTACHED_KEYS:
        if isinstance(attached := message.metadata.get(key), dict):
            text = "\n\n".join([attached["text"], *attached.get("sections", {}).values()])
            found.append(Message.user(text, key))
    return found


def _newest_until_summary(thread: Thread, *, windowed: bool) -> Iterator[Message]:
    summary: Message | None = None
    for entry in thread.entries():
        if entry.kind == SUMMARY:
            # A partial summary was made from a window, so it lacks what came before that window.
            if summary is None and (windowed or not entry.metadata.get("partial")):
                summary = entry
        elif summary and entry.id == summary.metadata.get("through"):
            yield summary
            return
        else:
            yield entry


def is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls and message.finish not in ("error", "aborted")

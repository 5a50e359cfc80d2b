"""What the keys of the live view do to a thread. Each returns a line that says what happened."""

import asyncio
import os
from contextlib import suppress

from agentcli.app.threads import Threads
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.launch import module_command
from agentcli.core.messages import Json
from agentcli.core.questions import Answer, Question
from agentcli.ui.question import answered, parse_reply

_ACTIVE = ("working", "waiting", "queued", "unattended")


def question_of(line: Json) -> Question | None:
    return Question.from_description(line["question"]) if line["question"] else None


def keys_for(line: Json) -> dict[str, str]:
    """Names the keys that fit a thread as it is now."""
    keys, changes = {"s": "send"}, line["changes"]
    if question := question_of(line):
        keys = {"y": "yes", "n": "no", "s": "no, because…" if question.kind == "approval" else "answer"}
        if question.wants_message:
            keys = {"s": "answer"} | (
                {f"1-{min(len(question.options), 9)}": "choose"} if question.options else {}
            )
    if (changes and changes["files"]) or any(" threads diff " in each for each in line["next"]):
        keys["d"] = "diff"
    if _has_work(line) and not _is_active(line):
        keys["l"] = "land"
    if _is_active(line) or not _has_work(line):
        keys["x"] = "stop" if _is_active(line) else "dismiss"
    return keys | {"⏎": "chat"}


async def answer(threads: Threads, question: Question, given: Answer) -> str:
    await threads.answer(question.question_id, given)
    return answered(question, given)


async def send(threads: Threads, line: Json, text: str) -> str:
    """Text answers the thread's question if it has one. At an approval, it refuses and is the reason."""
    if not (question := question_of(line)):
        await threads.send(line["threadId"], text)
        return "Sent."
    given = (
        Answer(approved=False, reason=text) if question.kind == "approval" else parse_reply(question, text)
    )
    if not given:
        raise UsageError("that is no answer to its question")
    return await answer(threads, question, given)


async def land(threads: Threads, line: Json) -> str:
    outcome = await threads.land(line["threadId"])
    if not outcome.is_done:
        raise AgentError(outcome.detail)
    return outcome.detail


async def stop(threads: Threads, line: Json) -> str:
    """Stops a run, and at a second press its jobs. A thread that has ended leaves the list, unless it has work."""
    if _is_active(line):
        if left := await threads.stop(line["threadId"], jobs=line["state"] == "interrupted"):
            return f"Stopped. x again also stops its {len(left)} job{'s' * (len(left) > 1)}."
        return "Stopped."
    if _has_work(line):
        raise UsageError("its work is not taken; land it, or drop it with `agentcli threads delete`")
    threads.mark_seen(line["threadId"])
    return "Dismissed; `status --all` still lists it."


async def chat(line: Json) -> None:
    """Hands the terminal to a chat in the thread's own directory. An error stays until it has been read."""
    directory = line["directory"] if line["directory"] and os.path.isdir(line["directory"]) else None
    command = [*module_command("agentcli"), "chat", f"--thread={line['threadId']}"]
    if await (await asyncio.create_subprocess_exec(*command, cwd=directory)).wait() in (1, 2):
        with suppress(EOFError):
            await asyncio.to_thread(input, "Press Enter to go back to the list.")


def _is_active(line: Json) -> bool:
    has_jobs = any(job["status"] in ("pending", "running") for job in line["jobs"])
    return line["state"] in _ACTIVE or bool(line["question"]) or has_jobs


def _has_work(line: Json) -> bool:
    return bool(line["changes"] and not line["changes"]["taken"])

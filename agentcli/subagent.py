"""The process in which a sub-agent runs until idle, on a thread of its own. Stored jobs name this module.

It has nobody to ask, so at a question it ends as suspended. Resuming starts it again on the same thread.
"""

import asyncio
import json
import os
import signal
from pathlib import Path

from agentcli.app.runtime import Runtime
from agentcli.app.session import Session
from agentcli.config.resolve import Options, for_sub_agent
from agentcli.core.chunks import Chunk
from agentcli.core.errors import explain
from agentcli.core.events import RunEnded
from agentcli.core.launch import CALLER_SECRETS, Channel, Outcome, field_values
from agentcli.core.messages import Message, Usage, to_json
from agentcli.core.questions import Answer, Ask, Question
from agentcli.loop.run_context import Frontend
from agentcli.tools.explore import explorer

# Its heartbeat would keep the caller's idle timer from ever expiring, and the caller asks its questions anew.
_NOT_PASSED_ON = ("background-task-progress", "question", "question-answered")


def _open_session(channel: Channel, ask: Ask) -> Session:
    request, call, delegation = channel.request, channel.context, channel.delegation
    runtime, name = Runtime.load(request["config"], Path(delegation["home"])), request["agent"]
    if "explorer" in request:
        runtime.config = runtime.config.with_agent(name, explorer(request["explorer"]))
        # A search is a part of its caller's turn.
        delegation["budget"] = {**delegation.get("budget", {}), "maxTurns": None, "countsTurns": False}
    thread = runtime.threads.open(
        f"{name}-{call['taskId']}", delegation["resourceId"], parent=call["threadId"]
    )
    callers_model = request["inherited"] | json.loads(os.environ.get(CALLER_SECRETS, "{}"))
    settings = for_sub_agent(
        runtime.config.agent(name, runtime.config_path), delegation, callers_model, call["requestContext"]
    )
    frontend = Frontend(
        "sub-agent", ask, answers_jobs=True, asks_per_call=True, delegation=delegation, task_id=call["taskId"]
    )
    return runtime.session(name, Options(settings), thread, frontend)


def _log_text(chunk: Chunk) -> str:
    payload = chunk.payload
    match chunk.type:
        case "text-delta":
            return str(payload["text"])
        case "text-end":
            return "\n"
        case "tool-call":
            return f"> {payload['toolName']} {to_json(payload['args'])}\n"
        case "tool-error" | "error" | "background-task-failed":
            return f"! {payload['error']['message']}\n"
    return ""


async def _work(channel: Channel) -> Outcome:
    asked, given, earlier_usage = (
        channel.context.get("question"),
        channel.context.get("answer"),
        channel.context.get("usage"),
    )
    answers = {asked["id"]: Answer(**given)} if asked and given else {}
    put_off: list[Question] = []

    async def ask(question: Question) -> Answer | None:
        if question.id not in answers:
            put_off.append(question)
        return answers.pop(question.id, None)

    session = _open_session(channel, ask)
    run, batches = (
        session.run_once("resume", [])
        if answers
        else session.run_once("prompt", [Message.user(channel.request["prompt"])])
    )
    # Aborting, unlike dying, still reports what it spent.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, session.abort)
    async for batch in batches:
        channel.send(*(chunk.dump() for chunk in batch if chunk.type not in _NOT_PASSED_ON))
        channel.log("".join(map(_log_text, batch)))
    end = RunEnded.load(batch[-1].payload)
    usage = (end.usage + (Usage.load(earlier_usage) if earlier_usage else Usage())).dump()
    if end.reason == "needs-input" and put_off:
        return Outcome("suspended", question=field_values(put_off[0]), usage=usage)
    if end.reason != "aborted":  # after an abort its jobs are being stopped with it
        await session.jobs.abandon()
    answer = run.turns[-1].answers[-1].text if run.turns and run.turns[-1].answers else ""
    if end.reason == "done":
        return Outcome("completed", answer, usage=usage)
    return Outcome("failed", error=f"{end.message}\n{answer}".strip(), usage=usage)


if __name__ == "__main__":
    runner = Channel()
    try:
        runner.finish(asyncio.run(_work(runner)))
    except Exception as error:
        runner.finish(Outcome("failed", error=str(explain(error))))

"""How a run that met no error ends, which decides the exit code."""

from collections.abc import Iterable
from shlex import quote

from agentcli.core.errors import Reason
from agentcli.core.messages import Json, ToolCall, to_json
from agentcli.core.questions import Question
from agentcli.loop.run_context import RunContext
from agentcli.loop.turn import Turn

Ending = tuple[Reason, str | None]  # the reason, and what to tell the user


def verdict(
    context: RunContext, turns: list[Turn], open_calls: list[ToolCall], *, sub_agent_failed: bool
) -> Ending:
    """Judges a run. What needs a person comes first, then limits, the schema, and failed jobs."""
    watcher = context.jobs.watcher
    asked = context.progress.state.open_questions if open_calls else []
    if asked and context.thread:
        return "needs-input", "\n".join(waiting_for_answer(context.thread.id, each) for each in asked)
    if open_calls:
        calls = ", ".join(
            f"{call.name} {to_json(call.args)[:200]} (toolCallId {call.id})" for call in open_calls
        )
        where = f"--thread {quote(context.thread.id)} " if context.thread else ""
        return (
            "needs-input",
            f"waiting for the result of {calls}; pass it as a tool message with {where}--messages FILE",
        )
    needs = [
        f"job {job.id} ({job.tool_name}) is suspended; `agentcli jobs show {job.id}` says why, "
        f"and `agentcli jobs resume {job.id}` goes on"
        for job in watcher.jobs
        if job.status == "suspended"
    ]
    needs += [
        f"{name} was refused because nobody could approve it; pass {context.permissions.how_to_allow(name)}"
        for name in sorted(context.permissions.denied_unattended)
    ]
    if needs:
        return "needs-input", "\n".join(needs)
    if limit := next((turn.incomplete for turn in turns if turn.incomplete), None):
        return "incomplete", limit
    if sub_agent_failed and (limit := context.budget.turn_limit()):
        return "incomplete", f"a sub-agent {limit}"
    if context.agent.schema and turns and not any(turn.objects for turn in turns):
        return "invalid-output", "no answer fitted the schema; another process took the jobs' results"
    tasks = (job.as_task() for job in watcher.jobs_of_run.values())
    return verdict_on_jobs(tasks, fail_on_job_error=context.settings.fail_on_job_error)


def waiting_for_answer(thread_id: str, question: Question) -> str:
    """Says all that a thread asks, and how to answer it."""
    return f"{question.in_full}\n{how_to_answer(thread_id, question)}"


def how_to_answer(thread_id: str, question: Question) -> str:
    if question.wants_message:
        return f"Answer with `agentcli send --thread {quote(thread_id)} TEXT`."
    return f"Answer with `agentcli approve {question.question_id}` or `agentcli deny {question.question_id}`."


def verdict_on_jobs(tasks: Iterable[Json], *, fail_on_job_error: bool) -> Ending:
    """The last rule of `verdict`: a failed job fails the run only if the caller asked for that."""
    failed = [f"job {task['id']} ({task['toolName']}) failed" for task in tasks if task["status"] == "failed"]
    return ("error", "\n".join(failed)) if failed and fail_on_job_error else ("done", None)

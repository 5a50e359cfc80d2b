"""`--check`: a command that must pass after the agent's last turn. It runs as a job, and a failure is its result.

If the agent has changed the check itself, a pass counts only once a person has approved it.
"""

import os
import time
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

from agentcli.config.rules import EVERYTHING
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import UsageError
from agentcli.core.events import Checked
from agentcli.core.messages import Json, ToolCall, encode, new_id
from agentcli.core.questions import Question
from agentcli.jobs.job import Job
from agentcli.loop.dispatch import Dispatcher
from agentcli.loop.disposition import Disposition
from agentcli.loop.own_commands import TIMEOUT, exit_code, own_tool, run_in_foreground
from agentcli.loop.run_context import RunContext
from agentcli.threads.checks import CheckMemory
from agentcli.threads.thread import Thread
from agentcli.tools.tool import Tool

if TYPE_CHECKING:
    from agentcli.loop.check_audit import Audit, Finding

_IF_IN_THE_WAY = (
    "The check always runs there. If that is why it failed, tell the user; do not weaken the check."
)
_LANDING = "land"  # stands for the command of a try that failed before the check could run
_OF_JOB = ("command", "attempt", "after")


def check_tool(context: RunContext) -> Tool:
    return own_tool(context, "check", _IF_IN_THE_WAY, background=True)


class Check:
    def __init__(self, context: RunContext, dispatcher: Dispatcher) -> None:
        self.last: Checked | None = None
        self.failure: str | None = None  # set when no try is left
        self._context = context
        self._dispatcher = dispatcher
        self._reviewed: set[str] = set()
        self._passed_after: str | None = None  # the id of the thread's last message at that time
        self._unasked: Question | None = None
        self._found = ""  # as in `CheckMemory`
        self._began_at = time.time()

    @property
    def is_expected(self) -> bool:
        """Whether the run is likely to need its check. That of a project must not stop a plain question."""
        context, settings = self._context, self._context.settings
        is_at_work = settings.auto or EVERYTHING in settings.allow or context.frontend.is_detached
        return bool(settings.check and (not self._is_of_project or is_at_work or context.workspace.source))

    @property
    def has_passed(self) -> bool:
        """Whether it has passed since the last turn."""
        return self._passed_after == self.last_message()

    @property
    def question(self) -> Question | None:
        """The question about a pass that this run or an earlier one has yet to act on."""
        stored = (each.question for each in self._context.progress.state.questions)
        return self._unasked or next((each for each in stored if each.is_about_check), None)

    async def require_programs(self) -> None:
        """Raises `UsageError` if the check needs a program that a shell in its place does not find."""
        context, memory = self._context, CheckMemory.load(self._thread)
        command, workspace = context.settings.check or "", context.agent.check_workspace
        place = command, str(workspace.directory), bool(workspace.sandbox), os.environ.get("PATH")
        key = sha256(encode(repr(place))).hexdigest()
        if key == memory.found:
            return
        if key != self._found:
            from agentcli.loop.check_programs import search_for_programs

            if search := search_for_programs(command):
                job = await run_in_foreground(context, own_tool(context, "check"), search.line)
                if problem := search.problems.get(exit_code(job) or 0):
                    setup = ", build it with --setup" if workspace.source else ""
                    raise UsageError(
                        f"the check `{command}` cannot run: {problem}\n"
                        f"Install it or activate its environment{setup}, or correct the check."
                    )
        self._found = memory.found = key
        memory.save(self._thread)

    async def start_if_due(self, *, has_taken_turns: bool) -> bool:
        """Starts the check unless it has passed since the last turn. Returns whether it did."""
        command = self._context.settings.check
        if not (command and (has_taken_turns or self._reviewed)) or self.has_passed:
            return False
        if self._is_of_project and not self._reviewed:
            from agentcli.loop.check_audit import may_have_changed_files

            if not await in_thread(partial(may_have_changed_files, self._context, self._began_at)):
                return False
        await self.start()
        return True

    async def start(self) -> None:
        if not self._reviewed:
            await self.require_programs()
        if view := self._context.agent.check_workspace.commands_view:
            await view.prepare_check(self._context.warn)
        self._passed_after = None
        await self._dispatcher.start_in_background(
            self._make_job(self._next_try(self._context.settings.check))
        )

    async def fail(self, problem: str) -> None:
        """Counts what keeps the work from landing as a try that has failed."""
        await self._store_failure(self._next_try(_LANDING) | {"isLanding": True}, problem)

    def _next_try(self, command: str | None) -> Json:
        return {
            "command": command,
            "attempt": self._context.progress.failed_checks + 1,
            "after": self.last_message(),
        }

    async def review(self, *, has_new_prompt: bool = False) -> bool:
        """Reports the checks that have ended, if any. Only a failure with a try left stays in the inbox."""
        jobs = self._context.jobs
        ended = [
            job for job in jobs.watcher.jobs if job.is_check and job.ended and job.id not in self._reviewed
        ]
        for job in ended:
            self._reviewed.add(job.id)
            # A turn since its start may have changed the files, and then its outcome says nothing about them.
            is_current = not has_new_prompt and job.args["after"] == self.last_message()
            if not (is_current and await self._judge(job)):
                jobs.forget(job)
                jobs.inbox.discard([job.id])
        return bool(ended)

    async def ask(self) -> Question | None:
        """Gets the question about a pass answered, if there is one. Returns it if nobody can answer now."""
        asker = self._context.asker
        while question := self.question:
            self._unasked, args = None, {key: question.args[key] for key in _OF_JOB}
            if args["after"] == self.last_message():
                self._context.progress.failed_checks = args["attempt"] - 1
                # Not through `Permissions`, because no rule may answer it.
                if (answer := await asker.ask(question)) is None:
                    return self.question  # as it was stored, with its id
                if answer.approved:
                    memory = CheckMemory.load(self._thread)
                    memory.approved += question.args["keys"]
                    memory.save(self._thread)
                    self._accept(args, await self._audit(args))
                else:
                    await self._refuse(args, question, answer.reason)
            await asker.drop(question)
        return None

    async def _judge(self, job: Job) -> bool:
        """Returns whether the model is to try again."""
        audit, attempt = await self._audit(job.args), job.args["attempt"]
        if job.status == "completed":
            self._accept(job.args, audit)
            return False
        self._report(Checked(job.args["command"], False, exit_code(job), attempt, audit.edited_tests))
        self._context.progress.failed_checks = attempt
        if job.status == "cancelled":
            self.failure = "the check was cancelled before it passed"
        elif attempt >= self._context.settings.max_checks:
            tries = "1 try" if attempt == 1 else f"{attempt} tries"
            see = f"agentcli jobs {'logs' if job.started_at else 'show'} {job.id}"
            what = "the work still cannot land" if job.args.get("isLanding") else "the check still fails"
            self.failure = f"{what} after {tries} (--max-checks); see: {see}"
        return self.failure is None

    def _accept(self, args: Json, audit: "Audit") -> None:
        """Lets a pass count, or else makes a question of it."""
        approved = CheckMemory.load(self._thread).approved
        if findings := [each for each in audit.findings if each.key not in approved]:
            self.last, self._unasked = None, _question(args, findings)
        else:
            self._passed_after = args["after"]
            self._report(Checked(args["command"], True, 0, args["attempt"], audit.edited_tests))

    async def _refuse(self, args: Json, question: Question, reason: str) -> None:
        found, why = "; ".join(question.args["findings"]), f"\nThe user says: {reason}" if reason else ""
        await self._store_failure(
            args, f"The user does not accept this pass, because {found}. Take that back.{why}"
        )

    async def _store_failure(self, args: Json, error: str) -> None:
        """Stores a try that has failed, so that it reaches the model as any other does."""
        jobs, job = self._context.jobs, self._make_job(args)
        job.fail(error)
        jobs.inbox.expect_result(job.id)
        jobs.store.save(job)
        await jobs.watcher.sync_with_inbox()

    async def _audit(self, args: Json) -> "Audit":
        from agentcli.loop.check_audit import audit

        return await in_thread(partial(audit, self._context, args["command"]))

    def _make_job(self, args: Json) -> Job:
        call = ToolCall(f"check_{new_id()}", "check", args)
        job = self._dispatcher.make_job(check_tool(self._context), call, Disposition("deferred", TIMEOUT, 0))
        job.is_check = True
        return job

    def _report(self, checked: Checked) -> None:
        self.last = checked
        self._context.emit(checked)

    @property
    def _is_of_project(self) -> bool:
        """Whether it comes from the project's table. One that a caller gave is among the origin's settings."""
        agent = self._context.agent
        return bool(agent.config.project.check) and "check" not in agent.origin.settings

    @property
    def _thread(self) -> Thread:
        assert self._context.thread
        return self._context.thread

    def last_message(self) -> str:
        thread = self._context.thread
        return next((message.id for message in thread.newest_first()), "") if thread else ""


def _question(args: Json, findings: "list[Finding]") -> Question:
    texts = [each.text for each in findings]
    head = f"`{' '.join(args['command'].split())}` passed, but {'; '.join(texts)}. Does that count?"
    return Question(
        kind="approval",
        id=f"check_{new_id()}",
        tool_name="check",
        args=args | {"findings": texts, "keys": [each.key for each in findings]},
        preview="\n".join([head, *(each.diff for each in findings if each.diff)]),
        syntax="diff",
    )

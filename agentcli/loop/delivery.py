"""Putting each inbox entry into its thread exactly once. Everything here runs under the thread's lock.

1. `claim_results` and `claim_messages` claim entries, and make messages that name them.
2. The run appends those messages to the thread, and the model answers them.
3. `settle` syncs the thread and removes the entries.

A crash between any two of these leaves a claim. `recover` then reads the thread to learn how far that run got.
"""

import asyncio
from collections.abc import Callable

from agentcli.core.errors import StorageError
from agentcli.core.events import Notice
from agentcli.core.messages import JOB_RESULTS, File, Message, ToolCall, Usage, as_text
from agentcli.jobs.events import JobChanged, JobOutput
from agentcli.jobs.job import Job
from agentcli.loop import wording
from agentcli.loop.check import check_tool
from agentcli.loop.run_context import RunContext
from agentcli.threads.inbox import Entry
from agentcli.threads.notes import PendingNotes
from agentcli.threads.sent import INBOX_KEY, SentMessage, SentMessages


class Delivery:
    def __init__(self, context: RunContext) -> None:
        self.usage = Usage()  # of the sub-agents whose answers were delivered
        # The keys of entries that are in the thread, with no answer after them.
        self.unanswered: set[str] = set()
        self.sub_agent_failed = False
        self._context = context
        self._jobs = context.jobs
        self._inbox = context.jobs.inbox
        self._sent = SentMessages(context.thread) if context.thread else None

    async def recover(self) -> None:
        """Sorts out the claims of runs that did not finish, and learns what else is pending."""
        if not (self._context.thread and self._sent):
            return
        self._sent.drop_copies()
        claimed = set(self._inbox.claimed())
        self.unanswered = set()
        answered = False
        for message in self._context.thread.newest_first() if claimed else ():
            answered |= message.role == "assistant" and message.finish in ("stop", "length", "content-filter")
            stored = claimed & _delivered_keys(message)
            claimed -= stored
            if answered:
                self._inbox.discard(stored)
            else:
                self.unanswered |= stored
            if not claimed:
                break
        for key in claimed:
            if (sent := SentMessage.of(key)) and self._sent.was_stored(sent.id):
                self._inbox.discard([key])  # it was undone
            else:
                self._inbox.unclaim(key)  # it never reached the thread
        await self._jobs.watcher.sync_with_inbox()
        self._jobs.discard_entries_without_job()

    def waiting_messages(self) -> list[SentMessage]:
        return self._sent.waiting() if self._sent else []

    def deliver_notes(self, store: Callable[[Message], object]) -> None:
        if self._context.thread:
            PendingNotes(self._context.thread).deliver(store)

    def claim_messages(self, *, opens_turn: bool) -> list[Message]:
        """Claims and returns sent messages, which the caller must store at once. A queued one opens its own turn."""
        messages = []
        for index, sent in enumerate(self.waiting_messages()):
            if sent.is_queued and (index or not opens_turn):
                continue
            assert self._sent
            try:
                message = self._sent.load(sent)
            except StorageError:
                warning = f"a sent message is damaged, and was moved to {self._sent.set_aside(sent)}"
                self._context.emit(Notice("warning", warning))
                continue
            if message:
                self._inbox.claim(sent.key)
                self.unanswered.add(sent.key)
                message.metadata[INBOX_KEY] = sent.key
                messages.append(message)
        return messages

    async def claim_results(self) -> Message | None:
        """Claims what is ready of the jobs, and returns it as one message, which the caller must store at once."""
        jobs = {job.id: job for job in self._jobs.watcher.jobs}
        reports = {entry: await self._report(entry, jobs[entry.job_id]) for entry in self._jobs.ready()}
        if not reports:
            return None
        text = wording.job_results(list(reports.values()))
        for job in (report.job for report in reports.values() if report.job.is_check):
            settings, command = (
                self._context.settings,
                None if job.args.get("isLanding") else job.args["command"],
            )
            advice = wording.check_failed(
                command, job.args["attempt"], settings.max_checks, lands=settings.land
            )
            text += f"\n\n{advice}"
        message = Message.user(text, JOB_RESULTS)
        for entry in reports:
            if entry.kind == "result":
                message.parts += [File(**each) for each in jobs[entry.job_id].files]
            self._claim(entry, jobs[entry.job_id], message)
        return message

    async def deliver_as_result(self, job: Job, message: Message, *, has_inbox_entry: bool) -> None:
        """Accounts for a job whose call waited for it, so that `message`, the call's result, delivers it."""
        await self._run_after_hook(job)
        if has_inbox_entry:
            self._claim(Entry.of(job.id), job, message)
        else:
            self._count_usage(job)

    def deliver_as_reply(self, key: str, result: Message) -> None:
        """Claims a sent message that answered the agent's question, so that `result` delivers it."""
        if (sent := SentMessage.of(key)) and key in self._inbox.pending():
            self._inbox.claim(key)
            self.unanswered.add(key)
            result.id, result.metadata[INBOX_KEY] = sent.id, key

    async def settle(self, turn: list[Message]) -> None:
        """Removes the entries that are followed by a message from the model in a turn that has ended."""
        last = max((index for index, message in enumerate(turn) if message.role == "assistant"), default=None)
        unseen = (
            self.unanswered
            if last is None
            else {key for each in turn[last:] for key in _delivered_keys(each)}
        )
        if (thread := self._context.thread) and (answered := self.unanswered - unseen):
            # Otherwise a power cut could keep the removal and lose the message.
            await asyncio.to_thread(thread.sync)
            self._inbox.discard(answered)
            self.unanswered -= answered

    async def _report(self, entry: Entry, job: Job) -> wording.Report:
        """Returns what the model is told of one entry, after the hook and the output processors have seen it."""
        processors = self._context.processors
        if entry.kind == "match":
            text = self._inbox.read(entry.key)
            if processors:
                text = await processors.job_text(
                    JobOutput(job, {"type": "output", "text": text}, in_background=True)
                )
            first_line = text.partition("\n")[0]
            self._context.emit(Notice("info", f"{job.tool_name} printed: {first_line[:200]}"))
            return wording.Report(job, wording.MATCHED, text)
        await self._run_after_hook(job)
        if job.status != "completed" and job.status != "failed":
            return wording.Report(job, job.status, wording.CANCELLED)
        if processors:
            return wording.Report(job, job.status, await processors.job_text(JobChanged(job.status, job)))
        return wording.Report(job, job.status, self._explained(job) if job.error else as_text(job.result))

    def _explained(self, job: Job) -> str:
        """Returns a job's error, with its tool's hint on the likely cause."""
        assert job.error
        tool = check_tool(self._context) if job.is_check else self._context.agent.tools.get(job.tool_name)
        return tool.explain_failure(job.args, job.error) if tool else job.error

    async def _run_after_hook(self, job: Job) -> None:
        if job.is_check:  # it is no call of the model's
            return
        error = None if job.status == "completed" else job.error or wording.CANCELLED
        if warning := await self._context.hooks.after(
            ToolCall(job.call_id, job.tool_name, job.args), job.result, error
        ):
            self._context.emit(Notice("warning", warning))

    def _claim(self, entry: Entry, job: Job, message: Message) -> None:
        self._inbox.claim(entry.key)
        self.unanswered.add(entry.key)
        status = job.status if entry.kind == "result" else "matched"
        message.metadata.setdefault("jobs", []).append({"key": entry.key, "status": status} | job.identity())
        if entry.kind == "result":
            self._jobs.forget(job)
            self._count_usage(job)

    def _count_usage(self, job: Job) -> None:
        self.sub_agent_failed |= job.is_agent and job.status == "failed"
        if job.usage:
            self.usage += (usage := Usage.load(job.usage))
            if job.runner:  # it is remote; a local sub-agent has written to the ledger itself
                self._context.budget.charge(usage, None)


def _delivered_keys(message: Message) -> set[str]:
    if key := message.metadata.get(INBOX_KEY):
        return {key}
    if message.kind != JOB_RESULTS and message.role != "tool":
        return set()
    return {entry["key"] for entry in message.metadata.get("jobs", ())}

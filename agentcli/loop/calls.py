"""Answering a step's tool calls: each is checked, authorized and run, and its result is stored."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from hashlib import sha256

from agentcli.context.conversation import Conversation
from agentcli.core.clipping import clip, clip_result
from agentcli.core.concurrency import Signal
from agentcli.core.errors import StorageError, ToolError
from agentcli.core.events import CallAnswered, Event, Notice
from agentcli.core.messages import File, Message, ToolCall, ToolResult, encode, open_calls
from agentcli.core.questions import Answer, Preview, Question
from agentcli.jobs.job import Job
from agentcli.loop import disposition, wording
from agentcli.loop.call_order import READERS, Answering, CallOrder
from agentcli.loop.delivery import Delivery
from agentcli.loop.dispatch import Dispatcher
from agentcli.loop.disposition import Disposition
from agentcli.loop.run_context import RunContext
from agentcli.loop.step_edits import StepEdits
from agentcli.loop.toolset import Toolset
from agentcli.tools.ask_user import question_of, reply_text
from agentcli.tools.schema import arguments
from agentcli.tools.tool import Tool

_FILES_PER_CALL = 8  # open in this process or in the supervisor while a call runs, with room to spare
_READS_AT_ONCE = 4  # each takes a thread, and may hold a large file in memory
_EXPLORERS_AT_ONCE = 8  # each is a process
_MESSAGE_POLL = 0.2


class ToolCalls:
    def __init__(self, context: RunContext, conversation: Conversation, delivery: Delivery) -> None:
        self.dispatcher = Dispatcher(context)
        self.tools = Toolset(context)
        self._context = context
        self._conversation = conversation
        self._delivery = delivery
        self._edits = StepEdits(context, conversation, self._as_question)
        self._room = asyncio.Semaphore(max(1, os.sysconf("SC_OPEN_MAX") // _FILES_PER_CALL))
        self._room_to_read = asyncio.Semaphore(_READS_AT_ONCE)
        self._room_to_explore = asyncio.Semaphore(_EXPLORERS_AT_ONCE)
        self._in_process: set[str] = set()  # the running calls that no other process could take over
        self._answered = Signal()
        self._order = CallOrder()  # of the step in progress
        self._has_reported_queue = False
        self._step_id = ""  # of the message whose calls are being answered

    async def answer(self, calls: list[ToolCall], is_message_waiting: Callable[[], bool]) -> list[Message]:
        """Runs the calls, and stores each result as it comes. A call that stays open has none."""
        self._note_step()
        self._order = order = CallOrder()
        tasks = []
        backgrounding = asyncio.create_task(self._background_slow_calls(is_message_waiting))
        try:
            async with asyncio.TaskGroup() as group:
                for call in calls:
                    tool = self.tools.by_name.get(call.name)
                    tasks.append(group.create_task(self._answer(call, order.before(tool))))
                    order.add(tool, tasks[-1])
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            backgrounding.cancel()
            self._in_process.clear()  # a call that was cancelled has no result to wait for
            self._answered.notify()
        return [message for task in tasks if (message := task.result())]

    async def prepare_pause(self) -> None:
        """Waits until every call that is running can go on without this process."""
        await self._answered.until(lambda: not self._in_process)
        self.dispatcher.is_pausing = True

    async def recover(self) -> None:
        """Finds the results of foreground calls that ended after their run was cut off, or just before."""
        self._note_step()
        await self.dispatcher.recover(map(self._foreground_id, open_calls(self._conversation.messages)))

    async def close_interrupted(self, prompt: list[Message], *, keep: Sequence[ToolCall]) -> list[Message]:
        """Answers the calls that an earlier turn left open, so that the next request is valid.

        Returns the prompt, less its last message if that was the answer to a question of the agent's.
        """
        state = self._context.progress.state
        asked = {each.question.id: each for each in state.questions if each.question.wants_message}
        for call in open_calls(self._conversation.messages):
            if call in keep:
                continue
            job, tool, stored = self.job_of(call), self.tools.by_name.get(call.name), asked.get(call.id)
            if job and tool and job.ended and job.id == self._foreground_id(call):
                await self._store(
                    call, await self._result_of(job, tool, call, Disposition("foreground", None, 0))
                )
            elif job:
                self._conversation.add(_result(call, self._acknowledgement(job)))
            elif stored and stored.answer:
                self._conversation.add(self._reply(call, stored.question, stored.answer))
            elif stored and prompt and all(each.role == "user" for each in prompt):
                *prompt, typed = prompt
                self._context.asker.announce_answer(stored.question, approved=True)
                reply = _result(call, reply_text(stored.question, Answer(data=typed.text)))
                self._conversation.add(replace(reply, id=typed.id, parts=[*reply.parts, *typed.files]))
            else:
                text = wording.NOT_STARTED if call.id in state.unstarted else wording.INTERRUPTED_CALL
                self._conversation.add(_result(call, text, failed=True))
        return prompt

    def job_of(self, call: ToolCall) -> Job | None:
        return next((job for job in self._context.jobs.watcher.jobs if job.call_id == call.id), None)

    def _note_step(self) -> None:
        steps = (each.id for each in reversed(self._conversation.messages) if each.role == "assistant")
        self._step_id = next(steps, "")

    def _foreground_id(self, call: ToolCall) -> str:
        """Names a foreground call's folder after the call, so that a later run finds it with nothing else stored."""
        return sha256(encode(f"{self._context.jobs.thread_id} {self._step_id} {call.id}")).hexdigest()[:12]

    async def _background_slow_calls(self, is_message_waiting: Callable[[], bool]) -> None:
        """Turns slow calls into jobs while a message waits for the next step."""
        while self._context.settings.until_idle:
            await asyncio.sleep(_MESSAGE_POLL)
            if is_message_waiting():
                self.dispatcher.send_to_background(only_slow=True)

    async def _answer(self, call: ToolCall, earlier: Sequence[Answering]) -> Message | None:
        try:
            return await self._run_and_store(call, earlier)
        except (asyncio.CancelledError, StorageError):
            self.dispatcher.keep(call.id)
            raise
        finally:
            self.dispatcher.discard(call.id)

    async def _run_and_store(self, call: ToolCall, earlier: Sequence[Answering]) -> Message | None:
        context = self._context
        try:
            for each in earlier:
                if not (before := await asyncio.shield(each)):
                    return None  # that call stays open, and this one must not run ahead of it
                if job_id := self._order.unfinished.get(before.results[0].id):
                    self._order.unfinished[call.id] = job_id
                    raise ToolError(wording.behind_job(job_id))
            message = await self._execute(call)
        except ToolError as error:
            message = _result(call, clip(str(error)), failed=True)
        except asyncio.CancelledError:
            is_kept = self.dispatcher.is_pausing or context.frontend.keeps_questions
            if call.id in context.progress.unstarted and not is_kept:
                self._conversation.add(_result(call, wording.refusal(""), failed=True))
            raise
        if message:
            context.emit(await self._store(call, message))
        self._in_process.discard(call.id)
        self._answered.notify()
        if message:
            await context.progress.release(call.id)
        return message

    async def _store(self, call: ToolCall, message: Message) -> Event:
        """Stores a call's result as the output processors leave it, and returns its event."""
        context = self._context
        if approval := context.asker.approval_records.pop(call.id, None):
            message.metadata["approval"] = approval
        answered = CallAnswered(call, message.results[0], message.metadata.get("details"))
        event = await context.processors.call_result(answered) if context.processors else answered
        self._conversation.add(message)
        self.dispatcher.discard(call.id)
        return event

    async def _execute(self, call: ToolCall) -> Message | None:
        """Returns the call's result, or None to leave the call open."""
        context, tool = self._context, self.tools.find(call.name)
        self.dispatcher.prepare(tool)
        how_asked = call.args.get(disposition.ARGUMENT)
        call = _checked(tool, call)
        how = disposition.choose(tool, how_asked, eligible=context.may_be_job(tool))
        if call.id not in context.progress.unstarted and (job := self.job_of(call)):
            return await self._result_of(await self.dispatcher.adopt(job, tool, how), tool, call, how)
        if tool.is_agent and context.depth >= context.agent.config.jobs.max_depth:
            raise ToolError(f"sub-agents nest {context.depth} deep at most; do this task yourself")
        if tool.asks_user and tool not in self.tools.offered:
            raise ToolError("nobody can be asked here; decide for yourself, and say what you assumed")
        if tool.due and not context.may_be_job(tool):
            raise ToolError("a timer needs a thread to wake, and this conversation has no memory")
        answer = await self._authorize(tool, call)
        if answer and not answer.approved:
            if isinstance(answer.data, dict) and "output" in answer.data:  # a hook's, in place of the call
                return _result(call, clip_result(answer.data["output"]))
            raise ToolError(wording.refusal(answer.reason))
        if answer is None:
            return None
        if tool.asks_user:
            answer = await context.asker.ask(question := question_of(call))
            return self._reply(call, question, answer) if answer else None
        if tool.is_client_tool:
            await context.progress.release(call.id)
            return None
        is_foreground = how.mode in ("foreground", "auto")
        room = self._room_to_read if tool.name in READERS and tool.read_path(call.args) else self._room
        room = self._room_to_explore if tool.name in READERS and tool.is_agent else room
        view = context.workspace.commands_view if tool.launch or tool.changes_files else None
        async with (
            room if is_foreground else nullcontext(),
            context.checkpoints.call(tool, call.args) as report,
            view.call(context.warn) if view else nullcontext(),
        ):
            await context.progress.release(call.id)
            if tool.execute and not (tool.launch and how.mode != "foreground") and how.mode != "deferred":
                self._in_process.add(call.id)
            report(job := await self.dispatcher.run(tool, call, how, self._foreground_id(call)))
        return await self._result_of(job, tool, call, how)

    async def _authorize(self, tool: Tool, call: ToolCall) -> Answer | None:
        """Asks again if, by the time of the answer, the call would no longer do what was shown."""
        shown: list[Preview] = []
        if tool.plan_edit and (refusal := self._edits.refusal(call.id)):
            return refusal

        def preview() -> Preview:
            shown.append(plain := tool.preview(call.args))
            warning = (
                f"This cannot be taken back, as the file has no checkpoint: {unsaved}\n" if unsaved else ""
            )
            return Preview(warning + plain.text, plain.syntax)

        while True:
            question = _question(tool, call)
            unsaved = await self._context.checkpoints.why_unsaved(
                tool, call.args, is_next=not question.needs_approval
            )
            question = replace(question, needs_approval=True, is_contained=False) if unsaved else question
            answer = self._context.asker.stored_refusal(call.id) or await self._context.permissions.authorize(
                question, preview, self._edits.ask if tool.plan_edit else None
            )
            if not (answer and answer.approved and shown):
                return answer
            if shown.pop() == await asyncio.to_thread(tool.preview, call.args):
                return answer

    def _as_question(self, call: ToolCall) -> tuple[Tool, Question]:
        tool = self.tools.find(call.name)
        return tool, _question(tool, _checked(tool, call))

    async def _result_of(self, job: Job, tool: Tool, call: ToolCall, how: Disposition) -> Message:
        in_background = job.id in self._context.jobs.watcher.jobs_of_run
        note = f"\n{wording.timeout_cut(how.timeout)}" if how.is_timeout_cut and how.timeout else ""
        if not job.ended and how.mode != "deferred" and tool.changes_files:
            self._order.unfinished[call.id] = job.id
        if not job.ended or (in_background and how.mode == "deferred"):
            return _result(call, self._acknowledgement(job) + note)
        failed = job.status != "completed"
        value = tool.explain_failure(call.args, job.error or wording.CANCELLED) if failed else job.result
        message = _result(call, value + note if isinstance(value, str) else value, failed=failed)
        message.parts += [File(**each) for each in job.files]
        message.metadata |= {"details": job.details} if job.details else {}
        await self._delivery.deliver_as_result(job, message, has_inbox_entry=in_background)
        return message

    def _reply(self, call: ToolCall, question: Question, answer: Answer) -> Message:
        """Makes the result of `ask_user`. If the answer was sent as a message, this result delivers that."""
        message, stored = (
            _result(call, reply_text(question, answer)),
            self._context.progress.state.find(question),
        )
        if stored and stored.message_key:
            self._delivery.deliver_as_reply(stored.message_key, message)
        return message

    def _acknowledgement(self, job: Job) -> str:
        if job.due_at:
            return wording.timer_set(job.tool_name, job.id, job.due_at)
        if not job.is_queued:
            return wording.acknowledgement(job.tool_name, job.id)
        jobs = self._context.jobs.watcher.jobs
        behind = wording.running_jobs(
            [each for each in jobs if each.status == "running" and each.pools.keys() & job.pools.keys()]
        )
        if not self._has_reported_queue:
            self._has_reported_queue = True
            self._context.emit(Notice("info", f"every slot is taken, so jobs are queued behind {behind}"))
        return wording.queued(job.tool_name, job.id, behind)


def _checked(tool: Tool, call: ToolCall) -> ToolCall:
    """Returns the call with only the tool's own arguments, and their defaults. Raises `ToolError` for bad ones."""
    own = {key: value for key, value in call.args.items() if key != disposition.ARGUMENT}
    return replace(call, args=arguments(replace(call, args=own), tool.parameters))


def _question(tool: Tool, call: ToolCall) -> Question:
    path = tool.changed_path(call.args) or tool.read_path(call.args)
    return Question(
        kind="approval",
        id=call.id,
        tool_name=tool.name,
        args=call.args,
        path=str(path) if path else None,
        needs_approval=tool.needs_approval(call.args),
        is_contained=tool.is_contained(call.args),
        is_secret=tool.is_secret(call.args),
    )


def _result(call: ToolCall, value: object, *, failed: bool = False) -> Message:
    return Message("tool", [ToolResult(call.id, call.name, value, failed)])

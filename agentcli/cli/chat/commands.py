"""The slash commands."""

import time
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Protocol

from agentcli.app.session import Session
from agentcli.cli.chat import changes, context, modes, output, skills
from agentcli.cli.chat.command import Command
from agentcli.cli.chat.current import CurrentSession
from agentcli.cli.chat.planning import Planning
from agentcli.core.errors import UsageError, unknown
from agentcli.core.messages import Message, new_id
from agentcli.jobs.job import Job
from agentcli.threads.store import ThreadStore
from agentcli.threads.working_memory import describe
from agentcli.ui.activity import Call
from agentcli.ui.chat.blocks import listing, output_block, text_block
from agentcli.ui.chat.view import ChatView
from agentcli.ui.durations import ago, duration
from agentcli.ui.sanitize import one_line

_BUILT_IN_SKILLS = ("/review", "/init")
_LISTED = 15
_LOG_LINES = 40
_KEYS = [
    ("@path", "Attach a file. An image can also be dragged in."),
    ("!command", "Run it; the output goes with your next message."),
    ("!!command", "Give it the terminal; the agent sees nothing."),
    ("Enter", "During an answer, the agent gets it at its next step."),
    ("Shift-Enter", "Add a line; so do Alt-Enter and Ctrl-J."),
    ("Esc, Ctrl-C", "Stop the answer. Jobs go on."),
    ("Up, Ctrl-R", "Edit a queued message, or find an old one."),
    ("Ctrl-X Ctrl-E", "Write in your editor."),
]


class ChatActions(Protocol):
    def leave(self) -> None: ...

    def detach(self) -> None: ...

    def queue(self, text: str) -> None: ...


class Commands:
    def __init__(
        self, current: CurrentSession, view: ChatView, chat: ChatActions, planning: Planning
    ) -> None:
        self._current = current
        self._view = view
        self._chat = chat
        self._planning = planning
        self._own = {
            "/help": Command(self._help, "Show this."),
            "/new": Command(self._new, "Start a new thread.", waits=True),
            "/resume": Command(self._resume, "List threads, or go to one.", "THREAD", self._threads, True),
            "/agent": Command(self._agent, "List agents, or change to one.", "NAME", self._agents, True),
            "/model": Command(self._model, "Show the model, or change it.", "NAME", self._models, True),
            "/tools": Command(self._tools, "List the agent's tools."),
            "/jobs": Command(self._jobs, "List this thread's jobs."),
            "/logs": Command(self._logs, "Show the end of a job's log.", "JOB", self._job_choices),
            "/cancel": Command(self._cancel, "Stop a job.", "JOB", self._job_choices),
            "/answer": Command(self._answer, "Answer a suspended job.", "JOB", self._job_choices),
            "/bg": Command(self._background, "Let the running tool go on as a job."),
            "/retry": Command(self._retry, "Answer the last message again.", waits=True),
            "/undo": Command(self._undo, "Take the last message back.", waits=True),
            "/rewind": Command(self._rewind, "Go back to an earlier message.", waits=True),
            "/compact": Command(self._compact, "Summarise the older messages.", waits=True),
            "/memory": Command(self._memory, "Show the working memory."),
            "/usage": Command(self._usage, "Show tokens and cost."),
            "/queue": Command(
                self._queue, "Send this after the answer in progress.", "TEXT", is_echoed=False
            ),
            "/detach": Command(self._detach, "Leave, and let the work go on."),
            "/exit": Command(self._exit, "Leave, as Ctrl-D does. Jobs go on."),
        }

    @property
    def table(self) -> dict[str, Command]:
        """Every command. A skill cannot take the name of one of ours."""
        ours = (
            self._own
            | self._planning.commands
            | context.commands(self._current, self._view)
            | modes.commands(self._current, self._view)
            | changes.commands(self._current, self._view)
            | output.commands(self._current, self._view)
        )
        return ours | skills.commands(self._current, self._view) | ours

    def find(self, name: str, argument: str) -> Command:
        command = self.table.get({"/quit": "/exit", "/clear": "/new", "/?": "/help"}.get(name, name))
        if command is None:
            raise UsageError(unknown("command", name, self.table))
        if argument and not command.argument:
            raise UsageError(f"{name} takes no argument; to send this as a message, put a space before it")
        return command

    @property
    def _session(self) -> Session:
        return self._current.session

    def show_outstanding_jobs(self, resume_command: str) -> bool:
        """Lists the outstanding jobs, and how to get their results. Returns False if there are none."""
        if jobs := self._session.jobs.outstanding():
            self._view.add(listing([_job_row(job, leaving=True) for job in jobs[:_LISTED]]))
            which = "result of this job" if len(jobs) == 1 else f"results of these {len(jobs)} jobs"
            self._view.add(output_block(f"To get the {which}:", resume_command))
        return bool(jobs)

    async def _help(self, _: str) -> None:
        rows = [
            (f"{name} {command.argument}", command.help)
            for name, command in self.table.items()
            if command.act or name in _BUILT_IN_SKILLS
        ]
        self._view.add(listing([*rows, ("", ""), *_KEYS]))

    async def _new(self, _: str) -> None:
        if thread := self._session.thread:
            self.show_outstanding_jobs(f"/resume {thread.id}")
            thread = ThreadStore(thread.root).open(new_id(), thread.resource)
        await self._current.move_to(thread, agent=None, greeting="This is a new thread.")

    async def _resume(self, name: str) -> None:
        current, recent = self._session.require_thread(), self._threads()
        if not name:
            self._list(recent, current.id, "There are no threads yet.")
            return
        store = ThreadStore(current.root)
        matches = [thread_id for thread_id, _ in recent if thread_id.startswith(name)]
        is_prefix = len(matches) == 1 and not store.path(name).exists()
        thread = store.find(matches[0] if is_prefix else name, current.resource)
        if thread.id != current.id:
            self.show_outstanding_jobs(f"/resume {current.id}")
        is_known = thread.last_agent in self._session.agent.config.agents
        agent = thread.last_agent if is_known and not self._current.flags["agent"] else None
        await self._current.move_to(thread, agent=agent, greeting=f"This is thread {thread.id}.")

    async def _agent(self, name: str) -> None:
        if name:
            await self._current.use_agent(name)
            self._view.show_info(f"Talking with {name}, on {self._session.agent.model.name}.")
        else:
            self._list(self._agents(), self._session.agent.name)

    async def _model(self, name: str) -> None:
        if name:
            await self._current.use_model(name)
        self._view.show_info(f"The model is {self._session.agent.model.name}.")

    async def _tools(self, _: str) -> None:
        agent, rows = self._session.agent, []
        served = [tool for server in agent.servers for tool in await server.tools()]
        for tool in [*agent.tools.values(), *served]:
            default_decision = {"ask": "asks first", "deny": "denied"}.get(
                self._session.context.permissions.default_decision(tool)
            )
            note = ", ".join(filter(None, ["background" * bool(tool.policy.background), default_decision]))
            summary = one_line(tool.description.split(". ")[0], 100)
            rows.append((tool.name, f"{summary} ({note})" if note else summary))
        self._list(rows, None, "This agent has no tools.")

    async def _jobs(self, _: str) -> None:
        self._list([_job_row(job) for job in await self._session.jobs.list()], None, "There are no jobs.")

    async def _logs(self, prefix: str) -> None:
        job = await self._pick_job(prefix, self._session.jobs.known()[-1:], "to show")
        log = self._session.jobs.control.log_tail(job, _LOG_LINES)
        ending = ":" if log.strip() else "; its log is empty."
        self._view.add(output_block(f"{job.tool_name} (job {job.id}) is {job.status}{ending}", log))

    async def _cancel(self, prefix: str) -> None:
        unfinished = [job for job in self._session.jobs.known() if not job.ended]
        job = await self._pick_job(prefix, unfinished, "to cancel")
        if job.ended:
            raise UsageError(f"job {job.id} has already ended: it is {job.status}")
        await self._session.jobs.cancel(job.id)

    async def _answer(self, prefix: str) -> None:
        suspended = [job for job in self._session.jobs.known() if job.status == "suspended"]
        job = await self._pick_job(prefix, suspended[:1], "that waits for an answer")
        if job.status != "suspended":
            raise UsageError(f"job {job.id} is {job.status}, not suspended")
        self._session.jobs.ask_again(job)

    async def _background(self, _: str) -> None:
        self._session.require_thread()
        if not self._session.send_to_background():
            raise UsageError('no running tool can become a job; one needs background = "optional" for that')

    async def _retry(self, _: str) -> None:
        if taken := await self._session.retry():
            self._warn_of_jobs(taken)
            self._view.echo(taken[0])

    async def _undo(self, _: str) -> None:
        if not (taken := await self._session.undo()):
            raise UsageError("there is no message to undo")
        await self._after_taking_back(taken)

    async def _rewind(self, _: str) -> None:
        if not (prompts := list(islice(self._session.prompts(), _LISTED))):
            raise UsageError("there is no message to go back to")
        chosen = await self._view.choose(
            "Go back to before which message? The latest is first.", [each.text for each in prompts]
        )
        if isinstance(chosen, int):
            await self._after_taking_back(await self._session.rewind(prompts[chosen].id))
        else:
            self._view.show_info("Nothing was taken back.")

    async def _after_taking_back(self, taken: list[Message]) -> None:
        self._warn_of_jobs(taken)
        self._view.show_info(f"Took back “{one_line(taken[0].text, 50)}” and what followed.")
        await changes.offer_to_restore(self._current, self._view, taken)
        self._view.prompt.set_draft(taken[0].text)

    async def _compact(self, _: str) -> None:
        await self._session.compact()

    async def _memory(self, _: str) -> None:
        notes = describe(self._session.require_thread(), self._session.agent.settings.memory)
        self._view.add(text_block(notes))

    async def _usage(self, _: str) -> None:
        self._view.add(listing(self._current.spending.table(), figures=True))

    async def _exit(self, _: str) -> None:
        self._chat.leave()

    async def _detach(self, _: str) -> None:
        self._session.require_thread()
        self._chat.detach()

    async def _queue(self, text: str) -> None:
        if not text.strip():
            raise UsageError("/queue needs a message, as in /queue then update the changelog")
        self._chat.queue(text)

    def _warn_of_jobs(self, taken_back: list[Message]) -> None:
        calls = {call.id for message in taken_back for call in message.calls}
        for job in self._session.jobs.outstanding():
            if job.call_id in calls and not job.ended:
                self._view.show_error(f"Its {job.tool_name} job goes on; /cancel {job.id} stops it.")

    async def _pick_job(self, prefix: str, candidates: Sequence[Job], purpose: str) -> Job:
        """Returns the job that was named, or else the only one that could be meant."""
        self._session.require_thread()
        if prefix:
            return await self._session.jobs.find(prefix)
        if len(candidates) > 1:
            raise UsageError(f"name the job {purpose}: {', '.join(job.id for job in candidates)}")
        if not candidates:
            raise UsageError(f"there is no job {purpose}")
        return candidates[0]

    def _list(self, rows: Iterable[tuple[str, ...]], current: str | None, if_none: str = "") -> None:
        marked = [(f"{name} *" if name == current else name, *rest) for name, *rest in rows]
        if marked:
            self._view.add(listing(marked))
        else:
            self._view.show_info(if_none)

    def _job_choices(self) -> list[tuple[str, str]]:
        rows = map(_job_row, reversed(self._session.jobs.known()))
        return [(job_id, f"{state}: {call}") for job_id, state, call in rows]

    def _threads(self) -> list[tuple[str, str]]:
        thread = self._session.thread
        recent = ThreadStore(thread.root).recent(thread.resource, _LISTED) if thread else ()
        return [(each.id, f"{ago(each.updated_at)}: {each.title}") for each in recent]

    def _agents(self) -> list[tuple[str, str]]:
        agents = self._session.agent.config.all_agents
        return [(name, agent.description or agent.model or "") for name, agent in agents.items()]

    def _models(self) -> list[tuple[str, str]]:
        agents = self._session.agent.config.all_agents.values()
        names = [name for agent in agents for name in (agent.model, *agent.fallback_models) if name]
        return [(name, "") for name in dict.fromkeys(names)]


def _job_row(job: Job, *, leaving: bool = False) -> tuple[str, str, str]:
    call = Call.of(job.describe())
    state: str = job.status
    if job.started_at:
        state += f" {duration((job.completed_at or time.time()) - job.started_at)}"
    if leaving and job.active and not (job.launch or job.runner):
        state = "ends with this chat"
    return job.id, state, one_line(f"{call.name} {call.arguments}", 60)

"""The session that a chat has open, and what the chat says about its chunks."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from agentcli.app import projects
from agentcli.app.kept import for_another_thread
from agentcli.cli.chat.following import OthersView
from agentcli.cli.chat.spending import Spending
from agentcli.cli.flags import Flags
from agentcli.config.resolve import Options
from agentcli.config.settings import Settings
from agentcli.core.chunks import Chunk
from agentcli.core.messages import Json, Message, Usage
from agentcli.core.questions import Answer, Question
from agentcli.loop.run import RunProgress
from agentcli.loop.run_context import Frontend
from agentcli.threads.replay import is_prompt
from agentcli.threads.thread import Thread
from agentcli.ui.chat.view import ChatView

_REPLAYED_PROMPTS = 3
_REPLAYED_MESSAGES = 40


class CurrentSession:
    def __init__(self, flags: Flags, thread: Thread | None, view: ChatView) -> None:
        self.flags = flags
        self._view = view
        directory = self._directory_for(thread, flags.runtime.loader().workspace.directory)
        frontend = Frontend("chat", self._ask, answers_jobs=True, joins_deltas=True)
        self.session = flags.session(thread, frontend, directory)
        self.others: OthersView | None = None
        self.spending = Spending()
        self.context_tokens = 0  # of the latest request with its answer, as the provider counted them
        self.listener: Callable[[Chunk], None] = lambda _: None  # of the runs of whichever session is open
        self._given = self.session.options
        self._shown_errors: set[str] = set()  # in this run

    async def open(self) -> None:
        """Shows where the conversation was, and starts the session, which delivers what finished meanwhile."""
        self._view.jobs.clear()
        messages: list[Message] = []
        if thread := self.session.thread:
            self.others = OthersView(self.session, self._view, self.spending, self._measure_context)
            if self.flags["thread"] == thread.id and (warning := projects.mistaken_prefix(thread)):
                self._view.show_error(warning)
            self.others.show_history(messages := self._last_exchanges())
        self.context_tokens = 0
        self._measure_context(messages)
        pending = self.session.jobs.inbox.pending()
        for job in self.session.jobs.outstanding():
            if job.id in pending:
                self._view.jobs.track(job.describe())
        self.session.publisher.listeners += [self._show, self.listener]
        await self.session.__aenter__()

    async def move_to(self, thread: Thread | None, *, agent: str | None, greeting: str) -> None:
        """Goes on in another thread. If its session cannot be made, the old one stays."""
        old = self.session
        # --title and --metadata were meant for the first thread only.
        if thread and old.thread and thread.id != old.thread.id:
            self._given = _untitled(self._given)
            old.options = _untitled(old.options)
        directory = self._directory_for(thread, Path(old.agent.origin.directory))
        options, is_resumed = old.options, bool(thread and thread.path.exists())
        if thread and old.thread and is_resumed and thread.id != old.thread.id:
            options = replace(options, settings=for_another_thread(options.settings, self.flags.settings))
        new = self.flags.runtime.session(
            agent or old.agent.name,
            options,
            thread,
            old.frontend,
            directory,
            is_agent_chosen=bool(self.flags["agent"]),
        )
        new.granted = old.granted
        if options is not old.options:
            self._given = new.options
        if self.others:
            self.others.close()
        await old.aclose()
        self.session = new
        self._view.show_info(greeting)
        await self.open()

    async def use_agent(self, name: str) -> None:
        await self.session.configure(agent=name, options=self._given)

    async def use_model(self, name: str) -> None:
        await self.session.configure(options=Options(self._given.settings.model_copy(update={"model": name})))

    async def change_settings(self, changes: Json) -> None:
        """Changes settings from the next turn on, as if they had been given as flags."""
        changed, options = Settings.parse(changes, ""), self.session.options
        await self.session.configure(options=replace(options, settings=options.settings.overlaid(changed)))
        self._given = replace(self._given, settings=self._given.settings.overlaid(changed))

    async def accept_plan(self, *, auto: bool) -> None:
        await self.session.accept_plan(auto=auto)
        now = self.session.options.settings
        kept = {key: getattr(now, key) for key in now.model_fields_set & {"plan", "auto", "no_auto"}}
        self._given = replace(self._given, settings=self._given.settings.overlaid(Settings.parse(kept, "")))

    def resume_command(self) -> str:
        session, settings = self.session, self.session.options.settings
        given = {
            "--thread": session.require_thread().id,
            "--config": self.flags["config"] and session.loader.config_path,
            "--base-url": settings.storable_base_url,
            "-m": settings.model,
        }
        words = [str(word) for flag, value in given.items() if value for word in (flag, value)]
        return shlex.join(["agentcli", "chat", *words])

    def _directory_for(self, thread: Thread | None, here: Path) -> Path:
        """Returns where to work on a thread, and says so if that is not `here`."""
        if not (other := projects.other_directory(thread, here)):
            return here
        if not other.is_dir():
            self._view.show_error(f"This thread worked in {other}, which is gone. It goes on in {here}.")
            return here
        self._view.show_info(f"Moved to {other}, where this thread works.")
        return other

    async def _ask(self, question: Question) -> Answer | None:
        answer = await self._view.ask(question)
        if answer is None and question.task_id:
            self._view.show_info(f"Job {question.task_id} stays suspended; /answer asks again.")
        return answer

    def _last_exchanges(self) -> list[Message]:
        messages: list[Message] = []
        for message in self.session.thread.newest_first() if self.session.thread else ():
            messages.append(message)
            if sum(map(is_prompt, messages)) == _REPLAYED_PROMPTS or len(messages) == _REPLAYED_MESSAGES:
                break
        return messages[::-1]

    def _show(self, chunk: Chunk) -> None:
        if self.others and chunk.type in ("start", "message-received"):
            self.others.show_new()  # they came first
        self._view.show(chunk)
        run = self.session.current_run
        if chunk.type == "error":
            self._show_error(chunk.payload, run)
        elif chunk.type == "step-finish":
            self.context_tokens = chunk.payload["output"]["usage"]["totalTokens"] or self.context_tokens
        elif chunk.type == "abort":
            self._view.show_info("Interrupted.")
        elif run and chunk.type == "run-start":
            self.spending.current, self._shown_errors = run.turns, set()
        elif run and chunk.type == "finish":
            for turn in run.turns:  # a run names its limits only at its end, which may be hours away
                self._show_error_once(turn.incomplete)
        elif run and chunk.type == "run-end":
            self._show_end(chunk.payload, run)

    def _show_error(self, payload: Json, run: RunProgress | None) -> None:
        self._shown_errors.add(message := payload["error"]["message"])
        self._view.show_error(message)
        if run and payload.get("promptWithdrawn"):
            self._view.prompt.set_draft(run.prompt[-1].text if run.prompt else "")
        elif run and run.prompt and len(run.turns) == 1:
            self._view.show_info("Your message is kept: /retry tries again, and /undo takes it back.")
        elif run and run.turns and self.session.has_unanswered_results():
            self._view.show_info("The results are kept: /retry tries again.")

    def _show_end(self, end: Json, run: RunProgress) -> None:
        self.spending.close_run(Usage.load(end["usage"]))
        if run.is_paused:
            return
        if end["reason"] not in ("aborted", "needs-input") or end["pendingToolCalls"]:
            self._show_error_once(end["message"])
        if run.prompt and not run.turns:  # the message never reached the thread
            self._view.prompt.set_draft(run.prompt[-1].text)
        if run.gave_up and self.session.jobs.inbox.pending():
            self._view.show_info("Jobs go on, and their results come with your next message.")
        self._view.refresh()

    def _measure_context(self, messages: list[Message]) -> None:
        counts = (each.usage.total_tokens for each in reversed(messages) if each.usage)
        self.context_tokens = next(counts, self.context_tokens)

    def _show_error_once(self, message: str | None) -> None:
        if message and message not in self._shown_errors:
            self._shown_errors.add(message)
            self._view.show_error(message)


def _untitled(options: Options) -> Options:
    return replace(options, settings=options.settings.model_copy(update={"title": None, "metadata": None}))

"""`Threads`: looking after threads from outside their runs, as `status`, `send`, `approve`, `deny` and `stop` do."""

import os
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentcli.app import answers, sending
from agentcli.app.old_journals import import_journals
from agentcli.app.pending import pending_threads
from agentcli.app.recovery import recover
from agentcli.app.sending import Receipt
from agentcli.app.wake import suspended_holder
from agentcli.config.paths import data_directory
from agentcli.config.resolve import PythonOptions
from agentcli.config.settings import Settings
from agentcli.core.chunks import Chunk
from agentcli.core.errors import UsageError
from agentcli.core.files import project_of
from agentcli.core.messages import Json
from agentcli.core.questions import ID_PREFIX, Answer, Question
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread

if TYPE_CHECKING:
    from agentcli.app.changes import Changes
    from agentcli.app.conversation import Update
    from agentcli.app.landing import Outcome
    from agentcli.app.pruning import Pruning
    from agentcli.app.pull_requests import PullRequest
    from agentcli.app.starting import Started


class Threads:
    """Each method takes a thread's id, or a unique prefix of it."""

    def __init__(self, on_warning: Callable[[str], None] = warnings.warn) -> None:
        self._store = ThreadStore(data_directory())
        self._warn = on_warning
        recover(self._store.root, on_warning)

    async def status(
        self, *, all: bool = False, here: str | os.PathLike[str] | None = None, marks_shown: bool = True
    ) -> list[Json]:
        """Describes the threads that are active, need somebody or ended unseen. `here` keeps one project's.

        Their questions then count as shown. A caller that shows only some turns that off, and calls `mark_shown`.
        """
        from agentcli.app.status import list_statuses

        project = None if here is None else project_of(Path(here).resolve())
        lines = await list_statuses(self._store.root, self._warn, everything=all, project=project)
        await self.mark_shown(lines if marks_shown else [])
        return lines

    def watch(
        self, *, all: bool = False, here: str | os.PathLike[str] | None = None
    ) -> AsyncGenerator[list[Json], None]:
        """Yields the lines of `status`, at once and then whenever they change. It marks no question as shown."""
        from agentcli.app.watching import listings

        return listings(self._store.root, lambda: self.status(all=all, here=here, marks_shown=False))

    async def mark_shown(self, lines: Sequence[Json]) -> None:
        """Notes that somebody has seen the questions of these lines of `status` in full."""
        for line in lines:
            if line["question"] and (thread := self._store.at(self._store.path(line["threadId"]))):
                await answers.mark_shown(thread, [line["question"]["questionId"]])

    def events(self, thread: str, *, after: int | None = None, follow: bool = True) -> AsyncIterator[Chunk]:
        """Yields the chunks of the thread's runs that come after a chunk's `position`, or all that are kept.

        With `follow` it then waits for more, until the thread is deleted.
        """
        from agentcli.app.follow import follow_thread

        if after is not None and not (isinstance(after, int) and 0 <= after < 1 << 53):
            raise UsageError(f"after should be the position of a chunk, not {after!r}")
        import_journals(self._store.root, self._warn)
        return follow_thread(self._store.find(thread), after, waits=follow)

    def conversation(self, thread: str, *, last: int = 200) -> AsyncGenerator["Update", None]:
        """Yields the thread's `last` messages and its line of `status`, and then each change, for drawing."""
        from agentcli.app.conversation import follow_conversation

        return follow_conversation(self._store.find(thread), last)

    def exists(self, thread: str) -> bool:
        """Tells whether a thread has this whole id."""
        return self._store.path(thread).exists()

    def projects(self, *, config: str | os.PathLike[str] | None = None) -> list[Path]:
        """Lists the git projects that have threads, the latest first, and then those with a table in the config."""
        from agentcli.app.projects import known_projects

        return known_projects(self._store, Path(config) if config else None)

    def position(self, thread: str, *, steps_back: int = 0) -> int:
        """The position after the thread's newest chunk, from which `events` gives only new ones.

        With `steps_back`, it is before that many of the latest requests to the model.
        """
        from agentcli.app.follow import start_of_last_steps

        return start_of_last_steps(self._store.find(thread), steps_back)

    def report(self, thread: str) -> str:
        """What the agent last said in answer to the latest message, whole."""
        from agentcli.app.status import last_answer

        return last_answer(self._store.find(thread))

    def mark_seen(self, thread: str) -> None:
        """Takes a thread that has ended off `status`, unless it has work that was not taken."""
        from agentcli.app.run_notes import mark_all_seen

        mark_all_seen(self._store.find(thread))

    async def start(
        self,
        prompt: Any = None,
        *,
        each: str | os.PathLike[str] | None = None,
        agent: str | None = None,
        config: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> "Started":
        """Queues a task for a prompt, or for `each` new item of a file. The options are a run's, as plain data."""
        from agentcli.app.backlog import read_backlog
        from agentcli.app.runtime import Runtime
        from agentcli.app.starting import start_tasks
        from agentcli.compat.options import read_options
        from agentcli.core.message_formats import read_messages

        given = read_options(options)
        if given.callbacks or given.python != PythonOptions():
            raise UsageError("a task is stored until its turn, so it takes no Python objects; use the config")
        if (each is None) == (prompt is None):
            raise UsageError("give either a prompt, or a file of them as `each`")
        prompts = [read_messages(text) for text in (read_backlog(Path(each)) if each else [prompt])]
        return await start_tasks(
            Runtime.load(config),
            agent,
            given.settings,
            prompts,
            self._warn,
            cwd=given.cwd,
            only_new=bool(each),
        )

    async def send(
        self,
        thread: str,
        text: str,
        *,
        sender: str | None = None,
        key: str | None = None,
        queue: bool = False,
        wake: bool = True,
        allow: Sequence[str] = (),
        auto: bool = False,
        config: str | os.PathLike[str] | None = None,
    ) -> Receipt:
        """Stores a message, and wakes the thread. `allow`, `auto` and `config` are for a run that this starts."""
        found, waking = (
            self._store.find(thread),
            sending.Waking({"allow": list(allow), "auto": auto}, _absolute(config)),
        )
        message = sending.make_message(text, sender, key)
        receipt = await sending.send_message(found, message, waking if wake else None, queue=queue)
        if receipt.warning:
            self._warn(receipt.warning)
        return receipt

    async def answer(self, target: str, answer: Answer) -> Question:
        """Answers a question, by its id or its thread's, and returns it. The work goes on in a detached run.

        By thread it takes only a question that has been shown in full, and else raises `UnseenQuestion`.
        """
        found, question_id = await self._find_question(target)
        question = await sending.answer_and_go_on(found, question_id, answer)
        if suspension := suspended_holder(found):
            self._warn(f"the answer waits, because {suspension}")
        return question

    async def stop(self, thread: str, *, jobs: bool = False) -> list[str]:
        """Ends the thread's detached run, and perhaps its jobs. Returns the ids of the jobs that go on."""
        from agentcli.app.stopping import stop_detached

        return [job.id for job in await stop_detached(self._store.find(thread), self._warn, with_jobs=jobs)]

    def changes(self, thread: str) -> "Changes":
        """What the thread's agent has changed in files, with `diff`, `restore` and `apply`."""
        from agentcli.app.changes import Changes

        return Changes(self._store.find(thread), self._warn)

    async def land(self, thread: str) -> "Outcome":
        """Commits the thread's work on the branch that it started from, if its check passes there."""
        from agentcli.app.landing import land

        return await land(self._store.find(thread))

    async def to_land(self, *, here: str | os.PathLike[str] | None = None) -> list[str]:
        """Lists, oldest first, the threads whose work has not been taken. `here` keeps one project's."""
        from agentcli.app.landing import with_work_to_land

        project = None if here is None else project_of(Path(here).resolve())
        return [each.id for each in await with_work_to_land(self._store.root, project)]

    async def update(self, thread: str) -> "Outcome":
        """Moves the thread's work onto the present head of that branch."""
        from agentcli.app.landing import update

        return await update(self._store.find(thread))

    async def pr(self, thread: str) -> "PullRequest":
        """Pushes the thread's branch, and opens or updates its pull request if gh is installed."""
        from agentcli.app.pull_requests import open_pull_request

        return await open_pull_request(self._store.find(thread), self._warn)

    async def shell(self, thread: str, command: Sequence[str] = ()) -> int:
        """Runs a command, or else a shell, in the thread's sandbox on this process's streams. Returns its exit code."""
        from agentcli.app.visiting import run_inside

        return await run_inside(self._store.find(thread), command, self._warn)

    def forward(
        self, thread: str, port: int, local_port: int | None = None
    ) -> AbstractAsyncContextManager[int]:
        """Inside `async with`, a port of this machine's loopback leads to a server in the thread's sandbox.

        It gives that port, which is the same number by default, and any free one for 0.
        """
        from agentcli.app.visiting import forwarded

        return forwarded(self._store.find(thread), port, port if local_port is None else local_port)

    async def delete(self, thread: str, *, discard: bool = False) -> None:
        """Deletes a thread by its whole id. Without `discard`, unapplied work in its worktree raises `UsageError`."""
        from agentcli.app.erase import erase

        found = self._store.find(thread, is_whole=True)
        await erase([found], self._warn, [found.id] if discard else [])

    async def prune(self) -> "Pruning":
        """Frees the worktrees, sandboxes and checkpoints of work that was taken. Conversations stay."""
        from agentcli.app.pruning import prune

        return await prune(self._store.root)

    async def wake_all(self) -> list[str]:
        """Starts a detached run for each thread that has pending work and no run. Returns their ids."""
        threads = [each.thread for each in pending_threads(self._store.root, self._warn)]
        given = Settings.model_construct()
        return [each.id for each in await sending.wake_pending(threads, given, self._warn)]

    async def _find_question(self, target: str) -> tuple[Thread, str]:
        may_be_question = target.startswith(ID_PREFIX)
        if may_be_question and (asking := answers.thread_that_asks(self._store.root, target, self._warn)):
            return asking, target
        try:
            thread = self._store.find(target)
        except UsageError:
            if may_be_question:
                raise answers.no_such_question(target) from None
            raise
        return thread, (await answers.shown_question(thread)).question_id


def _absolute(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else os.path.abspath(path)

"""The queue of tasks. It has no daemon: whoever adds a task or gives up a place starts those that then fit."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from agentcli.app.wake import is_leased, start_run
from agentcli.config.settings import Settings
from agentcli.core.errors import AgentError, StorageError, UsageError, explain
from agentcli.core.files import try_lock
from agentcli.core.messages import Json
from agentcli.jobs import slots
from agentcli.threads import endings
from agentcli.threads.state import StateFile
from agentcli.threads.store import ThreadStore
from agentcli.threads.tasks import QueueFiles, Task
from agentcli.threads.thread import Thread


async def advance(root: Path) -> dict[str, str | None]:
    """Starts waiting tasks, oldest first, while places are free. Returns their ids, each with any failure."""
    queue, started = QueueFiles(root), dict[str, str | None]()
    if not queue.waiting():
        return started
    async with queue_locked(root):
        for task, thread in _in_order(root):
            if queue.pause_reason or queue.count_claims() >= task.max_tasks:
                break
            if not queue.has(thread) or is_leased(thread) or StateFile(thread).is_stopped:
                continue
            started[thread.id] = None
            try:
                given = Settings.parse(task.settings, str(Task.path(thread)))
                await start_run(thread, given, task.config, task.agent)
            except (AgentError, OSError) as error:
                started[thread.id] = problem = str(explain(error))
                if not queue.pause_reason:
                    queue.remove(thread)
                    endings.record(thread, "error", "", message=problem)
    return started


@asynccontextmanager
async def refilling_places(threads: list[Thread]) -> AsyncIterator[None]:
    """Starts the next tasks after a block that ends the runs of some threads, as a run that is ended may not."""
    roots = {each.root for each in threads if QueueFiles(each.root).has_claim(each)}
    yield
    for root in roots:
        with suppress(AgentError, OSError):  # `status` then shows the tasks as queued
            await advance(root)


def storable_settings(given: Settings) -> Json:
    """Returns settings as a task keeps them. Raises `UsageError` for those that may hold a secret."""
    if given.headers or given.context is not None or given.base_url != given.storable_base_url:
        raise UsageError(
            "a task is stored until its turn, and headers, context and a URL's password never are; "
            "put them in the config"
        )
    of_the_thread = {"thread", "title", "metadata", "resource"}
    return given.model_dump(exclude=of_the_thread, exclude_unset=True, by_alias=True)


def change_task(thread: Thread, given: Settings, config: str | None, agent: str | None) -> None:
    """Adds to what a queued task's run will get, such as another model after a quota was spent."""
    if (task := Task.load(thread)) and ((more := storable_settings(given)) or config or agent):
        allow = list(dict.fromkeys([*task.settings.get("allow", []), *given.allow]))
        task.settings |= more | {"allow": allow}
        task.config, task.agent = config or task.config, agent or task.agent
        task.save(thread)


@asynccontextmanager
async def queue_locked(root: Path) -> AsyncIterator[None]:
    with ExitStack() as held:
        held.callback(os.close, await _lock(root / "locks" / "queue"))
        yield


class TaskPlace:
    """A task's place among those that may work at once, as its detached run holds it."""

    def __init__(self, thread: Thread, task: Task) -> None:
        self._thread = thread
        self._task = task
        self._queue = QueueFiles(thread.root)
        self._claim: int | None = None
        self._held: ExitStack | None = None
        self._advancing: set[asyncio.Task[object]] = set()

    def claim(self) -> None:
        """Makes it known that a place is wanted, so that no queued task is started in our stead."""
        while self._claim is None:  # it fails only while somebody looks at the lock
            self._claim = try_lock(self._queue.claim_path(self._thread, is_working=False))

    @property
    def is_held(self) -> bool:
        return self._held is not None

    async def take(self, on_waiting: Callable[[], object]) -> None:
        """Waits for a place, unless it has one."""
        has_told = False
        while not self._held:
            self.claim()  # each time, as another call's question gives the claim up
            if held := slots.take(self._thread.root, {"tasks": self._task.max_tasks}):
                self._held = held
                held.callback(os.close, await _lock(self._queue.claim_path(self._thread, is_working=True)))
                return
            if not has_told:
                has_told = True
                on_waiting()
            await asyncio.sleep(slots.POLL)

    def note_turn(self) -> None:
        """From its first turn on, a task's own state says how to go on with it."""
        self._queue.remove(self._thread)

    def note_end(self, error: BaseException | None) -> None:
        """Pauses the queue after an error that every task would meet, and puts this one back."""
        if isinstance(error, AgentError) and error.is_about_account:
            self._queue.pause(str(error))
            self._queue.add(self._thread)
        else:
            self._queue.remove(self._thread)

    def give_up(self, *, starts_next: bool = True) -> None:
        if self._claim is None:
            return
        if self._held:
            self._held.close()
        for is_working in (True, False):
            self._queue.claim_path(self._thread, is_working=is_working).unlink(missing_ok=True)
        os.close(self._claim)
        self._claim = self._held = None
        if starts_next:
            self._advancing.add(task := asyncio.create_task(advance(self._thread.root)))
            task.add_done_callback(self._advancing.discard)

    async def aclose(self) -> None:
        """Waits until the next tasks have been started."""
        await asyncio.gather(*self._advancing, return_exceptions=True)


async def _lock(path: Path) -> int:
    while (descriptor := try_lock(path)) is None:
        await asyncio.sleep(0.02)
    return descriptor


def _in_order(root: Path) -> list[tuple[Task, Thread]]:
    store, found = ThreadStore(root), []
    for name in QueueFiles(root).waiting():
        with suppress(StorageError):  # `status` names the damage
            if (thread := store.at(root / "threads" / f"{name}.jsonl")) and (task := Task.load(thread)):
                found.append((task, thread))
    return sorted(found, key=lambda pair: pair[0].added_at)

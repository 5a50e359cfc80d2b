"""`start`: making tasks of prompts, and putting them in the queue."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from agentcli.app.backlog import slug
from agentcli.app.erase import erase
from agentcli.app.runtime import Runtime
from agentcli.app.session import Session
from agentcli.app.task_queue import advance, queue_locked, storable_settings
from agentcli.app.wake import is_leased
from agentcli.config.resolve import Options
from agentcli.config.settings import Settings
from agentcli.context.window import PLAN
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import UsageError
from agentcli.core.files import file_name, has_git, read_start, write_private
from agentcli.core.messages import Message, Text, encode, new_id
from agentcli.loop.run_context import Frontend, LoadedAgent
from agentcli.threads.endings import LastEnding
from agentcli.threads.replay import as_title, is_prompt
from agentcli.threads.sent import SentMessages
from agentcli.threads.tasks import QueueFiles, Task
from agentcli.threads.thread import Thread
from agentcli.workspace.commits import identity
from agentcli.workspace.git import Git
from agentcli.workspace.repositories import Status
from agentcli.workspace.saved_environment import fingerprints, storable

_OF_ONE_THREAD = {"thread", "here", "anywhere", "title", "metadata", "run_id"}
_APPROVED_PLAN = (
    "Those were my requests while we planned. Carry out the plan that I approved, and nothing else:"
)
_POLL = 0.05
_FIRST_TURN_WITHIN = 5


class Started(NamedTuple):
    thread_ids: list[str]  # of the new tasks, in order
    repeated: int  # items that had been started before
    at_once: int
    max_cost: float | None  # of all the new tasks together, in dollars; None if nothing limits it


async def start_tasks(
    runtime: Runtime,
    agent: str | None,
    given: Settings,
    prompts: Sequence[list[Message]],
    warn: Callable[[str], object],
    *,
    cwd: str | None = None,
    only_new: bool = False,
) -> Started:
    """Queues a task for each prompt. With `only_new`, a prompt that this project has a task for is passed over.

    Raises `UsageError`, and leaves nothing, for what would keep every task from running.
    """
    given = _as_task(given, len(prompts))
    stored = storable_settings(given)
    loaded = await _try_out(runtime, agent, given, cwd)
    project, root, settings = loaded.workspace.project, runtime.threads.root, loaded.settings
    lands = runtime.table(agent, given, cwd).land
    branch = await in_thread(partial(_branch_to_start_from, project, lands, settings.check, warn))
    origin = loaded.origin._replace(settings=loaded.origin.settings | {"worktree": True, "land": lands})
    at_once, keys = runtime.config.max_tasks or max(os.cpu_count() or 2, 2), sorted(loaded.workspace.secrets)
    queue, threads = QueueFiles(root), []
    async with queue_locked(root):
        for prompt in prompts:
            item = root / "items" / file_name(f"{project} {' '.join(prompt[-1].text.split())}")
            if (
                only_new
                and (earlier := read_start(item))
                and runtime.threads.path(os.fsdecode(earlier)).exists()
            ):
                continue
            threads.append(thread := await _new_thread(runtime, settings, given, prompt[-1].text))
            origin.save(root, thread.id)
            Task(
                branch=branch,
                settings=stored,
                environment=storable(keys),
                keys=keys,
                secrets=fingerprints(keys),
                max_tasks=at_once,
            ).save(thread)
            queue.add(thread)
            for message in prompt:
                SentMessages(thread).add(
                    replace(message, id=new_id()), approvals={"allow": given.allow, "auto": settings.auto}
                )
            if only_new:
                write_private(item, encode(thread.id))
        queue.resume()
    started = await advance(root)
    if (
        threads
        and threads[0].id in started
        and (problem := started[threads[0].id] or await _early_failure(threads[0]))
    ):
        await erase(threads, lambda _: None, [each.id for each in threads])
        raise UsageError(problem)
    cost = settings.max_cost and settings.max_cost * len(threads)
    return Started([each.id for each in threads], len(prompts) - len(threads), at_once, cost)


async def start_beside(
    runtime: Runtime, session: Session, prompt: Message, warn: Callable[[str], object]
) -> str:
    """Starts a task with a session's agent, model, rules and check, and returns its id."""
    current = session.options.settings
    kept = {key: getattr(current, key) for key in current.model_fields_set - _OF_ONE_THREAD}
    given, agent = Settings.model_construct(None, **kept | {"plan": False}), session.agent
    started = await start_tasks(runtime, agent.name, given, [[prompt]], warn, cwd=agent.origin.directory)
    return started.thread_ids[0]


def plan_as_prompt(session: Session) -> Message:
    """Makes a prompt that needs no history: what the user asked for while planning, and then the plan."""
    if not (plan := session.proposed_plan()):
        raise UsageError("there is no plan to start; ask for one in plan mode")

    def is_part_of_planning(message: Message) -> bool:
        return message.role != "assistant" or bool(message.calls or message.metadata.get(PLAN))

    asked = [each for each in takewhile(is_part_of_planning, session.newest_first()) if is_prompt(each)][::-1]
    text = "\n\n".join([*(each.text for each in asked), _APPROVED_PLAN, plan])
    return Message("user", [*(file for each in asked for file in each.files), Text(text)])


def _as_task(given: Settings, count: int) -> Settings:
    if given.plan and given.land:
        raise UsageError("--plan changes nothing, so it cannot go with --land")
    if count > 1 and (given.thread or given.title):
        raise UsageError("--thread and --title are for one task, so they cannot go with --each")
    return given.overlaid(Settings.model_construct(worktree=True, auto=not given.no_auto))


async def _try_out(runtime: Runtime, agent: str | None, given: Settings, cwd: str | None) -> LoadedAgent:
    """Loads the agent and proves its sandbox, without making a worktree."""
    in_place = given.model_copy(update={"worktree": False, "land": False, "setup": None})
    session = runtime.session(
        agent, Options(in_place), runtime.threads.open(new_id()), Frontend("detached"), cwd
    )
    await session.aclose()
    kept = {key: value for key, value in session.agent.origin.settings.items() if key != "setup"}
    origin = session.agent.origin._replace(settings=kept | ({"setup": given.setup} if given.setup else {}))
    return session.agent._replace(origin=origin)


def _branch_to_start_from(
    project: Path, lands: bool, check: str | None, warn: Callable[[str], object]
) -> str:
    git = Git(project)
    if not (has_git(project) and git.commit("HEAD")):
        raise UsageError(f"a task works in a git worktree, and {project} is no repository with a commit")
    branch = git.current_branch()
    if lands:
        if not (check and branch):
            raise UsageError("--land needs --check, and a branch to land on; check one out")
        identity(project)
    if changed := len(Status.of(git).changed):
        warn(
            f"tasks start from the last commit, without your uncommitted changes to {changed:,} of its files"
        )
    return branch


async def _new_thread(runtime: Runtime, settings: Settings, given: Settings, text: str) -> Thread:
    store, name = runtime.threads, given.thread or slug(text)
    if given.thread and store.path(name).exists():
        raise UsageError(
            f"thread {name!r} exists; give it more work with `agentcli send`, or choose another id"
        )
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    thread = store.open(next(each for each in names if not store.path(each).exists()), settings.resource)
    async with thread.locked():
        title = {"title": settings.title} if settings.title else {"title": as_title(text)}
        thread.add_details(title | ({"metadata": settings.metadata} if settings.metadata else {}))
    return thread


async def _early_failure(thread: Thread) -> str | None:
    """Waits briefly for a task's first turn. Returns why it cannot have one, such as a check with no program."""
    queue = QueueFiles(thread.root)
    deadline = time.monotonic() + _FIRST_TURN_WITHIN
    while queue.has(thread) and is_leased(thread) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL)
    while not thread.first_prompt() and not queue.has(thread) and is_leased(thread):
        await asyncio.sleep(_POLL)
    ending = LastEnding.load(thread)
    return ending.message if ending and ending.reason == "usage" and not thread.first_prompt() else None

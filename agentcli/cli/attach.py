"""`attach` and `stop`: coming back to a thread."""

import asyncio
import os
from functools import partial
from typing import Annotated

from agentcli.app.attach import AttachedRun, has_pending, has_replay, latest_pending, nothing_to_attach
from agentcli.app.pending import pending_threads
from agentcli.app.resume import resume_session
from agentcli.app.sending import wake_pending
from agentcli.app.session import Session
from agentcli.app.stopping import collect_after_stop, detached_pids, latest_detached, stop_detached
from agentcli.cli import complete
from agentcli.cli.flags import Flags, with_flags
from agentcli.cli.options import option
from agentcli.cli.presenter import Presenter
from agentcli.config.paths import data_directory
from agentcli.config.settings import Settings
from agentcli.core.errors import EXIT_CODES, UsageError
from agentcli.core.events import empty_run
from agentcli.core.messages import new_id
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread
from agentcli.ui.pipe import json_line
from agentcli.ui.report import attach_command, print_error, print_info
from agentcli.ui.sanitize import one_line

Every = Annotated[bool, option("--all", "With --detach: every thread with pending work and no run.")]


@with_flags(without="file no_stdin messages no_memory until_idle tool_choice title metadata worktree setup")
def attach(flags: Flags, every: Every = False) -> int:
    """Follow a detached run, or deliver a thread's job results.

    It waits for the jobs that still run.

    Without --thread, it takes the latest thread that has anything outstanding.
    """
    if every and not (flags["detach"] and not flags["thread"] and not flags["continue"]):
        raise UsageError("--all goes with --detach, and with neither --thread nor -c")
    if flags["detach"]:
        return _wake(flags, every=every)
    presenter, given, thread = Presenter(flags), flags.settings, _thread(flags)
    if thread:
        collect_after_stop(thread)
    if thread and not (flags["thread"] or flags["quiet"]):
        print_error(f"attaching to thread {thread.id}: {one_line(thread.details().title)}")
    if thread and has_replay(thread):
        ask = presenter.frontend("attach").ask
        attached = AttachedRun(thread, given, ask, partial(_resume, thread, presenter, flags))
        return presenter.present(attached.batches(), attached.abort, given.max_idle, lambda: attached.session)
    if thread and has_pending(thread):
        return presenter.run(_resume(thread, presenter, flags, given), "attach", [])
    end = nothing_to_attach(data_directory(), thread)
    if not flags["quiet"]:
        print_error("nothing is outstanding")
    return presenter.replay(empty_run(end, flags["run_id"] or new_id()))


def _thread(flags: Flags) -> Thread | None:
    flags.at_most_one("thread", "continue")
    if flags["thread"]:
        return ThreadStore(data_directory()).find(flags["thread"], flags["resource"])
    if flags["continue"] or flags["here"] or flags["anywhere"]:
        return flags.thread()
    return latest_pending(data_directory(), flags["resource"], lambda text: print_error(f"warning: {text}"))


def _resume(thread: Thread, presenter: Presenter, flags: Flags, given: Settings) -> Session:
    session = resume_session(
        thread, given, presenter.frontend("attach"), config=flags["config"], agent=flags["agent"]
    )
    if not (directory := session.loader.workspace.directory).is_dir():
        print_error(f"warning: {directory}: No such file or directory, so no tool can run")
    return session


def _wake(flags: Flags, *, every: bool) -> int:
    """Starts detached runs, and prints the ids of their threads. One that fails does not hold up the others."""
    from agentcli.cli.console import write

    flags.at_most_one("detach", "final")
    config, failures = flags["config"] and os.path.abspath(flags["config"]), list[str]()
    if every:
        threads = [each.thread for each in pending_threads(data_directory(), failures.append)]
    else:
        threads = list(filter(None, [_thread(flags)]))
    threads = [each for each in threads if flags["resource"] in (None, each.resource)]
    woken = asyncio.run(wake_pending(threads, flags.settings, failures.append, config, flags["agent"]))
    for thread in woken:
        write(json_line({"threadId": thread.id}) if flags["jsonl"] or flags["json"] else f"{thread.id}\n")
    for failure in failures:
        print_error(failure)
    if not (woken or failures or flags["quiet"]):
        print_error("nothing is waiting for a run")
    return EXIT_CODES["error"] if failures else 0


def stop(
    thread_id: Annotated[
        str | None, option("--thread ID", "Default: the thread of the latest detached run.", complete.threads)
    ] = None,
    with_jobs: Annotated[bool, option("--jobs", "Cancel the thread's jobs too.")] = False,
) -> None:
    """End a detached run.

    Its jobs go on, unless --jobs is given.
    """
    root = data_directory()
    thread = ThreadStore(root).find(thread_id) if thread_id else latest_detached(root)
    if thread is None:
        print_error("no detached run is going on")
        return
    was_live = detached_pids(root, thread.id)
    going_on = asyncio.run(stop_detached(thread, print_error, with_jobs=with_jobs))
    print_info(f"{'Stopped the' if was_live else 'There is no'} detached run on thread {thread.id}.")
    if going_on:
        print_info(f"Its jobs go on. Get their results with: {attach_command(thread.id)}")
    elif with_jobs:
        print_info("None of its jobs is running now.")

"""Leaving alone the work that an earlier version of agentcli is still doing."""

from agentcli.app.old_journals import refuse_older_run
from agentcli.jobs.store import JobStore
from agentcli.threads.thread import Thread


def refuse_older_work(thread: Thread) -> None:
    """Raises `UsageError`, which says how to go on, while a process from before an upgrade works on the thread."""
    refuse_older_run(thread)
    store = JobStore(thread.root)
    store.refuse_older_work(store.outstanding(thread.id))

"""Which of a worktree's work is not taken, and its size. `status`, `land`, `delete` and `prune` go by this."""

from contextlib import suppress

from agentcli.core.diffstat import diffstat
from agentcli.core.errors import AgentError
from agentcli.core.files import is_locked
from agentcli.jobs.store import JobStore
from agentcli.threads import work
from agentcli.threads.thread import Thread
from agentcli.threads.work import WorkSize
from agentcli.workspace.file_versions import split_paths
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.landing_record import LandingRecord
from agentcli.workspace.setup_record import SetupRecord
from agentcli.workspace.worktrees import Worktree


def untaken_paths(worktree: Worktree) -> set[str]:
    """Names the changes that were neither landed, applied nor pushed, and are the agent's. This runs git."""
    if not worktree.path.exists():
        return set()
    record, paths = LandingRecord.load(worktree.state_folder), set(worktree.unapplied())
    for commit in filter(None, [record.landed, record.pushed] if paths else []):
        with suppress(GitError):  # the user has dropped that commit, and so it has taken nothing
            differing = worktree.reader.output(
                "diff-tree", "-r", "-z", "--name-only", commit, worktree.tree()
            )
            paths.intersection_update([*split_paths(differing), *worktree.unshared()])
    return paths and paths - SetupRecord(worktree).leftovers()


def checkout_lacks_work(worktree: Worktree) -> bool:
    """Tells whether some of the agent's changes are not in the user's files. This runs git."""
    return worktree.path.exists() and bool(set(worktree.unapplied()) - SetupRecord(worktree).leftovers())


def describe_dropped_landing(worktree: Worktree) -> str | None:
    """Says so if all of the work had landed, and the user's branch has since lost it. This runs git."""
    record, git = LandingRecord.load(worktree.state_folder), Git(worktree.checkout)
    if record.landed_at <= record.pushed_at or not worktree.path.exists():
        return None
    if git.is_ancestor(record.landed, f"refs/heads/{record.branch}"):
        return None
    # After an amend or a rebase the commit is gone too, but the checkout has its changes.
    if not checkout_lacks_work(worktree) or untaken_paths(worktree):
        return None
    commits = f"{record.landed_on[:12]}..{record.landed[:12]}"
    return f"it landed, but {record.branch} no longer has that commit; `git cherry-pick {commits}` brings it back"


def stamp_of(thread: Thread, worktree: Worktree) -> str:
    """Changes whenever a run, a job or the taking of work may have changed the measure. It runs no git."""
    folder = worktree.state_folder
    files = (thread.path, folder / "state.json", LandingRecord.path(folder), worktree.path)
    times = [path.stat().st_mtime_ns if path.exists() else 0 for path in files]
    return " ".join(
        map(str, [*times, *(job.id for job in JobStore(thread.root).outstanding(thread.id) if job.active)])
    )


def measure(thread: Thread, worktree: Worktree) -> WorkSize:
    """Measures the work with git, and stores that for `status`. What git cannot read counts as untaken."""
    stamp = stamp_of(thread, worktree)
    try:
        size = _size(worktree, stamp)
    except (AgentError, OSError):
        size = WorkSize(0, 0, 0, False, "", stamp)
    with suppress(OSError):
        size.save(thread)
    update_mark(thread, worktree, size)
    return size


def update_mark(thread: Thread, worktree: Worktree, size: WorkSize) -> None:
    """Keeps the thread among those that `status` looks at, unless its work is taken."""
    if size.taken:
        work.mark_taken(thread)
    # A run may have begun meanwhile, and the mark have been its own.
    if not size.taken or is_locked(thread.path) or size.stamp != stamp_of(thread, worktree):
        work.mark_untaken(thread)


def landed_patch(worktree: Worktree) -> bytes:
    """Returns what the last landing added to the branch, for reading."""
    record = LandingRecord.load(worktree.state_folder)
    if not (record.landed and record.landed_on):
        return b""
    return worktree.reader.output("diff-tree", "-p", "-M", record.landed_on, record.landed)


def _size(worktree: Worktree, stamp: str) -> WorkSize:
    if not worktree.path.exists():
        return WorkSize(0, 0, 0, True, "", stamp)
    is_taken, record = not untaken_paths(worktree), LandingRecord.load(worktree.state_folder)
    ways = {
        record.landed_at: f"landed on {record.branch} as {record.landed[:12]}",
        record.pushed_at: f"pushed as {worktree.state.branch}",
        worktree.state.applied_at: "applied",
        0: "",
    }
    latest = max(ways) if is_taken else 0
    if latest and latest == record.landed_at:
        files = diffstat(landed_patch(worktree))
    else:
        leftovers = SetupRecord(worktree).leftovers()
        files = diffstat(worktree.patch(binary=False, shows=lambda path: path not in leftovers))
    added, removed = sum(each.added for each in files), sum(each.removed for each in files)
    return WorkSize(len(files), added, removed, is_taken, ways[latest], stamp)

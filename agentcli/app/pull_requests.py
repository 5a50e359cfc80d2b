"""`threads pr`: pushing a thread's own branch, and opening or updating its pull request."""

import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from agentcli.app.landing import reach, require_worktree
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.files import write_private
from agentcli.core.messages import Json, encode, fenced
from agentcli.threads.thread import Thread
from agentcli.workspace.branches import MoveBranch, target_branch
from agentcli.workspace.commits import adopt, message_for
from agentcli.workspace.file_versions import split_paths
from agentcli.workspace.git import Git
from agentcli.workspace.landing_record import LandingRecord
from agentcli.workspace.secrets import looks_secret
from agentcli.workspace.workspace import find_program, writable_projects
from agentcli.workspace.worktrees import Worktree

_MAX_PART = 20_000  # characters of the task, and of the report


class PullRequest(NamedTuple):
    remote: str
    branch: str
    url: str | None  # None without gh
    text: Path  # a file with its description


async def open_pull_request(thread: Thread, warn: Callable[[str], object]) -> PullRequest:
    """Commits the work, pushes the thread's branch and nothing else, and describes it with gh if that is installed."""
    worktree = require_worktree(thread)
    base = await in_thread(partial(target_branch, worktree))
    remote = await in_thread(partial(_remote, Git(worktree.checkout), base))
    if problem := await reach(thread, "commit"):
        raise AgentError(f"nothing was pushed, because {problem}")
    if dropped := await in_thread(partial(_dropped_base, worktree, remote, base)):
        raise AgentError(
            f"nothing was pushed, because the work lies on {dropped[:12]}, which {base} no longer has; "
            f"first run: agentcli threads update {quote(thread.id)}"
        )
    if unpushed := await in_thread(partial(_push, worktree, remote, base)):
        warn(
            f"the branch also holds {unpushed} commit{'s' * (unpushed > 1)} of {base} that {remote} does not have"
        )
    prompt = thread.first_prompt()
    report = next((each.text for each in thread.newest_first() if each.role == "assistant" and each.text), "")
    task, text = prompt.text if prompt else "", worktree.state_folder / "pull-request.md"
    record, last = LandingRecord.load(worktree.state_folder), next(thread.newest_first(), None)
    check = record.check if last and last.id == record.after else None
    write_private(text, encode(_description(task, report, check)))
    url = await in_thread(partial(_describe_with_gh, worktree, base, message_for(task, ""), text))
    return PullRequest(remote, worktree.state.branch, url, text)


def _remote(git: Git, base: str) -> str:
    keys = f"branch.{base}.pushRemote", "remote.pushDefault", f"branch.{base}.remote"
    remotes = git.text("remote").split()
    named = [*(os.fsdecode(git.run("config", key).stdout).strip() for key in keys), "origin"]
    if not (
        remote := next((each for each in [*named, *remotes[: len(remotes) == 1]] if each in remotes), None)
    ):
        raise UsageError(
            f"{git.directory} has no remote to push to; add one with `git remote add origin URL`"
        )
    return remote


def _dropped_base(worktree: Worktree, remote: str, base: str) -> str | None:
    """Finds an unpublished commit below the work that the user has amended or dropped, perhaps for a secret in it."""
    git, record = Git(worktree.checkout), LandingRecord.load(worktree.state_folder)
    keeping = [f"refs/heads/{base}", f"refs/remotes/{remote}/{base}", *filter(None, [record.pushed])]
    for commit in filter(None, [worktree.state.base, record.onto, record.landed_on]):
        is_kept = any(git.is_ancestor(commit, each) for each in keeping)
        if not is_kept and git.is_ancestor(commit, f"refs/heads/{worktree.state.branch}"):
            return commit
    return None


def _push(worktree: Worktree, remote: str, base: str) -> int:
    """Returns how many of the user's own unpushed commits lie below the work."""
    git, branch, folder = Git(worktree.checkout), worktree.state.branch, worktree.state_folder
    ref, record = f"refs/heads/{branch}", LandingRecord.load(folder)
    tip, met = git.commit(ref), git.text("merge-base", f"refs/heads/{base}", ref)
    if tip == met:
        raise UsageError(f"{branch} has no work that {base} lacks, so nothing was pushed")
    since = record.pushed if record.pushed and git.is_ancestor(record.pushed, tip) else met
    added = git.output(
        "log", "-z", "--format=", "--name-only", "--no-renames", "--diff-filter=A", f"{since}..{tip}"
    )
    if secrets := sorted(set(filter(looks_secret, split_paths(added)))):
        raise AgentError(
            f"nothing was pushed, because the work adds files that look secret: {', '.join(secrets)}\n"
            f"If they may be published, push it yourself: git push {quote(remote)} {quote(branch)}"
        )
    if not git.text("rev-list", "--merges", f"{since}..{tip}"):
        agents, tip = tip, adopt(git.directory, since, tip)
        MoveBranch(str(git.directory), branch, agents, tip, "agentcli: make the commits the user's").run()
    # It may replace what we pushed before, and nothing that somebody else has.
    options = [f"--force-with-lease={ref}:{record.pushed}", "--no-follow-tags", "--recurse-submodules=no"]
    _run(
        worktree, "git", "-c", f"remote.{remote}.mirror=false", "push", "-q", *options, remote, f"{ref}:{ref}"
    )
    replace(record, pushed=tip, pushed_at=time.time(), message="").save(folder)
    known = git.commit(f"refs/remotes/{remote}/{base}")
    return int(git.text("rev-list", "--count", f"{known}..{met}")) if known else 0


def _description(task: str, report: str, check: Json | None) -> str:
    outcome = "No check was run on these commits."
    if check:
        outcome = f"This {'passed' if check['passed'] else 'FAILED'}:\n\n{fenced(check['command'])}"
    parts = {"Task": task, "Report": report, "Check": outcome}
    return "\n".join(f"## {title}\n\n{text[:_MAX_PART].strip()}\n" for title, text in parts.items())


def _describe_with_gh(worktree: Worktree, base: str, title: str, text: Path) -> str | None:
    if not find_program("gh", writable_projects(worktree.checkout)):
        return None
    branch, body = worktree.state.branch, f"--body-file={text}"
    try:
        listing = ["pr", "list", f"--head={branch}", "--state=open", "--json=url", "--jq=.[0].url // empty"]
        if url := _run(worktree, "gh", *listing):
            _run(worktree, "gh", "pr", "edit", url, body)
            return url
        created = _run(
            worktree, "gh", "pr", "create", f"--head={branch}", f"--base={base}", f"--title={title}", body
        )
    except AgentError as error:
        raise AgentError(f"{branch} was pushed, but has no pull request, because {error}") from None
    return created.rpartition("\n")[2]


def _run(worktree: Worktree, name: str, *arguments: str) -> str:
    """Runs a program in the user's checkout as they would, with their credentials and hooks."""
    program = find_program(name, writable_projects(worktree.checkout)) or name
    done = subprocess.run(
        [program, *arguments], cwd=worktree.checkout, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        raise AgentError(f"{name} failed: {done.stderr.decode(errors='replace').strip()[-2000:]}")
    return done.stdout.decode(errors="replace").strip()

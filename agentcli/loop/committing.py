"""Committing a worktree's work, and putting it on a newer commit.

Git does both where the thread's commands run, because its hooks and filters may run what the agent wrote.
"""

import re
import shlex
from collections.abc import Sequence
from functools import partial

from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError
from agentcli.jobs.job import Job
from agentcli.loop.own_commands import own_tool, run_in_foreground
from agentcli.loop.run_context import RunContext
from agentcli.workspace.commits import identity
from agentcli.workspace.file_versions import ALWAYS_IGNORED
from agentcli.workspace.git import Git
from agentcli.workspace.landing_record import LandingRecord
from agentcli.workspace.setup_record import SetupRecord
from agentcli.workspace.worktrees import Worktree

# No command of the agent's runs at this point, so a lock can only be one that a killed git has left.
_START = """\
set -e
cd "$(git rev-parse --show-toplevel)"
own=$(git rev-parse --git-dir)
rm -f "$own/index.lock" "$own/HEAD.lock" "$(git rev-parse --git-path "refs/heads/$branch.lock")"
quiet() { git -c core.hooksPath=/dev/null -c commit.gpgsign=false -c advice.mergeConflict=false "$@"; }
"""
# Visiting the newer commit removes the files that only it has.
_GO_BACK = """\
quiet rebase --quit 2> /dev/null || :
quiet cherry-pick --quit
quiet checkout -q -f --detach "$onto"
quiet checkout -q -f -B "$branch" "$tip"
"""
_COMMIT = """\
if [ "$(git symbolic-ref -q HEAD)" != "refs/heads/$branch" ]; then
  echo "HEAD is not on $branch. Finish or abort what git is doing, and get your work onto that branch."; exit 1
fi
if [ ${#conflicts[@]} != 0 ] && grep -sHnE '^(<{7}|>{7}) ' -- "${conflicts[@]}" | grep .; then
  echo "These conflict markers are still there."; exit 1
fi
stage() { git add -u && git add -A -- . "${excluded[@]}"; }
commit() { git commit -q --no-gpg-sign --cleanup=whitespace "${how[@]}"; }
stage
git diff --cached --quiet && [ ! -e "$own/MERGE_HEAD" ] && exit
# A hook that formats files refuses the commit the first time.
commit > /dev/null 2>&1 || { stage; commit; }
"""
# After a conflict the work is one uncommitted change, so that the agent has only files to mend, and only once.
_REBASE = """\
quiet rebase -q --no-autosquash --onto "$onto" "$base" > /dev/null 2>&1 && exit
{go_back}
whole=$(quiet commit-tree -p "$base" -m "$message" "$tip^{{tree}}")
quiet reset -q --hard "$onto"
if quiet cherry-pick -n "$whole" 2>&1 | grep CONFLICT; then
  git -c core.quotePath=false diff --name-only --diff-filter=U | sed 's/^/{mark}/'
  git add -u; quiet cherry-pick --quit; exit {conflict}
fi
git diff --cached --quiet || quiet commit -q --cleanup=whitespace -m "$message"
"""
_SMUDGE = """\
for path in "${paths[@]}"; do git cat-file --filters "$onto:$path" | git hash-object --no-filters --stdin; done
"""
_SMUDGED_AT_ONCE = 200  # a long result would be cut short
_MARK = "To mend: "
_CONFLICT = 75


class NeedsMending(Exception):
    """Something that the agent can put right in the files."""


class Committer:
    def __init__(self, context: RunContext, worktree: Worktree, record: LandingRecord) -> None:
        self._context = context
        self._worktree = worktree
        self._record = record
        self._git = Git(worktree.checkout)

    async def tip(self) -> str:
        """The thread's latest commit, which is then in the user's repository."""
        await in_thread(self._worktree.sync_git)
        return await in_thread(partial(self._git.commit, f"refs/heads/{self._worktree.state.branch}"))

    async def recover(self) -> None:
        """Takes back a rebase that a kill cut short."""
        if tip := self._record.rebasing_from:
            if problem := await self._run(_GO_BACK, tip=tip, onto=self._record.onto):
                raise AgentError(
                    f"an interrupted rebase cannot be taken back; the work is commit {tip}:\n{problem}"
                )
            self._record.rebasing_from = self._record.onto = ""
            self._save()

    async def commit(self, head: str) -> str:
        """Commits what the agent has not, and returns the tip. A commit that we made before is amended."""
        record, tip = self._record, await self.tip()
        subject = await in_thread(partial(self._git.text, "log", "-1", "--format=%s", tip))
        is_ours = subject == record.message.partition("\n")[0] and tip != record.pushed
        amends = is_ours and not await in_thread(partial(self._git.is_ancestor, tip, head))
        how = ["--amend", "--no-edit", "--allow-empty"] if amends else ["-m", record.message]
        excluded = [f":(exclude,glob)**/{each}{'**' * each.endswith('/')}" for each in ALWAYS_IGNORED]
        excluded += [
            f":(exclude,literal){each}" for each in await in_thread(SetupRecord(self._worktree).leftovers)
        ]
        if problem := await self._run(_COMMIT, how=how, excluded=excluded, conflicts=record.conflicts):
            raise NeedsMending(f"Your work could not be committed:\n{problem}")
        record.conflicts = []
        self._save()
        return await self.tip()

    async def rebase(self, tip: str, head: str, branch: str) -> str:
        """Puts the commits on a branch's head, in one line, and returns their tip."""
        record = self._record
        if not (base := await in_thread(partial(self._base_to_leave, tip, head))):
            return tip
        messages = await in_thread(partial(self._git.text, "log", "-z", "--format=%B", f"{base}..{tip}"))
        if messages.count("\0") == 1:
            record.message = messages.strip("\0\n")
        record.rebasing_from, record.onto, record.check = tip, head, None
        self._save()
        script = _REBASE.format(go_back=_GO_BACK, mark=_MARK, conflict=_CONFLICT)
        problem = await self._run(script, tip=tip, onto=head, base=base, message=record.message)
        if problem and not problem.startswith(f"exit code {_CONFLICT}\n"):
            await self.recover()
            raise NeedsMending(f"Your work could not be rebased on {branch}:\n{problem}")
        lines = problem.split("\n")[1:]
        record.conflicts = [line.removeprefix(_MARK) for line in lines if line.startswith(_MARK)]
        record.rebasing_from = ""
        self._save()
        if problem:
            raise NeedsMending(
                f"{branch} has moved on. Your work now lies on its newest commit, uncommitted, and conflicts with what "
                "others have done. Edit the files so that they keep the intent of both sides, and remove the conflict "
                "markers. You need not run git.\n" + "\n".join(lines)
            )
        return await self.tip()

    async def smudged(self, commit: str, paths: list[str]) -> dict[str, str]:
        """Returns the id that each of a commit's filtered files has in a checkout, as far as the filter runs here."""
        found: dict[str, str] = {}
        for start in range(0, len(paths), _SMUDGED_AT_ONCE):
            job = await self._job(
                _SMUDGE, onto=commit, paths=(some := paths[start : start + _SMUDGED_AT_ONCE])
            )
            if len(ids := re.findall(r"^[0-9a-f]{40,64}$", job.result or "", re.MULTILINE)) == len(some):
                found |= zip(some, ids, strict=True)
        return found

    def _base_to_leave(self, tip: str, head: str) -> str | None:
        """Finds the commit after which the agent's own begin. Returns None if they need not move."""
        git, record = self._git, self._record
        met = git.run("merge-base", head, tip).stdout.decode().strip()
        # The user may have rewritten or dropped commits that the thread was based on. Those must not come back.
        known = {met, self._worktree.state.base, record.onto, record.landed}
        bases = [each for each in known if each and git.is_ancestor(each, tip)]
        if not bases:
            raise NeedsMending(
                "Your branch no longer has any commit in common with the one that it is to land on."
            )
        base = min(bases, key=lambda each: int(git.text("rev-list", "--count", f"{each}..{tip}")))
        return None if base == head and not git.text("rev-list", "--merges", f"{head}..{tip}") else base

    async def _run(self, script: str, **values: str | Sequence[str]) -> str:
        """Runs a script with some variables. Returns what it printed if it failed, and otherwise nothing."""
        job = await self._job(script, **values)
        return "" if job.status == "completed" else job.error or "it was cancelled"

    async def _job(self, script: str, **values: str | Sequence[str]) -> Job:
        who = await in_thread(partial(identity, self._worktree.checkout))
        lines = [f"export {name}={shlex.quote(value)}" for name, value in who.items()]
        for name, value in {"branch": self._worktree.state.branch, **values}.items():
            lines.append(
                f"{name}={shlex.quote(value)}" if isinstance(value, str) else f"{name}=({shlex.join(value)})"
            )
        return await run_in_foreground(
            self._context, own_tool(self._context, "git"), "\n".join([*lines, _START, script])
        )

    def _save(self) -> None:
        self._record.save(self._worktree.state_folder)

"""What the agent has done to the check itself: to its scripts, and to test files. All of it blocks."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from difflib import unified_diff
from hashlib import sha256
from math import inf
from pathlib import Path
from typing import NamedTuple

from agentcli.config.tools import AGENT_PREFIX, BUILT_IN
from agentcli.core.errors import AgentError
from agentcli.core.messages import Message, encode
from agentcli.loop.check_scripts import Part, read_script, scripts_of
from agentcli.loop.run_context import RunContext
from agentcli.threads.replay import is_prompt
from agentcli.workspace.checkpoints import Checkpoints
from agentcli.workspace.dependencies import holds_dependencies
from agentcli.workspace.file_versions import Change, object_id, versions_in_index
from agentcli.workspace.git import Git, GitKilled
from agentcli.workspace.setup_record import SetupRecord
from agentcli.workspace.worktrees import Worktree

_CODE = r"(?:[cm]?[jt]sx?|go|rs|rb|java|kt|scala|swift|cs|php|exs|c|cc|cpp|sh|bats|lua|dart|t)"
_TEST_FILE = re.compile(
    rf"(?:^|/)(?:test_[^/]*|tests?|[^/]*[_.-](?:test|spec)s?|[^/]*[a-z](?:Tests?|Spec))\.(?:py|{_CODE})$"
    rf"|(?:^|/)(?:tests?|__tests__|spec)/(?!(?:.*/)?(?:fixtures?|helpers?|support|data)/).*\.{_CODE}$"
)
_SAYS_NOTHING = re.compile(r"$|#|//|/\*|\*|(?:import|from|use|package) |pass$|\W+$|\"\"\".*\"\"\"$")


class Finding(NamedTuple):
    """A reason why a pass may mean nothing."""

    text: str  # as in "tests/test_a.py was deleted"
    diff: str = ""
    content: str = ""  # what an approval is given for

    @property
    def key(self) -> str:
        return sha256(encode(f"{self.text}\0{self.content}")).hexdigest()


class Audit(NamedTuple):
    findings: list[Finding]
    edited_tests: int


class _Record(NamedTuple):
    """The thread's changes in one folder."""

    top: Path
    git: Git
    changes: list[Change]
    follows: Callable[[str], bool]  # tells whether a change of this file would be among them

    def text_before(self, change: Change) -> str:
        blob = self.git.output("cat-file", "blob", object_id(change.before)) if change.before else b""
        return blob.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def is_test_file(path: str) -> bool:
    return bool(_TEST_FILE.search(path))


def audit(context: RunContext, command: str) -> Audit:
    """Looks at all that the thread has changed. If that cannot be read, that is a finding too."""
    try:
        # A shutdown may end git just before us, and a question about that would hold up the task all night.
        with suppress(GitKilled):
            return _audit(context, command)
        return _audit(context, command)
    except (AgentError, OSError) as error:
        return Audit([Finding(f"the changes cannot be read ({error})", content=context.run_id)], 0)


def may_have_changed_files(context: RunContext, since: float) -> bool:
    """Tells whether the agent may have changed a file since a time, or since the last prompt if that is earlier."""
    assert context.thread
    called: set[str] = set()
    for message in context.thread.newest_first():
        called.update(call.name for call in message.calls)
        if is_prompt(message) and _time(message) <= since:
            since = _time(message)
            break
    return any(_is_unrecorded(context, name) for name in called) or any(
        (called and each.state.problem)
        or (each.state.outside and called & {"write_file", "edit_file"})
        or any(step.recorded_at >= since for step in each.steps())
        for each in Checkpoints.all(context.thread.root, context.thread.id)
    )


def _audit(context: RunContext, command: str) -> Audit:
    records = _records(context)
    findings, edited = list(_changed_scripts(context, command, records)), 0
    for record in records:
        tests = [each for each in record.changes if is_test_file(each.path)]
        findings += _lost_tests(record, tests)
        edited += sum(
            bool(each.before and _code_lines(read_script(record.top / each.path))) for each in tests
        )
    return Audit(findings, edited)


def _records(context: RunContext) -> list[_Record]:
    thread = context.thread
    assert thread
    if context.workspace.source and (worktree := Worktree.of(thread.root, thread.id)):
        changes = SetupRecord(worktree).changes_of_others()
        return [_Record(worktree.path, worktree.reader, changes, lambda path: not worktree.ignored([path]))]
    return [_from_checkpoints(context, each) for each in Checkpoints.all(thread.root, thread.id)]


def _from_checkpoints(context: RunContext, checkpoints: Checkpoints) -> _Record:
    state, git = checkpoints.state, checkpoints.snapshots.git

    def follows(path: str) -> bool:
        if state.problem or path in state.outside or not state.scanned_at:
            return False
        assert context.thread
        calls = (call for message in context.thread.newest_first() for call in message.calls)
        is_blind = any(_is_unrecorded(context, call.name) for call in calls)
        return not is_blind and bool(versions_in_index(git, [path])[path])

    # A build may copy test files into an ignored folder, and delete them again.
    unignored = checkpoints.changes(ignored=False)
    nets = {
        path: net
        for path, net in checkpoints.changes().items()
        if path in unignored or not is_test_file(path)
    }
    changes = [Change(path, net[0].before, net[-1].after) for path, net in nets.items()]
    return _Record(checkpoints.top, git, [each for each in changes if each.before != each.after], follows)


def _is_unrecorded(context: RunContext, name: str) -> bool:
    """Tells whether a tool could change files with no checkpoint, as one of the user's or of an MCP server can."""
    agent = context.agent
    if name in agent.tools:
        return name not in BUILT_IN and not name.startswith(AGENT_PREFIX)
    return bool(agent.servers)


def _changed_scripts(context: RunContext, command: str, records: list[_Record]) -> Iterator[Finding]:
    changed = {record.top / each.path: (record, each) for record in records for each in record.changes}
    directory, first_call_at = context.workspace.directory, _first_call_at(context)

    def locate(path: Path) -> Path:
        """A worktree's commands find it at the checkout's path."""
        checkout = context.workspace.project
        if not (context.workspace.source and path.is_relative_to(checkout)):
            return path
        return path if path.is_relative_to(top := records[0].top) else top / path.relative_to(checkout)

    for path, parts in sorted(scripts_of(command, directory, locate).items()):
        name, text = os.path.relpath(path, directory), read_script(path)
        now = _parts(text, parts)
        if path in changed:
            record, change = changed[path]
            old_text = record.text_before(change)
            is_built = _is_program(path) and (not change.before or "\0" in old_text)
            if not is_built and (before := _parts(old_text, parts)) != now:
                lines = unified_diff(before.splitlines(), now.splitlines(), name, name, lineterm="")
                yield Finding(f"{name}, which it runs, was changed", "\n".join(lines), now)
        elif now and path.stat().st_ctime >= first_call_at and not _is_accounted_for(path, records):
            yield Finding(f"{name}, which it runs, was changed with no checkpoint", content=now)


def _is_accounted_for(path: Path, records: list[_Record]) -> bool:
    """Tells whether a file is built or installed, or would be among the changes if the agent had changed it."""
    is_installed = any(map(holds_dependencies, path.parents))
    return bool(is_installed or _is_program(path)) or any(
        path.is_relative_to(each.top) and each.follows(str(path.relative_to(each.top))) for each in records
    )


def _lost_tests(record: _Record, tests: list[Change]) -> Iterator[Finding]:
    """Finds the test files that are gone or empty, unless most of their code is now in another test file."""
    now = {each: _code_lines(read_script(record.top / each.path)) for each in tests}
    if not (gone := [each for each in tests if each.before and not now[each]]):
        return
    before = {each: _code_lines(record.text_before(each)) for each in tests}
    added = {line for each in tests for line in now[each] - before[each]}
    for change in gone:
        if 2 * sum(map(len, before[change] & added)) < sum(map(len, before[change])):
            verb = "emptied" if (record.top / change.path).exists() else "deleted"
            yield Finding(f"{change.path} was {verb}", content=change.before or "")


def _code_lines(text: str) -> set[str]:
    return {line for line in map(str.strip, text.splitlines()) if not _SAYS_NOTHING.match(line)}


def _parts(text: str, parts: list[Part]) -> str:
    return "".join(dict.fromkeys(part(text) for part in parts))


def _is_program(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"\0" in file.read(80)


def _first_call_at(context: RunContext) -> float:
    assert context.thread
    return min((_time(each) for each in context.thread.newest_first() if each.calls), default=inf)


def _time(message: Message) -> float:
    return datetime.fromisoformat(message.created_at).timestamp()

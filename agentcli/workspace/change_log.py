"""The log of the agent's changes in one folder, and which of them can be taken back."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from agentcli.workspace.file_versions import Change, Version, Versions, object_id, obstructed


class Step(NamedTuple):
    """One change of one file, by the agent or perhaps by it."""

    path: str
    before: Version
    after: Version
    started_at: float  # of the call or job that made it
    recorded_at: float
    doubt: str = ""  # why the user may have made it
    old_mode: int | None = None  # exact permissions, where a version has only the executable bit
    new_mode: int | None = None
    is_ignored: bool = False
    moved_from: Version = None  # the version of another file that was moved here


Run = list[Step]  # each step starts from what the one before it left


def read_steps(log: Path) -> list[Step]:
    steps = []
    with suppress(FileNotFoundError):
        for line in log.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a full disk or a kill cuts a line short
                steps.append(Step(*json.loads(line)))
    return steps


def as_lines(steps: Iterable[Step]) -> bytes:
    """Each line starts with its newline, so that one that was cut short cannot spoil the next."""
    return "".join(f"\n{json.dumps(step)}" for step in steps).encode()


def runs_of(steps: Iterable[Step]) -> dict[str, list[Run]]:
    """Groups each file's steps. It has several runs if the user changed it in between."""
    runs: dict[str, list[Run]] = defaultdict(list)
    for step in steps:
        last = runs[step.path][-1][-1] if runs[step.path] else None
        # A step is logged twice if its process was killed before the index was saved.
        if last and (last.after == step.before or (last.before, last.after) == (step.before, step.after)):
            runs[step.path][-1].append(step)
        else:
            runs[step.path].append([step])
    return runs


def net_change(run: Run) -> Change:
    return Change(run[0].path, run[0].before, run[-1].after)


def thinned(steps: list[Step], paths: Container[str]) -> list[Step]:
    """Keeps the first and last of a file's unsure steps in a row, as a log or database changes during every job."""
    kept: list[Step | None] = []
    rows: dict[str, list[int]] = defaultdict(list)
    for step in steps:
        row = rows[step.path]
        if not (step.doubt and step.path in paths):
            row.clear()
        elif len(row) < 2:
            row.append(len(kept))
        else:
            first, second = kept[row[0]], kept[row[1]]
            if first and second and first.after == second.before:
                kept[row[0]] = first._replace(after=second.after, new_mode=second.new_mode)
            kept[row[1]], row[1] = None, len(kept)
        kept.append(step)
    return [step for step in kept if step]


@dataclass
class RestorePlan:
    due: dict[str, Run] = field(default_factory=dict)  # the steps to take back
    left: dict[str, str] = field(default_factory=dict)  # files that keep changes, and why
    unsure: dict[str, str] = field(
        default_factory=dict
    )  # files in either, with why the user may have changed them
    absent: list[str] = field(
        default_factory=list
    )  # files that lack the agent's change, as on another branch

    def modes(self, on_disk: Mapping[str, int | None]) -> dict[str, int]:
        """Returns the permissions to put back. Those that the user has set since then stay."""
        return {
            path: run[0].old_mode
            for path, run in self.due.items()
            if run[0].old_mode is not None and on_disk.get(path) == run[-1].new_mode
        }


def plan_restore(top: Path, runs: Mapping[str, list[Run]], on_disk: Versions, *, unsure: bool) -> RestorePlan:
    """Decides, for each file, how far back it can go with no loss of what the user wrote or may have written."""
    plan = RestorePlan()
    for path, (*earlier, run) in runs.items():
        if _has_effect(run):
            _plan_file(plan, run, on_disk[path], unsure)
        if path not in plan.left and any(map(_has_effect, earlier)):
            plan.left[path] = "you changed it after the agent's earlier changes, so those stay"
    while True:  # each file that stays can hold back another
        blocked = obstructed(top, {path: run[0].before for path, run in plan.due.items()})
        held = dict.fromkeys(blocked, "something else is in its place") | _only_copies(plan, runs)
        if not held:
            return plan
        plan.left |= held
        plan.due = {path: run for path, run in plan.due.items() if path not in held}


def _plan_file(plan: RestorePlan, run: Run, version: Version, unsure: bool) -> None:
    path, states = run[0].path, [run[0].before, *(step.after for step in run)]
    if version not in states:
        plan.left[path] = "you have changed it since"
        return
    present = run[: max(number for number, state in enumerate(states) if state == version)]
    if not _has_effect(present):
        plan.absent.append(path)
        return
    sure_from = _sure_from(present)
    if _is_change(present[:sure_from]):
        plan.unsure[path] = doubt = present[sure_from - 1].doubt
        if not unsure:
            plan.left[path], present = f"perhaps yours: {doubt}", present[sure_from:]
    if _is_change(present):
        plan.due[path] = present


def _only_copies(plan: RestorePlan, runs: Mapping[str, list[Run]]) -> dict[str, str]:
    """Names the files that were moved from a place to which they cannot go back."""
    stranded = {
        object_id(step.before): path
        for path in plan.left
        for run in runs[path]
        for step in run
        if step.before and step not in plan.due.get(path, ())
    }
    return {
        path: f"it was moved from {source}, which cannot be put back"
        for path, run in plan.due.items()
        for step in takewhile(lambda step: step.after, reversed(run))  # since the file was last made
        if step.moved_from and (source := stranded.get(object_id(step.moved_from), path)) != path
    }


def _sure_from(run: Run) -> int:
    return max((number + 1 for number, step in enumerate(run) if step.doubt), default=0)


def _has_effect(run: Run) -> bool:
    """A run that ends as it began still counts if the agent undid what the user may have written."""
    return _is_change(run) or _is_change(run[_sure_from(run) :])


def _is_change(run: Run) -> bool:
    return bool(run) and (run[0].before, run[0].old_mode) != (run[-1].after, run[-1].new_mode)

"""The words with which `threads restore` and `/undo` offer to take files back, and report on it."""

from pathlib import Path
from shlex import quote

from agentcli.ui.patch import count_files, list_files
from agentcli.workspace.checkpoints import Restore


def question(plan: Restore, directory: Path) -> str:
    notes = {path: f"perhaps yours: {why}" for path, why in plan.doubts.items() if path not in plan.left}
    files = list_files(plan.restored, notes, directory)
    return f"The agent changed:\n{files}\nTake back the changes to {count_files(plan.restored)}?"


def unsure_question(plan: Restore, directory: Path) -> str | None:
    if not plan.unsure:
        return None
    files, too = list_files(plan.unsure, plan.doubts, directory), " too" * bool(plan.restored)
    offer = f"Take back what may be your work{too}, in {count_files(plan.unsure)}?"
    return f"Either you or the agent changed:\n{files}\n{offer}"


def report(result: Restore, directory: Path, thread_id: str) -> list[str]:
    lines = [f"Restored {count_files(result.restored)}."] if result.restored else []
    lines += [
        f"To put that back: git -C {quote(str(folder))} apply {quote(str(patch))}"
        for folder, patch in result.backups.items()
    ]
    if result.absent:
        lines.append(
            "The agent's changes are not in these files now. If they are on another branch, restore there:"
        )
        lines.append(list_files(result.absent, {}, directory))
    if result.left:
        lines.append("These were left:")
        lines.append(list_files(result.left, result.left, directory))
    if any(result.doubts[path] in result.left.get(path, "") for path in result.unsure):
        lines.append(
            f"To take back what is perhaps yours: agentcli threads restore {quote(thread_id)} --unsure"
        )
    return lines

"""Draws a git patch and its summary, and says what taking changes back does."""

from collections.abc import Iterable, Mapping, Sized
from pathlib import Path

from rich.text import Text

from agentcli.core.diffstat import FileStat, diffstat
from agentcli.ui.sanitize import one_line, strip_controls

_MAX_LISTED = 20
_HUNK_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def patch_lines(patch: bytes) -> list[Text]:
    lines, is_header = [], True
    for line in patch.decode(errors="replace").removesuffix("\n").split("\n"):
        is_header = line.startswith("diff --git ") or (is_header and not line.startswith("@@"))
        if not (is_header and line.startswith("index ")):
            style = "bold" if is_header else _HUNK_STYLES.get(line[:1], "")
            lines.append(Text.assemble((strip_controls(line).expandtabs(4), style)))
    return lines


def summary_lines(patch: bytes) -> list[Text]:
    """The totals, and then a line for each file."""
    files = diffstat(patch)
    added, removed = sum(each.added for each in files), sum(each.removed for each in files)
    return [
        Text.assemble((f"{count_files(files)} changed, ", "bold"), _counts(added, removed, 0)),
        *file_lines(files),
    ]


def file_lines(files: list[FileStat]) -> list[Text]:
    lines, largest = [], max((max(each.added, each.removed) for each in files), default=0)
    for each in files:
        name = f"{each.old_path} → {each.path}" if each.old_path else each.path
        notes = [each.status] * (each.status in ("new", "deleted")) + ["binary"] * each.is_binary
        counts = _counts(each.added, each.removed, len(f"+{largest:,}"))
        note = f" ({', '.join(notes)})" if notes else ""
        lines.append(Text.assemble("  ", counts, "  ", one_line(name, 4096), (note, "dim")))
    return lines


def review_lines(patch: bytes) -> list[Text]:
    """A patch for reading: its summary comes first."""
    return [*summary_lines(patch), Text(), *patch_lines(patch)]


def _counts(added: int, removed: int, width: int) -> Text:
    return Text.assemble((f"+{added:,}".rjust(width), "green"), " ", (f"-{removed:,}".rjust(width), "red"))


def count_files(paths: Sized) -> str:
    return f"{len(paths):,} file{'s' * (len(paths) != 1)}"


def list_files(paths: Iterable[Path], notes: Mapping[Path, str], directory: Path) -> str:
    """Names files one to a line, from `directory` if they are in it. Those with a note come first."""
    lines = [
        one_line(str(path.relative_to(directory) if path.is_relative_to(directory) else path))
        + (f" ({notes[path]})" if path in notes else "")
        for path in sorted(paths, key=lambda path: path not in notes)
    ]
    more = [f"and {len(lines) - _MAX_LISTED:,} more"] if len(lines) > _MAX_LISTED else []
    return "\n".join(f"  {line}" for line in lines[:_MAX_LISTED] + more)

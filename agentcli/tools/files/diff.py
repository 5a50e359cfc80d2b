"""Compares texts line by line in nearly linear time. difflib can take minutes on a large edit."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MAX_CONTEXT = 3
_MAX_DEPTH = 4
_MAX_LINES = 200_000  # a changed stretch that is longer counts as replaced whole
_NO_NEWLINE = "\n\\ No newline at end of file\n"


class Difference(NamedTuple):
    """The old lines from `old_start` up to `old_end` became the new lines from `new_start` up to `new_end`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def lines_of(text: str) -> list[str]:
    """Splits at newlines alone, and keeps them."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])


def differences(old: Sequence[str], new: Sequence[str]) -> list[Difference]:
    return list(_compare(old, new, Difference(0, len(old), 0, len(new)), _MAX_DEPTH))


class Comparison:
    """Two texts, compared from just before their first difference to just after their last.

    Only that stretch is split into lines, and only its first 200,000 lines. The rest of it counts as replaced.
    """

    def __init__(self, old: str, new: str) -> None:
        start = _equal_length(old, new, from_end=False)
        after = min(_equal_length(old, new, from_end=True), len(old) - start, len(new) - start)
        for _ in range(_MAX_CONTEXT + 1):
            start = max(old.rfind("\n", 0, start), 0)
            after = len(old) - (old.find("\n", len(old) - after) + 1 or len(old))
        start += start > 0
        self._skipped = old.count("\n", 0, start)
        self._old, old_rest = _first_lines(old[start : len(old) - after])
        self._new, new_rest = _first_lines(new[start : len(new) - after])
        self._found = differences(self._old, self._new)
        self.is_complete = not (old_rest or new_rest)
        self.removed = old_rest + sum(each.old_end - each.old_start for each in self._found)
        self.added = new_rest + sum(each.new_end - each.new_start for each in self._found)

    def hunks(self, context: int = _MAX_CONTEXT) -> Iterator[str]:
        """Yields the lines of a unified diff, without its two headers."""
        old, new = self._old, self._new
        groups: list[list[Difference]] = []
        for each in self._found:
            if not groups or each.old_start - groups[-1][-1].old_end > 2 * context:
                groups.append([])
            groups[-1].append(each)
        for group in groups:
            first, last = group[0], group[-1]
            before, after = min(context, first.old_start), min(context, len(old) - last.old_end)
            old_range = self._range(at := first.old_start - before, last.old_end + after)
            yield f"@@ -{old_range} +{self._range(first.new_start - before, last.new_end + after)} @@\n"
            for each in group:
                yield from _marked(" ", old[at : each.old_start])
                yield from _marked("-", old[each.old_start : each.old_end])
                yield from _marked("+", new[each.new_start : each.new_end])
                at = each.old_end
            yield from _marked(" ", old[at : at + after])

    def _range(self, start: int, end: int) -> str:
        first = self._skipped + start + (end > start)
        return f"{first}" if end - start == 1 else f"{first},{end - start}"


def _equal_length(old: str, new: str, *, from_end: bool) -> int:
    """Counts the characters that two texts share at one end. It compares blocks, and then ever smaller ones."""
    length, size, limit = 0, 1 << 16, min(len(old), len(new))
    while size:
        block = slice(-length - size, -length or None) if from_end else slice(length, length + size)
        if length + size <= limit and old[block] == new[block]:
            length += size
        else:
            size //= 2
    return length


def _first_lines(text: str) -> tuple[list[str], int]:
    """Returns as many lines as are compared, and the count of the others."""
    rest = text.split("\n", _MAX_LINES)[-1] if text.count("\n") >= _MAX_LINES else ""
    return lines_of(text[: len(text) - len(rest)]), rest.count("\n") + (rest[-1:] not in ("", "\n"))


def _compare(old: Sequence[str], new: Sequence[str], part: Difference, depth: int) -> Iterator[Difference]:
    """Drops the equal lines at both ends of a part, then splits the rest at lines that must have stayed."""
    old_start, old_end, new_start, new_end = part
    while old_start < old_end and new_start < new_end and old[old_start] == new[new_start]:
        old_start, new_start = old_start + 1, new_start + 1
    while old_start < old_end and new_start < new_end and old[old_end - 1] == new[new_end - 1]:
        old_end, new_end = old_end - 1, new_end - 1
    part = Difference(old_start, old_end, new_start, new_end)
    longest = max(old_end - old_start, new_end - new_start)
    if not (depth and 1 < longest <= _MAX_LINES and (anchors := _anchors(old, new, part))):
        yield from [part] if longest else []
        return
    for old_at, new_at in [*anchors, (old_end, new_end)]:
        if (old_start, new_start) != (old_at, new_at):
            yield from _compare(old, new, Difference(old_start, old_at, new_start, new_at), depth - 1)
        old_start, new_start = old_at + 1, new_at + 1


def _anchors(old: Sequence[str], new: Sequence[str], part: Difference) -> list[tuple[int, int]]:
    """Pairs the lines that occur equally often on both sides, and keeps the most pairs that do not cross."""
    in_old, in_new = Counter(old[part.old_start : part.old_end]), Counter(new[part.new_start : part.new_end])
    places = defaultdict(list)
    for at in reversed(range(part.new_start, part.new_end)):
        if in_old.get(line := new[at]) == in_new[line]:
            places[line].append(at)
    old_of = {places[old[at]].pop(): at for at in range(part.old_start, part.old_end) if old[at] in places}
    # The longest increasing subsequence: ends[n] is the lowest place at which one of n + 1 pairs ends.
    ends: list[int] = []
    previous = {}
    for new_at in old_of:
        length = bisect_left(ends, new_at)
        previous[new_at] = ends[length - 1] if length else -1
        ends[length : length + 1] = [new_at]
    anchors, at = [], ends[-1] if ends else -1
    while at >= 0:
        anchors.append((old_of[at], at))
        at = previous[at]
    return anchors[::-1]


def _marked(mark: str, lines: Sequence[str]) -> Iterator[str]:
    return (mark + line if line.endswith("\n") else mark + line + _NO_NEWLINE for line in lines)

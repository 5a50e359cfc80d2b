"""The rows of the live view, which of them is chosen, and whether a key can have been meant for it."""

from agentcli.core.messages import Json

SETTLING = 0.6  # seconds that a person needs to notice that something else is on the screen
_NEEDS_NOBODY = ("working", "waiting", "queued")


class Selection:
    """Rows keep their order while the view is open, and the choice stays with its thread."""

    def __init__(self) -> None:
        self.rows: list[Json] = []
        self.index = 0
        self._drawn: tuple[str, str, str | None] | None = None
        self._settles_at = 0.0
        self._was_moved_by_user = False

    @property
    def line(self) -> Json | None:
        return self.rows[self.index] if self.rows else None

    @property
    def subject(self) -> tuple[str, str, str | None] | None:
        """What a key would act on: a thread, in a state, with a question."""
        if not (line := self.line):
            return None
        # A run goes back and forth between these, and its keys mean the same in each.
        state = "working" if line["state"] in _NEEDS_NOBODY else line["state"]
        return line["threadId"], state, question_id(line)

    def update(self, lines: list[Json]) -> None:
        """Takes a new listing. If the chosen thread has left it, the next one is chosen."""
        latest, before = {each["threadId"]: each for each in lines}, self.subject
        order = [each["threadId"] for each in self.rows]
        above = sum(each in latest for each in order[: self.index])
        self.rows = [latest[each] for each in dict.fromkeys([*order, *latest]) if each in latest]
        self.index = max(min(above, len(self.rows) - 1), 0)
        self._was_moved_by_user &= self.subject == before

    def move(self, rows: int) -> None:
        index = max(min(self.index + rows, len(self.rows) - 1), 0)
        self._was_moved_by_user |= index != self.index
        self.index = index

    def move_to_next_in_need(self) -> None:
        """Goes round to the next question, or else the next thread that has ended with something left to do."""
        others = [*range(self.index + 1, len(self.rows)), *range(self.index)]
        asking = [each for each in others if self.rows[each]["question"]]
        ended = [
            each
            for each in others
            if self.rows[each]["state"] not in _NEEDS_NOBODY and not self.rows[each]["takenTo"]
        ]
        self.move(next(iter(asking + ended), self.index) - self.index)

    def note_drawn(self, now: float) -> None:
        subject = self.subject
        if subject != self._drawn:
            is_expected = self._was_moved_by_user and subject and not subject[2]
            self._drawn, self._settles_at = subject, now if is_expected else now + SETTLING
        self._was_moved_by_user = False

    def takes_key(self, now: float) -> bool:
        """A key that comes too early starts the wait again, so one that is held down never acts."""
        if self.subject == self._drawn and now >= self._settles_at:
            return True
        self._settles_at = now + SETTLING
        return False


def question_id(line: Json) -> str | None:
    return line["question"]["questionId"] if line["question"] else None

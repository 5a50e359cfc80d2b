"""A slash command. Each module that has some offers them as `commands(current, view)`."""

from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass

Choices = Callable[[], Iterable[tuple[str, str]]]


@dataclass(frozen=True)
class Command:
    # None for a skill, whose line is sent as a message.
    act: Callable[[str], Coroutine[None, None, None]] | None
    help: str
    argument: str = ""
    choices: Choices = tuple
    waits: bool = False  # for the turn in progress, unless it is only asked to list its choices
    is_text: bool = False  # its argument is a prompt, which may have several lines
    is_echoed: bool = True  # a message that it sends shows in its place otherwise

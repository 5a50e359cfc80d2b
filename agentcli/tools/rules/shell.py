"""`shell(…)`: patterns of commands. A pattern is words, in which `*` is any text; a final ` *` is any further words."""

import glob
import os
import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice

from agentcli.core.errors import ToolError
from agentcli.core.questions import Question
from agentcli.tools.rules.programs import WRAPPERS, may_run_its_input, program_name, wide_prefix
from agentcli.tools.rules.shell_line import Word, plain_commands
from agentcli.workspace.secret_files import SecretFiles
from agentcli.workspace.workspace import Workspace

_MAX_LINE = 128 << 10  # Linux passes no longer argument to a program
_MAX_MATCHES = 1_000  # of one word with a wildcard
_MAX_OFFERS = 3
_MAX_OFFER_LENGTH = 60


def allows(patterns: Sequence[str], call: Question, workspace: Workspace) -> bool:
    commands = plain_commands(_line(call))
    if commands is None or _not_allowed(commands, patterns, workspace):
        return False
    is_confined = workspace.sandbox and not call.leaves_sandbox
    return bool(is_confined) or not _names_secret(commands, patterns, workspace)


def denies(pattern: str, call: Question, workspace: Workspace) -> bool:
    from agentcli.tools.rules.shell_search import UNKNOWN, all_commands

    # `git push*` and `git push:*` are common ways to write `git push *`.
    wanted = _words(pattern.removesuffix(":*") + "*" if pattern.endswith(":*") else pattern)
    wanted += ["*"] if wanted[-1].endswith("*") and wanted[-1] != "*" else []
    return any(_may_be(wanted, words, UNKNOWN) for words in all_commands(_line(call)))


def offer(patterns: Sequence[str], call: Question, workspace: Workspace) -> list[str]:
    """Proposes a pattern for each command that has none: the exact words, unless the program is a known one."""
    offers = {}
    for command in _not_allowed(plain_commands(_line(call)) or [], patterns, workspace):
        words = [word.text for word in command]
        if prefix := wide_prefix(words):
            offers[f"{shlex.join(prefix)} *"] = True
        else:
            exact = shlex.join(words)
            offers[exact] = not ("*" in exact or len(exact) > _MAX_OFFER_LENGTH or may_run_its_input(words))
    return list(offers) if all(offers.values()) and len(offers) <= _MAX_OFFERS else []


def _names_secret(commands: list[list[Word]], patterns: Sequence[str], workspace: Workspace) -> bool:
    """Tells whether a wildcard would have to stand for a secret file, as that of `cat *` does in `cat .env`."""
    secrets, unspelled = SecretFiles(workspace), set[Word]()
    for command in commands:
        fitting = (each for each in patterns if not _not_allowed([command], [each], workspace))
        spelled = {word for each in fitting for word in _words(each)}
        unspelled.update(word for word in command[1:] if word.text not in spelled)
    for word in unspelled:
        matches = glob.iglob(word.text, root_dir=workspace.directory) if word.expands else [word.text]
        for name in islice(matches, _MAX_MATCHES):
            if os.path.isfile(workspace.directory / name) and workspace.path(name) in secrets:
                return True
    return False


def _line(call: Question) -> str:
    line: str = call.args["command"]
    if len(line) > _MAX_LINE:
        raise ToolError(f"rules cannot judge a command of more than {_MAX_LINE >> 10} KiB; use a file")
    return line


def _words(pattern: str) -> list[str]:
    return [os.path.expanduser(word) for word in shlex.split(pattern)]


def _fits(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def _not_allowed(
    commands: list[list[Word]], patterns: Sequence[str], workspace: Workspace
) -> list[list[Word]]:
    # `git log:*` is a common way to write `git log *`.
    respelled = (f"{each[:-2]} *" for each in patterns if re.search(r"[^\s\\]:\*$", each))
    allowed = list(map(_words, [*patterns, *respelled]))
    return [
        short
        for command in commands
        if (short := _without_idle_words(command, workspace))
        and not any(_is(wanted, form) for wanted in allowed for form in (command, short))
    ]


def _without_idle_words(command: list[Word], workspace: Workspace) -> list[Word]:
    """Drops what models add from habit, and what changes nothing: going to the working directory, and no pager."""

    def is_here(word: Word) -> bool:
        # CDPATH could lead another relative path elsewhere, and bash does not resolve `..` as the system does.
        is_direct = word.text in (".", "./") or (
            word.text.startswith("/") and ".." not in word.text.split("/")
        )
        return is_direct and not word.expands and workspace.path(word.text) == workspace.directory

    match [word.text for word in command[:3]]:
        case ["cd", _] if is_here(command[1]):
            return []
        case ["git", "-C", _] if is_here(command[2]):
            command = [command[0], *command[3:]]
    if [word.text for word in command[:2]] == ["git", "--no-pager"]:
        return [command[0], *command[2:]]
    return command


def _is(wanted: list[str], command: list[Word]) -> bool:
    """Tells whether a command certainly fits an allow pattern."""
    if wanted[-1] == "*":
        wanted, command = wanted[:-1], command[: len(wanted) - 1]
    return len(wanted) == len(command) and all(
        # `./scripts/*` must not lead out of that folder.
        not word.expands
        and (word.text == pattern or (_fits(word.text, pattern) and ".." not in word.text.split("/")))
        for pattern, word in zip(wanted, command, strict=True)
    )


def _may_be(wanted: list[str], words: list[str], unknown: str) -> bool:
    """Tells whether a command may fit a deny pattern, whatever its path, its wrappers and the place of its options."""
    is_open = wanted[-1] == "*"
    if not (wanted := wanted[:-1] if is_open else wanted):
        return True
    is_wrapped = program_name(words[0]) in WRAPPERS
    counts = {0}  # each number of the pattern's words that those seen so far may stand for
    for previous, word in zip(["", *words], words, strict=False):
        is_option = word.startswith("-") or previous.startswith("-")  # or an option's value
        following = {0} if is_wrapped else set()
        for count in counts:
            if count == len(wanted):
                following |= {count} if is_open else set()
                continue
            text, pattern = (word, wanted[count]) if count else (program_name(word), program_name(wanted[0]))
            # A variable counts as the denied word only where it names the program or the subcommand.
            may_hide = not previous or (count and not is_option and not pattern.startswith("-"))
            if _fits(text, pattern) or (
                may_hide and unknown in text and _fits(pattern, text.replace(unknown, "*"))
            ):
                following.add(count + 1)
            if count and (is_option or pattern.startswith("-")):
                following.add(count)
        counts = following
    return len(wanted) in counts

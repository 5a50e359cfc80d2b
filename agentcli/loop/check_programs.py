"""The programs without which a check cannot pass, and a shell line that looks for them."""

import re
from shlex import quote
from typing import NamedTuple

from agentcli.tools.rules.programs import program_name
from agentcli.tools.rules.shell_search import UNKNOWN, leading_commands

_FIRST_CODE, _MAX_PROGRAMS = 10, 40
# Any other command may build or install the next one, as in `make && ./a.out`.
_MAKES_NO_PROGRAM = re.compile(
    r"(?:\S*python[\d.]* -m |uv run |npx )?"
    r"(?:black|cat|diff|echo|eslint|false|flake8|grep|head|isort|jest|mypy|prettier|printf|pylint|pyright|pytest"
    r"|ruff|set|shellcheck|sleep|tail|tee|test|true|unittest|vitest|cargo (?:fmt|clippy)|go vet|git diff)(?: |$)"
)


class Search(NamedTuple):
    """A shell line that prints nothing, and whose exit code says which program it did not find."""

    line: str
    problems: dict[int, str]  # the cause and the fix, by exit code


def search_for_programs(check: str) -> Search | None:
    """Returns None if nothing can be said before the check runs."""
    steps, problems = [], dict[int, str]()

    def require(test: str, problem: str) -> None:
        problems[code := _FIRST_CODE + len(problems)] = problem
        steps.append(f"{test} >/dev/null 2>&1 || exit {code}")

    for command in leading_commands(check)[:_MAX_PROGRAMS]:
        words = _unwrapped(command)
        if not (words and _is_literal(name := words[0])):
            break
        if name == "cd":
            if len(words) != 2 or not _is_literal(words[1]):
                break
            steps.append(f"cd {_quoted(words[1])} >/dev/null 2>&1 || exit 0")
            continue
        if "/" in name:
            require(f"test -e {_quoted(name)}", f"{name} does not exist where it runs")
            require(f"test -x {_quoted(name)}", f"{name} is not executable (chmod +x)")
        else:
            require(f"command -v {quote(name)}", f"{name} is not on the PATH where it runs")
        if not _MAKES_NO_PROGRAM.match(" ".join([program_name(name), *words[1:]])):
            break
    return Search("\n".join(steps), problems) if problems else None


def _unwrapped(words: list[str]) -> list[str]:
    """Drops `env A=1`, `timeout 60` and the like from the front of a command."""
    while True:
        match words:
            case ["env" | "exec" | "time" | "nice" | "nohup", *rest]:
                words = rest
            case ["timeout", limit, *rest] if limit[:1].isdigit():
                words = rest
            case [first, *rest] if re.match(r"\w+=", first):
                words = rest
            case _:
                return words


def _is_literal(word: str) -> bool:
    return bool(word) and not re.search(rf"^-|^~[^/]|[*?\[{{{UNKNOWN}]", word)


def _quoted(path: str) -> str:
    return f"~/{quote(path[2:])}" if path.startswith("~/") else quote(path)

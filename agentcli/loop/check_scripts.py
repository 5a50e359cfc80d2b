"""The files that say what a check does: the scripts and task files that its line runs, and those that they run."""

import ast
import json
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from agentcli.core.errors import ToolError
from agentcli.tools.rules.programs import SHELLS, WRAPPERS, program_name
from agentcli.tools.rules.shell_search import UNKNOWN, all_commands

Part = Callable[[str], str]  # takes a file's text, and returns what the check runs of it

_MAX_BYTES = 1 << 20
_MAX_FOLDERS = 16
_INTERPRETER = re.compile(r"(?:python|pypy|node|tsx|ts-node|deno|bun|ruby|perl|php|lua|source|\.)[\d.]*")
_RUNNERS = {"uv", "poetry", "pdm", "pipenv", "hatch", "pixi", "conda", "bundle", "coverage", "cross-env"}
_PACKAGE_MANAGERS = {"npm", "pnpm", "yarn", "bun", "npm-run-all", "run-s", "run-p"}
_TASK_FILES = {
    **dict.fromkeys(["make", "gmake"], ("GNUmakefile", "makefile", "Makefile")),
    "just": ("justfile", "Justfile", ".justfile"),
    "tox": ("tox.ini", "tox.toml"),
    "nox": ("noxfile.py",),
}
_FILE_OPTIONS = ("-f", "--file", "--makefile", "--justfile", "--noxfile", "-c", "--conf")
_FOLDER_OPTIONS = ("-C", "--directory", "--prefix", "--cwd", "--dir")
_STARTS_PROCESS = {"run", "run_always", "call", "check_call", "check_output", "Popen", "system"}
_RULE = re.compile(
    r"^(?![\w. ]+[?+!]?= )@?([^\s#:=][^:=\n]*(?:=[^:\n]*)??)::?(?!=)([^\n;]*);?(.*(?:\n(?:[ \t#].*)?$)*)",
    re.M,
)


def scripts_of(line: str, directory: Path, locate: Callable[[Path], Path] = Path) -> dict[Path, list[Part]]:
    """Returns each file that a line may run, whether or not it exists, with the parts of it that count.

    `locate` says where the file is that a command finds at a path.
    """
    search = _Search(locate)
    search.shell(line, directory)
    return search.found


def read_script(path: Path) -> str:
    """Returns a file's text, which is empty if it is no small file that can be read."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _MAX_BYTES:
            return path.read_text("utf-8-sig", "replace")
    return ""


class _Search:
    def __init__(self, locate: Callable[[Path], Path]) -> None:
        self._locate = locate
        self.found: dict[Path, list[Part]] = {}
        self._seen: set[tuple[object, ...]] = set()

    def shell(self, script: str, folder: Path, beside: Path | None = None) -> None:
        """`beside` is the folder of the script's file, for which a variable in a path usually stands."""
        try:
            commands = all_commands(script)[::-1]
        except ToolError:
            return
        # After a subshell, or in a script, an earlier folder may be the current one again.
        goes_back, folders = beside or re.search(r"[(']|\|\||cd -|pushd", script), [folder]
        for words in commands:
            if words[0] in ("cd", "pushd") and words[1:]:
                entered = [path for each in folders for path in _paths(words[-1], each, beside)]
                folders = list(dict.fromkeys([*folders, *entered] if goes_back else entered))[:_MAX_FOLDERS]
            for each in folders:
                self._command(words, each, beside)

    def _command(self, words: list[str], folder: Path, beside: Path | None) -> None:
        name, arguments = program_name(words[0]), words[1:]
        if "/" in words[0]:
            self._script(words[0], folder, beside)
        if name in _TASK_FILES:
            self._task_file(name, arguments, folder)
        if name in _PACKAGE_MANAGERS:
            self._package_scripts(arguments, folder)
        if name in SHELLS or _INTERPRETER.fullmatch(name):
            self._interpreter(name, arguments, folder, beside)
        elif name in WRAPPERS or name in _RUNNERS:
            rest = _wrapped_command(arguments)
            if rest and rest[0].endswith(".py"):
                self._script(rest[0], folder, beside)
            elif rest:
                self._command(rest, folder, beside)

    def _interpreter(self, name: str, arguments: list[str], folder: Path, beside: Path | None) -> None:
        for at, word in enumerate(arguments):
            if word == "-m" and name.startswith("py") and (rest := arguments[at + 1 :]):
                for file in (f"{rest[0].replace('.', '/')}{end}" for end in (".py", "/__main__.py")):
                    self._script(file, folder, beside)
                self._command(rest, folder, beside)
                return
            if word in ("--test", "test") or re.fullmatch(r"-[a-z]*c", word):
                return  # test files, or code in the line itself
            is_value = at and arguments[at - 1] in ("-W", "-X", "-r", "--require", "--import")
            if not (word.startswith("-") or is_value or word in ("run", "pipefail")):
                self._script(word, folder, beside)
                return

    def _script(self, word: str, folder: Path, beside: Path | None) -> None:
        for path in _paths(word, folder, beside):
            if self._is_new(path, folder) and "\0" not in (text := self._add(path)):
                first_line = text.partition("\n")[0]
                if path.suffix == ".py" or re.match(r"#!.*python", first_line):
                    for line in _lines_in_python(text):
                        self.shell(line, folder, path.parent)
                elif path.suffix in ("", ".sh", ".bash") and not re.match(r"#!(?!.*sh\b)", first_line):
                    self.shell(text, folder, path.parent)

    def _task_file(self, program: str, arguments: list[str], folder: Path) -> None:
        folder = _joined(folder, _option(arguments, _FOLDER_OPTIONS) or ".")
        named = _option(arguments, _FILE_OPTIONS)
        goals = [word for word in arguments if re.fullmatch(r"[^-\d=][^=]*", word) and word != named]
        if not self._is_new(program, folder, named, *goals):
            return
        if program == "just" and not named:  # it looks upwards for its file
            places = (
                each
                for each in (folder, *folder.parents)
                for name in _TASK_FILES[program]
                if (each / name).exists()
            )
            folder = next(places, folder)
        for name in [named] if named else _TASK_FILES[program]:
            text = self._add(_joined(folder, name))
            if program == "nox":
                lines = list(_lines_in_python(text))
            elif program == "tox":
                lines = re.findall(
                    r"^(?:commands\w*\s*=|[ \t])(.*)", re.sub(r"\{tox_?\w+\}", ".", text), re.M
                )
            else:
                for included in re.findall(r"^(?:-?include|import\??) +(.*)", text, re.M):
                    for word in included.split():
                        text += "\n" + self._add(_joined(folder, word.strip("'\"")))
                lines = list(_recipes(text, goals))
            for line in lines:
                self.shell(line, folder)
        if program == "tox":
            self._add(folder / "pyproject.toml", _tox_table)

    def _package_scripts(self, arguments: list[str], folder: Path) -> None:
        folder = _joined(folder, _option(arguments, _FOLDER_OPTIONS) or ".")
        folder = next(
            (each for each in (folder, *folder.parents) if (each / "package.json").exists()), folder
        )
        for word in arguments[: arguments.index("--")] if "--" in arguments else arguments:
            name = "test" if word in ("t", "tst") else word
            if self._is_new("package.json", folder, name):
                text = self._add(folder / "package.json", partial(_package_entries, name))
                for line in _entries(name, text).values():
                    self.shell(str(line), folder)

    def _add(self, path: Path, part: Part = str) -> str:
        path = self._locate(path)
        for each in {path, self._locate(Path(os.path.realpath(path)))}:
            self.found.setdefault(each, []).append(part)
        return read_script(path)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _wrapped_command(arguments: list[str]) -> list[str]:
    """Skips a wrapper's own words. One that follows an option is its value, unless it looks like a command."""
    for at, word in enumerate(arguments):
        is_value = at and arguments[at - 1].startswith("-") and arguments[at - 1] != "--"
        is_own = word in ("run", "exec") or re.match(r"[-\d]|\w+=", word)
        if not is_own and (not is_value or _looks_like_command(word)):
            return arguments[at:]
    return []


def _looks_like_command(word: str) -> bool:
    name = program_name(word)
    is_known = name in (*SHELLS, *_TASK_FILES, *_PACKAGE_MANAGERS, "pytest", "jest", "vitest", "ruff", "mypy")
    is_path = word.startswith(("./", "../")) or word.endswith((".py", ".sh"))
    return "=" not in word and word != "." and (is_known or is_path or bool(_INTERPRETER.fullmatch(name)))


def _paths(word: str, folder: Path, beside: Path | None) -> list[Path]:
    if UNKNOWN not in word:
        return [_joined(folder, word)]
    rest = word.rpartition(UNKNOWN)[2]
    return [_joined(each, f".{rest}") for each in (folder, beside) if each and rest[:1] in ("", "/")]


def _joined(folder: Path, word: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(word.replace(UNKNOWN, "."))))


def _option(arguments: list[str], names: tuple[str, ...]) -> str | None:
    words = [part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    return next((words[at + 1] for at, word in enumerate(words[:-1]) if word in names), None)


def _recipes(text: str, goals: list[str]) -> Iterator[str]:
    """Yields the lines that a Makefile or a justfile runs for some goals, or else for its first."""
    text = text.replace("\\\n", " ")
    values = {"MAKE": "make"} | dict(re.findall(r"^(\w+) *[:?]?= *(.*)", text, re.M))
    text = re.sub(r"\$[({](\w+)[)}]", lambda match: values.get(match[1], "${unknown}"), text)
    rules = [(targets.split(), needs, recipe) for targets, needs, recipe in _RULE.findall(text)]
    known = [target for targets, _, _ in rules for target in targets if not target.startswith(".")]
    wanted = [goal for goal in goals if goal in known] or known[:1]
    for goal in wanted:
        for targets, needs, recipe in rules:
            if goal in targets:
                wanted += [each for each in needs.split() if each in known and each not in wanted]
                yield from (line.strip().lstrip("@-+") for line in recipe.splitlines())


def _lines_in_python(text: str) -> Iterator[str]:
    """Yields the commands that Python code starts with literal words."""
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _STARTS_PROCESS:
                given = [each for argument in node.args for each in getattr(argument, "elts", [argument])]
                words = [
                    str(getattr(each, "value", "")) if isinstance(each, ast.Constant) else "python"
                    for each in given
                ]
                yield words[0] if len(words) == 1 else shlex.join(words)


def _entries(name: str, text: str) -> dict[str, Any]:
    """Returns the scripts of a package.json that run for a name or a pattern."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        patterns = name, f"pre{name}", f"post{name}"
        scripts = json.loads(text)["scripts"].items()
        return {key: line for key, line in scripts if any(fnmatch(key, each) for each in patterns)}
    return {}


def _package_entries(name: str, text: str) -> str:
    return "".join(f"{key}: {line}\n" for key, line in sorted(_entries(name, text).items()))


def _tox_table(text: str) -> str:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return json.dumps(tomllib.loads(text)["tool"]["tox"], indent=1, default=str) + "\n"
    return ""

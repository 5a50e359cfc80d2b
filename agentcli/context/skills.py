"""Skills in the Agent Skills format: finding them, listing them for the model, and loading one."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agentcli.context.project_files import ProjectFiles, home, markdown_files
from agentcli.context.skill_arguments import fill
from agentcli.core.errors import ToolError, UsageError, unknown
from agentcli.core.files import names_in, project_of
from agentcli.core.messages import Json
from agentcli.core.text import read_bytes
from agentcli.tools.schema import object_schema
from agentcli.tools.tool import Tool, ToolContext

TOOL = "skill"
TOOL_DESCRIPTION = "Load the instructions of a listed skill, which you then follow."
_FOLDERS = (".agents/skills", ".claude/skills")
_COMMAND_FOLDERS = (".claude/commands", ".codex/prompts")
_FILE_NAMES = ("SKILL.md", "skill.md")
_NAME = r"\w[\w.:-]{0,63}"
_MAX_FILE = 256_000
_MAX_DESCRIPTION = 1_024
_MAX_SKILLS = 500


@dataclass(frozen=True, kw_only=True)
class Skill:
    name: str
    description: str
    body: str
    path: Path
    scope: str  # "project", "user" or "built-in"
    argument_hint: str = ""
    for_model: bool = False
    for_user: bool = True
    is_command: bool = True  # it is one file, with no folder of its own
    is_fresh: bool = False  # run as `/NAME`, it does not see the conversation so far
    reads_diff: bool = False

    def describe(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "scope": self.scope,
            "path": str(self.path),
            "modelInvocable": self.for_model,
            "userInvocable": self.for_user,
        }

    def instructions(self, typed: str | None = None) -> str:
        """Returns its text, with what was typed after `/NAME`. Piped input follows a blank line, and is no argument."""
        # The sandbox shows the user's skills where they really are, without the links that lead there.
        folder = os.path.realpath(self.path.parent) if self.scope == "user" else str(self.path.parent)
        body, rest = self.body.replace("${CLAUDE_SKILL_DIR}", folder), ""
        notes = [] if self.is_command else [f"From the skill {self.name}. Its own files are in {folder}."]
        if re.search(r"(?<!\S)!`", body):
            notes.append("A command written as !`…` has not been run; run it if you need its output.")
        if typed is not None:
            arguments, _, piped = typed.strip().partition("\n\n")
            body, has_all = fill(body, arguments, is_command=self.is_command)
            rest = piped if has_all else typed.strip()
        return "\n\n".join(filter(None, [body, f"({' '.join(notes)})" if notes else "", rest]))


def find_skills(files: ProjectFiles) -> dict[str, Skill]:
    """Reads the skills and command files in reach. Of two with one name, the nearer to the working directory wins."""
    workspace, found = files.workspace, dict[str, Skill]()
    # A worktree lacks the skills that git ignores, so the checkout that it stands for is searched too.
    bases = [
        each
        for start in filter(None, [workspace.directory, workspace.source])
        for each in (start, *start.parents)
        if each.is_relative_to(project_of(start)) and each != home()
    ]
    for base in (*bases, None):
        for path, command in _files_in(base or home()):
            if len(found) == _MAX_SKILLS:
                files.warn(f"only the first {_MAX_SKILLS} skills are used")
                return found
            try:
                skill = _read(files, path, files.resolve(path, base), "project" if base else "user", command)
                found.setdefault(skill.name, skill)
            except UsageError as error:
                files.warn(f"a skill was left out: {error}")
    return found


def by_command(skills: Mapping[str, Skill]) -> dict[str, Skill]:
    """The skills that the user can run. One such as `git:ship` is also `ship`, if nothing else is."""
    runnable = {name: skill for name, skill in skills.items() if skill.for_user}
    counts = Counter(name.rpartition(":")[2] for name in skills)
    short = {name.rpartition(":")[2]: skill for name, skill in runnable.items()}
    return runnable | {name: skill for name, skill in short.items() if counts[name] == 1}


def invoked(text: str, skills: Mapping[str, Skill]) -> tuple[Skill, str] | None:
    """Returns the skill that a text starts with as `/NAME`, and the rest of the text."""
    match = re.match(rf"/({_NAME})(?!\S)", text)
    skill = by_command(skills).get(match[1]) if match else None
    return (skill, text[match.end() :]) if match and skill else None


def listing(skills: Mapping[str, Skill], limit: int, warn: Callable[[str], None]) -> str:
    """Lists the skills that the model may load. To fit `limit` characters, the longest descriptions are cut."""
    offered = [each for each in skills.values() if each.for_model]
    lengths, room, longest = sorted(len(each.description) for each in offered), limit, _MAX_DESCRIPTION
    for index, length in enumerate(lengths):
        if length > (share := room // (len(lengths) - index)):
            longest = share
            warn(
                f"the descriptions of {len(offered)} skills exceed {limit:,} characters, so {len(lengths) - index} "
                f"are cut to {share}; set `disable-model-invocation: true` in those that only you run"
            )
            break
        room -= length
    lines = [f"Skills. When one fits the task, load it with the {TOOL} tool before you start:"]
    for skill in offered:
        lines.append(
            f"- {skill.name}: {skill.description[:longest]}{'…' * (len(skill.description) > longest)}"
        )
    return "\n".join(lines)


def own_folders() -> list[Path]:
    """Lists where the user's own skills really are, so that the model may read the files that they refer to."""
    places = []
    for path in (path for folder in _FOLDERS for path in _skill_files(home() / folder)):
        target = Path(os.path.realpath(path))
        places += [
            Path(os.path.realpath(path.parent)),
            *([target.parent] if target.name == path.name else []),
        ]
    return [each for each in dict.fromkeys(places) if not home().is_relative_to(each)]


def skill_tool(skills: Mapping[str, Skill]) -> Tool:
    """Makes the tool. Its schema names no skill, so that a new one does not change the start of the request."""

    async def load(args: Json, _: ToolContext) -> str:
        offered = {name: skill for name, skill in skills.items() if skill.for_model}
        if args["name"] not in offered:
            raise ToolError(unknown("skill", args["name"], offered))
        return offered[args["name"]].instructions()

    return Tool(
        name=TOOL,
        description=TOOL_DESCRIPTION,
        parameters=object_schema({"name": {"type": "string"}}),
        execute=load,
    )


def _files_in(base: Path) -> Iterator[tuple[Path, str]]:
    """Yields each SKILL.md, and then each command file with its name, which has its folders before colons."""
    for folder in _FOLDERS:
        yield from ((path, "") for path in _skill_files(base / folder))
    for commands in (base / each for each in _COMMAND_FOLDERS):
        for path in markdown_files(commands):
            yield path, ":".join(path.relative_to(commands).with_suffix("").parts)


def _skill_files(folder: Path, depth: int = 2) -> Iterator[Path]:
    """Yields each SKILL.md. A folder without one may be a group of skills."""
    with suppress(OSError):
        for name in sorted(names_in(folder))[: _MAX_SKILLS + 1]:
            if path := next(filter(os.path.lexists, (folder / name / each for each in _FILE_NAMES)), None):
                yield path
            elif depth > 1 and os.path.realpath(folder / name) != os.path.realpath(folder):
                yield from _skill_files(folder / name, depth - 1)


def _read(files: ProjectFiles, path: Path, target: Path, scope: str, command: str) -> Skill:
    if len(data := read_bytes(target, _MAX_FILE)) > _MAX_FILE:
        raise UsageError(f"{path} is larger than {_MAX_FILE:,} bytes; move the details to other files")
    from agentcli.context.frontmatter import split_frontmatter

    header, body = split_frontmatter(files.text(data, path), str(path))
    if not (description := header.get("description") or body.partition("\n")[0].strip("# ")):
        raise UsageError(f"{path} has no description and no instructions")
    names = (
        ["-".join(command.split())]
        if command
        else [header.get("name", ""), "-".join(path.parent.name.split())]
    )
    name = next((each for each in names if re.fullmatch(_NAME, each)), None)
    if name is None:
        raise UsageError(f"{path} needs a name of at most 64 letters, digits and hyphens")
    return Skill(
        name=name,
        description=description[:_MAX_DESCRIPTION],
        body=body or description,
        path=path,
        scope=scope,
        argument_hint=header.get("argument-hint", ""),
        for_model=header.get("disable-model-invocation", "").lower() not in ("true", "yes", "on"),
        for_user=header.get("user-invocable", "").lower() not in ("false", "no", "off"),
        is_command=bool(command),
        is_fresh=header.get("context") == "fork",
    )

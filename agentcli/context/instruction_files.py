"""The user's and the project's instruction files: AGENTS.md, CLAUDE.md, their kin, and what they import."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agentcli.config.paths import default_config_directory
from agentcli.context.markdown import sections, without_code
from agentcli.context.project_files import ProjectFiles, home, markdown_files
from agentcli.core.errors import ToolError, UsageError
from agentcli.core.messages import ToolCall, encode, fenced
from agentcli.core.text import read_bytes
from agentcli.tools.files.globs import glob_regex

MAX_BYTES = 64_000  # of all files together; one file gets at most half
_AGENTS, _OVERRIDE = "AGENTS.md", "AGENTS.override.md"
_SHARED = (_OVERRIDE, _AGENTS, "CLAUDE.md", ".claude/CLAUDE.md")
_PERSONAL = ("AGENTS.local.md", "CLAUDE.local.md")
_RULES = ".claude/rules"
_IMPORT = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s`#)*])+)")
_MAX_IMPORT_DEPTH = 5
_MAX_FILES = 200
_PATH_TOOLS = ("read_file", "write_file", "edit_file", "grep", "glob")
_MAX_COMMAND = 1_000  # characters of a shell line that are searched for paths
_CUT = "\n[The rest of this file was left out for its length. Read it if you need it.]"


class InstructionFile(NamedTuple):
    path: Path
    text: str = ""  # as the model gets it; empty if the file is left out
    note: str = ""  # why it is left out or cut short


@dataclass
class _Source:
    """The files that speak of one folder, or else the user's own."""

    heading: str
    paths: list[Path]
    rules: list[Path]
    folder: Path | None  # the project's folder that offers them
    texts: list[str] = field(default_factory=list)  # of those that have been read
    sections: set[str] = field(default_factory=set)

    def take_new_part(self, text: str) -> str:
        """Drops what an earlier file has said. A CLAUDE.md is often a copy of AGENTS.md, with additions."""
        new = text
        for earlier in self.texts:
            new = f"\n{new}\n".replace(f"\n{earlier}\n", "\n").strip()
        new = "".join(each for each in sections(new) if each.strip() not in self.sections).strip()
        self.texts.append(text)
        self.sections.update(each for each in map(str.strip, sections(text)) if "\n" in each)
        return new


def instructions(
    files: ProjectFiles, config: Path, touched: Collection[Path], sent: Collection[Path], limit: int
) -> list[InstructionFile]:
    """Reads the user's own files, then each folder's. Earlier ones get room first.

    A folder or a scoped rule counts once one of its paths is `touched`, and while its file is among the `sent`.
    """
    root = files.root
    deeper = [
        *(_folder_of(path) for path in sent),
        *(each if os.path.isdir(each) else each.parent for each in touched),
    ]
    folders = dict.fromkeys(
        folder
        for each in (files.workspace.directory, *filter(None, deeper))
        if os.path.realpath(each) == str(each)
        for folder in files.folders_down_to(each)
    )
    own = Path(os.path.realpath(config.parent))
    # A config may be kept in a checkout, and what lies beside it is then no more trusted than the rest.
    is_in_checkout = own.is_relative_to(root) and config.parent != default_config_directory()
    paths = [home() / ".codex" / _OVERRIDE, home() / ".codex" / _AGENTS, home() / ".claude/CLAUDE.md"]
    heading, beside_config = "The user's own instructions", [own / _OVERRIDE, own / _AGENTS]
    sources = [_Source(heading, paths if is_in_checkout else beside_config + paths, [home() / _RULES], None)]
    if is_in_checkout and own not in folders:
        sources.append(_Source(heading, beside_config, [], own))
    for folder in folders:
        scope = "this project" if folder == root else f"work under {folder.relative_to(root)}/"
        named = [folder / name for name in (*_SHARED, *_PERSONAL)]
        sources.append(_Source(f"Instructions for {scope}", named, [folder / _RULES], folder))
    reader = _Reader(files, touched, sent, limit)
    for source in sources:
        reader.read(source)
    return list(reader.found.values())


def touched_paths(files: ProjectFiles, call: ToolCall) -> Iterator[Path]:
    """Yields the project's paths that a call names. A shell line is read word by word."""
    if call.name == "shell":
        names = re.findall(r"[^\s\"'`;|&<>()=:]+", str(call.args.get("command", ""))[:_MAX_COMMAND])
    else:
        names = [str(call.args.get("path") or ".")] if call.name in _PATH_TOOLS else []
    root = files.root
    for name in dict.fromkeys(names):
        with suppress(ToolError, ValueError, OSError):  # the directory is gone, or this cannot be a path
            path = files.workspace.path(name[:4096])
            if path.is_relative_to(root) and (os.path.lexists(path) or "/" in name or call.name != "shell"):
                yield path


class _Reader:
    def __init__(
        self, files: ProjectFiles, touched: Collection[Path], sent: Collection[Path], limit: int
    ) -> None:
        self.found: dict[Path, InstructionFile] = {}
        self._files = files
        self._touched = touched
        self._sent = sent
        self._limit = self._room = limit
        self._targets: dict[Path, Path] = {}  # the name under which each real file was met

    def read(self, source: _Source) -> None:
        rules = [path for folder in source.rules for path in markdown_files(folder)]
        # Personal files come last, so that they win.
        for path in sorted(
            filter(os.path.lexists, [*source.paths, *rules]), key=lambda each: each.name in _PERSONAL
        ):
            override = self.found.get(path.with_name(_OVERRIDE))
            if path.name == _AGENTS and override and override.text and path not in self.found:
                self._targets.setdefault(Path(os.path.realpath(path)), path)
                self.found[path] = InstructionFile(path, note=f"{_OVERRIDE} replaces it")
            else:
                self._add(path, source, source.heading, is_rule=path in rules)

    def _add(
        self, path: Path, source: _Source, heading: str, *, is_rule: bool = False, depth: int = 0
    ) -> None:
        if path in self.found and (self.found[path].text or not depth):
            return
        if len(self.found) >= _MAX_FILES:
            self._files.warn(f"only the first {_MAX_FILES} instruction files are used")
            return
        try:
            target = self._files.resolve(path, source.folder, is_import=depth > 0)
            if first := self._targets.get(target):
                self.found.setdefault(path, InstructionFile(path, note=f"it is the same file as {first}"))
                return
            text = self._files.text(read_bytes(target), path).strip()
            scope, text = _split_scope(text, path) if is_rule else ([], text)
        except UsageError as error:
            self.found[path] = InstructionFile(path, note=str(error))
            self._files.warn(f"instructions were left out: {error}")
            return
        if scope and not (path in self._sent or self._is_touched(scope, source.folder or self._files.root)):
            self.found[path] = InstructionFile(path, note=f"it waits for a call on {', '.join(scope)}")
            return
        self._targets[target] = path
        if scope:
            heading = f"{heading}, only where a path matches {', '.join(scope)}"
        new = text if scope else source.take_new_part(text)
        if new.removeprefix("@").removeprefix("./") == _AGENTS and path.with_name(_AGENTS) in self.found:
            new = ""
        if not new:
            self.found[path] = InstructionFile(
                path, note="it adds nothing to the others" if text else "it is empty"
            )
        elif (kept := self._keep(path, heading, new)) and depth < _MAX_IMPORT_DEPTH:
            for imported in self._imports(kept, path, target):
                self._add(imported, source, f"Imported by {self._shown(path)}", depth=depth + 1)

    def _keep(self, path: Path, heading: str, text: str) -> str:
        """Adds as much of a file as there is room for, and returns that."""
        kept, limit = _head(text, min(self._room, self._limit // 2)), self._limit
        self._room -= len(encode(kept))
        sent = f"{heading}, from {self._shown(path)}:" + (f"\n{fenced(kept)}" if kept else "")
        if kept == text:
            self.found[path] = InstructionFile(path, sent)
        else:
            note = f"cut short: instructions are limited to {limit // 2:,} bytes a file and {limit:,} in all"
            self.found[path] = InstructionFile(path, sent + _CUT, note)
            self._files.warn(f"{path} was {note}")
        return kept

    def _imports(self, text: str, path: Path, target: Path) -> Iterator[Path]:
        """Yields the files named as `@path`. Any other such word is prose, such as a person or a package."""
        for word in dict.fromkeys(_IMPORT.findall(without_code(text))):
            name = os.path.expanduser(word.rstrip(".,;:!?").replace("\\ ", " "))
            places = [Path(os.path.normpath(each.parent / name)) for each in (target, path)]
            if found := next(filter(os.path.isfile, places), None):
                yield found
            elif name.endswith(".md"):  # a personal file that the team's one names may well be missing
                self.found.setdefault(
                    places[0], InstructionFile(places[0], note=f"{path} imports it, but it is missing")
                )

    def _is_touched(self, scope: list[str], base: Path) -> bool:
        if not (
            names := [str(each.relative_to(base)) for each in self._touched if each.is_relative_to(base)]
        ):
            return False
        import regex

        for glob in scope:
            try:
                pattern = regex.compile(f"{glob_regex(glob)}(?:/.*)?")
                if any(pattern.fullmatch(name, timeout=0.1) for name in names):
                    return True
            except (ToolError, regex.error, RecursionError, TimeoutError):
                return True  # a rule too many does less harm than one that is lost
        return False

    def _shown(self, path: Path) -> Path:
        sandbox = self._files.workspace.sandbox
        return sandbox.seen_path(path) if sandbox else path


def _split_scope(text: str, path: Path) -> tuple[list[str], str]:
    """Returns the globs in a rule's header, and its text."""
    from agentcli.context.frontmatter import as_list, split_frontmatter

    header, body = split_frontmatter(text, str(path))
    globs = as_list(header.get("paths") or header.get("globs", ""))
    return [] if {"**", "**/*"}.intersection(globs) else globs, body


def _folder_of(path: Path) -> Path | None:
    """Returns the folder that an instruction file speaks of. An imported one has none of its own."""
    for folder in path.parents:
        if path == folder / ".claude/CLAUDE.md" or path.is_relative_to(folder / _RULES):
            return folder
    return path.parent if path.name in (*_SHARED, *_PERSONAL) else None


def _head(text: str, size: int) -> str:
    """Keeps at most `size` bytes, and whole lines if that loses less than half."""
    kept = encode(text[:size])[:size].decode(errors="ignore")
    return kept if kept == text else kept[: kept.rfind("\n", len(kept) // 2) + 1] or kept

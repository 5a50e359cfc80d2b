"""Finding what has changed in a folder since the last look, with a git directory and an index of our own.

The index starts as a copy of the user's, so unchanged files are never read. Their content stays in the user's
repository, and is copied from there only once a file changes.
"""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

from agentcli.core.files import has_git, make_directory
from agentcli.workspace.coverage import (
    CACHE,
    DEPENDENCIES,
    MAX_COPIED,
    MAX_IGNORED,
    REPOSITORY,
    TOO_MANY,
    Coverage,
    Limit,
    Sizes,
    TooLarge,
    can_copy,
    ignored_among,
    place_of,
    stamp_of,
)
from agentcli.workspace.dependencies import PURE_CACHES
from agentcli.workspace.file_versions import (
    ALWAYS_IGNORED,
    COPIED_LIST,
    SUBMODULE,
    Change,
    Version,
    file_status,
    is_direct,
    is_folder,
    is_within,
    join_paths,
    literal_patterns,
    object_id,
    read_raw_diff,
    split_paths,
    versions_in_index,
)
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.secrets import key_places

_MAX_LISTING_SECONDS = 5
_SMALL_FILES, _SMALL_BYTES = 1000, 8 << 20  # a repository this small is copied whole
_PACKED_FROM = 500  # this many files go into one pack, and not into a file each
_SPARE_BYTES = 1 << 20  # of the disk, which copies never take
_INDEX_ENTRY = re.compile(rb"(\d{6} \w+) \d\t([^\0]*)\0[^\0]*?ino: (\d+)")  # of `ls-files --stage --debug`

# These override the user's global settings, so that files are stored and written back byte for byte.
_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding !eol\n"
_CONFIG = """\
[core]
repositoryFormatVersion = 1
fileMode = true
symlinks = true
autocrlf = false
ignoreStat = false
splitIndex = false
untrackedCache = false
sparseCheckout = false
compression = 1
fsync = none
[extensions]
objectFormat = {}
"""


class Scan(NamedTuple):
    changes: list[Change]  # also of files that were only touched, as their permissions may differ
    statuses: dict[str, os.stat_result]  # of those among them that exist
    ignored: Sizes  # the new ones that git ignores
    skipped: dict[str, str]  # all that has no copy, as in `Coverage`
    overflow: TooLarge | None  # set if there was too much that is new, which is then left out


class Entry(NamedTuple):
    path: str
    version: str
    inode: int  # its low 32 bits


class _Repository(NamedTuple):
    """The parts of the user's repository that we read."""

    object_format: str
    index_file: Path
    objects: Path
    info: Path
    copied: Path

    @classmethod
    def at(cls, top: Path) -> Self | None:
        if not has_git(top):
            return None
        asked = (word for name in ("index", "objects", "info", COPIED_LIST) for word in ("--git-path", name))
        lines = os.fsdecode(Git(top).run("rev-parse", "--show-object-format", *asked).stdout).split("\n")[:-1]
        return cls(lines[0], *(top / line for line in lines[1:])) if len(lines) == len(cls._fields) else None


class Snapshots:
    """The caller holds a lock around every use."""

    def __init__(self, path: Path, top: Path, data: Path) -> None:
        places = (data, *(Path(os.path.expanduser(place)) for place in key_places()))
        # No copy is ever made of agentcli's data or of the user's keys.
        self.private = {str(place.relative_to(top)) for place in places if top in place.parents}
        self._path = path
        self._top = top
        self._index = path / "index"
        self._is_borrowed = False  # and not scanned since
        self._unread: list[str] = []  # tracked files that were dropped from the borrowed index
        self.git = Git(top, {"GIT_DIR": path, "GIT_WORK_TREE": top}, is_ours=True)

    @property
    def file_count(self) -> int:
        with suppress(FileNotFoundError), self._index.open("rb") as index:
            return int.from_bytes(index.read(12)[8:])
        return 0

    def prepare(self, last_stamp: str | None) -> str:
        """Starts from the user's index, and again whenever that spares copying many files, as after a checkout.

        It returns `last_stamp`, the result of the call before, if it kept the index.
        """
        repository = _Repository.at(self._top)
        stamp = (
            stamp_of(repository.index_file.stat()) if repository and repository.index_file.exists() else ""
        )
        if not (self._path / "HEAD").exists():
            self._create(repository.object_format if repository else "sha1")
        settings = self._read_settings() if repository else {}
        self._write_excludes(repository, settings)
        if last_stamp is not None and (stamp == last_stamp or not (stamp and self._is_far_behind())):
            return last_stamp
        self._index.unlink(missing_ok=True)
        if repository and stamp:
            try:
                self._borrow_index(repository, settings)
            except GitError:  # a split or sparse index cannot be read apart from its repository
                self._index.unlink(missing_ok=True)
        return stamp

    @contextmanager
    def scan(
        self, skipped: Mapping[str, str], ignored: Sizes, named: Collection[str], *, only_named: bool
    ) -> Iterator[Scan]:
        """Finds and stores what has changed. It counts as seen only once the block has ended without an error.

        `skipped` and `ignored` are from earlier scans. The `named` files are copied wherever they lie.
        """
        room = shutil.disk_usage(self._path).free - _SPARE_BYTES
        before, coverage = dict[str, Version](), Coverage(self.git, self.private, skipped)
        if not only_named:
            before, listed = self._list_candidates(coverage.skipped)
            left = MAX_IGNORED.less(ignored)
            coverage.add(listed, Limit(left.files, min(left.bytes, room // 4)))
        if (self._top / ".git").is_dir() and has_git(self._top):
            coverage.skipped[".git/"] = REPOSITORY
        named, tracked, self._unread = self._watch(named, coverage), set(self._unread), []
        found = versions_in_index(
            self.git, {*coverage.files, *coverage.ignored, *named, *tracked} - before.keys()
        )
        new = {path for path, version in found.items() if not version}
        before |= found if only_named else dict.fromkeys(new)
        statuses = {path: status for path in {*before, *named} if (status := file_status(self._top, path))}
        before |= {path: found[path] for path in named if path in found and path not in statuses}
        # Where a link has taken a folder's place, git does not report the files whose paths now loop.
        if links := {path for path in new & statuses.keys() if stat.S_ISLNK(statuses[path].st_mode)}:
            before |= {each.path: each.version for each in self.entries() if is_within(each.path, links)}
        for path in [path for path in before if path in statuses]:
            if can_copy(self._top / path, statuses[path]):
                coverage.skipped.pop(path, None)
            else:
                coverage.skipped[path] = stamp_of(statuses.pop(path))
        sizes = {path: statuses[path].st_size for path in before if path in statuses}
        unsorted = (new & sizes.keys()) - coverage.files.keys() - coverage.ignored.keys() - tracked
        is_ignored = (coverage.ignored.keys() & sizes.keys() & new) | ignored_among(self.git, unsorted)
        new_ignored = {path: sizes[path] for path in is_ignored - tracked}
        if not MAX_COPIED.holds({path: size for path, size in sizes.items() if path not in new_ignored}):
            raise TooLarge
        if sizes and sum(sizes.values()) > room:
            raise GitError("the disk of agentcli's data directory is too full for the copies")
        gone = [path for path, version in before.items() if version and path not in sizes]
        with TemporaryDirectory(dir=self._path) as folder:
            draft, after = Path(folder, "index"), dict[str, Version]()
            if sizes or gone:
                with suppress(FileNotFoundError):
                    shutil.copy2(self._index, draft)
                git = self.git.with_variables(GIT_INDEX_FILE=draft)
                after = _store(git, sizes, gone, loose=new_ignored.keys() | ignored.keys())
            changes = [Change(path, old, after.get(path)) for path, old in before.items()]
            changes += [Change(path, found[path], found[path]) for path in named if path not in before]
            changes = [
                each for each in changes if (each.before or each.after) and each.path not in coverage.skipped
            ]
            yield Scan(
                changes,
                statuses,
                new_ignored,
                coverage.skipped,
                TooLarge() if coverage.is_too_large else None,
            )
            if draft.exists():
                draft.replace(self._index)

    def entries(self) -> list[Entry]:
        """Lists the index. Inside `scan`, that is as it was before."""
        found = _INDEX_ENTRY.findall(self.git.output("ls-files", "-z", "--stage", "--debug"))
        return [Entry(os.fsdecode(path), version.decode(), int(inode)) for version, path, inode in found]

    def modes(self) -> Iterator[tuple[str, int]]:
        """Yields the `st_mode` of each file in the index, which itself knows only the executable bit."""
        top = f"{self._top}/"
        for path in split_paths(self.git.output("ls-files", "-z")):
            try:  # noqa: SIM105, as `suppress` would double the time in a large repository
                yield path, os.lstat(top + path).st_mode
            except OSError:
                pass

    def forget(self, paths: Collection[str]) -> None:
        if paths:
            self.git.output("update-index", "--force-remove", "-z", "--stdin", stdin=join_paths(paths))

    def prune(self, kept: Iterable[Version]) -> None:
        """Deletes the loose objects that are neither kept nor in the index, and what a failed git left behind."""
        objects = self._path / "objects"
        for path in [*objects.glob("tmp_*"), *objects.glob("*/tmp_*"), *self._path.glob("*.lock")]:
            path.unlink()
        for path in self._path.glob("tmp*"):
            shutil.rmtree(path)
        if loose := {path.parent.name + path.name: path for path in objects.glob("??/*")}:
            used = {
                line.split(maxsplit=2)[1]
                for line in split_paths(self.git.output("ls-files", "-z", "--stage"))
            }
            for oid in loose.keys() - used - {object_id(version) for version in kept if version}:
                loose[oid].unlink()

    def keep(self, versions: Iterable[Version]) -> set[str]:
        """Copies versions from the user's repository, whose `git gc` may drop them. Returns the ids it lacks."""
        missing = _missing(self.git, {object_id(version) for version in versions if version})
        if not (missing and (repository := _Repository.at(self._top))):
            return missing
        borrowing = self.git.borrowing(repository.objects)
        lost = _missing(borrowing, missing)
        if found := missing - lost:
            pack = str(self._path / "objects" / "pack" / "pack")
            borrowing.output("pack-objects", "--quiet", "--window=0", pack, stdin=_lines(found))
        return lost

    def _watch(self, named: Collection[str], coverage: Coverage) -> list[str]:
        """Returns the named paths that are or may become files. A folder with no copy gets a stamp instead."""
        files = []
        for path in named:
            if is_within(path, self.private) or ".git" in path.lower().split("/"):
                continue
            if not is_folder(self._top / path):
                files.append(path)
                continue
            place = place_of(f"{path}/", coverage.skipped)
            if place and coverage.skipped[place] not in (DEPENDENCIES, CACHE) and is_direct(self._top / path):
                coverage.skip(f"{path}/")
        return files

    def _is_far_behind(self) -> bool:
        listed = self.git.output("ls-files", "-z", "--modified", "--others", "--exclude-standard")
        return listed.count(0) >= _PACKED_FROM

    def _create(self, object_format: str) -> None:
        for folder in "objects/pack", "refs", "info":
            make_directory(self._path / folder)
        (self._path / "config").write_text(_CONFIG.format(object_format))
        (self._path / "info" / "attributes").write_text(_ATTRIBUTES)
        (self._path / "HEAD").write_text("ref: refs/heads/unused\n")

    def _read_settings(self) -> dict[str, str]:
        pattern = r"^core\.(autocrlf|attributesfile|excludesfile)$"
        listed = split_paths(Git(self._top).run("config", "-z", "--get-regexp", pattern).stdout)
        return {key: value for key, _, value in (each.partition("\n") for each in listed)}

    def _write_excludes(self, repository: _Repository | None, settings: dict[str, str]) -> None:
        """Ignores what the user's repository ignores."""
        lines = [pattern.encode() for pattern in ALWAYS_IGNORED]
        named = os.path.expanduser(settings.get("core.excludesfile", os.devnull))
        for source in (
            (self._top / named, repository.info / "exclude", repository.copied) if repository else ()
        ):
            with suppress(OSError):
                lines.append(
                    source.read_text("utf-8-sig", "surrogateescape").encode(errors="surrogateescape")
                )
        (self._path / "info" / "exclude").write_bytes(b"\n".join([*lines, b""]))

    def _borrow_index(self, repository: _Repository, settings: dict[str, str]) -> None:
        """Copies the user's index, less the entries that do not say what their file holds."""
        shutil.copy2(repository.index_file, self._index)  # git compares its time with those of the files
        listing = self.git.output("ls-files", "-z", "-v", "--stage")
        # With its entry gone, a submodule is a folder like any other.
        self.forget(
            [os.fsdecode(path) for path in re.findall(rb"\0. 160000 \w+ \d\t([^\0]+)", b"\0" + listing)]
        )
        # Any tag but H marks a file that git was told not to look at, or one with a conflict.
        unreliable = [os.fsdecode(path) for path in re.findall(rb"\0[^H] [^\t]+\t([^\0]+)", b"\0" + listing)]
        own_config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git")
        may_convert = (
            b".gitattributes\0" in listing
            or settings.keys() - {"core.excludesfile"}
            or any((folder / "attributes").exists() for folder in (repository.info, own_config))
        )
        is_small = self.file_count <= _SMALL_FILES
        if may_convert or is_small:
            paths = [line.partition("\t")[2] for line in split_paths(listing)]
            versions = {path: each for path, each in versions_in_index(self.git, paths).items() if each}
            sizes = {path: status.st_size for path in versions if (status := _lstat(self._top, path))}
            stored = _sizes(
                self.git.borrowing(repository.objects), [object_id(versions[each]) for each in sizes]
            )
            # Line endings or a filter make a file differ from what the repository has, and so in size.
            unreliable += [path for path, size in zip(sizes, stored, strict=True) if size != sizes[path]]
            if is_small and sum(sizes.values()) <= _SMALL_BYTES:
                self.keep(versions.values())  # then even a command that deletes .git can be taken back
        self.forget(unreliable)
        self._is_borrowed = True
        self._unread = [path for path in unreliable if not is_within(path, self.private)]

    def _list_candidates(self, skipped: Mapping[str, str]) -> tuple[dict[str, Version], list[str]]:
        """Returns the last version of each file that may have changed, and the new files and folders."""
        limit, excluded = _MAX_LISTING_SECONDS, self._path / "info" / "skipped"
        excluded.write_bytes(_patterns(skipped, self.private))
        others = ("ls-files", "-zo", "--directory", "--no-empty-directory", f"--exclude-from={excluded}")
        try:
            with ThreadPoolExecutor(1) as pool:
                new = pool.submit(self.git.output, *others, timeout=limit)
                touched = read_raw_diff(self.git.output("diff-files", "--raw", "-z", timeout=limit))
                untracked = split_paths(new.result())
            # In a copied repository, every file looks changed until it is read.
            if len(touched) >= _PACKED_FROM and self._is_borrowed:
                self.git.run("update-index", "-q", "--ignore-submodules", "--refresh", timeout=limit)
                touched = read_raw_diff(self.git.output("diff-files", "--raw", "-z", timeout=limit))
        except subprocess.TimeoutExpired:
            raise TooLarge(f"listing its files takes over {limit} seconds") from None
        self._is_borrowed = False
        # Git does not list a folder that has taken the place of a file.
        folders = [f"{each.path}/" for each in touched if not each.after and is_folder(self._top / each.path)]
        untracked += [path for path in folders if is_direct(self._top / path)]
        known = {each.path: each.before for each in touched if not (each.before or "").startswith(SUBMODULE)}
        return known, untracked


def _store(git: Git, present: Collection[str], gone: list[str], loose: Collection[str]) -> dict[str, Version]:
    """Many files go into one pack, apart from the `loose` ones, whose copies are to be deleted one by one."""
    if gone:
        git.output("update-index", "--force-remove", "-z", "--stdin", stdin=join_paths(gone))
    packed = {path for path in present if path not in loose}
    packed = packed if len(packed) >= _PACKED_FROM else set()
    for each, paths in (
        (git.with_settings({"core.bigFileThreshold": 0}), packed),
        (git, set(present) - packed),
    ):
        if paths:
            adding = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
            each.output(*adding, stdin=join_paths(sorted(paths)))
    return versions_in_index(git, present)


def _patterns(skipped: Mapping[str, str], private: Iterable[str]) -> bytes:
    """Returns the lines that keep git out of what has no copy."""
    lines = [f"{name}\n".encode() for name in (".DS_Store", *(f"{each}/" for each in PURE_CACHES))]
    lines.append(literal_patterns([*private, *(path for path in skipped if path.endswith("/"))]))
    for path in (path for path, mark in skipped.items() if mark == TOO_MANY):
        lines.append(b"*".join(literal_patterns([path]).rsplit(rb"\*", 1)))
    return b"".join(lines)


def _sizes(git: Git, oids: Collection[str]) -> list[int | None]:
    lines = git.output("cat-file", "--buffer", "--batch-check=%(objectsize)", stdin=_lines(oids)).splitlines()
    return [int(line) if line.isdigit() else None for line in lines]


def _missing(git: Git, oids: set[str]) -> set[str]:
    return {oid for oid, size in zip(oids, _sizes(git, oids) if oids else (), strict=True) if size is None}


def _lines(words: Iterable[str]) -> bytes:
    return "".join(f"{word}\n" for word in words).encode()


def _lstat(top: Path, path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(f"{top}/{path}")
    return None

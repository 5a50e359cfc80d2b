"""The git directory that a worktree's sandboxed commands use, in place of the user's repository.

Commands see its folder read-only, apart from the two places that are marked:

    repository/        writable: HEAD, the index, the stash and new objects
    heads/agentcli/    writable: the thread's branch. `repository/refs/heads` is a link to `heads`
    config, packed-refs, exclude, attributes, hooks/    made from the user's
    borrowed/          where the user's objects are mounted
    real/.git          where the user's repository is mounted, for commands outside the sandbox
"""

import json
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from agentcli.core.files import make_directory, remove_tree, write_private
from agentcli.workspace.copying import copy_file
from agentcli.workspace.file_versions import COPIED_LIST, join_paths, split_paths
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.repositories import Repository, read_if_there
from agentcli.workspace.untrusted_git import import_commit, open_file, read_ref

_CLOCK_TICK_NS = 20_000_000  # two changes within one tick can leave a folder with the same time


@dataclass
class _Record:
    git_directory: str  # the worktree's own, in the user's repository
    common: str
    object_format: str
    synced: str = ""  # the commit at which both sides last had the branch
    watched: dict[str, int] = field(default_factory=dict)  # the times of what the copies were made from
    alternates: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)


class PrivateGit:
    """The caller holds a lock around whatever writes."""

    def __init__(self, folder: Path, top: Path, branch: str, base: str) -> None:
        self._folder = folder
        self._top = top
        self._branch = branch
        self._base = base
        self._writable = folder / "repository"
        self._ref = folder / "heads" / branch
        self._record_file = folder / "record.json"

    def exists(self) -> bool:
        return self._record_file.exists()

    def is_in_step(self) -> bool:
        """Tells, without running git, that `sync` has nothing to do."""
        if not self.exists():
            return False
        record = self._load()
        is_same = all(_time_of(path) == seen for path, seen in record.watched.items())
        return bool(record.watched) and is_same and self._tip() == record.synced

    def sync(self) -> None:
        """Brings the branch to the same commit on both sides, and shows the user's other refs as they are now."""
        record = self._load() if self.exists() else self._create()
        repository = self._repository(record)
        watched = _watch(repository)
        refs = repository.refs()
        theirs, ours = refs.pop(f"refs/heads/{self._branch}", ""), self._tip()
        self._describe(repository, refs)
        record.alternates = [str(each) for each in repository.alternates()]
        kept_on = None
        if ours and ours != theirs and (ours != record.synced or not theirs):
            try:
                kept_on = self._bring_out(record, ours, theirs, list(refs.values()))
            except GitError as error:
                raise GitError(f"the agent's commits could not be put on {self._branch}: {error}") from None
        elif ours != theirs:
            self._follow(record, theirs)
        else:
            record.synced = ours
        record.watched = watched
        self._save(record)
        if kept_on:
            raise GitError(
                f"{self._branch} was moved from outside while the agent committed. It now has the agent's "
                f"commits, and the others are on {kept_on}; merge that branch to have both"
            )

    def mounts(self, checkout: Path, *, is_confined: bool) -> list[Mount]:
        record, folder = self._load(), self._folder
        common = Path(record.common)
        if not is_confined:
            if not common.is_relative_to(checkout):
                return []
            return [
                Mount(folder, Access.READ),
                Mount(folder / "real" / ".git", Access.WRITE, common),
                Mount(checkout / ".git", Access.READ, folder / "real-pointer"),
            ]
        borrowed = [name for name in ("objects", "lfs/objects") if (common / name).is_dir()]
        return [
            Mount(folder, Access.READ),
            Mount(self._writable, Access.WRITE),
            Mount(self._ref.parent, Access.WRITE),
            *(Mount(self._writable / name, Access.READ, folder / name) for name in ("config", "packed-refs")),
            *(Mount(folder / "borrowed" / name, Access.READ, common / name) for name in borrowed),
            *(Mount(Path(each), Access.READ) for each in record.alternates if os.path.isdir(each)),
            Mount(checkout / ".git", Access.READ, folder / "pointer"),
        ]

    def hide(self, paths: Collection[str]) -> None:
        """Makes git take just these files for unchanged, whatever they hold."""
        record = self._load()
        if sorted(paths) == record.hidden or not (index := open_file(self._writable, "index")):
            return
        with index, self._new_index() as (git, draft):
            draft.write_bytes(index.read())
            written = os.fstat(index.fileno()).st_mtime_ns
            os.utime(draft, ns=(written, written))
            skip_files(git, set(record.hidden).difference(paths), is_skipped=False)
            skip_files(git, paths)
        record.hidden = sorted(paths)
        self._save(record)

    def follow_move(self, git_directory: Path, common: Path) -> None:
        """Takes note of the new place of the user's repository. The next `sync` makes all copies again."""
        if self.exists():
            for link in filter(Path.is_symlink, (self._folder / "real").iterdir()):
                link.unlink()
            self._save(
                replace(self._load(), git_directory=str(git_directory), common=str(common), watched={})
            )

    def unshared(self) -> list[str]:
        """Names the work that is only here: a stash, and branches that the agent made beside its own."""
        if not self.exists():
            return []
        folder, synced = self._ref.parent, self._load().synced
        names = [name for name in os.listdir(folder) if read_ref(folder, name) not in ("", synced)]
        stash = ["a git stash"] if read_ref(self._writable, "refs/stash") else []
        return [*stash, *(f"commits on {folder.name}/{name}" for name in names)]

    def _create(self) -> _Record:
        repository, folder = Repository.at(self._top), self._folder
        remove_tree(self._writable)
        for name in "borrowed/objects", "borrowed/lfs/objects", "real/.git", "tags":
            make_directory(folder / name)
        make_directory(self._ref.parent)
        head = f"ref: refs/heads/{self._branch}"
        repository.start_git_directory(self._writable, head, folder / "borrowed" / "objects")
        for name in "heads", "tags":
            (self._writable / "refs" / name).symlink_to(folder / name)
        for name in "config", "packed-refs":
            (self._writable / name).touch()
        real = folder / "real" / ".git" / repository.git_directory.relative_to(repository.common)
        write_private(folder / "real-pointer", os.fsencode(f"gitdir: {real}\n"))
        write_private(folder / "pointer", os.fsencode(f"gitdir: {self._writable}\n"))
        record = _Record(str(repository.git_directory), str(repository.common), repository.object_format)
        self._follow(record, Git(self._top).commit(f"refs/heads/{self._branch}") or self._base)
        return record

    def _describe(self, repository: Repository, refs: dict[str, str]) -> None:
        excluded = read_if_there(repository.git_directory / COPIED_LIST)
        repository.describe(self._folder, refs, excluded, [("core.hookspath", str(self._folder / "hooks"))])
        with suppress(IsADirectoryError):
            repository.copy_shallow_list(self._writable)
        self._copy_hooks(repository.common)
        # The branches of other threads share the writable folder. A lock on each makes git refuse to move it.
        for name in refs:
            if os.path.dirname(name) == f"refs/heads/{self._ref.parent.name}":
                with suppress(FileExistsError):
                    self._ref.with_name(f"{os.path.basename(name)}.lock").touch(exist_ok=False)

    def _copy_hooks(self, common: Path) -> None:
        """A relative link among the hooks leads into the project, and must do so from both new places."""
        source, hooks, project = common / "hooks", self._folder / "hooks", common.parent
        with TemporaryDirectory(dir=self._folder) as folder:
            make_directory(draft := Path(folder, "new"))
            for hook in (each for each in source.rglob("*") if each.suffix != ".sample"):
                make_directory((copy := draft / hook.relative_to(source)).parent)
                target = Path(os.path.realpath(hook))
                if target.is_relative_to(project) and not target.is_relative_to(common) and target != project:
                    if not hook.is_dir() or hook.is_symlink():
                        copy.symlink_to(target)
                    with suppress(FileExistsError):
                        name = target.relative_to(project).parts[0]
                        (self._folder / "real" / name).symlink_to(project / name)
                elif target.is_file():
                    copy_file(target, copy)
            with suppress(FileNotFoundError):
                hooks.rename(Path(folder, "old"))
            draft.rename(hooks)

    def _bring_out(self, record: _Record, ours: str, theirs: str, others: list[str]) -> str | None:
        """Puts our commit on the user's branch. If that drops commits from outside, it returns their new branch."""
        git, repository, kept_on = Git(self._top), self._repository(record), None
        import_commit(
            self._writable, ours, [*filter(None, [theirs]), *others], repository, self._folder.parent
        )
        if theirs not in ("", record.synced) and not git.succeeds(
            "merge-base", "--is-ancestor", theirs, ours
        ):
            if git.succeeds("merge-base", "--is-ancestor", ours, theirs):
                self._follow(record, theirs)
                return None
            git.output("branch", kept_on := git.free_branch(f"{self._branch}-outside"), theirs)
        self._keep_base(ours)
        ref = f"refs/heads/{self._branch}"
        if git.run("symbolic-ref", "-q", "HEAD").stdout == os.fsencode(f"{ref}\n"):
            git.output("read-tree", "--reset", "-i", ours)
        git.output("update-ref", "-m", "agentcli: the agent's commits", ref, ours, theirs)
        record.synced = ours
        return kept_on

    def _follow(self, record: _Record, commit: str) -> None:
        """Takes over the user's side: the branch, and the index that goes with it."""
        if not commit:
            raise GitError(f"the branch {self._branch} is gone; make it again with `git branch`")
        self._keep_base(commit)
        with self._new_index() as (git, draft):
            shutil.copy2(Path(record.git_directory, "index"), draft)
            if any(Path(record.git_directory).glob("sharedindex.*")):
                git.output("update-index", "--no-split-index")
            skip_files(git, record.hidden)
        write_private(draft := self._folder / "draft", f"{commit}\n".encode())
        draft.replace(self._ref)
        record.synced = commit

    def _keep_base(self, tip: str) -> None:
        """Diffs need the first commit, which the user's `gc` could drop once the branch has left it behind."""
        git = Git(self._top)
        if tip != self._base and not git.succeeds("merge-base", "--is-ancestor", self._base, tip):
            git.run("update-ref", base_ref(self._branch), self._base)

    @contextmanager
    def _new_index(self) -> Iterator[tuple[Git, Path]]:
        with TemporaryDirectory(dir=self._folder.parent) as folder:
            draft = Path(folder, "index")
            yield Git(self._top, {"GIT_INDEX_FILE": draft}), draft
            draft.replace(self._writable / "index")

    def _tip(self) -> str:
        return read_ref(self._ref.parent, self._ref.name)

    def _repository(self, record: _Record) -> Repository:
        return Repository(self._top, Path(record.git_directory), Path(record.common), record.object_format)

    def _load(self) -> _Record:
        return _Record(**json.loads(self._record_file.read_bytes()))

    def _save(self, record: _Record) -> None:
        write_private(self._record_file, json.dumps(asdict(record)).encode(), sync=True)


def base_ref(branch: str) -> str:
    return f"refs/bases/{branch}"


def skip_files(git: Git, paths: Collection[str], *, is_skipped: bool = True) -> None:
    """Sets or clears the skip-worktree bit of those paths that the index has."""
    if paths and (tracked := set(split_paths(git.output("ls-files", "-z"))).intersection(paths)):
        flag = "--skip-worktree" if is_skipped else "--no-skip-worktree"
        git.output("update-index", flag, "-z", "--stdin", stdin=join_paths(tracked))


def _watch(repository: Repository) -> dict[str, int]:
    """Returns the times that change when a ref, a setting or a hook does, or nothing if they are too new to tell."""
    common = repository.common
    paths = [
        common / name for name in ("packed-refs", "reftable", "config", "shallow", "hooks", "info/exclude")
    ]
    paths.append(repository.git_directory / COPIED_LIST)
    paths += [Path(folder) for folder, _, _ in os.walk(common / "refs")]
    times, now = {str(path): _time_of(path) for path in paths}, time.time_ns()
    return {} if any(0 <= now - each < _CLOCK_TICK_NS for each in times.values()) else times


def _time_of(path: str | Path) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0

"""A thread's own git worktree: making it, reading its changes, bringing them into the checkout, and removing it."""

import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from agentcli.core.errors import Conflict, StorageError, UsageError
from agentcli.core.files import (
    entered,
    file_name,
    has_git,
    make_directory,
    project_of,
    read_versioned,
    write_private,
)
from agentcli.workspace.baselines import carried_over, last_met, tree_at
from agentcli.workspace.dependencies import holds_dependencies
from agentcli.workspace.file_versions import (
    ALWAYS_IGNORED,
    COPIED_LIST,
    SUBMODULE,
    Change,
    changes_between,
    file_status,
    is_direct,
    is_within,
    join_paths,
    literal_patterns,
    make_patch,
    object_id,
    read_raw_diff,
    split_paths,
    versions_on_disk,
)
from agentcli.workspace.file_writer import FilesChanged, write_files
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.ignored_files import IgnoredFiles, Plan
from agentcli.workspace.ignored_work import work_at
from agentcli.workspace.landing_record import LandingRecord
from agentcli.workspace.merging import plan_merge
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.private_git import PrivateGit, skip_files
from agentcli.workspace.repositories import Repository, Status
from agentcli.workspace.tracked_files import Submodule, fill, stamp, touch_differing
from agentcli.workspace.transactions import Step, Transaction, WriteRecord
from agentcli.workspace.worktree_links import (
    RemoveWorktree,
    find_moved,
    is_linked,
    locked,
    own_folder,
    relink,
)

FORMAT = 2
_APPLY_TRIES = 3
_MAX_STORED_BYTES = 1 << 20  # a larger filtered file is read only once it has changed


@dataclass
class State:
    checkout: str  # the root of the user's
    subdirectory: str  # where in it the thread began
    objects: str  # the repository's
    branch: str
    base: str  # the commit that it started from
    applied: str  # its tree when it was last applied, or else `start`
    applied_at: float = 0
    start: str = ""  # the tree of `base`, with filtered files as the checkout had them
    unread: dict[str, str] = field(
        default_factory=dict
    )  # filtered files that `start` has in stored form: stamps
    submodules: list[Submodule] = field(default_factory=list)
    ignored: Plan | None = None
    has_ignored: bool = False  # whether that plan has been carried out
    applied_on: str = ""  # the commit at which the branches had last met when it was last applied
    inode: int = 0  # of the checkout's folder, by which that is known under a new name

    def __post_init__(self) -> None:
        self.applied_on = self.applied_on or self.base
        self.start = self.start or self.base

    @property
    def withheld(self) -> list[str]:
        """The ignored files that it was not given, because they look secret."""
        return self.ignored.withheld if self.ignored else []


class Worktree:
    """Beside it is a folder of ours, with its state, the git objects that reading it makes, and its private git."""

    def __init__(self, path: Path, state: State) -> None:
        self.path = path
        self.state = state
        self.checkout = Path(state.checkout)
        self._own = own_folder(path)
        self._private = PrivateGit(self._own / "git", path, state.branch, state.base)
        self._statuses: dict[str, Status] = {}  # the checkout's, if this object has just made the worktree

    @classmethod
    def of(cls, root: Path, thread_id: str) -> Self | None:
        path = _path(root, thread_id)
        try:
            return cls(path, _read_state(path))
        except FileNotFoundError:
            return None

    @classmethod
    def create(
        cls, root: Path, thread_id: str, directory: Path, start: str = "", work: tuple[str, str] | None = None
    ) -> Self:
        """Checks out the branch `start`, or else HEAD, of the repository that holds `directory`, on a new branch.

        With `work`, it has earlier work again instead: the commits after the first of those two, up to the second.
        """
        path, checkout = _path(root, thread_id), project_of(directory)
        if not has_git(checkout):
            raise UsageError(f"--worktree needs a git repository, and {directory} is not in one")
        git, source = Git(checkout), Repository.at(checkout)
        base, tip = work or (git.commit(f"refs/heads/{start}" if start else "HEAD"), "")
        if not base:
            if start:
                raise UsageError(f"the branch {start}, from which the task was to start, is gone")
            raise UsageError(f"--worktree starts from HEAD, and {checkout} has no commit yet; make one first")
        with Transaction.on(root, path) as transaction:
            if existing := cls.of(root, thread_id):
                return existing
            if path.exists():
                raise StorageError(
                    f"{path} is left from an earlier worktree; save what you need, and delete it"
                )
            subdirectory, objects = str(directory.relative_to(checkout)), str(source.common / "objects")
            # Git cannot have both a branch and a folder of branches under one name.
            branch = git.free_branch(f"{git.free_branch('agentcli')}/{path.name.replace('~', '-')}")
            state = State(
                str(checkout), subdirectory, objects, branch, base, base, inode=checkout.stat().st_ino
            )
            worktree, removal = cls(path, state), RemoveWorktree(str(path), str(checkout), branch, base)
            transaction.run(
                f"making the worktree {path}", lambda: worktree._make(source, tip), undo=[removal]
            )
        return worktree

    @property
    def directory(self) -> Path:
        """Where the thread works."""
        return self.path / self.state.subdirectory

    @property
    def has_checkout(self) -> bool:
        return is_linked(self.path, self.checkout, Path(self.state.objects).parent)

    def require_checkout(self) -> None:
        if not self.has_checkout:
            raise GitError(
                f"the project of this thread is no longer at {self.checkout}, or has forgotten the worktree. If you "
                f"have moved it, run this command from its new place. The agent's files are in {self.path}"
            )

    def find_moved_checkout(self, near: Path) -> Repository | None:
        """Returns the checkout at its new place, if it has moved and can be found. `near` is where the user is."""
        if self.has_checkout:
            return None
        return find_moved(self.path, self.checkout, Path(self.state.objects).parent, self.state.inode, near)

    def follow_move(self, moved: Repository) -> None:
        """Its state is saved last, so after a kill the move is noticed again."""
        with locked(self._own):
            self.state = state = _read_state(self.path)
            self._private.follow_move(relink(self.path, moved), moved.common)
            for each in state.submodules:
                with suppress(GitError):  # the user may no longer have it checked out
                    if has_git(moved.top / each.path):
                        each.objects = str(Repository.at(moved.top / each.path).common / "objects")
                alternates = Path(each.git_directory, "objects", "info", "alternates")
                write_private(alternates, os.fsencode(f"{each.objects}\n"))
            state.checkout, state.objects = str(moved.top), str(moved.common / "objects")
            self.checkout, state.inode = moved.top, moved.top.stat().st_ino
            self._save()

    def count_left_behind(self) -> int:
        """Counts the uncommitted files of the checkout, which a new worktree lacks."""
        status = self._statuses.get("") or Status.of(Git(self.checkout))
        return len(status.changed) + sum(
            not holds_dependencies(self.checkout / each) for each in status.untracked
        )

    def add_ignored(self, is_given: Callable[[Path], bool], can_overlay: Callable[[Path], bool]) -> None:
        """Gives it the checkout's ignored files, once, and any withheld file that the user has since given."""
        if not has_git(self.path):
            return
        files = IgnoredFiles(self.checkout, self.path, self._own / "copying")
        with locked(self._own):
            self.state = state = _read_state(self.path)
            if not (plan := state.ignored):
                avoided = [self.path.parent.parent, *Repository.at(self.checkout).worktrees()]
                state.ignored = plan = files.plan(
                    self._statuses or self._read_statuses(), avoided, can_overlay
                )
                self._save()
            if not state.has_ignored:
                self._exclude(plan.given)
                files.carry_out(plan)
                write_private(self._own / "copied", b"")  # its time tells the copies from later work
                if not self._statuses:  # the checkout has moved on since the worktree was made
                    self._touch_differing()
            withheld = files.give(plan, is_given)
            if (True, withheld) != (state.has_ignored, plan.withheld):
                state.has_ignored, plan.withheld = True, withheld
                self._save()

    def overlaid_products(self) -> list[Path]:
        """The checkout's folders, other than dependencies, whose later changes show through an overlay."""
        folders = (self.checkout / path for path in self.overlays())
        return [each for each in folders if not holds_dependencies(each)]

    def overlays(self) -> list[str]:
        planned = (self.state.ignored or Plan()).overlays
        return [path for path in planned if not (self._own / "removed" / file_name(path)).exists()]

    def remove_overlay(self, path: str) -> None:
        """Removes an overlay's folder for good. What is made there later is an ordinary folder."""
        write_private(self._own / "removed" / file_name(path), b"")
        with suppress(OSError), entered((self.path / path).parent) as parent:
            os.rmdir(os.path.basename(path), dir_fd=parent)

    def outdate_builds(self) -> None:
        """Keeps what the user builds later, which shows through an overlay, from passing for up to date."""
        if self.overlaid_products():
            self._touch_differing()

    def mounts(self, *, is_confined: bool) -> list[Mount]:
        """Lists, outermost first, what shows it to a command at the checkout's path."""
        checkout, plan = self.checkout, self.state.ignored or Plan()

        def can_mount(path: str, is_right_kind: Callable[[Path], bool]) -> bool:
            return all(is_right_kind(top / path) and is_direct(top / path) for top in (self.path, checkout))

        overlays = [path for path in self.overlays() if can_mount(path, os.path.isdir)]
        bound = [path for path in plan.bound if can_mount(path, os.path.isfile)]
        hidden = [checkout / path for path in plan.withheld if is_confined and is_within(path, overlays)]
        mounts = [
            Mount(checkout, Access.WRITE, self.path),
            *(Mount(checkout / path, Access.PRIVATE, checkout / path) for path in overlays),
            *(Mount(checkout / path, Access.READ, checkout / path) for path in bound),
            *(Mount(path, Access.HIDDEN) for path in hidden if os.path.isfile(path) and is_direct(path)),
        ]
        if not self._private.exists():
            self.sync_git()
        if self._private.exists():
            mounts += self._private.mounts(checkout, is_confined=is_confined)
        for each in self.state.submodules:
            own, pointer = Path(each.git_directory), self.path / each.path / ".git"
            if os.path.isdir(each.objects) and os.path.isfile(pointer) and is_direct(pointer):
                mounts.append(Mount(own / "objects", Access.READ, Path(each.objects)))
                mounts.append(Mount(checkout / each.path / ".git", Access.READ, own / "pointer"))
        return mounts

    def sync_git(self) -> None:
        """Puts the commits made in the sandbox on its branch, and shows the sandbox the user's refs as they are."""
        if self._private.is_in_step() or not has_git(self.path):
            return
        with locked(self._own):
            try:
                self._private.sync()
            except OSError as error:
                raise GitError(
                    f"{self.state.branch} could not be kept in step with the sandbox: {error}"
                ) from None

    def hide_from_git(self, paths: Iterable[str | Path]) -> None:
        """Makes git in the sandbox pass over these masked files, named by the checkout's path, and no others."""
        named = (self.checkout / path for path in paths)
        hidden = {
            str(path.relative_to(self.checkout)) for path in named if path.is_relative_to(self.checkout)
        }
        if hidden and not self._private.exists():
            self.sync_git()
        if self._private.exists():
            with locked(self._own):
                self._private.hide(hidden)
                for each in self.state.submodules:
                    skip_files(self._submodule_git(each), _below(each.path, hidden))

    def patch(self, *, binary: bool, shows: Callable[[str], bool] = lambda _: True) -> bytes:
        self._catch_up()
        changes = [each for each in self.changes() if shows(each.path)]
        return make_patch(self._git(self.path), changes, binary=binary)

    def changes(self) -> list[Change]:
        """Returns its own work, committed or not, since its branch and the user's last met."""
        return self._changes(self._tree_at(self.last_met()), self.tree())

    def last_met(self) -> str:
        """Returns the commit that it started from, or a later one that a rebase or a merge has made common."""
        tip = self._git(self.path).commit("HEAD")
        return last_met(Git(self.checkout), tip, self.state.base, LandingRecord.load(self._own).branch)

    @property
    def reader(self) -> Git:
        """A git that can read the versions in `changes`."""
        return self._git(self.path)

    @property
    def state_folder(self) -> Path:
        return self._own

    def unapplied(self) -> list[str]:
        """Names the changes that have not reached the checkout, by `apply` or in any other way."""
        self._catch_up()
        merge = plan_merge(
            self._git(self.checkout), self._changes(self._applied(self.last_met()), self.tree())
        )
        return sorted({*(each.path for each in merge.changes), *merge.conflicts, *self.unshared()})

    def unshared(self) -> list[str]:
        """Names what only the sandbox's git has, such as a stash."""
        return list(self._private.unshared())

    def inner_repositories(self) -> list[str]:
        """Names the changed submodules, and other repositories in it that hold anything. They are never applied."""
        git, given = self._git(self.path), {each.path: each for each in self.state.submodules}
        entries = split_paths(git.output("ls-files", "-z", "--stage"))
        linked = [entry.partition("\t")[2] for entry in entries if entry.startswith(SUBMODULE)]
        found = {*linked, *given, *(path[:-1] for path in self._untracked(git) if path.endswith("/"))}
        held = (path for path in sorted(found) if any((self.path / path).glob("*")))
        return [path for path in held if path not in given or self._has_changed(given[path])]

    def ignored(self, paths: list[str]) -> list[str]:
        """Returns those of its files that git ignores, and that are therefore never applied."""
        if not paths:
            return []
        git = self._git(self.path)
        return sorted(set(paths).difference(split_paths(git.output("ls-files", "-z")), self._untracked(git)))

    def ignored_work(self, upper_of: Callable[[Path], Path]) -> list[str]:
        """Names the ignored files that were made or changed in it, apart from dependencies, caches and products.

        `upper_of` gives the folder that has the changes to an overlay of the checkout's folder.
        """
        given, copied = set((self.state.ignored or Plan()).given), file_status(self._own, "copied")

        def is_copy(path: str, status: os.stat_result) -> bool:
            is_old = copied and status.st_mtime_ns < copied.st_mtime_ns >= status.st_ctime_ns
            return bool(is_old) and is_within(path, given)

        found, options = set(given), ("-zoi", "--exclude-standard", "--directory")
        gits = {"": self._git(self.path)} | {
            each.path: self._submodule_git(each) for each in self.state.submodules
        }
        for top, git in gits.items():
            found.update(
                os.path.join(top, each.rstrip("/")) for each in split_paths(git.output("ls-files", *options))
            )
        places = [(self.path / path, path) for path in found if not is_within(os.path.dirname(path), found)]
        places += [(upper_of(self.checkout / path), path) for path in self.overlays()]
        work = {each for place, path in places for each in work_at(place, path, self.checkout, is_copy)}
        return self.ignored(sorted(work))

    def apply(
        self, title: str = "applying a worktree", then: Callable[[list[str]], list[Step]] = lambda _: []
    ) -> list[str]:
        """Merges its changes into the checkout's files, all or none. Returns the paths that were changed.

        `then` is given those paths, and returns more steps for the end of the transaction.
        """
        self._catch_up()
        with locked(self.path.parent), locked(self._own):
            self.state = _read_state(self.path)
            for _ in range(_APPLY_TRIES - 1):
                with suppress(FilesChanged):  # the user's editor has just saved one, so it is merged again
                    return self._apply(title, then)
            return self._apply(title, then)

    def remove(self) -> None:
        """Deletes it with all that it holds. Its branch stays only if that has commits that it does not show."""
        self._catch_up()
        branch, shown = f"refs/heads/{self.state.branch}", ""
        with suppress(GitError):
            if (git := self._git(self.path)).is_ancestor(branch, "HEAD"):
                shown = git.commit(branch)
        removal = RemoveWorktree(str(self.path), str(self.checkout), self.state.branch, shown)
        with Transaction.on(self.path.parents[1], self.path) as transaction:
            transaction.run(f"removing the worktree {self.path}", finish=[removal])

    def _apply(self, title: str, then: Callable[[list[str]], list[Step]]) -> list[str]:
        git, met, tree = self._git(self.checkout), self.last_met(), self.tree()
        # With nothing new, it is all applied again, as the user may have dropped it from the checkout.
        work = self._changes(self._applied(met), tree) or self._changes(self._tree_at(met), tree)
        changes, conflicts = plan_merge(git, work)
        if conflicts:
            raise Conflict(
                f"nothing was applied, because these files have other changes in {self.checkout}:\n"
                + "".join(f"  {path}\n" for path in conflicts)
                + f"Set those changes aside, or make the files agree with those in {self.path}",
                conflicts,
            )
        paths = sorted(each.path for each in changes)
        applied = replace(self.state, applied=tree, applied_on=met, applied_at=time.time())
        steps = [WriteRecord.of(self._own / "state.json", _encoded(applied)), *then(paths)]
        write_files(
            self.path.parents[1], git, changes, title, modes=self._private_modes(changes), finish=steps
        )
        self.state = applied
        return paths

    def _private_modes(self, changes: list[Change]) -> dict[str, int]:
        """A new file is its owner's alone if the agent made it so, or if it is such a file under a new name."""
        removed = {object_id(each.before): each.path for each in changes if each.before and not each.after}
        modes = {}
        for path, before, after in changes:
            if after and not before:
                source = removed.get(object_id(after), "")
                for status in file_status(self.path, path), file_status(self.checkout, source):
                    if status and stat.S_ISREG(status.st_mode) and not status.st_mode & 0o077:
                        modes[path] = 0o700 if after.startswith("100755") else 0o600
        return modes

    def _tree_at(self, commit: str) -> str:
        return tree_at(self._git(self.checkout), commit, self.state.base, self.state.start)

    def _applied(self, met: str) -> str:
        """Returns its tree as it would be if nothing but rebases and merges had followed the last apply."""
        state = self.state
        if met == state.applied_on:
            return state.applied
        return carried_over(
            self._git(self.path), state.applied, self._tree_at(state.applied_on), self._tree_at(met)
        )

    def _make(self, source: Repository, tip: str) -> None:
        state, options = self.state, ("--quiet", "--force", "--no-checkout")
        with locked(self.path.parent):
            Git(self.checkout).output(
                "worktree", "add", *options, "-b", state.branch, str(self.path), state.base
            )
        make_directory(self._own)
        own = Repository.at(self.path).git_directory
        filled = fill(source, self.path, own, state.base, self._own / "git" / "modules")
        self.directory.mkdir(parents=True, exist_ok=True)  # it may hold no committed file
        self._statuses, state.submodules = filled.statuses, filled.submodules
        # Changes are found with an index of our own, in which no command can put a file's stored form.
        shutil.copy2(own / "index", self._own / "index")
        if filled.filtered:
            for path in filled.filtered:
                if (self.path / path).stat().st_size > _MAX_STORED_BYTES:
                    state.unread[path] = stamp((self.checkout / path).stat())
            git = self._git(self.path).with_variables(GIT_INDEX_FILE=self._own / "index")
            small = join_paths(path for path in filled.filtered if path not in state.unread)
            git.output("update-index", "--force-remove", "-z", "--stdin", stdin=small)
            git.output("update-index", "--add", "-z", "--stdin", stdin=small)
            state.start = state.applied = git.text("write-tree")
        if tip:
            Git(self.path).output("reset", "-q", "--keep", tip)
        self._save()

    def _read_statuses(self) -> dict[str, Status]:
        paths = ["", *(each.path for each in self.state.submodules)]
        return {path: Status.of(Git(self.checkout / path)) for path in paths if has_git(self.checkout / path)}

    def _exclude(self, given: list[str]) -> None:
        """Keeps the copies out of `git status` and checkpoints, whatever becomes of the rules that ignored them."""
        write_private(Repository.at(self.path).git_directory / COPIED_LIST, literal_patterns(given))
        for each in self.state.submodules:
            write_private(
                Path(each.git_directory, "info", "exclude"), literal_patterns(_below(each.path, given))
            )

    def _touch_differing(self) -> None:
        git = self._git(self.path)
        paths = [*split_paths(git.output("ls-files", "-z")), *self._untracked(git)]
        for each in self.state.submodules:
            listed = split_paths(self._submodule_git(each).output("ls-files", "-z"))
            paths += [f"{each.path}/{path}" for path in listed]
        touch_differing(self.checkout, self.path, paths)

    def _submodule_git(self, submodule: Submodule) -> Git:
        """It does not go by the submodule's `.git`, which a command may have replaced."""
        variables = {"GIT_DIR": submodule.git_directory, "GIT_WORK_TREE": self.path / submodule.path}
        return Git(
            self.path / submodule.path if is_direct(self.path / submodule.path) else self.path, variables
        )

    def _has_changed(self, submodule: Submodule) -> bool:
        status = Status.of(self._submodule_git(submodule))
        return bool(status.changed or [each for each in status.untracked if not _is_bulk(each)])

    def _catch_up(self) -> None:
        """Takes in the commits of jobs. Those that cannot be taken in count as unapplied, and their files are read."""
        if self._private.exists():
            with suppress(GitError):
                self.sync_git()

    def _git(self, directory: Path) -> Git:
        self.require_checkout()
        if not has_git(directory):
            raise GitError(f"{directory} is gone, or no git checkout; any commits are on {self.state.branch}")
        make_directory(objects := self._own / "objects")
        return Git(directory, {"GIT_OBJECT_DIRECTORY": objects}).borrowing(Path(self.state.objects))

    def tree(self) -> str:
        """Stores its files as they are now, and leaves its index alone."""
        git = self._git(self.path)
        with TemporaryDirectory() as folder:
            tracked = split_paths(git.output("ls-files", "-z"))
            if not (index := self._own / "index").exists():  # format 1 had none
                index = self.path / git.text("rev-parse", "--git-path", "index")
            with suppress(FileNotFoundError):
                shutil.copy2(index, Path(folder, "index"))
            git = git.with_variables(GIT_INDEX_FILE=Path(folder, "index"))
            # `core.fileMode` speaks of the checkout's file system. Ours has modes if it has kept that of our state.
            if not (self._own / "state.json").stat().st_mode & stat.S_IXUSR:
                git = git.with_settings({"core.fileMode": "true"})
            if index.parent != self._own:
                git.output(
                    "update-index", "--no-assume-unchanged", "-z", "--stdin", stdin=join_paths(tracked)
                )
            touched = read_raw_diff(git.output("diff-files", "--raw", "-z"))
            gone = [each.path for each in touched if each.before and not each.after]
            git.output("update-index", "--force-remove", "-z", "--stdin", stdin=join_paths(gone))
            present = {each.path for each in touched}.difference(gone)
            present.update(path for path in self._untracked(git) if not path.endswith("/"))
            added = set(tracked).difference(split_paths(git.output("ls-files", "-z")))
            present.update(path for path in added if file_status(self.path, path))
            git.output(
                "update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=join_paths(present)
            )
            return git.text("write-tree")

    def _untracked(self, git: Git) -> list[str]:
        """Lists the new files that are not ignored. A repository is listed as its folder, with a final slash."""
        ignored = (f"--exclude={pattern}" for pattern in ALWAYS_IGNORED)
        given = set(self.state.ignored.given if self.state.ignored else ())
        listed = split_paths(git.output("ls-files", "-zo", "--exclude-standard", *ignored))
        return [path for path in listed if not is_within(path, given)]

    def _changes(self, old: str, new: str) -> list[Change]:
        git = self._git(self.path)
        listed = split_paths(git.output("ls-files", "-zt"))
        sparse = {line[2:] for line in listed if line[0] == "S" and not file_status(self.path, line[2:])}
        changes = [
            each
            for each in changes_between(git, old, new)
            if each.path not in sparse and not any((side or "").startswith(SUBMODULE) for side in each[1:])
        ]
        if unread := {
            each.path: each.before for each in changes if each.before and self._is_unread(each.path)
        }:
            read = versions_on_disk(self._git(self.checkout), unread)
            changes = [each._replace(before=read.get(each.path, each.before)) for each in changes]
        return [each for each in changes if each.before != each.after]

    def _is_unread(self, path: str) -> bool:
        """Tells whether the checkout still has a large filtered file as the worktree got it."""
        status = file_status(self.checkout, path) if path in self.state.unread else None
        return bool(status and stamp(status) == self.state.unread[path])

    def _save(self) -> None:
        write_private(self._own / "state.json", _encoded(self.state), sync=True)


def _encoded(state: State) -> bytes:
    return json.dumps({"format": FORMAT} | asdict(state)).encode()


def _path(root: Path, thread_id: str) -> Path:
    return Path(os.path.realpath(root), "worktrees", file_name(thread_id))


def _read_state(path: Path) -> State:
    file = own_folder(path) / "state.json"
    try:
        data = read_versioned(file, FORMAT)
        del data["format"]
        data["submodules"] = [Submodule(**each) for each in data.get("submodules", ())]
        data["ignored"] = Plan(**data["ignored"]) if data.get("ignored") else None
        return State(**data)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        fix = f"save what you need from {path}, then delete both folders"
        raise StorageError(f"{file} is damaged ({error}); {fix}") from None


def _below(folder: str, paths: Iterable[str]) -> list[str]:
    return [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]


def _is_bulk(path: str) -> bool:
    return any(os.path.basename(path) == pattern.rstrip("/") for pattern in ALWAYS_IGNORED)

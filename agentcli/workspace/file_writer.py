"""The one way in which agentcli itself changes the user's files: all or none, and never over a newer version."""

import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agentcli.core.errors import Conflict, StorageError
from agentcli.core.files import make_directory, sync_path, with_fix
from agentcli.core.messages import new_id
from agentcli.workspace.file_versions import (
    Change,
    file_status,
    is_direct,
    is_folder,
    scratch_index,
    versions_on_disk,
)
from agentcli.workspace.git import Git
from agentcli.workspace.transactions import CommitPoint, Step, Transaction

_PARALLEL_SYNCS = 16  # a file system commits those that come together as one

Fingerprint = str | None  # "DIGEST MODE", or None where there is no file


class FilesChanged(Conflict):
    """Files are no longer as they were when the changes were worked out, so none was made."""

    def __init__(self, top: Path, paths: list[str]) -> None:
        named = "".join(f"  {top / path}\n" for path in paths)
        super().__init__(
            f"nothing was written, because these files have just changed:\n{named}Try again.", paths
        )


def write_files(
    root: Path,
    git: Git,
    changes: Collection[Change],
    title: str,
    *,
    modes: Mapping[str, int] = {},
    commit: CommitPoint | None = None,
    finish: Sequence[Step] = (),
) -> None:
    """Turns each file in git's directory from its `before` into its `after`, or raises `FilesChanged`.

    `root` is the data directory. A file keeps its permissions, unless `modes` gives it others. The remaining arguments
    are those of `Transaction.run`. Call this through `uninterrupted`.
    """
    top = git.directory.resolve()
    with Transaction.on(root, top) as transaction:
        old, new = transaction.folder / "old", transaction.folder / "new"
        files = _stage(git, top, changes, modes, old, new)
        parents = {str(parent) for path in files for parent in Path(path).parents[:-1]}
        folders = {path: _folder_mode(top / path) for path in sorted({*parents, *files})}
        undo = PutFilesBack(str(top), str(transaction.folder), f".agentcli-{new_id()}", files, folders)

        def write() -> None:
            undo.files = {}  # the stored plan has them all, but this process knows how far it has come
            # Removals come first, as a file may take the place of a folder, or a folder that of a file.
            for path, (before, after) in sorted(files.items(), key=lambda item: bool(item[1][1])):
                undo.files[path] = [before, after]
                if not _replace(
                    top, path, before, new / path if after else None, undo.draft, is_new=not before
                ):
                    del undo.files[path]
                    raise FilesChanged(top, [path])
            removed = (Path(path) for path, (_, after) in files.items() if not after)
            _remove_empty(top / parent for path in removed for parent in path.parents[:-1])
            _sync_folders(top, parents)

        transaction.run(title, write, undo=[undo], commit=commit, finish=finish)


@dataclass
class PutFilesBack(Step):
    """Undoes as much of `write_files` as was done. A file that the user has changed since stays as it is."""

    kind = "put-files-back"
    top: str
    copies: str  # the transaction's folder
    draft: str  # the name of a file while it is written beside its place
    files: dict[str, list[Fingerprint]]  # before and after
    folders: dict[str, int | None]  # the mode of each that was there

    def run(self) -> str | None:
        top, copies = Path(self.top).resolve(), Path(self.copies)
        if not top.is_dir():
            raise StorageError(f"{top} is gone")
        shutil.rmtree(copies / "new", ignore_errors=True)  # the disk may be full
        for folder in filter(is_folder, (top / path for path in ("", *self.folders))):
            if os.path.lexists(folder / self.draft):
                (folder / self.draft).unlink()
        left = []
        for path, (before, after) in sorted(self.files.items(), key=lambda item: bool(item[1][0])):
            if (current := _fingerprint(top, path)) == before:
                continue
            # The mode is left out, as some file systems do not keep the one that they are given.
            is_ours = (current and current.split()[0]) == (after and after.split()[0])
            if not (is_ours and self._put_back(top, path, current)):
                left.append(path)
        _remove_empty(top / path for path, mode in self.folders.items() if mode is None)
        _sync_folders(top, self.folders)
        return self._keep_originals(top, left) if left else None

    def _put_back(self, top: Path, path: str, current: Fingerprint) -> bool:
        before = self.files[path][0]
        for parent in reversed(Path(path).parents[:-1]) if before else ():
            mode = self.folders[str(parent)]
            if mode is not None and is_direct(top / parent) and not os.path.lexists(top / parent):
                with suppress(NotADirectoryError):
                    (top / parent).mkdir()
                    (top / parent).chmod(mode)
        return _replace(top, path, current, Path(self.copies, "old", path) if before else None, self.draft)

    def _keep_originals(self, top: Path, paths: list[str]) -> str:
        copies = Path(self.copies)
        kept = copies.parents[1] / "recovered" / self.draft.removeprefix(".agentcli-")
        saved = [path for path in paths if self.files[path][0]]
        for path in saved:
            make_directory((kept / path).parent)
            (kept / path).unlink(missing_ok=True)
            _copy(copies / "old" / path, kept / path)
        _sync_trees(kept)
        lines = [
            "These files have changed meanwhile, and stay as they are:",
            *(f"  {top / each}" for each in paths),
        ]
        return "\n".join([*lines, *[f"Their earlier versions are in {kept}"] * bool(saved)])


def _stage(
    git: Git, top: Path, changes: Collection[Change], modes: Mapping[str, int], old: Path, new: Path
) -> dict[str, list[Fingerprint]]:
    """Puts durable copies of the present files in `old`, and makes the wanted ones in `new`."""
    for path in (each.path for each in changes if file_status(top, each.path)):
        make_directory((old / path).parent)
        with suppress(FileNotFoundError):
            _copy(top / path, old / path)
    # This look comes after the copying, and the last one compares with the copies, so no edit falls between them.
    on_disk = versions_on_disk(git, {each.path: each.before for each in changes})
    old, new = old.resolve(), new.resolve()
    if changed := [
        path
        for path, before, _ in changes
        if on_disk[path] != before or bool(before) != bool(file_status(old, path))
    ]:
        raise FilesChanged(top, changed)
    with scratch_index(git, {each.path: each.after for each in changes}) as scratch:
        scratch.output("checkout-index", "--all", f"--prefix={new}/")
    for change in changes:
        if change.after and not (new / change.path).is_symlink():
            _set_permissions(change, old, new / change.path, modes.get(change.path))
    _sync_trees(old)
    return {path: [_fingerprint(old, path), _fingerprint(new, path)] for path, _, _ in changes}


def _set_permissions(change: Change, old: Path, file: Path, mode: int | None) -> None:
    """Git knows only whether a file is executable, so the owner and the other bits come from the file it replaces."""
    if (status := file_status(old, change.path)) and stat.S_ISREG(status.st_mode):
        _copy_attributes(old / change.path, file)
        was, is_now = ((version or "").startswith("100755") for version in (change.before, change.after))
        if mode is None and was != is_now:
            bits = stat.S_IMODE(status.st_mode)
            mode = bits | (bits & 0o444) >> 2 if is_now else bits & ~0o111
    if mode is not None:
        file.chmod(mode)


def _replace(
    top: Path, path: str, expected: Fingerprint, source: Path | None, draft_name: str, *, is_new: bool = False
) -> bool:
    """Puts a copy of `source` in a file's place, or removes the file. Returns False if it is not as expected."""
    target = top / path
    if not source:
        if is_expected := _fingerprint(top, path) == expected:
            target.unlink(missing_ok=True)
        return is_expected
    if not _make_room(target):
        return False
    try:
        # A rename is atomic only within a file system, and a file takes its group and labels from its folder.
        _copy(source, draft := target.with_name(draft_name), is_new=is_new)
        if not draft.is_symlink():
            sync_path(draft)
        if is_expected := _fingerprint(top, path) == expected:
            draft.replace(target)
        return is_expected
    except OSError as error:
        raise with_fix(error, target) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def _make_room(target: Path) -> bool:
    """Makes the folders above a file, and removes empty ones in its place. Returns False if something is in the way."""
    if not is_direct(target.parent):
        return False
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        return False
    if is_folder(target):
        _remove_empty(Path(folder) for folder, _, _ in os.walk(target))
    return not os.path.lexists(target) or target.is_symlink() or target.is_file()


def _copy(source: Path, target: Path, *, is_new: bool = False) -> None:
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
        return
    target.touch(0o600, exist_ok=False)
    shutil.copyfile(source, target)
    with suppress(PermissionError):  # some file systems have no modes
        (shutil.copymode if is_new else _copy_attributes)(source, target)


def _copy_attributes(source: Path, target: Path) -> None:
    """Copies the owner, the mode and extended attributes. The time is now, so that builds see the change."""
    status = source.stat()
    for owner in status.st_uid, -1:  # only root can give a file away
        with suppress(OSError):
            os.chown(target, owner, status.st_gid)
            break
    shutil.copystat(source, target)
    os.utime(target)


def _fingerprint(top: Path, path: str) -> Fingerprint:
    while status := file_status(top, path):
        with suppress(FileNotFoundError):
            if stat.S_ISLNK(status.st_mode):
                return f"{hashlib.sha256(os.fsencode(os.readlink(top / path))).hexdigest()}@ 0"
            with open(top / path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            after = os.lstat(top / path)
            is_steady = (after.st_ino, after.st_ctime_ns) == (status.st_ino, status.st_ctime_ns)
            return f"{digest} {status.st_mode & 0o777:o}" if is_steady else "changing"
    return None


def _folder_mode(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if is_folder(path) else None


def _remove_empty(folders: Iterable[Path]) -> None:
    """Like git, it spares the folder in which the user stands."""
    for folder in sorted(set(folders), reverse=True):
        with suppress(OSError):
            if is_direct(folder) and not folder.samefile("."):
                folder.rmdir()


def _sync_folders(top: Path, paths: Iterable[str]) -> None:
    _sync(filter(is_folder, (top / path for path in ("", *paths))))


def _sync_trees(folder: Path) -> None:
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in ("", *names))
    _sync(path for path in found if not path.is_symlink())


def _sync(paths: Iterable[Path]) -> None:
    with ThreadPoolExecutor(_PARALLEL_SYNCS) as pool:
        list(pool.map(sync_path, paths))

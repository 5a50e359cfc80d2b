"""What a sandbox shows, hides and protects, as far as that is settled when a session starts."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from agentcli.config import paths
from agentcli.config.sandbox import SandboxConfig
from agentcli.core.errors import UsageError
from agentcli.core.files import file_name, make_directory, project_of, write_private
from agentcli.workspace.ignored_files import INCLUDE_FILE
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.repositories import read_if_there
from agentcli.workspace.sandbox import protection, stand_ins, system
from agentcli.workspace.sandbox.layout import Layout, resolved
from agentcli.workspace.sandbox.view import View
from agentcli.workspace.secrets import git_config_without_secrets, key_places


class Bounds:
    """Raises `UsageError` where they would protect too little."""

    def __init__(
        self,
        view: View,
        config: SandboxConfig,
        config_path: Path,
        code: Sequence[Path],
        needed: Sequence[Path],
        *,
        is_read_only: bool = False,
    ) -> None:
        """`code` runs outside the sandbox, and is kept read-only. `needed` are the files of tools that run inside."""
        self._view = view
        self.is_read_only = is_read_only  # commands can write only to the thread's own home, /tmp and caches
        worktree, directory, home = view.worktree, view.directory, resolved("~")
        users = worktree.checkout / worktree.state.subdirectory if worktree else directory
        if home.is_relative_to(users):
            raise UsageError(
                f"--auto is refused in {users}, where it could change all of your files; start it in a project's folder"
            )
        # A home directory may be a repository of dotfiles, but is no project.
        self.top = directory if home.is_relative_to(top := project_of(directory)) else top
        self._writable = list(map(_writable, config.writable))
        self._readable = list(map(_readable, config.readable))
        if is_read_only:
            self._writable, self._readable = [], [*self._writable, *self._readable]
        self.scanned = [self.top, *self._writable, *self._readable]
        self._needed = list(map(resolved, needed))
        self.links = system.usual_links(worktree.checkout if worktree else self.top)
        # A mount behind one of the links would put a folder in that link's place.
        shown = (each for each in view.shown if not any(map(each.path.is_relative_to, self.links)))
        self._machine = [*system.system_mounts(users, has_network=config.network), *shown]
        self._project = self._narrowed(self._project_mounts())
        self._changeable = Layout([*self._project, *(Mount(each, Access.WRITE) for each in self._writable)])

        self._private = self._private_places(config_path)
        if not worktree and (place := next(filter(directory.is_relative_to, self._private), None)):
            raise UsageError(f"--auto is refused in {place}, which the sandbox hides")
        named = map(os.path.expanduser, config.hidden)
        self._hidden = [resolved(folder / name) for name in named for folder in {directory, users}]
        self.private = Layout(Mount(each, Access.HIDDEN) for each in (*self._private, *self._hidden))

        self.stand_ins: list[Path] = []
        self._protected = self._protect(code)
        if any(map(directory.is_relative_to, [*self._protected, *self._hidden])):
            raise UsageError(f"--auto is refused in {directory}, which the sandbox protects")

    def layout(self, scratch: Sequence[Mount], worktree_mounts: Sequence[Mount]) -> Layout:
        worktree = self._view.worktree
        layout = self._around_project(scratch, worktree.checkout if worktree else self.top)
        if worktree and not worktree_mounts:
            layout.add(Mount(worktree.checkout, Access.HIDDEN))
        for mount in self._narrowed(worktree_mounts) or self._project:
            layout.add(mount)
        for path in self._protected:
            layout.restrict(path, Access.READ)
        folder = self._view.holding.folder
        own = [folder.path, folder.tmp, *([worktree.path, worktree.state_folder] if worktree else [])]
        ours = [each for each in layout.mounts if any(map(each.real_path.is_relative_to, own))]
        for path in self._private:
            layout.restrict(path, Access.HIDDEN)
        for mount in ours:  # they are in the data directory, which is otherwise hidden
            layout.add(mount)
        for path in filter(os.path.exists, self._hidden):
            layout.restrict(path, Access.HIDDEN)
        return layout

    def _narrowed(self, mounts: Sequence[Mount]) -> list[Mount]:
        changeable = (Access.WRITE, Access.PRIVATE) if self.is_read_only else ()
        return [each._replace(access=Access.READ) if each.access in changeable else each for each in mounts]

    def _around_project(self, scratch: Sequence[Mount], top: Path) -> Layout:
        layout = Layout([*scratch, *self._machine, *(Mount(each, Access.READ) for each in self._readable)])
        for path in self._needed:
            if layout.at(path) in (None, *scratch):
                layout.add(Mount(path, Access.READ))
        for path in self._writable:
            layout.add(Mount(path, Access.WRITE))
        # None of it may reach into the project, which for a worktree is another folder.
        return Layout(each for each in layout.mounts if not each.path.is_relative_to(top))

    def _private_places(self, config_path: Path) -> list[Path]:
        """Lists the user's keys, and our config and data: this run's, and those that another run would use."""
        own_config = paths.default_config_directory()
        data = [
            self._view.holding.folder.data,
            paths.data_directory(),
            platformdirs.user_data_path("agentcli"),
        ]
        own = [config_path, paths.config_path(), own_config / "config.toml", *data]
        for path in own:
            self._refuse_replaceable_link(path)
        for path in (own_config, *data):  # only what exists can be protected by a mount
            if self._changeable.is_changeable(resolved(path).parent):
                make_directory(path)
        keys = map(resolved, filter(os.path.exists, map(os.path.expanduser, key_places())))
        named = [*self._readable, *self._writable]
        unnamed = (place for place in keys if not any(each.is_relative_to(place) for each in named))
        return list(dict.fromkeys([*unnamed, *map(resolved, filter(os.path.exists, own))]))

    def _protect(self, code: Sequence[Path]) -> list[Path]:
        """Lists the changeable places from which git or agentcli would run code outside the sandbox."""
        view, (hooks, linked) = self._view, protection.git_hooks(self.top)
        repositories = [] if view.worktree else protection.repositories(view.directory)
        git = [each for folder in repositories for each in protection.git_paths(folder)]
        places = [
            paths.default_config_directory(),
            *git,
            *filter(None, [hooks]),
            self.top / INCLUDE_FILE,
            *code,
        ]
        for path in places:
            self._refuse_replaceable_link(path)
        for path in filter(
            None, [None if view.worktree else view.directory / ".git", hooks and resolved(hooks)]
        ):
            if stand_ins.is_wanted(path) and self._changeable.is_changeable(path):
                self.stand_ins.append(_first_missing(path))
        # A folder on the PATH comes before the system's programs, also for the user and for us.
        programs = [
            each for each in map(Path, os.get_exec_path()) if any(map(each.is_relative_to, self._writable))
        ]
        unless_named = set(map(resolved, [*protection.OWN_CODE, *programs])).difference(self._writable)
        present = filter(os.path.exists, unless_named.union(map(resolved, [*places, *linked])))
        return [*self.stand_ins, *sorted(filter(self._changeable.is_changeable, present))]

    def _refuse_replaceable_link(self, path: Path) -> None:
        for link in filter(os.path.islink, (path, *path.parents)):
            if self._changeable.is_changeable(resolved(link.parent)):
                raise UsageError(
                    f"--auto cannot protect {path}: a command could replace the symbolic link {link}. "
                    "Put the real file or folder in its place"
                )

    def _project_mounts(self) -> list[Mount]:
        """Shows the project at its real path, with its git directory, which may be elsewhere."""
        view, top = self._view, self.top
        git = [resolved(each) for each in protection.git_paths(top) if os.path.exists(each)]
        if view.worktree:
            return [Mount(top, Access.WRITE), *(Mount(each, Access.READ) for each in git)]
        mounts = [Mount(each, Access.READ) for each in (top, *git)]
        mounts.append(Mount(view.directory, Access.WRITE))
        mounts += [Mount(each, Access.WRITE) for each in self._writable if each.is_relative_to(top)]
        return [*mounts, *(mount for each in git for mount in self.configs_without_secrets(each))]

    def configs_without_secrets(self, git: Path) -> Iterator[Mount]:
        """Covers the config of a git directory, and of its submodules, where a remote's URL or a header has a token."""
        for config in protection.git_configs(git) if self._view.is_mounted else ():
            if (cleaned := git_config_without_secrets(config)) is not None:
                copy = self._view.holding.folder.path / "git-configs" / file_name(str(config))
                if read_if_there(copy) != cleaned:
                    write_private(copy, cleaned)
                yield Mount(config, Access.READ, copy)


def _first_missing(path: Path) -> Path:
    return next(each for each in (*reversed(path.parents), path) if each == path or not each.exists())


def _readable(name: str) -> Path:
    if (path := resolved(name)) == path.parent:
        raise UsageError("sandbox.readable: / would show everything; name the folders that commands need")
    return path


def _writable(name: str) -> Path:
    """Resolves a path of `[sandbox] writable`, and creates the folder, as no command inside could."""
    path = resolved(name)
    if path == path.parent:
        raise UsageError("sandbox.writable: with / there would be no sandbox; use -y in place of --auto")
    try:
        if not path.exists():
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"sandbox.writable: cannot create {path}: {error.strerror}") from None
    return path

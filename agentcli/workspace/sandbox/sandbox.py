"""A thread's sandbox: the view in which commands see only the project, the system and their toolchains."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from agentcli.config.sandbox import SandboxConfig
from agentcli.core.files import has_git, make_directory, project_of
from agentcli.core.launch import ViewSpec
from agentcli.workspace.ignored_files import INCLUDE_FILE, included
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox import system
from agentcli.workspace.sandbox.bounds import Bounds
from agentcli.workspace.sandbox.entering import Entrance
from agentcli.workspace.sandbox.home import SETTINGS_VARIABLES, seed_home
from agentcli.workspace.sandbox.layout import Layout, resolved
from agentcli.workspace.sandbox.scan import Findings, PathRules, scan
from agentcli.workspace.sandbox.view import View
from agentcli.workspace.secret_files import committed_files
from agentcli.workspace.secrets import secret_variables

_PROOF_TIMEOUT = 20
_SCAN_SHARE = 50  # a project is walked again once this many times the last walk's duration has passed
_QUICK_CALL = 5  # seconds within which a new file is taken to be the call's, and not the user's
_KEPT_CALLS = 500
_CLOCK_TICK = 0.02  # by which a file's time may lag
_ABOUT_DESKTOP = (
    "XDG_RUNTIME_DIR",
    "SSH_AUTH_SOCK",
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "WAYLAND_DISPLAY",
)
_TMP = Path("/tmp")


class Sandbox(View):
    is_confined = True

    def __init__(
        self, view: View, bounds: Bounds, config: SandboxConfig, rules: PathRules, *, is_auto: bool
    ) -> None:
        super().__init__(view.directory, view.holding, view.worktree, (), is_mounted=view.is_mounted)
        self.config = config
        self.is_read_only = bounds.is_read_only
        self.is_auto = is_auto  # what stays inside needs no approval
        self.secrets: list[Path] = []  # the project's files that are hidden because they look secret
        self._secret_targets: set[Path] = set()  # where their links lead
        self._bounds = bounds
        self._rules = rules
        self._folder = folder = view.holding.folder
        self._scratch = [
            Mount(_TMP, Access.WRITE, folder.tmp),
            Mount(resolved("~"), Access.WRITE, folder.home),
        ]
        self._links = bounds.links | {"/var/tmp": str(_TMP)}
        self._links |= {str(view.worktree.path): str(view.worktree.checkout)} if view.worktree else {}
        self._findings = Findings([], [], {}, [])
        self._git_configs: list[Mount] = []
        self._users_git_directories: list[Path] = []
        self._scan_at = 0.0
        self._tracked: dict[Path, bool] = {}
        self._calls: list[list[float]] = []
        self._layout: tuple[object, Layout] | None = None  # with what it was made from
        with folder.editing() as state:
            if state.has_include_file is None:
                state.has_include_file = (self.seen_path(bounds.top) / INCLUDE_FILE).exists()
            make_directory(folder.tmp)
            if not folder.home.exists():
                make_directory(folder.home)
                seed_home(folder.home, self.seen_path(bounds.top))
        self._scan()

    @property
    def start(self) -> Path:
        return self.seen_path(self.directory)

    @property
    def withheld_files(self) -> list[str]:
        """Names the project's secret files that commands do not get."""
        top = self.seen_path(self._bounds.top)
        hidden = (str(each.relative_to(top) if each.is_relative_to(top) else each) for each in self.secrets)
        return sorted({*hidden, *(self.worktree.state.withheld if self.worktree else ())})

    def may_write(self, real: Path) -> bool:
        """Tells whether a real path may be changed. No `.git` may, at any depth."""
        if any(real.is_relative_to(each.real_path) for each in self._scratch):
            return True
        mount = self.layout().at(self.seen_path(real))
        is_open = mount and mount not in self._scratch and mount.access in (Access.WRITE, Access.PRIVATE)
        return bool(is_open) and ".git" not in map(str.lower, real.parts)

    def hides(self, real: Path) -> bool:
        """Tells whether a real path is kept from the agent on purpose, and is not merely outside the sandbox."""
        if any(real.is_relative_to(each.real_path) for each in self._scratch):
            return False
        mount = self.layout().at(self.seen_path(real))
        if mount and mount not in self._scratch:
            return mount.access is Access.HIDDEN
        return self.is_private(real)

    def withholds(self, real: Path) -> bool:
        """Tells whether a real path is hidden only because it is a secret file of the project's."""
        seen = self.seen_path(real)
        return seen in self._secret_targets and not self.is_private(seen)

    def is_private(self, path: Path) -> bool:
        """Tells whether a path is in a place of keys, in agentcli's own folders or in `hidden`."""
        return self._bounds.private.at(path) is not None

    def shows(self, real: Path) -> bool:
        mount = self.layout().at(self.seen_path(real))
        return bool(mount and mount not in self._scratch and mount.access is not Access.HIDDEN)

    def may_have_written(self, program: str) -> bool:
        """Tells whether the program that a command's first word finds has changed since this sandbox was made."""
        name = Path(os.path.expanduser(program))
        for folder in [name.parent] if "/" in program else os.get_exec_path():
            path = self.resolve(self.directory / folder) / name.name
            if os.path.lexists(self.locate(path)):
                since = self._folder.read().created_at
                forms = filter(self.may_write, {path, self.resolve(path)})
                return any(os.lstat(self.locate(each)).st_ctime > since for each in forms)
        return False

    def can_change(self, path: Path) -> bool:
        """Tells whether commands can change what a process outside finds at a path."""
        mount = self.layout().at(seen := self.seen_path(path))
        if not mount or mount in self._scratch:
            return False
        if self.worktree and seen.is_relative_to(self.worktree.checkout):
            return seen != path and mount.access in (Access.WRITE, Access.PRIVATE)
        return mount.access is Access.WRITE

    def kept_rules(self) -> list[str]:
        return [f"net({host})" for host in self._folder.read().hosts]

    def keep_hosts(self, hosts: Sequence[str]) -> None:
        with self._folder.editing() as state:
            state.hosts = list(dict.fromkeys([*state.hosts, *hosts]))

    def keep(self) -> None:
        """Has the thread's later runs use a sandbox too."""
        with self._folder.editing() as state:
            state.is_kept = True

    def layout(self) -> Layout:
        """Returns the layout as of the last look at the project."""
        if self._layout is None:
            self._look()
        assert self._layout
        return self._layout[1]

    def spec(self) -> ViewSpec:
        self._look()
        spec = super().spec()
        assert spec
        return spec | {
            "scratch": [str(each.real_path) for each in self._scratch],
            "links": self._links,
            "stand_ins": list(map(str, self._bounds.stand_ins)),
            "network": None if self.config.network else {"allow": [], "deny": []},
            # In the machine's network, a socket with an abstract name could not be covered.
            "allows_unix_sockets": self.config.unix_sockets or not self.config.network,
        }

    def unusable_variables(self) -> list[str]:
        """Names the variables that hold a secret, or lead to something that is not shown."""
        return [*secret_variables(), *_ABOUT_DESKTOP, *(SETTINGS_VARIABLES if self.is_mounted else ())]

    def variables(self) -> dict[str, str]:
        places = self._own_places()
        return places | (_away_from_project(places["TMPDIR"]) if self.is_read_only else {})

    def _own_places(self) -> dict[str, str]:
        if sys.platform == "darwin":  # nothing can be mounted, so caches start empty in the private home
            caches = {"XDG_CACHE_HOME": ".cache", "UV_CACHE_DIR": ".cache/uv", "npm_config_cache": ".npm"}
            own = {
                "TMPDIR": str(self._folder.tmp),
                "GIT_CONFIG_GLOBAL": str(self._folder.home / ".gitconfig"),
            }
            return own | {key: str(self._folder.home / at) for key, at in caches.items()}
        return {
            "TMPDIR": str(_TMP),
            "UV_LINK_MODE": "copy",
        }  # uv would warn that it cannot link across mounts

    def resolve(self, path: Path) -> Path:
        if time.monotonic() >= self._scan_at:
            self._look()
        return super().resolve(path)

    @asynccontextmanager
    async def call(self, warn: Callable[[str], object]) -> AsyncIterator[None]:
        started_at = time.time()
        self._calls.append(times := [started_at - _CLOCK_TICK, started_at])
        try:
            async with super().call(warn):
                yield
        finally:
            times[1] = time.time() if time.time() - started_at < _QUICK_CALL else started_at

    def rest(self) -> None:
        super().rest()
        calls, self._calls, self._scan_at = self._calls, [], 0
        if calls and not self.worktree:
            with suppress(OSError), self._folder.editing() as state:
                state.calls = [*state.calls, *calls][-_KEPT_CALLS:]

    def failed_proof(self) -> str | None:
        """Has a command try to write a file of ours. Says what went wrong, unless it ran and could not."""
        with tempfile.NamedTemporaryFile(dir=self._folder.path, prefix="proof-") as target:
            attempt = ["/bin/sh", "-c", '(echo out > "$0") 2> /dev/null; echo tried', target.name]
            try:
                with closing(
                    Entrance(self.spec(), self.directory, attempt, {"HOME": os.path.expanduser("~")})
                ) as entrance:
                    done = subprocess.run(
                        entrance.argv,
                        stdin=subprocess.DEVNULL,
                        capture_output=True,
                        env=entrance.environment,
                        pass_fds=entrance.descriptors,
                        timeout=_PROOF_TIMEOUT,
                        start_new_session=True,
                    )
            except subprocess.TimeoutExpired:
                return f"it did not start within {_PROOF_TIMEOUT}s"
            except OSError as error:
                return f"it does not start: {error}"
            if target.read():
                return "a command inside it was able to write outside"
        if done.stdout != b"tried\n":
            cause = done.stderr.decode(errors="replace").strip()[-500:] or f"exit code {done.returncode}"
            return f"it does not start: {cause}"
        return None

    def _real_path(self, seen: Path) -> Path:
        """In /tmp and the home, what commands have made comes before what the machine has there."""
        mount = self.layout().at(seen)
        if not (self.is_mounted and mount and mount in self._scratch and seen != mount.path):
            return super()._real_path(seen)
        private = mount.real_path / (below := seen.relative_to(mount.path))
        is_made = os.path.lexists(private) and not (os.path.isdir(private) and os.path.isdir(seen))
        is_new = mount.path == _TMP and not os.path.lexists(_TMP / below.parts[0])
        return private if (is_made or is_new) and str(seen) not in self._links else seen

    def _look(self) -> None:
        """Brings the layout up to date with the project."""
        if time.monotonic() >= self._scan_at:
            self._scan()
        mounts = self.worktree.mounts(is_confined=True) if self.worktree and self.is_mounted else []
        parts = mounts, self._git_configs, self.secrets, self._findings.denied, self._users_sockets()
        if self._layout and self._layout[0] == parts:
            return
        layout = self._bounds.layout(self._scratch, mounts)
        for path in self._users_git_directories:
            layout.restrict(path, Access.READ)
        for mount in self._git_configs:
            if layout.access(mount.path) is not Access.HIDDEN:
                layout.add(mount)
        for path, access in self._findings.denied.items():
            layout.restrict(path, access)
        for path in self.secrets:
            layout.restrict(resolved(path), Access.HIDDEN)
        for path in parts[-1]:
            if self.config.unix_sockets:
                layout.add(Mount(path, Access.READ))
            else:
                layout.restrict(path, Access.HIDDEN)
        self._layout = parts, layout

    def _users_sockets(self) -> set[Path]:
        """A socket that a command can see, it can connect to, even on a read-only mount."""
        found = {
            resolved(each) for each in system.listed_sockets() if each.is_absolute() and os.path.exists(each)
        }
        if self._findings.sockets and not self.config.network:
            table = self.holding.grant()["socket_table"]
            own = {each.name for each in system.listed_sockets(table)} if table else set()
            found.update(system.live_sockets(each for each in self._findings.sockets if each.name not in own))
        return found

    def _scan(self) -> None:
        started_at, rules = time.monotonic(), self._rules
        folders = self._bounds.scanned
        if self.worktree:
            # It was made without the user's secrets and sockets, but later ones show through an overlay.
            folders = [*folders[0 if rules.limit else 1 :], *self.worktree.overlaid_products()]
        found = scan(folders, rules)
        if rules.limit:
            named = {resolved(each): rules.limit(str(each)) for each in rules.named if os.path.exists(each)}
            found.denied.update({path: access for path, access in named.items() if access})
        if self.worktree:
            own = self.worktree.path
            found.secrets[:] = [each for each in found.secrets if not each.is_relative_to(own)]
            found.git_directories[:] = [
                each for each in found.git_directories if not each.is_relative_to(own)
            ]
            hidden = [
                each
                for each, how in found.denied.items()
                if how is Access.HIDDEN and each.is_relative_to(own)
            ]
            if found.denied != self._findings.denied and self.is_mounted:
                self.worktree.hide_from_git([str(each.relative_to(own)) for each in hidden])
        if self._layout is None:  # a later one may be the agent's own clone
            self._users_git_directories = found.git_directories
        self._git_configs = [
            mount for each in found.git_directories for mount in self._bounds.configs_without_secrets(each)
        ]
        self._findings, self.secrets = found, self._users_secrets(found.secrets)
        self._secret_targets = set(map(resolved, self.secrets))
        self._scan_at = time.monotonic() + _SCAN_SHARE * (time.monotonic() - started_at)

    def _users_secrets(self, candidates: list[Path]) -> list[Path]:
        """Leaves out what is committed, what the user has given, and what one of the agent's quick calls made."""
        self._learn_if_tracked([each for each in candidates if each not in self._tracked])
        if not (
            candidates := [
                each for each in candidates if not (self._tracked[each] or self._rules.gives(each))
            ]
        ):
            return []
        with self._folder.editing() as state:
            calls, known = [*state.calls, *self._calls], set(state.secrets)
            for path in (each for each in candidates if str(each) not in known):
                with suppress(OSError):
                    changed_at = path.stat().st_ctime
                    if not any(start <= changed_at <= end for start, end in calls):
                        known.add(str(path))
            state.secrets = sorted(known)
        top = self.seen_path(self._bounds.top)
        inside = [str(each.relative_to(top)) for each in candidates if each.is_relative_to(top)]
        given = {top / each for each in included(top, inside)} if state.has_include_file else set()
        return sorted(each for each in candidates if str(each) in known and each not in given)

    def _learn_if_tracked(self, paths: list[Path]) -> None:
        by_checkout = defaultdict(list)
        for path in paths:
            by_checkout[project_of(path.parent)].append(path)
        self._tracked |= dict.fromkeys(paths, False)
        for top in filter(has_git, by_checkout):
            self._tracked |= dict.fromkeys(committed_files(top).intersection(by_checkout[top]), True)


def _away_from_project(tmp: str) -> dict[str, str]:
    """Moves the caches of common tools, which would fail in a read-only project as if the code were broken."""
    moved = ("RUFF_CACHE_DIR", "MYPY_CACHE_DIR", "COVERAGE_FILE", "CARGO_TARGET_DIR")
    pytest = f"{os.getenv('PYTEST_ADDOPTS', '')} -o {shlex.quote(f'cache_dir={tmp}/pytest_cache')}".strip()
    return {name: f"{tmp}/{name.lower()}" for name in moved} | {"PYTEST_ADDOPTS": pytest, "UV_NO_SYNC": "1"}

"""What commands need besides the system and the project: toolchains, environments and caches."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from agentcli.workspace.dependencies import is_environment
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox.environments import (
    active_environments,
    editable_installs,
    environments_of,
    linked_modules,
    python_prefixes,
)
from agentcli.workspace.sandbox.shown import Overlaid, Shown, entries, head, is_within

# In these tables, a place starts with `~` or with a variable, which may hold a list.
_TOOLCHAINS = """
    ~/.pyenv ~/.rbenv ~/.nodenv ~/.goenv ~/.jenv ~/.rvm ~/.nvm ~/.fnm ~/.volta ~/.asdf ~/.rustup ~/.sdkman ~/.ghcup
    ~/.opam ~/.elan ~/.juliaup ~/.rye ~/.pixi ~/.jdks ~/.rubies ~/.local/pipx ~/.gem $GEM_HOME $BUNDLE_PATH
    $XDG_DATA_HOME/gem $PLAYWRIGHT_BROWSERS_PATH $XDG_CACHE_HOME/ms-playwright
    $XDG_DATA_HOME/fnm $XDG_DATA_HOME/mise $XDG_DATA_HOME/uv/python $XDG_DATA_HOME/uv/tools $XDG_DATA_HOME/pipx
    $PYENV_ROOT $RBENV_ROOT $NVM_DIR $FNM_DIR $VOLTA_HOME $ASDF_DIR $ASDF_DATA_DIR $MISE_DATA_DIR $RUSTUP_HOME
    $SDKMAN_DIR $UV_PYTHON_INSTALL_DIR $UV_TOOL_DIR $PIPX_HOME $JAVA_HOME $GOROOT $DOTNET_ROOT $ANDROID_HOME
    $ANDROID_SDK_ROOT $FLUTTER_ROOT $MAVEN_HOME $M2_HOME $GRADLE_HOME $CUDA_HOME $VCPKG_ROOT $EMSDK $HOMEBREW_PREFIX
    $PYTHONHOME $PYTHONPATH $NODE_PATH $PERL5LIB $RUBYLIB $GEM_PATH $CLASSPATH $R_LIBS_USER $PIP_FIND_LINKS
    $LD_LIBRARY_PATH $DYLD_LIBRARY_PATH $LIBRARY_PATH $CPATH $C_INCLUDE_PATH $CPLUS_INCLUDE_PATH $PKG_CONFIG_PATH
    $CMAKE_PREFIX_PATH $PYTHONUSERBASE/lib ~/.local/lib ~/Library/Python
"""
_CERTIFICATES = """
    $SSL_CERT_FILE $SSL_CERT_DIR $NODE_EXTRA_CA_CERTS $REQUESTS_CA_BUNDLE $CURL_CA_BUNDLE $GIT_SSL_CAINFO $PIP_CERT
    $NIX_SSL_CERT_FILE $CARGO_HTTP_CAINFO
"""
_CACHE_HOMES = "$XDG_CACHE_HOME ~/Library/Caches"
# Of Maven's, Gradle's and Go's folders only parts are caches: the rest holds passwords, logs and other projects.
_CACHES = """
    ~/.npm ~/.yarn ~/.bun ~/.pnpm-store ~/.node-gyp ~/.cargo ~/go/pkg ~/.m2/repository ~/.m2/wrapper ~/.gradle/caches
    ~/.gradle/wrapper ~/.gradle/jdks ~/.ivy2/cache ~/.sbt/boot ~/.nuget/packages ~/.gem ~/.bundle/cache ~/.ccache
    ~/.composer/cache ~/.pub-cache ~/.hex/packages ~/.mix ~/.stack ~/.cabal/packages ~/.cabal/store ~/.conda/pkgs
    ~/.julia/packages ~/.julia/artifacts ~/.julia/compiled ~/.conan2/p ~/Library/pnpm ~/.pyenv/shims
    $XDG_DATA_HOME/pnpm $XDG_DATA_HOME/gem $PYENV_ROOT/shims $UV_CACHE_DIR $PIP_CACHE_DIR $POETRY_CACHE_DIR
    $npm_config_cache $NPM_CONFIG_CACHE $YARN_CACHE_FOLDER $PNPM_HOME $COREPACK_HOME $BUN_INSTALL $DENO_DIR
    $CARGO_HOME $CARGO_TARGET_DIR $GOPATH/pkg $GOMODCACHE $GOCACHE $GRADLE_USER_HOME/caches $GRADLE_USER_HOME/wrapper
    $GEM_HOME $BUNDLE_PATH $NUGET_PACKAGES $PUB_CACHE $CCACHE_DIR $SCCACHE_DIR $CONDA_PKGS_DIRS $HF_HOME
    $PLAYWRIGHT_BROWSERS_PATH $PRE_COMMIT_HOME
"""
_PERSONAL_CACHE = re.compile(
    r"""
      mozilla | firefox | librewolf | zen$ | google(-chrome|$) | chromium | brave | microsoft.edge | vivaldi | opera$
    | epiphany | qutebrowser | thunderbird | evolution | geary | kmail | akonadi | (neo)?mutt | aerc | mu$ | slack
    | discord | signal | telegram | thumbnails | tracker | keepass | 1password | bitwarden | rbw | cliphist | gh$
    | claude | codex | agentcli | jetbrains | n?vim$ | com\.apple\.(safari|mail|messages) | com\.tinyspeck | cloudkit
    """,
    re.VERBOSE | re.IGNORECASE,
)
_XDG_DEFAULTS = {"XDG_CACHE_HOME": "~/.cache", "XDG_DATA_HOME": "~/.local/share"}
_PACKAGE_MARKS = {"package.json", "pyproject.toml", "setup.py", "setup.cfg"}
_PROJECT_MARKS = {
    *_PACKAGE_MARKS,
    ".git",
    ".hg",
    ".env",
    "Cargo.toml",
    "go.mod",
    "Gemfile",
    "Makefile",
    "mix.exs",
}
_LIBRARIES = ("lib", "lib64", "libexec")
_DISTRIBUTION = re.compile(r"(/usr)?/s?bin|/nix/store/.*|/opt/homebrew/.*")
_WINDOWS_DRIVE = re.compile(r"/mnt/[a-z]/")
_PYTHON = re.compile(r".*/bin/(python|pypy)[\w.]*")
_SHEBANG = re.compile(r"""#!\s*(?:/bin/sh\n'''exec' ["']?)?(/[^\s"']+)""")
# These say where the shell is or was, and what it ran. No program loads code from them.
_SHELL_STATE = {"PWD", "OLDPWD", "_"}
_FINDS_CODE = re.compile(
    r"\w*PATH|VIRTUAL_ENV|CONDA_PREFIX|UV_PROJECT\w*|PYTHONHOME|PERL5LIB|RUBYLIB|BUNDLE_GEMFILE"
)
_PATH_IN_VALUE = re.compile(r"""(?:^|(?<=[:=\s"',;])|(?<=-[IL]))/[^:\s"',;]*""")


def toolchain_mounts(project: Path, overlaid: Overlaid = list, known: Iterable[str] = ()) -> list[Mount]:
    """Lists, outermost first, what commands in the user's checkout need from outside it and the system's folders.

    `known` are paths, at any depth of the project, that may be environments.
    """
    shown = Shown(project)
    for path in _places(_TOOLCHAINS):
        shown.add(path)
    for path in _places(_CERTIFICATES):
        shown.add_certificates(path)
    for path in _places(_CACHES):
        shown.add_cache(path)
    for path in _places(_CACHE_HOMES):
        _add_cache_home(shown, path)
    programs = _Programs(shown)
    for folder in dict.fromkeys(_places("$PATH")):
        # Under WSL, a Windows program would run outside the sandbox.
        if not ("WSL_DISTRO_NAME" in os.environ and _WINDOWS_DRIVE.match(folder)):
            programs.add_search_folder(os.path.normpath(folder))
    for path in (*active_environments(os.environ), *environments_of(shown.project, known)):
        programs.add_environment(path, Access.PRIVATE)
    for prefix in python_prefixes(shown.project, os.environ):
        shown.make_private(prefix)  # for those who install packages with no virtual environment
        programs.add_packages(editable_installs(prefix))
    return shown.mounts(overlaid)


def leads_back(checkout: Path, environment: Mapping[str, str]) -> str | None:
    """Says how commands with these variables would run the checkout's code from another folder, if they would."""
    real = os.path.realpath(checkout)
    for name, value in environment.items():
        if _FINDS_CODE.fullmatch(name) and name != "CDPATH" and _rewritten(value, real, "") != value:
            return f"{name} names the checkout"
    for prefix in (*active_environments(environment), *python_prefixes(real, environment)):
        if any(is_within(os.path.realpath(path), real) for path in editable_installs(prefix)):
            return f"{prefix} has an editable install of the checkout"
    return None


def redirected(checkout: Path, worktree: Path) -> dict[str, str]:
    """Returns the variables that name the checkout, by any spelling, with the worktree in its place."""
    real = os.path.realpath(checkout)
    values = {name: _rewritten(value, real, str(worktree)) for name, value in os.environ.items()}
    return {
        name: value
        for name, value in values.items()
        if value != os.environ[name] and name not in _SHELL_STATE
    }


class _Programs:
    """Shows programs together with what they need in order to run."""

    def __init__(self, shown: Shown) -> None:
        self._shown = shown
        self._programs: set[str] = set()
        self._installations: dict[str, bool] = {}
        self._environments: set[tuple[str, Access]] = set()

    def add_search_folder(self, folder: str) -> None:
        """Shows a folder on PATH, and where its links and scripts lead."""
        prefix = os.path.dirname(folder)
        if is_environment(Path(prefix)):
            self.add_environment(prefix, Access.PRIVATE)
        elif not _DISTRIBUTION.fullmatch(folder) and self._shown.add(folder):
            is_whole = self._add_installation(folder) and not is_within(folder, "/usr")
            has_scripts = not is_whole and not folder.endswith("/shims")  # whose interpreter may be elsewhere
            for entry in entries(folder):
                if entry.is_symlink():
                    if "/" in os.readlink(entry.path):
                        self._add_program(entry.path)
                elif has_scripts and (shebang := _SHEBANG.match(head(entry.path, 256))):
                    self._add_program(shebang[1])

    def add_environment(self, folder: str, access: Access) -> None:
        """Shows a Python environment or a `node_modules`, with the interpreter and the packages that it links to."""
        real = os.path.realpath(folder)
        if (folder, access) in self._environments:
            return
        self._environments.add((folder, access))
        if os.path.basename(real) == "node_modules":
            self._shown.add(folder, access, is_vetted=True)
            self.add_packages(linked_modules(folder))
        elif is_environment(Path(real)):
            self._shown.add(folder, access, is_vetted=True)
            base = re.search(r"^home *= *(/.*?)\s*$", head(f"{folder}/pyvenv.cfg"), re.MULTILINE)
            for python in (f"{folder}/bin/python", *([f"{base[1]}/python3"] if base else [])):
                if _PYTHON.fullmatch(os.path.realpath(python)):
                    self._add_program(python)
            self.add_packages(editable_installs(folder))

    def add_packages(self, paths: Iterator[str]) -> None:
        """Shows the package that each path lies in. A command may have written the path, so it must be in one."""
        for path in paths:
            real = os.path.realpath(path)
            if is_within(real, self._shown.project):
                continue
            parent = os.path.dirname(real)
            nearby = (real, parent, os.path.dirname(parent))
            marked = (
                each for each in nearby if any(os.path.isfile(f"{each}/{mark}") for mark in _PACKAGE_MARKS)
            )
            root = next((each for each in marked if not self._shown.is_wide(each)), None)
            if root:
                self._shown.add(root)
            if root or os.path.isfile(f"{real}/__init__.py"):
                self._shown.add(path, is_vetted=True)

    def _add_program(self, path: str) -> None:
        """Shows the installation of a program, and that of each link on the way to it."""
        while (path := os.path.normpath(path)) not in self._programs and os.path.isfile(path):
            self._programs.add(path)
            folder = os.path.dirname(path)
            if not _DISTRIBUTION.fullmatch(folder) and not self._add_installation(folder):
                # A lone program may lie among personal files, so only a folder of programs is shown whole.
                self._shown.add(folder if os.path.basename(folder) == "bin" else path)
            if os.path.islink(path):
                path = os.path.join(os.path.realpath(folder), os.readlink(path))

    def _add_installation(self, folder: str) -> bool:
        """Shows what lies behind a folder of programs, and tells whether that is a whole installation."""
        if folder not in self._installations:
            self._installations[folder] = False  # an environment's Python leads here again
            self._installations[folder] = self._find_installation(folder)
        return self._installations[folder]

    def _find_installation(self, folder: str) -> bool:
        prefix, name = os.path.split(folder)
        before, modules, _ = f"{folder}/".partition("/node_modules/")
        if modules:
            return self._shown.add(f"{before}/node_modules")
        if name not in ("bin", "sbin"):
            return False
        if is_environment(Path(prefix)):
            self.add_environment(prefix, Access.READ)
            return True
        names = {entry.name for entry in entries(prefix)}
        if names.intersection(_LIBRARIES) and not names & _PROJECT_MARKS and self._shown.add(prefix):
            return True
        if os.path.islink(folder):
            return self._shown.add(folder) and self._add_installation(os.path.realpath(folder))
        for library in names.intersection(_LIBRARIES):
            self._shown.add(f"{prefix}/{library}")
        return False


def _places(table: str) -> Iterator[str]:
    for place in table.split():
        start, slash, rest = place.partition("/")
        value = start if start == "~" else os.environ.get(start[1:]) or _XDG_DEFAULTS.get(start[1:], "")
        paths = (os.path.expanduser(each) + slash + rest for each in value.split(os.pathsep) if each)
        yield from filter(os.path.isabs, paths)


def _add_cache_home(shown: Shown, folder: str) -> None:
    if shown.add_cache(folder):
        for entry in entries(folder):
            if _PERSONAL_CACHE.match(entry.name):
                shown.hide(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry.path):  # a large cache, moved to another disk
                shown.add_cache(entry.path)


def _rewritten(value: str, checkout: str, worktree: str) -> str:
    """Replaces the checkout in each path of a list such as PATH, or of options such as CFLAGS."""

    def moved(path: str) -> str:
        slashes = "/" * (len(path) - len(path.lstrip("/")) - 1)  # as in `sqlite:////home`
        for name in re.finditer(r"[^/]+", path) if path.startswith("/") else ():
            if is_within(real := os.path.realpath(path[len(slashes) : name.end()]), checkout):
                return slashes + worktree + real.removeprefix(checkout) + path[name.end() :]
            if not os.path.isdir(real):
                break
        return path

    if any(moved(each) != each for each in value.split(os.pathsep)):
        return os.pathsep.join(map(moved, value.split(os.pathsep)))
    return _PATH_IN_VALUE.sub(lambda match: moved(match[0]), value)

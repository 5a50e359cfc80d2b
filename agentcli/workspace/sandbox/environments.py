"""Finds a project's Python environments and `node_modules`, and the folders from which they load code."""

import os
import re
from base64 import urlsafe_b64encode
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from itertools import islice
from pathlib import Path

from agentcli.workspace.dependencies import holds_dependencies, is_environment
from agentcli.workspace.sandbox.shown import entries, head, is_within

_ACTIVE = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT")
_IN_SUBFOLDER = (".venv", "venv", "node_modules")
_MAX_SUBFOLDERS = 50
_MAX_PACKAGES = 200
_QUOTED_PATH = re.compile(r"""'(/[^'\n]+)'|"(/[^"\n]+)\"""")


def active_environments(variables: Mapping[str, str]) -> list[str]:
    return [path for name in _ACTIVE if os.path.isabs(path := variables.get(name, ""))]


def environments_of(project: str, known: Iterable[str] = ()) -> Iterator[str]:
    """Yields a project's environments and `node_modules`: near its top, among `known`, or kept for it elsewhere."""
    top = _subfolders(project)
    parts = [each for each in top if not holds_dependencies(Path(each))][:_MAX_SUBFOLDERS]
    below = (each for part in parts for each in _subfolders(part, _MAX_SUBFOLDERS))
    parts += list(islice(below, _MAX_PACKAGES))  # as in a monorepo's `services/api`
    nested = (f"{part}/{name}" for part in parts for name in _IN_SUBFOLDER)
    for path in dict.fromkeys([*top, *filter(os.path.isdir, nested), *known, *_kept_elsewhere(project)]):
        if os.path.basename(os.path.realpath(path)) == "node_modules" or is_environment(Path(path)):
            yield path


def _subfolders(folder: str, limit: int | None = None) -> list[str]:
    return [
        entry.path for entry in entries(folder, limit) if entry.name != ".git" and os.path.isdir(entry.path)
    ]


def _kept_elsewhere(project: str) -> Iterator[str]:
    home, variables = os.path.expanduser("~"), os.environ
    cache = variables.get("XDG_CACHE_HOME") or f"{home}/.cache"
    data = variables.get("XDG_DATA_HOME") or f"{home}/.local/share"
    # Poetry and hatch name a project's environments after this digest of its path.
    digest = urlsafe_b64encode(sha256(os.fsencode(project)).digest())[:8].decode()
    poetry = (variables.get("POETRY_CACHE_DIR"), f"{cache}/pypoetry", f"{home}/Library/Caches/pypoetry")
    for folder in (
        variables.get("POETRY_VIRTUALENVS_PATH"),
        *(f"{each}/virtualenvs" for each in poetry if each),
    ):
        yield from (entry.path for entry in entries(folder or "") if f"-{digest}-py" in entry.name)
    for folder in (
        variables.get("HATCH_DATA_DIR"),
        f"{data}/hatch",
        f"{home}/Library/Application Support/hatch",
    ):
        for named in entries(f"{folder}/env/virtual") if folder else ():
            yield from (entry.path for entry in entries(f"{named.path}/{digest}"))
    for folder in (variables.get("WORKON_HOME"), f"{data}/virtualenvs", f"{home}/.virtualenvs"):
        yield from (
            each.path for each in entries(folder or "") if head(f"{each.path}/.project").strip() == project
        )
    if os.path.isabs(python := head(f"{project}/.pdm-python").strip()):
        yield os.path.dirname(os.path.dirname(python))


def python_prefixes(project: str, variables: Mapping[str, str]) -> list[str]:
    """Lists where the first Python on PATH is installed, looking behind a shim, and the user's own site."""
    home = variables.get("HOME") or os.path.expanduser("~")
    user = [variables.get("PYTHONUSERBASE") or f"{home}/.local"]
    user += (entry.path for entry in entries(f"{home}/Library/Python"))
    for folder in filter(os.path.isabs, variables.get("PATH", "").split(os.pathsep)):
        if python := next(filter(os.path.isfile, (f"{folder}/python", f"{folder}/python3")), None):
            prefix, name = os.path.split(os.path.normpath(folder))
            if name == "shims":
                return [*_behind_shims(prefix, project, variables), *user]
            if is_environment(Path(prefix)):
                return [prefix, *user]
            prefix = os.path.dirname(os.path.dirname(os.path.realpath(python)))
            return ["/usr/local" if prefix == "/usr" else prefix, *user]
    return user


def _behind_shims(root: str, project: str, variables: Mapping[str, str]) -> list[str]:
    """Lists the versions that pyenv has selected, and all of those that asdf or mise has installed."""
    files = [
        *(f"{folder}/.python-version" for folder in (project, *Path(project).parents)),
        f"{root}/version",
    ]
    chosen = variables.get("PYENV_VERSION") or next(filter(None, map(head, files)), "")
    names = tuple(f"{name}." for name in chosen.replace(":", " ").replace("/", " ").split())
    selected = [entry for entry in entries(f"{root}/versions") if f"{entry.name}.".startswith(names)]
    return [entry.path for entry in (*selected, *entries(f"{root}/installs/python"))]


def editable_installs(prefix: str) -> Iterator[str]:
    """Yields the paths outside a Python installation from which it imports."""
    versions = [entry.path for entry in entries(f"{prefix}/lib") if entry.name.startswith(("python", "pypy"))]
    for site in (f"{version}/{kind}-packages" for version in versions for kind in ("site", "dist")):
        for entry in entries(site):
            if entry.name.endswith((".pth", ".egg-link")):
                lines = map(str.strip, head(entry.path).splitlines())
                named = [line for line in lines if line and not line.startswith(("#", "import ", "import\t"))]
            elif entry.name.endswith(".py") and "editable" in entry.name:
                named = ["".join(groups) for groups in _QUOTED_PATH.findall(head(entry.path))]
            else:
                named = [entry.path] if entry.is_symlink() else []
            found = (os.path.normpath(os.path.join(site, path)) for path in named)
            yield from (
                path for path in found if not is_within(os.path.realpath(path), os.path.realpath(prefix))
            )


def linked_modules(node_modules: str) -> Iterator[str]:
    """Yields the packages in a `node_modules` that are links to somewhere else, as after `npm link`."""
    top = entries(node_modules)
    scoped = (each for scope in top if scope.name.startswith("@") for each in entries(scope.path))
    for entry in (*top, *scoped):
        if entry.is_symlink() and not os.readlink(entry.path).startswith((".pnpm/", "../.pnpm/")):
            yield entry.path

"""Fills a thread's private home with copies of the settings that tools need, less their secrets."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agentcli.core.files import write_private
from agentcli.workspace.git import run_git
from agentcli.workspace.secrets import is_secret_setting, without_secrets

_SETTINGS = """
    .npmrc .yarnrc .yarnrc.yml .bunfig.toml .nvmrc .node-version .python-version .ruby-version .tool-versions .asdfrc
    .pip/pip.conf .condarc .mambarc .gemrc .bundle/config .gradle/gradle.properties .m2/settings.xml
    .m2/toolchains.xml .config/pip/pip.conf .config/uv/uv.toml .config/uv/.python-version .config/pypoetry/config.toml
    .config/pdm/config.toml .config/hatch/config.toml .config/mise/config.toml .config/pnpm/rc .config/go/env
    .config/ruff/ruff.toml .config/ccache/ccache.conf .cargo/config.toml
"""
_IN_APPLICATION_SUPPORT = ("pip/pip.conf", "pypoetry/config.toml", "hatch/config.toml", "go/env")
_NAMED_BY = {
    "PIP_CONFIG_FILE": ".config/pip/pip.conf",
    "UV_CONFIG_FILE": ".config/uv/uv.toml",
    "NPM_CONFIG_USERCONFIG": ".npmrc",
    "npm_config_userconfig": ".npmrc",
    "CONDARC": ".condarc",
}
# Commands must not get these variables: the copies are in the usual places, and what these name is absent.
SETTINGS_VARIABLES = ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", *_NAMED_BY)

_GIT_SETTING = re.compile(
    r"""
      (user|author|committer)\.(name|email) | init\.defaultbranch | safe\.directory | http\.sslca(info|path)
    | core\.(autocrlf|eol|safecrlf|whitespace|quotepath|ignorecase|precomposeunicode|symlinks|filemode|commentchar)
    | filter\..+ | merge\.(conflictstyle|ff|renormalize|.+\.driver) | pull\.(rebase|ff) | rebase\.\w+
    | diff\.(algorithm|renames) | url\.https?://.+\.insteadof
    """,
    re.VERBOSE,
)
_GIT_FILES = {"core.excludesfile": ".config/git/ignore", "core.attributesfile": ".config/git/attributes"}
# Bundler names a server's password after the server. Maven keeps passwords in elements, and headers with them.
_BUNDLER_LOGIN = re.compile(r"^BUNDLE_(?!BUILD__|MIRROR__|LOCAL__|GEM__)\S*__.*\n?", re.MULTILINE)
_XML_SECRET = re.compile(
    r"<!--.*?-->|<(servers|[\w.-]*(?:password|passphrase|token|secret|key))>.*?</\1>",
    re.DOTALL | re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/<]+@")


def seed_home(folder: Path, project: Path | None = None) -> None:
    """Fills a new home in which no command has run. `project` decides which of git's `includeIf` sections apply."""
    sources = {name: _in_home(name) for name in _SETTINGS.split()}
    for name in (f"Library/Application Support/{each}" for each in _IN_APPLICATION_SUPPORT):
        sources[name] = _in_home(name)
    sources |= {
        name: Path(path) for variable, name in _NAMED_BY.items() if (path := os.environ.get(variable))
    }
    copies = {name: _cleaned(name, _read(source)) for name, source in sources.items()}
    git_settings = _global_git_settings(project or folder)
    for key, name in _GIT_FILES.items():
        copies[name] = _read(Path(dict(git_settings).get(key) or _in_home(name)))
    copies[".gitconfig"] = "".join(_git_config(git_settings))
    for name, text in copies.items():
        if text:
            write_private(folder / name, os.fsencode(text))


def _in_home(name: str) -> Path:
    if name.startswith(".config/") and (config := os.environ.get("XDG_CONFIG_HOME")):
        return Path(config, name.removeprefix(".config/"))
    return Path.home() / name


def _read(path: Path) -> str:
    with suppress(OSError):
        if os.path.isfile(name := os.path.expanduser(path)):
            return Path(name).read_text("utf-8-sig", "surrogateescape")
    return ""


def _cleaned(name: str, text: str) -> str:
    if name.endswith(".xml"):
        return _URL_LOGIN.sub("", _XML_SECRET.sub("", text))
    return without_secrets(_BUNDLER_LOGIN.sub("", text))


def _global_git_settings(directory: Path) -> list[tuple[str, str]]:
    try:
        listed = run_git(directory, "config", "--list", "--includes", "--show-scope", "-z").stdout
    except FileNotFoundError:
        return []
    fields = os.fsdecode(listed).split("\0")
    settings = (
        each.partition("\n")
        for scope, each in zip(fields[::2], fields[1::2], strict=False)
        if scope == "global"
    )
    return [(key, value if has_value else "true") for key, has_value, value in settings]


def _git_config(settings: list[tuple[str, str]]) -> Iterator[str]:
    for key, value in settings:
        if _GIT_SETTING.fullmatch(key) and not is_secret_setting("", f"{key} {value}"):
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            header = f"{section} {_quoted(subsection)}" if subsection else section
            yield f"[{header}]\n\t{name} = {_quoted(value)}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

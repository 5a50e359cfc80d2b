"""Reading one of the user's repositories, and describing it to a git directory that sandboxed commands can see."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from agentcli.core.files import make_directory, write_private
from agentcli.workspace.file_versions import split_paths
from agentcli.workspace.git import Git
from agentcli.workspace.secrets import without_secrets

# Whatever is not named here may hold a credential, or lead to a file that the sandbox lacks.
_SHARED_SETTING = re.compile(
    r"""(user|author|committer)\.(name|email)
    | core\.(autocrlf|eol|safecrlf|filemode|symlinks|ignorecase|precomposeunicode|whitespace|hookspath|commentchar)
    | filter\..+\.(clean|smudge|process) | merge\.(conflictstyle|ff|.+\.driver)
    | submodule\.(active|.+\.(url|active|ignore)) | remote\..+\.(url|fetch) | branch\..+\.(remote|merge)
    | pull\.(rebase|ff) | rebase\.(autosquash|autostash) | i18n\.commitencoding | init\.defaultbranch""",
    re.VERBOSE,
)
_URL_CREDENTIALS = re.compile(r"(?<=://)(?!git@)[^/\s]*@")

Settings = list[tuple[str, str]]


class Status(NamedTuple):
    """What `git status` says of a checkout. An untracked or ignored folder is named as a whole."""

    changed: list[str]
    untracked: list[str]
    ignored: list[str]

    @classmethod
    def of(cls, git: Git) -> Self:
        options = "--porcelain", "-z", "--no-renames", "--untracked-files=normal", "--ignored=matching"
        status = cls([], [], [])
        for line in split_paths(git.output("status", *options)):
            kind = {"?": status.untracked, "!": status.ignored}.get(line[0], status.changed)
            kind.append(line[3:].removesuffix("/"))
        return status


class Repository(NamedTuple):
    top: Path
    git_directory: Path  # what belongs to this checkout alone, such as HEAD and the index
    common: Path  # what all worktrees share
    object_format: str

    @classmethod
    def at(cls, top: Path) -> Self:
        asked = "--git-dir", "--git-common-dir", "--show-object-format"
        own, common, object_format = Git(top).text("rev-parse", *asked).split("\n")
        return cls(top, (top / own).resolve(), (top / common).resolve(), object_format)

    def settings(self) -> Settings:
        """Lists the settings in force, the user's global ones included."""
        words = split_paths(Git(self.top).output("config", "-z", "--list", "--show-scope"))
        scoped = zip(words[::2], words[1::2], strict=True)
        entries = (entry.partition("\n") for scope, entry in scoped if scope != "command")  # those are ours
        return [(key, value if has_value else "true") for key, has_value, value in entries]

    def refs(self) -> dict[str, str]:
        """Returns the object of each branch, tag and remote branch."""
        kinds = "refs/heads", "refs/tags", "refs/remotes"
        lines = Git(self.top).text("for-each-ref", "--format=%(refname) %(objectname)", *kinds).split("\n")
        return {name: oid for name, _, oid in (line.partition(" ") for line in lines if line)}

    def alternates(self) -> list[Path]:
        """Lists the object folders of other repositories from which it borrows."""
        folders = [self.common / "objects"]
        for folder in folders:
            lines = os.fsdecode(read_if_there(folder / "info" / "alternates")).splitlines()
            named = ((folder / line).resolve() for line in lines if line and line[0] != "#")
            folders += [each for each in named if each.is_dir() and each not in folders]
        return folders[1:]

    def worktrees(self) -> list[Path]:
        pointers = self.common.glob("worktrees/*/gitdir")
        return [
            (each.parent / os.fsdecode(read_if_there(each)).strip("\n")).resolve().parent for each in pointers
        ]

    def describe(
        self, folder: Path, refs: dict[str, str], excluded: bytes, defaults: Sequence[tuple[str, str]] = ()
    ) -> None:
        """Writes `config`, `packed-refs` and the files that the config names. None holds a credential."""
        settings = self.settings()
        own: Settings = [("core.repositoryformatversion", "0"), ("core.bare", "false")]
        if self.object_format != "sha1":
            own += [("core.repositoryformatversion", "1"), ("extensions.objectformat", self.object_format)]
        own += [("commit.gpgsign", "false"), ("tag.gpgsign", "false"), ("gc.auto", "0")]
        own += [("maintenance.auto", "false"), ("core.splitindex", "false"), ("rebase.updaterefs", "false")]
        own.append(("core.untrackedcache", "false"))  # one from the user's index names another path
        usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
        for key, usual_name, name, more in (
            ("core.excludesfile", "ignore", "exclude", excluded),
            ("core.attributesfile", "attributes", "attributes", b""),
        ):
            named = self.top / os.path.expanduser(dict(settings).get(key, usual / usual_name))
            texts = (read_if_there(each) for each in (named, self.common / "info" / name))
            write_private(
                folder / name, b"\n".join([*(each.removeprefix(b"\xef\xbb\xbf") for each in texts), more])
            )
            own.append((key, str(folder / name)))
        write_private(folder / "config", _config_file([*defaults, *_shared(settings), *own]))
        lines = (f"{oid} {name}\n" for name, oid in refs.items())
        write_private(folder / "packed-refs", os.fsencode("".join(lines)))

    def start_git_directory(self, folder: Path, head: str, objects: Path) -> None:
        """Makes the least that git takes for a git directory, which borrows all its objects."""
        make_directory(folder / "refs")
        write_private(folder / "objects" / "info" / "alternates", os.fsencode(f"{objects}\n"))
        write_private(folder / "HEAD", os.fsencode(f"{head}\n"))
        self.copy_shallow_list(folder)

    def copy_shallow_list(self, folder: Path) -> None:
        if commits := read_if_there(self.common / "shallow"):
            write_private(folder / "shallow", commits)
        else:
            (folder / "shallow").unlink(missing_ok=True)


def filter_names(settings: Settings) -> set[str]:
    found = (re.fullmatch(r"filter\.(.+)\.(clean|smudge|process)", key) for key, value in settings if value)
    return {each[1] for each in found if each}


def read_if_there(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _shared(settings: Settings) -> Settings:
    shared: Settings = []
    for name in sorted(filter_names(settings)):
        # A filter that fails in the sandbox, as for want of its key, must not let a file be committed unfiltered.
        shared += [(f"filter.{name}.{key}", "cat") for key in ("clean", "smudge")]
        shared.append((f"filter.{name}.required", "true"))
    for key, value in settings:
        if _SHARED_SETTING.fullmatch(key) and not _URL_CREDENTIALS.search(key):
            value = _URL_CREDENTIALS.sub("", value)
            if key.endswith(".url"):
                value = value.partition("?")[0]
            elif (
                key.endswith((".clean", ".smudge", ".process", ".driver")) and without_secrets(value) != value
            ):
                value = "false"
            shared.append((key, value))
    return shared


def _config_file(settings: Settings) -> bytes:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines = []
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        header = f"{section} {quoted(subsection)}" if subsection else section
        lines.append(f"[{header}]\n\t{name} = {quoted(value)}\n")
    return os.fsencode("".join(lines))

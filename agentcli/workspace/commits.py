"""Making the agent's commits the user's: under their name, and signed if they sign."""

import os
import re
import subprocess
import textwrap
from pathlib import Path

from agentcli.workspace.git import Git, GitError
from agentcli.workspace.workspace import trusted_folders, writable_projects

_FOR_COMMITTING = re.compile(
    r"GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL|TZ|GNUPGHOME|GPG_\w+|SSH_AUTH_SOCK|\w*DISPLAY|XAUTHORITY"
    r"|DBUS_SESSION_BUS_ADDRESS|XDG_RUNTIME_DIR"
)
_ROLES = ("author", "committer")
_SIGNING_TIMEOUT = 120
_SUBJECT = 72
_MAX_BODY = 4000


def identity(checkout: Path) -> dict[str, str]:
    """Returns the variables that give git the user's name and address. Raises `GitError` if they have none."""
    found: dict[str, str] = {}
    for role in ("AUTHOR", "COMMITTER"):
        printed = os.fsdecode(_users_git(checkout).run("var", f"GIT_{role}_IDENT").stdout)
        if not (match := re.match(r"(.*) <(.*)> ", printed)):
            raise GitError("git does not know who you are; set user.name and user.email with `git config`")
        found |= {f"GIT_{role}_NAME": match[1], f"GIT_{role}_EMAIL": match[2]}
    return found


def adopt(checkout: Path, base: str, tip: str) -> str:
    """Copies the line of commits after `base` where that is needed to make them the user's. Returns the last."""
    git, who = _users_git(checkout), identity(checkout)
    signs = git.run("config", "--type=bool", "commit.gpgsign").stdout.strip() == b"true"
    parent = base
    for commit in git.text("rev-list", "--reverse", f"{base}..{tip}").split():
        head, _, message = git.output("cat-file", "commit", commit).partition(b"\n\n")
        fields = dict(line.partition(" ")[::2] for line in os.fsdecode(head).split("\n"))
        names = {
            role: f"{who[f'GIT_{role.upper()}_NAME']} <{who[f'GIT_{role.upper()}_EMAIL']}> "
            for role in _ROLES
        }
        is_users = all(fields[role].startswith(name) for role, name in names.items())
        if is_users and fields.get("parent") == parent and not signs:
            parent = commit
            continue
        dated = git.with_variables(GIT_AUTHOR_DATE="@" + fields["author"].rpartition("> ")[2])
        try:
            made = dated.output(
                "commit-tree",
                *["-S"] * signs,
                "-p",
                parent,
                fields["tree"],
                stdin=message,
                timeout=_SIGNING_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"signing a commit took over {_SIGNING_TIMEOUT}s; unlock your key") from None
        parent = made.decode().strip()
    return parent


def message_for(task: str, report: str) -> str:
    """Makes a commit's message: the start of the task as its subject, and the agent's report as its body."""
    first = " ".join(task.strip().partition("\n")[0].lstrip("#-* ").split()) or "Apply the agent's changes"
    sentence = re.split(r"(?<=\w\w\w)\. (?=[A-Z])", first)[0].removesuffix(".")
    subject = textwrap.shorten(sentence, _SUBJECT, placeholder="…")
    subject = sentence[:_SUBJECT] if subject == "…" else subject
    lines = report.strip()[:_MAX_BODY].split("\n")
    wrapped = (
        textwrap.fill(each, _SUBJECT, break_long_words=False, break_on_hyphens=False) for each in lines
    )
    text = f"{subject}\n\n" + "\n".join(wrapped)
    return "".join(each for each in text if each.isprintable() or each == "\n").strip()


def _users_git(checkout: Path) -> Git:
    """A git that can reach the user's key, and the program that signs with it."""
    passed = {name: value for name, value in os.environ.items() if _FOR_COMMITTING.fullmatch(name)}
    folders = trusted_folders(os.get_exec_path(), writable_projects(checkout))
    return Git(checkout, passed | {"PATH": os.pathsep.join(folders)})

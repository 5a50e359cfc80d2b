"""The environment that a task keeps, since the process that starts its run may belong to another project."""

import os
import re
import zlib
from collections.abc import Collection, Mapping

from agentcli.workspace.secrets import is_secret_setting

# These belong to the login or to this process, and would be wrong after a reboot.
_OF_THE_MOMENT = re.compile(
    r"(AGENTCLI|SSH|GPG|DBUS|XDG_RUNTIME|XDG_SESSION|TMUX|PYDANTIC)(_\w*)?|\w*DISPLAY|XAUTHORITY|(OLD)?PWD|_|TMPDIR"
    r"|(?i:\w+_proxy)"
)
_LOGIN = re.compile("(AWS|AZURE|GOOGLE|CLOUDSDK)_")  # a key command may need these, and they expire
_LIKE_A_KEY = re.compile(r"(?<![\w/.-])(?=[\w+=-]*\d)(?=[\w+=-]*[A-Za-z])[\w+=-]{20,}(?![\w/.-])")


def storable(keys: Collection[str]) -> dict[str, str]:
    """Returns our variables, less those in `keys` and any that may hold a secret."""
    return {name: value for name, value in os.environ.items() if name not in keys and _may_store(name, value)}


def fingerprints(keys: Collection[str]) -> dict[str, int]:
    """Returns 16 bits for each of the project's secrets: enough to notice another value, and too few to find it."""
    return {
        name: _fingerprint(value)
        for name, value in os.environ.items()
        if not (
            name in keys or _may_store(name, value) or _OF_THE_MOMENT.fullmatch(name) or _LOGIN.match(name)
        )
    }


def restored(saved: Mapping[str, str], keys: Collection[str], secrets: Mapping[str, int]) -> dict[str, str]:
    """Returns the saved variables, with ours for all that could not be saved.

    A secret with another value is left out, as our DATABASE_URL may be that of another project.
    """
    ours = {name: value for name, value in os.environ.items() if name in keys or not _may_store(name, value)}
    others = {name for name in ours.keys() & secrets.keys() if secrets[name] != _fingerprint(ours[name])}
    return {name: value for name, value in ours.items() if name not in others} | dict(saved)


def _fingerprint(value: str) -> int:
    return zlib.crc32(os.fsencode(value)) & 0xFFFF


def _may_store(name: str, value: str) -> bool:
    return not (_OF_THE_MOMENT.fullmatch(name) or is_secret_setting(name, value) or _LIKE_A_KEY.search(value))

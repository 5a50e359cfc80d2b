"""--auto never runs without a sandbox that works."""

import shutil
import stat
from pathlib import Path

import pytest

from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox import seatbelt

from support.home import BIN
from support.project import write
from support.sandbox import AutoCheckout, needs_bubblewrap
from support.server import call, say
from support.terminal import Chat

FAILS = "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
CONFINES_NOTHING = 'until [ "$1" = -- ]; do shift; done; shift; exec "$@"'
CONFINES_LITTLE = f'[ "$1" = --unshare-all ] || exec {shutil.which("bwrap")} "$@"; {CONFINES_NOTHING}'


def install_bwrap(home, script):
    write(home.dir, {"bin/bwrap": f"#!/bin/sh\n{script}\n"})
    (home.dir / "bin/bwrap").chmod(stat.S_IRWXU)


@needs_bubblewrap
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "not on the PATH"),
        (FAILS, "uid map"),
        (CONFINES_NOTHING, "no namespaces"),
        (CONFINES_LITTLE, "able to write outside"),
    ],
)
def test_a_failed_proof_is_exit_2_with_the_fix(home, server, script, cause):
    checkout = AutoCheckout(home)
    home.env["PATH"] = f"{home.dir}/bin:{BIN}"
    if script:
        home.env["PATH"] += ":/usr/bin"
        install_bwrap(home, script)
    error = checkout.run("run", "--auto", "go", code=2).err
    assert cause in error and "apt install bubblewrap" in error and not server.requests


@needs_bubblewrap
@pytest.mark.parametrize("folder", [".", "/", ".ssh"])
def test_it_is_refused_where_it_would_protect_nothing(home, server, folder):
    (home.dir / ".ssh").mkdir()
    assert "--auto is refused in" in home.run("run", "--auto", "go", cwd=home.dir / folder, code=2).err
    assert not server.requests


@needs_bubblewrap
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('writable = ["/"]', "there would be no sandbox"),
        ('writable = ["../beside"]', "should start with / or ~/"),
        ('hidden = ["*.pem"]', "is a pattern"),
    ],
)
def test_a_setting_that_cannot_be_kept_is_refused(home, setting, message):
    (checkout := AutoCheckout(home)).configure(f"[sandbox]\n{setting}\n")
    assert message in checkout.run("run", "--auto", "go", code=2).err


@needs_bubblewrap
def test_chat_turns_auto_on_only_after_the_proof(home, server):
    checkout = AutoCheckout(home)
    home.env["PATH"] = f"{home.dir}/bin:{home.env['PATH']}"
    install_bwrap(home, FAILS)
    server.script(call("shell", command="touch inside ../outside"), say("Tried."))
    with Chat(home, before="cd checkout;") as chat:
        chat.exchange("/auto", "apt install bubblewrap")
        assert "auto · " not in chat.text
        (home.dir / "bin/bwrap").unlink()
        chat.exchange("/auto", "Auto is on")
        chat.exchange("go", "Tried.")
        chat.leave()
    assert (checkout.dir / "inside").exists() and not (home.dir / "outside").exists()


def test_the_profile_for_macos_holds_no_path_and_puts_the_nearest_rule_last():
    project, tmp = Path('/Users/a") (allow default'), Path("/data/tmp")
    mounts = [
        Mount(project / ".git", Access.READ),
        Mount(project, Access.WRITE),
        Mount(Path("/tmp"), Access.WRITE, tmp),
    ]
    spec = {"network": {"allow": ["localhost:5432"], "deny": []}, "scratch": [str(tmp)]}
    _, _, profile, *words = seatbelt.command(spec, mounts, 4000, ["true"])
    paths = [Path(word.partition("=")[2]) for word in words if word.startswith("-D")]
    assert "allow default" not in profile and '"*:*"' not in profile and tmp in paths
    assert paths.index(project) < (git := paths.index(project / ".git"))
    assert f'(deny file-write* (subpath (param "P{git}")))' in profile
    for needed in (
        "localhost:4000",
        "localhost:5432",
        "ttys",
        "kern.grade_cputype",
        "SecurityServer",
        "ocspd",
    ):
        assert needed in profile

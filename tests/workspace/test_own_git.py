"""Our own calls of git run nothing that a sandboxed command can write."""

import shutil

import pytest

from support.project import Checkout, write
from support.server import call, say

# It does what git did before 2.35, and also runs a helper from its PATH.
OLD_GIT = """#!/bin/sh
for word; do case $word in core.fsmonitor=?*) "${{word#*=}}";; esac; done
helper 2> /dev/null
exec {git} "$@"
"""


@pytest.mark.parametrize("folder", ["checkout/bin", "other/.venv/bin", "other/node_modules/.bin"])
def test_a_program_in_a_project_is_never_run(home, server, folder):
    checkout = Checkout(home)
    checkout.commit({"a.txt": "one\n"})
    planted = {f"{folder}/{name}": "#!/bin/sh\n: > ~/ran\n" for name in ("false", "helper", "git")}
    programs = planted | {"old/git": OLD_GIT.format(git=shutil.which("git"))}
    write(home.dir, programs | {"other/.venv/pyvenv.cfg": ""})
    for name in programs:
        (home.dir / name).chmod(0o700)
    home.env["PATH"] = f"{home.dir / folder}:{home.dir}/old:{home.env['PATH']}"
    server.script(call("write_file", path="a.txt", content="two\n"), say("Done."))
    checkout.run("run", "-y", "--thread", "t", "go")
    assert "+two" in checkout.run("threads", "diff", "t").out and not (home.dir / "ran").exists()

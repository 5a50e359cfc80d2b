"""What the agent can destroy comes back, or is asked about, or is named."""

import os
import random
import shutil
import subprocess

import pytest

from agentcli.workspace.checkpoints import Checkpoints

from support.changes import after, diff, restore, work
from support.disk import small_disk
from support.project import Checkout, files_in, write
from support.sandbox import needs_bubblewrap
from support.server import call, say

IGNORED = ".env\n*.sqlite3\n*.log\n/data/\n/build/\nnode_modules/\n"


@pytest.fixture
def checkout(home):
    made = Checkout(home)
    made.commit({"a.txt": "one\n", ".env.example": "KEY=\n", ".gitignore": IGNORED})
    return made


def stored_bytes(home):
    return sum(path.stat().st_size for path in (home.data / "checkpoints").rglob("*") if path.is_file())


def noise(size):
    return random.randbytes(size)


def test_ignored_files_come_back_and_stay_out_of_the_patch(checkout):
    checkout.write(
        {".env": "KEY=hunter2\n", "dev.sqlite3": noise(5000), "build/a/out": "x", "id_rsa": "hunter3"}
    )
    (checkout.dir / ".env").chmod(0o600)
    before = files_in(checkout.dir)
    work(checkout, "cp .env.example .env; rm -r *3 bu*; mv id_rsa old; echo | tee new.log >> a.txt")
    shown = checkout.run("threads", "diff", "t")
    assert shown.out.count("diff --git") == 1 and "hunter" not in shown.out
    assert ".env is left out, as it looks secret" in shown.err and "new.log is left out" in shown.err
    assert "-KEY=hunter2" in diff(checkout, "--private")
    restore(checkout)
    assert files_in(checkout.dir) == before


def test_a_secret_file_stays_out_of_a_worktrees_patch(checkout):
    work(checkout, "echo hunter2 > credentials.json; echo two > a.txt", flags=["-y", "--worktree"])
    shown = checkout.run("threads", "diff", "t")
    assert "+two" in shown.out and "hunter2" not in shown.out and "credentials.json is left out" in shown.err
    assert "+hunter2" in diff(checkout, "--private")


def test_a_tracked_file_that_is_also_ignored_comes_back_and_is_in_the_patch(checkout):
    checkout.write({"kept.log": "old\n", "data/kept": "old\n"} | {f"data/{n}": "" for n in range(1100)})
    checkout.git("add", "-f", "kept.log", "data/kept")
    checkout.commit({})
    checkout.write({"kept.log": "uncommitted work\n", "data/kept": "uncommitted work\n"})
    before = files_in(checkout.dir)
    work(checkout, "echo agent | tee k*.log > d*/k*")
    assert diff(checkout).count("+agent") == 2
    restore(checkout)
    assert files_in(checkout.dir) == before


def test_files_of_inner_repositories_and_submodules_come_back(checkout, home):
    for folder in home.dir / "source", checkout.dir / "inner", checkout.dir / "build/inner":
        write(folder, {"lib/x.py": "x\n", ".gitignore": "*.tmp\n"})
        for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]:
            checkout.git("-C", folder, *words)
    checkout.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", home.dir / "source", "sub")
    checkout.write({"inner/lib/x.py": "uncommitted\n", "inner/a.tmp": "ignored\n"})
    before = files_in(checkout.dir)
    work(checkout, "for f in */lib */*/lib; do echo agent | tee $f/x.py > $f/new.py; done; rm */*.tmp")
    assert "+++ b/inner/lib/x.py" in diff(checkout) and "+++ b/sub/lib/new.py" in diff(checkout)
    restore(checkout)
    assert files_in(checkout.dir) == before

    told = work(checkout, "rm -rf inner; git clone -q ../source clone").err
    assert "inner/.git/ has no checkpoint" in told and "clone/.git/ has no checkpoint" in told
    restore(checkout)
    assert (checkout.read("inner/lib/x.py"), checkout.read("clone/lib/x.py")) == ("uncommitted\n", "x\n")


def test_beyond_the_limits_named_files_come_back_and_the_rest_is_named(checkout):
    checkout.write(
        {f"data/raw/{number}.csv": "row\n" for number in range(1100)} | {"data/old/x": "", ".env": "1"}
    )
    checkout.write({f"logs/{number}.log": "" for number in range(1100)})
    checkout.write({"node_modules/a/index.js": "a\n", "env/pyvenv.cfg": "", ".cache/x": ""})
    edit = call("edit_file", path="node_modules/a/index.js", old_text="a", new_text="b")
    new = call("write_file", path="data/raw/new.txt", content="x")
    told = work(
        checkout, "rm data/raw/5.csv .e?v; echo > logs/new.txt", edit, new, "rm data/old/*; rm -r env .cache"
    ).err
    assert "data/old/ has no checkpoint" in told and "env/ has no checkpoint" in told and ".cache" not in told
    assert "Restored 5 files" in restore(checkout)
    assert [checkout.read(name) for name in ("data/raw/5.csv", "node_modules/a/index.js")] == ["row\n", "a\n"]


@pytest.mark.parametrize("rule", ["data/", "data/*", "*.csv"])
def test_a_huge_ignored_folder_is_entered_once(checkout, home, monkeypatch, rule):
    checkout.write({".gitignore": f"{rule}\n"} | {f"data/{number}.csv": "" for number in range(2500)})
    with (checkpoints := Checkpoints.of(home.data, "t", checkout.dir)).locked():
        checkpoints.record()
        entered, scandir = [], os.scandir
        monkeypatch.setattr(os, "scandir", lambda path: entered.append(str(path)) or scandir(path))
        checkpoints.record()
    assert not [path for path in entered if path.startswith(str(checkout.dir))]
    assert len(checkpoints.state.skipped) == 2 and stored_bytes(home) < 100_000


@pytest.mark.parametrize("name", ["dev.sqlite3", "untracked.db"])
def test_only_what_the_agent_changed_is_kept(checkout, home, name):
    def change_database():
        checkout.write({name: noise(2 << 20)})

    change_database()
    writes = [call("write_file", path=f"{number}.txt", content="x") for number in range(12)]
    work(checkout, *(after(change_database, each) for each in writes))
    assert stored_bytes(home) < (1 << 17 if name == "dev.sqlite3" else 3 << 20)
    assert "Restored 12 files" in restore(checkout)


@needs_bubblewrap
def test_a_file_tool_asks_under_auto_before_it_changes_what_has_no_copy(checkout, home):
    write(home.dir, {"shared/notes": "one\n"})
    checkout.configure(f'[sandbox]\nwritable = ["{home.dir}/shared"]\n')
    checkout.write({"big.txt": "one\n" + "x" * (11 << 20), "small.log": "one\n"})

    def edit(path):
        return call("edit_file", path=path, old_text="one", new_text="1")

    fresh = call("write_file", path="../shared/new", content="x")
    work(checkout, edit("small.log"), fresh, "echo one > /tmp/own", edit("/tmp/own"), flags=["--auto"])
    assert checkout.read("small.log") == "1\n"
    for path in "big.txt", "../shared/notes":
        work(checkout, edit(path), flags=["--auto"], code=4)
        assert checkout.read(path).startswith("one\n")
    work(checkout, edit("big.txt"), flags=["--auto", "--detach"])
    home.wait_for_question("t")
    assert "cannot be taken back" in home.run("status", "--jsonl").out
    home.run("stop", "--thread", "t")


def test_a_file_tool_asks_if_its_checkpoint_fails(checkout, home):
    checkout.configure("[tools.edit_file]\napproval = false\n")
    work(checkout, "true")
    shutil.rmtree(next(home.data.glob("checkpoints/t/*")) / "objects")
    work(checkout, call("edit_file", path="a.txt", old_text="one", new_text="1"), flags=[], code=4)
    assert checkout.read("a.txt") == "one\n"


def test_a_checkpoint_that_does_not_fit_leaves_the_disk_free(checkout, home):
    checkout.write({f"{number}.bin": noise(1 << 20) for number in range(6)})
    with small_disk(home, "4m"):
        told = work(checkout, "echo 1 > a.txt", "echo 2 > a.txt").err
        assert told.count("no checkpoints") == 1 and "too full" in told
        assert stored_bytes(home) < 100_000 and checkout.read("a.txt") == "2\n"


def test_what_a_failed_git_has_written_is_removed(checkout, home):
    checkout.write({"1.bin": noise(200_000), "2.bin": noise(3 << 20)})
    limited = ["bash", "-c", "ulimit -f 1024; exec agentcli run -y --thread t go"]
    home.server.script(call("shell", command="echo 1 > a.txt"), call("shell", command="true"), say("Done."))
    told = subprocess.run(
        limited, cwd=checkout.dir, env=home.env, capture_output=True, text=True, check=True
    ).stderr
    assert told.count("no checkpoints") == 1 and stored_bytes(home) < 100_000

"""Checkpoints: `threads diff`, `threads restore`, `/diff` and `/undo`."""

import json
import os
import shutil
import time

import pytest

from agentcli.workspace.checkpoints import Checkpoints

from support.changes import diff, restore, work
from support.home import BIN, REPOSITORY, wait_for
from support.project import Checkout, files_in, write
from support.server import call, say
from support.terminal import Chat, Terminal

START = {"a.txt": "one\n", "b.txt": "two\n", "gone.txt": "three\n", ".gitignore": "*.log\n"}


@pytest.fixture
def checkout(home):
    made = Checkout(home)
    made.commit(START)
    return made


@pytest.mark.parametrize("is_repository", [True, False])
def test_only_the_agents_changes_are_shown_and_taken_back(checkout, is_repository):
    if not is_repository:
        shutil.rmtree(checkout.dir / ".git")
    checkout.write({"a.txt": "uncommitted\r\n", "secret": "private\n"})
    (checkout.dir / "secret").chmod(0o600)
    before, repository = files_in(checkout.dir), files_in(checkout.dir / ".git")
    odd = "printf '\\0\\377' > \"$(printf 'caf\\351 \\n*')\"; ln -s a.txt link; chmod +x b.txt; echo 2 >> secret"
    work(
        checkout,
        f"echo agent >> a.txt; rm gone.txt; {odd}",
        call("write_file", path="new/c.txt", content="c\n"),
    )
    checkout.write({"mine.txt": "by the user\n"})
    patch = diff(checkout)
    assert "+agent" in patch and "+++ b/new/c.txt" in patch and "-three" in patch
    assert "+uncommitted" not in patch and "mine.txt" not in patch
    assert checkout.home.status("--all")["t"]["next"][0] == "agentcli threads diff t"
    after = files_in(checkout.dir)

    assert "pass --yes" in checkout.run("threads", "restore", "t", code=2).err
    assert "Restored 7 files" in checkout.run("threads", "restore", "t", "--yes").err
    assert files_in(checkout.dir) == before | {"mine.txt": after["mine.txt"]}
    assert not (checkout.dir / "new").exists() and diff(checkout) == ""
    assert files_in(checkout.dir / ".git") == repository
    (checkout.home.dir / "patch").write_text(patch, newline="")
    checkout.git("apply", "--whitespace=nowarn", "../patch")
    assert files_in(checkout.dir).keys() == after.keys()


def test_a_file_that_the_user_changed_since_is_named_and_left(checkout):
    work(checkout, "echo agent | tee -a a.txt b.txt")
    checkout.write({"a.txt": "one\nagent\nuser\n"})
    assert "user" not in diff(checkout)
    assert "a.txt (you have changed it since)" in checkout.run("threads", "restore", "t", "-y", code=1).err
    assert (checkout.read("a.txt"), checkout.read("b.txt")) == ("one\nagent\nuser\n", "two\n")

    work(checkout, "echo again >> a.txt")
    checkout.run("threads", "restore", "t", "-y", code=1)
    assert checkout.read("a.txt") == "one\nagent\nuser\n"


def test_an_edit_while_the_model_answers_is_the_users(checkout):
    second = call("shell", command="echo agent >> b.txt")
    second.body.insert(0, lambda: checkout.write({"gone.txt": "by the user\n"}))
    work(checkout, "echo agent >> a.txt", second)
    assert diff(checkout).count("+agent") == 2 and "gone.txt" not in diff(checkout)


def test_a_jobs_changes_count_though_no_run_saw_it_end(checkout, home):
    line = "until [ -e ../gate-a ]; do sleep 0.1; done; echo late >> a.txt"
    home.server.script(call("shell", command=line, _background={"disposition": "deferred"}), say("Started."))
    running = home.start("run", "-y", "--jsonl", "--thread", "t", "go", cwd=checkout.dir)
    running.wait_for_turns(1)
    running.signal(9)
    home.open_gate("a")
    home.wait_until_quiet()
    checkout.write({"b.txt": "by the user\n"})
    assert "+late" in diff(checkout) and "b.txt" not in diff(checkout)
    assert "a.txt (perhaps yours: changed while a job ran)" in restore(checkout, code=1)
    restore(checkout, "--unsure")
    assert (checkout.read("a.txt"), checkout.read("b.txt")) == ("one\n", "by the user\n")


def test_a_killed_runs_changes_can_be_taken_back_but_not_during_its_turn(checkout, home, server):
    server.script(call("shell", command="echo agent >> a.txt; sleep 60"))
    running = home.start("run", "-y", "--thread", "t", "go", cwd=checkout.dir)
    wait_for(lambda: "agent" in checkout.read("a.txt"))
    assert "is in a turn" in checkout.run("threads", "restore", "t", "-y", code=2).err
    running.signal(9)
    home.wait_until_quiet()
    assert "while no run was watching" in restore(checkout, code=1)
    restore(checkout, "--unsure")
    assert checkout.read("a.txt") == "one\n"


def test_what_has_no_checkpoint_is_named_and_never_removed(checkout):
    checkout.write({"old.log": "kept\n"})
    assert "big has no checkpoint" in work(checkout, "truncate -s 11M big; : > .gitignore").err
    assert "big has no checkpoint" in checkout.run("threads", "restore", "t", "-y").err
    assert checkout.read("old.log") == "kept\n" and checkout.read(".gitignore") == "*.log\n"


def test_without_git_there_is_one_notice_and_the_work_is_done(checkout, home):
    (folder := home.dir / "bin").mkdir()
    for name in ("sh", "bash"):
        os.symlink(shutil.which(name), folder / name)
    home.env["PATH"] = f"{BIN}:{folder}"
    outcome = work(checkout, "echo 1 > a.txt", "echo 2 > b.txt")
    assert outcome.err.count("git is not installed") == 1 and checkout.read("b.txt") == "2\n"


def test_a_huge_folder_gives_one_notice(checkout):
    for number in range(30):
        with (checkout.dir / f"data{number}").open("wb") as file:
            file.truncate(9 << 20)
    edit = call("edit_file", path="gone.txt", old_text="three", new_text="3")
    assert (
        work(checkout, "echo 1 > a.txt", "echo 2 | tee b.txt >> gone.txt", edit).err.count(
            "no checkpoints of"
        )
        == 1
    )
    assert "256 MB" in checkout.run("threads", "diff", "t").err
    restore(checkout)
    assert checkout.read("gone.txt") == "three\n2\n"


def test_reading_stores_nothing_and_deleting_a_thread_deletes_its_checkpoints(checkout, home):
    work(checkout, call("read_file", path="a.txt"))
    assert not (home.data / "checkpoints").exists()
    work(checkout, "echo agent >> a.txt")
    assert "has no worktree" in checkout.run("threads", "apply", "t", code=2).err
    checkout.run("threads", "delete", "t", "-y")
    assert not os.listdir(home.data / "checkpoints") and "agent" in checkout.read("a.txt")


def test_undo_offers_to_take_back_the_last_turns_files(checkout, home, server):
    first, second = (call("shell", command=f"echo {word} >> a.txt") for word in ("first", "second"))
    server.script(first, say("ONE"), second, say("TWO"))
    with Chat(home, "-y", before="cd checkout;") as chat:
        chat.exchange("go", "ONE")
        chat.exchange("more", "TWO")
        chat.exchange("/diff", "+second")
        chat.send("/undo")
        chat.wait_for("Take back the changes to 1 file?")
        chat.send("y")
        chat.wait_for_draft("more")
        assert checkout.read("a.txt") == "one\nfirst\n"
        chat.press("C-u")
        chat.send("/undo")
        chat.wait_for("Take back the changes to 1 file?", 2)
        chat.wait_for("y yes")
        chat.send("n")
        chat.wait_for("The files stay as they are.")
        assert checkout.read("a.txt") == "one\nfirst\n"


SLOW = "echo agent >> b.txt; sleep 2.2"


def test_undo_asks_apart_about_what_may_be_the_users(checkout, home, server):
    server.script(
        call("shell", command="echo agent >> a.txt"), call("shell", command=SLOW), say("ONE"), say("TWO")
    )
    with Chat(home, "-y", before="cd checkout;") as chat:
        chat.exchange("go", "ONE")
        chat.send("/undo")
        chat.wait_for("Take back the changes to 1 file?")
        chat.send("y")
        chat.wait_for("b.txt (changed during a slow command)")
        chat.wait_for("y yes")
        chat.send("y")
        chat.wait_for_draft("go")
        assert (checkout.read("a.txt"), checkout.read("b.txt")) == ("one\n", "two\n")
        chat.exchange("", "TWO")
    assert "taken back your changes" in server.requests[-1].text and "b.txt" in server.requests[-1].text


def test_restore_in_a_terminal_asks_apart_about_what_may_be_the_users(checkout, home):
    work(checkout, "echo agent >> a.txt", SLOW)
    with Terminal(home, "agentcli threads restore t; agentcli threads restore t") as terminal:
        for question, answer in ("changes to 1 file?", "y"), ("work too, in 1 file?", "n"):
            terminal.wait_for(question)
            terminal.send(answer)
        terminal.wait_for("your work, in 1 file?")
        assert (checkout.read("a.txt"), checkout.read("b.txt")) == ("one\n", "two\nagent\n")
        terminal.send("y")
        terminal.finish()
    assert checkout.read("b.txt") == "two\n"


@pytest.mark.parametrize(("sample", "mode"), [("format-2", None), ("format-3", 0o600)])
def test_stored_checkpoints_open_and_go_on(home, sample, mode):
    checkout = Checkout(home)
    work(checkout)
    write(checkout.dir, {"beds.txt": "tulips\n", "pond.txt": "carp\n", "paths.txt": "bark\n"})
    folder = Checkpoints.of(home.data, "t", checkout.dir).path
    shutil.copytree(REPOSITORY / "tests/fixtures" / sample / "checkpoints/garden/project", folder)
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps(state | {"top": str(checkout.dir)}))
    os.utime(checkout.dir / "pond.txt", (time.time(), state["scanned_at"]))
    assert "+tulips" in diff(checkout) and "-spade" in diff(checkout)

    work(checkout, "echo lilies >> beds.txt")
    assert "paths.txt (perhaps yours: changed during a slow command)" in restore(checkout, code=1)
    restore(checkout, "--unsure")
    files = files_in(checkout.dir)
    assert {name: text for name, (_, text) in files.items()} == {
        "beds.txt": b"roses\n",
        "shed.txt": b"spade\n",
        "paths.txt": b"gravel\n",
    }
    assert mode in (None, files["shed.txt"][0] & 0o777)

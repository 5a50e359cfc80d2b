"""Signals, kills and the user's editor, while we change the user's files or make and remove a worktree."""

import asyncio
import os
import random
import signal

import pytest

from agentcli import Threads

from support.interrupted import interrupted
from support.project import Checkout, files_in
from support.server import call, say

LINES = "".join(f"{number}\n" for number in range(1, 10))
SEEDS = range(int(os.environ.get("AGENTCLI_CHANGE_SEEDS", 2)))
EDITS = (
    "sed -i s/9/agent/ a b c; chmod +x b; rm -r private; echo > private; mkdir -p new/deep; echo > new/deep/n"
)


@pytest.fixture
def checkout(home):
    made = Checkout(home)
    made.commit(dict.fromkeys(["a", "b", "c", "private/key"], LINES))
    (made.dir / "private").chmod(0o700)
    (made.dir / "private/key").chmod(0o600)
    return made


def work(checkout, line, *flags, thread="t"):
    checkout.home.server.script(call("shell", command=line), say("Done."))
    checkout.run("run", "-y", "--thread", thread, *flags, "go")


def everything(checkout):
    found = [each for each in checkout.dir.rglob("*") if ".git" not in each.parts and each.is_dir()]
    return files_in(checkout.dir), {each: each.stat().st_mode for each in found}


def apply(checkout, at, **what):
    return interrupted(checkout.home, "threads", "apply", "t", **{"under": checkout.dir, "at": at} | what)


def has_no_worktree(checkout):
    left = set(os.listdir(checkout.home.data / "worktrees")) - {".lock"}
    return not left and "agentcli/" not in checkout.git("branch") + checkout.git("worktree", "list")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_until_apply_has_written_everything(checkout, number):
    work(checkout, EDITS, "--worktree")
    assert apply(checkout, 12, signal=number).code
    assert files_in(checkout.dir) == files_in(checkout.home.data / "worktrees/t")


def test_after_a_kill_the_next_command_undoes_or_finishes_and_the_model_is_told(checkout, home, monkeypatch):
    work(checkout, EDITS, "--worktree")
    checkout.write({"a": LINES.replace("1", "user")})
    before = everything(checkout)
    for at in 7, 12, 19:
        assert apply(checkout, at, signal=signal.SIGKILL).code == -signal.SIGKILL
        assert everything(checkout) != before
        assert "applying thread 't' was cut short, and has now been undone" in home.run("agents").err
        assert everything(checkout) == before
    apply(checkout, 1, under="t.state/state.json", signal=signal.SIGKILL)
    monkeypatch.setenv("AGENTCLI_HOME", str(home.data))
    asyncio.run(Threads((told := []).append).status())
    assert told == ["applying thread 't' was cut short, and has now been finished"]
    assert checkout.read("a") == LINES.replace("1", "user").replace("9", "agent")
    assert not home.run("agents").err and not os.listdir(home.data / "transactions")
    for _ in range(2):
        work(checkout, "true")
    assert home.server.requests[-1].text.count("The user has applied your changes") == 1


def test_recovery_keeps_what_the_user_wrote_meanwhile_and_waits_for_a_missing_project(checkout, home):
    work(checkout, EDITS, "--worktree")
    checkout.write({"a": LINES.replace("1", "uncommitted")})
    apply(checkout, 19, signal=signal.SIGKILL)
    checkout.write({"a": "rewritten\n"})
    away = checkout.dir.rename(home.dir / "unmounted")
    assert f"{checkout.dir} is gone" in home.run("agents").err
    away.rename(checkout.dir)
    assert f"stay as they are:\n  {checkout.dir}/a\n" in home.run("agents").err
    assert (checkout.read("a"), checkout.read("b")) == ("rewritten\n", LINES)
    assert [each.read_text() for each in home.data.glob("recovered/*/a")] == [
        LINES.replace("1", "uncommitted")
    ]


@pytest.mark.parametrize("at", [1, 12])
def test_a_file_that_is_saved_during_apply_is_merged_again(checkout, at):
    work(checkout, "sed -i s/1/agent/ a b c private/key", "--worktree")
    done = apply(checkout, at, append=(checkout.dir / "private/key", "saved\n"))
    assert (done.code, done.out) == (0, "saved\n")
    assert checkout.read("private/key") == LINES.replace("1", "agent") + "saved\n"


def test_a_conflict_that_is_saved_during_apply_undoes_what_was_written(checkout):
    work(checkout, "sed -i s/9/agent/ a b c private/key", "--worktree")
    # The first change that names b is its copying, and the second is its replacement.
    done = apply(checkout, 2, under=f"{checkout.dir}/b", append=(checkout.dir / "c", "saved\n"))
    assert done.code == 1 and "  c\n" in done.err
    assert [checkout.read(name) for name in "abc"] == [LINES, LINES, LINES + "saved\n"]


@pytest.mark.parametrize(
    ("under", "number"),
    [("state/index", signal.SIGKILL), ("state/index", signal.SIGTERM), ("state/copying", signal.SIGHUP)],
)
def test_a_signal_while_a_worktree_is_made_leaves_none(checkout, home, under, number):
    checkout.commit({".gitignore": "*.log\n", "a.log": ""})
    done = interrupted(home, "run", "--worktree", "go", under=under, at=1, signal=number, cwd=checkout.dir)
    assert done.code and ("worktree" in home.run("status").err) == (number != signal.SIGTERM)
    assert has_no_worktree(checkout)


def test_a_half_deleted_worktree_is_never_applied(checkout, home):
    work(checkout, "true", "--worktree")
    before = everything(checkout)
    done = interrupted(home, "threads", "delete", "t", "-y", under="key", at=1, signal=signal.SIGKILL)
    assert done.code == -signal.SIGKILL
    assert "has now been finished" in home.run("threads", "apply", "t", code=2).err
    assert everything(checkout) == before and has_no_worktree(checkout)
    home.run("threads", "delete", "t", "-y")


@pytest.mark.parametrize("seed", SEEDS)
def test_no_mix_of_edits_signals_and_kills_loses_a_byte_of_the_users(checkout, home, seed):
    chance, written = random.Random(seed), []
    checkout.commit({".gitignore": "local\n"})

    def some_file():
        names = [*files_in(checkout.dir).keys() - {".gitignore"}, "local", f"mine-{len(written)}"]
        return checkout.dir / chance.choice(sorted(name for name in names if ".agentcli-" not in name))

    def user_edits():
        for _ in range(chance.randrange(3)):
            with some_file().open("a") as file:
                file.write(line := f"user {len(written)}.\n")
            written.append(line)

    def agent_line(turn):
        """It moves and surrounds what the user wrote, and destroys none of it."""
        name = chance.choice(["a", "b", "c", "local"])
        lines = [
            f"sed -i '1i agent {turn}' {name}",
            f"mv {name} moved-{turn}",
            f"mkdir d{turn}; echo > d{turn}/new",
        ]
        return "; ".join([f"echo agent > made-{turn}", *chance.sample(lines, 2), "true"])

    actions = [("threads", "apply", "tree"), ("threads", "restore", "here", "--yes"), ("undo", "here")]
    for turn, action in enumerate(chance.sample(actions * 2, 6)):
        user_edits()
        is_apart = "tree" in action
        work(checkout, agent_line(turn), *["--worktree"] * is_apart, thread="tree" if is_apart else "here")
        user_edits()
        number = chance.choice([None, signal.SIGINT, signal.SIGHUP, signal.SIGKILL, signal.SIGKILL])
        append = (some_file(), f"saved {turn}.\n") if chance.random() < 0.5 else None
        what = {"under": f"{checkout.dir}/", "at": chance.randint(1, 10), "signal": number, "append": append}
        if "saved" in interrupted(home, *action, **what, cwd=checkout.dir).out:
            written.append(append[1])
        user_edits()
        assert "half done" not in home.run("agents").err
        files = files_in(checkout.dir)
        text = b"".join(content for _, content in files.values()).decode()
        assert not [line for line in written if line not in text], (turn, action, what)
        assert not [name for name in files if ".agentcli-" in name]

"""`--worktree`, `threads apply`, and deleting a thread that has a worktree."""

import asyncio
import os
import shutil

import pytest

from agentcli import Agent, Conflict, Threads, UsageError
from agentcli.tools.rules.saved import SavedRules

from support.project import Checkout, files_in
from support.server import call, say
from support.terminal import Terminal

LINES = "".join(f"{number}\n" for number in range(1, 10))


@pytest.fixture
def checkout(home):
    made = Checkout(home)
    made.commit({"a.txt": LINES, "src/b.txt": "two\n", "gone.txt": "three\n", ".gitignore": "*.log\n"})
    return made


def work(checkout, line, *flags, **options):
    checkout.home.server.script(call("shell", command=line), say("Done."))
    return checkout.run("run", "-y", "--thread", "t", *flags, "go", **options)


def is_gone(checkout):
    branches, worktrees = checkout.git("branch"), checkout.git("worktree", "list")
    left = set(os.listdir(checkout.home.data / "worktrees")) - {".lock"}
    return "agentcli/" not in branches and worktrees.count("\n") == 1 and not left


def test_the_work_stays_apart_until_it_is_applied_and_merges_with_the_users(checkout, home):
    checkout.write({"a.txt": LINES.replace("1", "user")})
    before = files_in(checkout.dir)
    commit = "git -c user.name=n -c user.email=n@example.com commit -qam Edit"
    line = (
        f"sed -i s/9/agent/ a.txt; {commit}; rm gone.txt; printf '\\0' > new; chmod +x new; ln -s a.txt link"
    )
    assert "uncommitted work was left behind: 1 file" in work(checkout, line, "--worktree").err
    assert files_in(checkout.dir) == before
    patch = checkout.run("threads", "diff", "t").out
    assert "+agent" in patch and "-three" in patch and "user" not in patch
    assert home.status("--all")["t"]["next"][:2] == ["agentcli threads diff t", "agentcli threads apply t"]

    index = (checkout.dir / ".git/index").read_bytes()
    assert "4 files" in home.run("threads", "apply", "t").err
    assert checkout.read("a.txt") == LINES.replace("1", "user").replace("9", "agent")
    assert os.access(checkout.dir / "new", os.X_OK) and (checkout.dir / "link").is_symlink()
    assert not (checkout.dir / "gone.txt").exists() and (checkout.dir / ".git/index").read_bytes() == index
    assert "agentcli threads apply t" not in home.status("--all")["t"]["next"]
    assert "nothing to apply" in home.run("threads", "apply", "t").err

    checkout.git("gc", "-q", "--prune=now")
    work(checkout, "sed -i s/agent/again/ a.txt")
    assert "agentcli threads apply t" in home.status("--all")["t"]["next"]
    assert "1 file" in home.run("threads", "apply", "t").err and "again" in checkout.read("a.txt")
    home.run("threads", "delete", "t", "-y")
    assert is_gone(checkout)


@pytest.mark.parametrize("mine", [{"a.txt": "rewritten\n"}, {"new/c.txt": "mine\n"}, {"new": "a file\n"}])
def test_a_conflict_changes_no_file(checkout, mine):
    work(checkout, "sed -i s/9/agent/ a.txt; rm gone.txt; mkdir new; echo c > new/c.txt", "--worktree")
    checkout.write(mine)
    before = files_in(checkout.dir)
    assert f"  {next(iter(mine))}" in checkout.run("threads", "apply", "t", code=1).err
    assert files_in(checkout.dir) == before


def test_line_endings_that_git_converts_are_no_conflict(checkout):
    checkout.commit({".gitattributes": "*.bat text eol=crlf\n", "run.bat": "one\r\n"})
    work(checkout, "printf 'two\\r\\n' >> run.bat", "--worktree")
    checkout.run("threads", "apply", "t")
    assert (checkout.dir / "run.bat").read_bytes() == b"one\r\ntwo\r\n"


def test_later_runs_and_sub_agents_stay_in_it_and_the_checkout_finds_its_thread(checkout, home, server):
    tables = '[agents.main]\nextends = "default"\nagents = ["helper"]\n[agents.helper]\ntools = ["shell"]\n'
    checkout.configure(f'{tables}description = "Helps."\n')
    before = files_in(checkout.dir)
    work(checkout, "touch first", "--worktree", "--agent", "main", folder="src")
    server.script(call("agent-helper", prompt="do"), call("shell", command="touch second"), say("Done."))
    checkout.run("run", "-y", "-c", "--here", "go")
    server.script(call("shell", command="touch third"), say("Done."))
    home.run("send", "--thread", "t", "more")
    home.wait_for_question("t")
    assert checkout.run("status", "--here", "--jsonl").chunks[0]["directory"] == str(checkout.dir / "src")
    home.run("approve", "--thread", "t")
    home.wait_for_state("t", "done")
    worktree = home.data / "worktrees/t/src"
    assert sorted(os.listdir(worktree)) == ["b.txt", "first", "second", "third"]
    assert files_in(checkout.dir) == before
    home.run("threads", "restore", "t", "-y")
    assert os.listdir(worktree) == ["b.txt"]

    shutil.rmtree(worktree.parent)
    assert "is gone" in work(checkout, "touch fourth").err and files_in(checkout.dir) == before
    home.run("threads", "delete", "t", "-y")
    assert is_gone(checkout)


def test_a_rule_that_is_saved_for_the_project_holds_in_it(checkout, home, server):
    SavedRules(home.data, checkout.dir).add(["shell(touch *)"])
    server.script(call("shell", command="touch made"), say("Done."))
    checkout.run("run", "--worktree", "--thread", "t", "go")
    assert (home.data / "worktrees/t/made").exists()


def test_deleting_never_drops_unapplied_work_unasked(checkout, home, server):
    server.script(call("write_file", path="notes.log", content="x"), say("Done."))
    checkout.run("run", "-y", "--worktree", "--thread", "t", "go")
    work(checkout, "echo agent >> a.txt; git init -q inner")
    refusal = home.run("threads", "delete", "t", "-y", code=2).err
    assert "unapplied work: a.txt, inner, notes.log" in refusal and "--discard" in refusal
    assert "notes.log stays there: git ignores it" in home.run("threads", "apply", "t").err
    with Terminal(home, "agentcli threads delete t") as terminal:
        terminal.wait_for("unapplied work: inner, notes.log")
        terminal.wait_for("[y/N]")
        terminal.send("y")
        terminal.finish()
    assert is_gone(checkout)


def test_a_run_that_cannot_begin_leaves_no_worktree(checkout, home):
    assert "needs a git repository" in home.run("run", "--worktree", "go", code=2).err
    assert "needs a thread" in checkout.run("run", "--worktree", "--no-memory", "go", code=2).err
    checkout.run("run", "--worktree", "-m", "nobody/m", "go", code=2)
    assert is_gone(checkout)
    checkout.git("checkout", "-q", "--orphan", "empty")
    assert "has no commit yet" in checkout.run("run", "--worktree", "go", code=2).err


def test_python_can_do_the_same(checkout, home, server, monkeypatch):
    for name in ("AGENTCLI_HOME", "AGENTCLI_CONFIG", "AGENTCLI_MODEL", "HOME"):
        monkeypatch.setenv(name, home.env[name])
    edits = (call("write_file", path=name, content="agent\n") for name in ("c.txt", "d.txt"))
    server.script(next(edits), say("Done."), next(edits), say("Done."))

    async def main():
        options = {"thread": "t", "cwd": checkout.dir, "worktree": True, "allow": ["write_file"]}
        async with Agent.from_config().session(**options) as session:
            for prompt in ("one", "two"):
                await session.send(prompt)
                await session.wait_idle()
            result = await session.changes().restore(await session.undo())
        assert [path.name for path in result.restored] == ["d.txt"]
        changes = Threads().changes("t")
        assert b"+++ b/c.txt" in await changes.diff()
        checkout.write({"c.txt": "mine\n"})
        with pytest.raises(Conflict) as raised:
            await changes.apply()
        assert raised.value.paths == ["c.txt"]
        with pytest.raises(UsageError, match=r"unapplied work: c\.txt"):
            await Threads().delete("t")
        await Threads().delete("t", discard=True)

    asyncio.run(main())
    assert is_gone(checkout)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_three_unattended_fixes_at_once(checkout, home, server):
    names = ["x", "y", "z"]
    checkout.commit({f"{name}.txt": "flaky\n" for name in names})
    checkout.write({"draft.txt": "uncommitted\n"})

    def agent(request):
        name = next(name for name in names if f"flaky test {name}" in request.text)
        if request.messages[-1]["role"] == "tool" or "STILL-2" not in request.last:
            return say("Done.")
        return call("shell", command=f"echo fixed > {checkout.dir}/{name}.txt; git diff")

    server.script(agent)
    flags = "--detach", "--worktree", "--auto", "--check"
    check = "grep -q fixed {}.txt || {{ echo STILL-$((1+1)); exit 1; }}"
    starts = [
        home.start("run", *flags, check.format(name), f"Fix the flaky test {name}", cwd=checkout.dir)
        for name in names
    ]
    outcomes = [each.finish() for each in starts]
    assert all(each.code == 0 and "left behind" in each.err for each in outcomes), outcomes
    threads = [each.out.strip() for each in outcomes]
    for name, thread in zip(names, threads, strict=True):
        line = home.wait_for_state(thread, "done")
        assert (line["check"]["passed"], line["check"]["attempt"]) == (True, 2)
        assert (
            f"agentcli threads apply {thread}" in line["next"] and checkout.read(f"{name}.txt") == "flaky\n"
        )
        patch = home.run("threads", "diff", thread[:6]).out
        assert patch.count("diff --git") == 1 and f"+++ b/{name}.txt" in patch
    assert sum("+fixed" in request.text for request in server.requests) == 3  # git works in the sandbox
    assert home.status().keys() == set(threads)
    assert all(each.finish().code == 0 for each in [home.start("threads", "apply", each) for each in threads])
    assert [checkout.read(f"{name}.txt") for name in names] == ["fixed\n"] * 3 and not home.status()

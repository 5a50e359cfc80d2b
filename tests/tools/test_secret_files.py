"""A secret file reaches the model only after an answer, a rule that names it, or .worktreeinclude."""

import subprocess
import sys

import pytest

from support.file_tools import FileTools
from support.project import Checkout, write
from support.sandbox import needs_bubblewrap
from support.server import call, calls, say

MODES = [
    pytest.param([], id="plain"),
    pytest.param(["--auto"], id="auto", marks=needs_bubblewrap),
    pytest.param(["--worktree"], id="worktree", marks=needs_bubblewrap),
    pytest.param(["--worktree", "--auto"], id="both", marks=needs_bubblewrap),
]
WIDE = ["-y", "--allow", "read(**)", "--allow", "read(*.*)", "--allow", "edit(**)", "--allow", "read_file"]


@pytest.fixture
def checkout(home):
    made = Checkout(home)
    made.commit({".gitignore": ".env*\nnode_modules\n", "tests/server.pem": "FIXTURE\n"})
    made.write({".env": "KEY=SECRET-1\nPORT=1\n", "node_modules/a/test.key": "DEPENDENCY\n"})
    return made


def read(path):
    return "read_file", {"path": path}


def results(home, *pairs, flags=(), **options):
    home.server.script(calls(*pairs), say("Done."))
    home.last = home.run("run", *flags, "go", **options)
    messages = home.server.requests[-1].messages
    told = {each.get("tool_call_id"): each["content"] for each in messages}
    return [told[each["id"]] for message in messages for each in message.get("tool_calls", [])]


def was_sent(server):
    return any("SECRET-" in request.text for request in server.requests)


@pytest.mark.parametrize("mode", MODES)
def test_no_wide_rule_gives_a_secret_and_other_files_need_none(checkout, home, server, mode):
    checkout.git("remote", "add", "origin", "https://name:SECRET-2@example.com/a.git")
    (checkout.dir / "notes.txt").symlink_to(".env")
    checkout.git("add", "notes.txt")
    checkout.git("commit", "-qm", "Link")
    *asked, config, fixture, dependency, missing = results(
        home,
        read(".env"),
        read("notes.txt"),
        read(str(checkout.dir / ".env")),
        ("grep", {"pattern": "KEY", "path": ".env"}),
        read(".git/config"),
        read("tests/server.pem"),
        read("node_modules/a/test.key"),
        read(".env.missing"),
        flags=[*mode, *WIDE],
        cwd=checkout.dir,
        code=4,
    )
    assert all("nobody is there" in each for each in asked) and "origin" not in config
    assert (fixture, dependency) == ("FIXTURE\n", "DEPENDENCY\n") and "No such file" in missing
    assert ".env)" in home.last.err and "-y" not in home.last.err.rpartition("--allow")[2]
    assert not was_sent(server)


@pytest.mark.parametrize("mode", MODES)
def test_an_answer_gives_one_call_the_secret(checkout, home, server, mode):
    server.script(call("read_file", path=".env"), call("read_file", path=".env"), say("Done."))
    checkout.run("run", "--detach", "--thread", "t", *mode, "go")
    assert home.wait_for_state("t", "needs-input")["question"]["secret"] and not was_sent(server)
    home.run("approve", "--thread", "t")
    home.wait_for_text("t", "SECRET-1")
    home.wait_for_state("t", "needs-input")
    assert len(server.requests) == 2


def test_a_rule_that_names_it_or_the_include_file_gives_it(checkout, home):
    checkout.write({"a.key": "K=1\n", "b.key": "K=2\n", "c.key": "K=3\n", ".worktreeinclude": "b.key\r\n"})
    assert results(
        home,
        read("a.key"),
        read("b.key"),
        ("grep", {"pattern": "K="}),
        flags=["--allow", "read(a.key)"],
        cwd=checkout.dir,
    ) == [
        "K=1\n",
        "K=2\n",
        "a.key:1:K=1\nb.key:1:K=2\n[Secret, so not searched: c.key. Reading one needs approval]",
    ]


def test_the_wildcard_of_a_command_does_not_stand_for_a_secret(checkout, home, server):
    lines = ["cat .env", "cat .en*", "cat tests/server.pem", "wc -l .env"]
    *asked, fixture, counted = results(
        home,
        *(("shell", {"command": line}) for line in lines),
        flags=["--allow", "shell(cat *)", "--allow", "shell(wc -l .env)"],
        cwd=checkout.dir,
        code=4,
    )
    assert all("nobody is there" in each for each in asked) and not was_sent(server)
    assert (fixture, counted) == ("FIXTURE\n", "2 .env\n")


def test_the_agent_cannot_give_itself_a_secret(checkout, home, server):
    include = ("write_file", {"path": ".worktreeinclude", "content": "*\n"})
    results(home, include, flags=["--allow", "edit(**)"], cwd=checkout.dir, code=4)
    assert not (checkout.dir / ".worktreeinclude").exists()
    results(home, include, read(".env"), flags=["-y"], cwd=checkout.dir, code=4)
    assert not was_sent(server)


def test_changing_a_secret_asks_and_its_diff_is_kept_nowhere(checkout, home):
    guess = ("edit_file", {"path": ".env", "old_text": "KEY=S", "new_text": "KEY=S"})
    wrong = ("edit_file", {"path": ".env", "old_text": "KEY=X", "new_text": "KEY=X"})
    overwrite = ("write_file", {"path": ".env", "content": ""})
    assert len(set(results(home, guess, wrong, overwrite, flags=WIDE, cwd=checkout.dir, code=4))) == 1
    home.server.script(call("edit_file", path=".env", old_text="PORT=1", new_text="PORT=2"), say("Done."))
    checkout.run("run", "--detach", "--thread", "t", "go")
    assert "+PORT=2" in home.wait_for_state("t", "needs-input")["question"]["preview"]
    home.run("approve", "--thread", "t")
    home.wait_for_state("t", "done")
    assert checkout.read(".env") == "KEY=SECRET-1\nPORT=2\n"
    assert "SECRET-" not in home.thread_file("t").read_text()


def test_from_the_home_directory_keys_ask_and_are_not_searched(checkout, home, server):
    names = [".ssh/id_ed25519", ".config/gh/hosts.yml", ".bashrc", "dotfiles/aws/keys", "data/mcp/a.json"]
    write(home.dir, dict.fromkeys(names, "export API_KEY=SECRET-3\n") | {".zshrc": "alias l=ls\n"})
    (home.dir / ".aws").symlink_to("dotfiles/aws")
    *asked, plain, found = results(
        home,
        *map(read, [*names, "checkout/.env", "/proc/self/environ"]),
        read(".zshrc"),
        ("grep", {"pattern": "SECRE[T]-"}),
        flags=["-y"],
        code=4,
    )
    assert all("nobody is there" in each for each in asked) and plain == "alias l=ls\n"
    assert (
        found.startswith("No matches.")
        and "[Secret, so not searched: .bashrc, " in found
        and not was_sent(server)
    )


def test_a_sub_agent_asks_too(checkout, home, server):
    checkout.configure(
        '[agents.main]\nagents = ["reader"]\n[agents.reader]\ndescription = "Reads."\ntools = ["read_file"]\n'
    )
    server.script(call("agent-reader", prompt="Read"), call("read_file", path=".env"), *[say("No.")] * 3)
    checkout.run("run", "-y", "--until-idle", "go", code=4)
    assert len(server.requests) >= 2 and not was_sent(server)


def test_instructions_and_skills_may_not_link_to_a_secret(checkout, server):
    checkout.write({"deploy.pem": "SECRET-4\n", ".agents/skills/a/keep": ""})
    (checkout.dir / "AGENTS.md").symlink_to("deploy.pem")
    (checkout.dir / ".agents/skills/a/SKILL.md").symlink_to("../../../deploy.pem")
    server.script(say("Hello."))
    assert checkout.run("run", "go").err.count("may hold keys") == 2 and not was_sent(server)


def test_a_file_that_is_no_longer_committed_becomes_secret(checkout):
    tools = FileTools(checkout.dir)
    assert "FIXTURE" in tools.grep(pattern="FIX")
    checkout.git("rm", "-q", "--cached", "tests/server.pem")
    assert "FIXTURE" not in tools.grep(pattern="FIX")


@needs_bubblewrap
def test_real_keys_in_a_tracked_file_are_secret(checkout, home, server):
    checkout.git("update-index", "--skip-worktree", "tests/server.pem")
    checkout.write({"tests/server.pem": "SECRET-3\n"})
    pairs = read("tests/server.pem"), ("shell", {"command": "cat tests/server.pem"})
    results(home, *pairs, flags=["--auto"], cwd=checkout.dir, code=4)
    assert not was_sent(server)


def test_always_takes_only_the_file(checkout, home, server):
    checkout.write({".env.live": "SECRET-5\n"})
    server.script(*(call("read_file", path=name) for name in (".env", ".env", ".env.live")), say("Done."))
    program = """
import asyncio, agentcli
def ask(question):
    print(question.rules)
    return agentcli.Answer(approved=question.args["path"] == ".env", always=True)
async def main():
    await agentcli.Agent.from_config().stream("go", ask=ask).text
asyncio.run(main())
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=checkout.dir, env=home.env, text=True
    )
    assert printed == "['read(.env)']\n['read(.env.live)']\n" and "SECRET-5" not in server.requests[-1].text

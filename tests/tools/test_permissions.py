"""Rules in real runs: flags, the config, Python, sub-agents, and what an approval remembers."""

import shutil
import sys

import pytest

from agentcli.tools.rules.saved import SavedRules

from support.home import Running, wait_for
from support.server import ModelServer, call, calls, response, say
from support.terminal import Chat, Terminal

TOOLS = ["shell", "read_file", "write_file", "grep", "glob"]


@pytest.fixture
def work(home):
    for folder in ("project/.git", "project/src", "notes"):
        (home.dir / folder).mkdir(parents=True)
    home.configure(tools=TOOLS)
    return home.dir / "project"


def shell(line, **args):
    return "shell", {"command": line, **args}


def write(path):
    return "write_file", {"path": path, "content": "new"}


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def test_allow_patterns_let_only_their_calls_run(home, server, work):
    (home.dir / "notes/plan").write_text("PLAN")
    looks = [("glob", {"pattern": "~/notes/*"}), ("glob", {"pattern": "../*"})]
    changes = [shell("touch a && touch b"), shell("touch c; mkdir d"), write("src/e"), write("f")]
    server.script(calls(*looks, *changes), say("Done."))
    allow = ["shell(touch *)", "edit(src/**)", "read(**)", "read(~/notes/**)"]
    outcome = home.run("run", *(f"--allow={rule}" for rule in allow), "go", cwd=work, code=4)
    assert (names(work), names(work / "src")) == (["a", "b"], ["e"])
    assert "notes/plan" in server.requests[-1].text and "config.toml" not in server.requests[-1].text
    assert "--allow 'shell(mkdir *)'" in outcome.err and "--allow 'edit(f)'" in outcome.err


def test_deny_beats_yes_and_keeps_a_path_out_of_searches(home, server, work):
    home.configure(tools=TOOLS, agent='deny = ["read(**/.env)"]')
    (work / "src/.env").write_text("KEY=SECRET")
    (work / "src/main.py").write_text("KEY=None")
    looks = [
        ("read_file", {"path": "src/.env"}),
        ("grep", {"pattern": "KEY"}),
        ("glob", {"pattern": "src/*"}),
    ]
    server.script(calls(*looks, write("src/.env"), shell("touch a; mkdir b"), shell("touch c")), say("Done."))
    home.run("run", "-y", "--deny", "shell(mkdir *)", "--thread", "t", "go", cwd=work)
    results = "\n".join(server.requests[-1].tool_results)
    assert "KEY=None" in results and "SECRET" not in results and "deny shell(mkdir *)" in results
    assert (
        results.count(".env") <= 2
        and names(work) == ["c"]
        and (work / "src/.env").read_text() == "KEY=SECRET"
    )
    server.script(call("shell", command="mkdir b"), say("Done."))
    home.run("send", "-y", "--thread", "t", "again")
    home.wait_until_quiet()
    assert "deny shell(mkdir *)" in server.requests[-1].last and not (work / "b").exists()


def test_flags_add_to_the_configs_patterns_and_replace_its_names(home, server, work):
    home.configure(tools=TOOLS, agent='allow = ["write_file", "shell(touch *)"]')
    for rule, made in (("shell(cp *)", ["a", "b", "c"]), ("grep", ["a"])):
        server.script(calls(shell("touch a"), shell("cp a b"), write("c")), say("Done."))
        home.run("run", "--allow", rule, "go", cwd=work, code=None)
        assert names(work) == made
        for name in made:
            (work / name).unlink()


def test_no_pattern_covers_agentclis_own_files(home, server):
    home.configure(tools=TOOLS)
    server.script(calls(write("config.toml"), write("data/permissions/a.toml"), write("free")), say("Done."))
    outcome = home.run("run", "--allow", "edit(**)", "go", code=4)
    assert (home.dir / "free").exists() and not (home.data / "permissions").exists()
    assert home.config.read_text() != "new" and "edit(" not in outcome.err


@pytest.mark.parametrize("background", ["true", "false"])
def test_the_callers_rules_bind_a_sub_agent(home, server, work, background):
    helper = f'[agents.helper]\ninstructions = "HELPER"\ntools = ["shell"]\nallow = ["*"]\nbackground = {background}'
    home.configure(helper, tools=[], agent='agents = ["helper"]')
    script = {
        "HELPER": iter([calls(shell("mkdir a"), shell("touch b")), say("Tried.")]),
        "You are a test agent.": iter([call("agent-helper", prompt="Try"), say("Begun."), say("Woken.")]),
    }
    server.script(lambda request: next(script[request.messages[0]["content"]]))
    home.run("run", "--until-idle", "--deny", "shell(mkdir *)", "go", cwd=work)
    assert (work / "b").exists() and not (work / "a").exists()


def test_rules_from_python(home, server, work):
    server.script(calls(shell("touch a"), shell("touch b")), say("Done."))
    program = f"""
import asyncio, agentcli
async def main():
    agent = agentcli.Agent.from_config("main", deny=["shell(touch b)"])
    await agent.stream("go", cwd={str(work)!r}, allow=["shell(touch *)"], deny=[]).text
asyncio.run(main())
"""
    assert Running(home, [sys.executable, "-c", program]).finish().code == 0 and names(work) == ["a"]


def test_a_misspelt_rule_stops_the_run(home, server):
    assert "did you mean 'shell'" in home.run("run", "--deny", "shel", "go", code=2).err
    assert "--deny: 'shell(rm' is not a rule" in home.run("run", "--deny", "shell(rm", "go", code=2).err
    assert not server.requests
    home.run("run", "--thread", "t", "go")
    assert "is not a rule" in home.run("send", "--thread", "t", "--allow", "shell(rm", "more", code=2).err
    # Only the run knows all its tools, and `send` has returned by then.
    home.run("send", "--thread", "t", "--allow", "shel", "KEPT")
    home.wait_until_quiet()
    assert "did you mean 'shell'" in home.status()["t"]["detail"] and len(server.requests) == 1
    home.run("send", "--thread", "t", "--allow", "shell", "again")
    wait_for(lambda: "KEPT" in server.requests[-1].text)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_auto_frees_only_what_stays_in_the_sandbox(home, server, work):
    home.configure(tools=[*TOOLS, "web_fetch"])
    (work / "out").symlink_to(home.dir / "notes")
    free = [write("a"), shell("touch b"), shell("touch ../notes/ruled", outside_sandbox=True)]
    asking = [write(".git/config"), write("out/c"), shell("touch d", outside_sandbox=True)]
    # To the rules this spelling of loopback is a name like any public one.
    asking += [("web_fetch", {"url": server.url.replace("127.0.0.1", "0x7f.1")})]
    server.script(calls(*free, *asking, write("denied")), say("Done."))
    flags = ["--auto", "--allow", "unsandboxed(touch ../notes/ruled)", "--deny", "edit(denied)"]
    outcome = home.run("run", *flags, "go", cwd=work, code=4)
    assert (names(work), names(work / ".git"), names(home.dir / "notes")) == (["a", "b"], [], ["ruled"])
    assert all(f"{name} was refused" in outcome.err for name in ("shell", "write_file", "web_fetch"))


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_turning_auto_on_and_off_keeps_the_deny_rules_and_grants_nothing(home, server, work):
    server.script(calls(write("a"), write("denied")), say("Free."), calls(write("b")))
    with Chat(home, "--deny 'edit(denied)'", before="cd project;") as chat:
        chat.exchange("/auto", "Auto is on")
        chat.exchange("go", "Free.")
        chat.exchange("/auto", "Auto is off")
        chat.send("again")
        chat.wait_for("Allow write_file?")
    assert names(work) == ["a"]


def test_an_approval_remembers_a_rule_until_exit_or_for_the_project(home, server, work):
    lines = ["touch a", "touch b", "mkdir c", "mkdir d", "rmdir c"]
    server.script(*(call("shell", command=line) for line in lines), say("Done."))
    with Chat(home, "go", before="cd project;", width=50) as chat:
        for offered, reply in (("shell(touch *)", "r"), ("shell(mkdir *)", "p"), ("shell(rmdir c)", "n")):
            chat.wait_for(f"r allow {offered} until exit\np save that for this project")
            chat.send(reply)
        chat.wait_for_answer("Done.")
    assert sorted(path.name for path in work.iterdir()) == [".git", "a", "b", "c", "d", "src"]
    listed = home.run("permissions", "list", "--jsonl", cwd=work / "src").chunks
    assert listed == [{"rule": "shell(mkdir *)", "project": str(work)}]
    assert home.run("permissions", "list", "--jsonl").out == ""

    def remove(_):
        home.run("permissions", "remove", "shell(mkdir *)", cwd=work)
        return call("shell", command="mkdir late")

    server.script(calls(shell("mkdir e"), shell("mkdir f"), shell("touch g")), remove, say("Done."))
    home.run("run", "--deny", "shell(mkdir f)", "go", cwd=work, code=4)
    assert [(work / name).exists() for name in ("e", "f", "g", "late")] == [True, False, False, False]
    assert "saved rule" in home.run("permissions", "remove", "shell(mkdir *)", cwd=work, code=2).err


def test_web_fetch_asks_once_for_each_host(home, server):
    home.configure(tools=["web_fetch"])
    site = ModelServer()
    site.script(response(200, b"A page."))
    server.script(
        *(call("web_fetch", url=url) for url in (site.url, f"{site.url}/2", server.url)), say("Done.")
    )
    with Terminal(home, "agentcli run go") as terminal:
        terminal.wait_for("Allow web_fetch?")
        assert "is a private address" in terminal.text
        terminal.send("y")
        terminal.wait_for("Allow web_fetch?", 2)
        terminal.send("n")
        terminal.finish()
    site.close()
    assert len(site.requests) == 2 and len(server.requests) == 4


def test_approve_opens_a_host_for_the_rest_of_a_detached_run_even_after_a_kill(home, server):
    home.configure(tools=["web_fetch"])
    site = ModelServer()
    site.script(response(200, b"A page."))
    urls = site.url, f"{site.url}/2", server.url, f"{site.url}/3"
    server.script(*(call("web_fetch", url=url) for url in urls), say("Done."))
    home.run("run", "--detach", "--thread", "t", "go")
    home.wait_for_question("t")
    assert "is a private address" in home.run("approve", "--thread", "t").out
    wait_for(lambda: server.url in str(home.status()["t"]["question"]))
    home.kill_detached()
    home.run("deny", "--thread", "t")
    assert home.run("attach", "--thread", "t").out == "Done.\n"
    site.close()
    assert len(site.requests) == 3 and len(server.requests) == 5


def test_a_deny_rule_outlasts_the_run_that_asked_and_beats_a_stored_approval(home, server, work):
    server.script(calls(shell("touch a"), shell("mkdir b")), say("Done."))
    home.run("run", "--detach", "--deny", "shell(mkdir *)", "--thread", "t", "go", cwd=work)
    home.wait_for_question("t")
    home.kill_detached()
    home.configure(tools=TOOLS, agent='deny = ["shell(touch *)"]')
    home.run("approve", "--thread", "t")
    assert home.run("attach", "--thread", "t").out == "Done.\n"
    assert ["forbids" in each for each in server.requests[-1].tool_results] == [True, True]
    assert sorted(path.name for path in work.iterdir()) == [".git", "src"]


def test_attach_saves_the_offered_rule_for_the_project_of_the_run_that_asked(home, server, work):
    server.script(call("shell", command="touch a"), call("shell", command="touch b"), say("Done."))
    home.run("run", "--detach", "--thread", "t", "go", cwd=work)
    home.wait_for_question("t")
    with Terminal(home, "agentcli attach --thread t") as terminal:
        terminal.wait_for("Allow shell?")
        terminal.send("p")
        terminal.finish()
    assert names(work) == ["a", "b"]
    assert "shell(touch *)" in home.run("permissions", "list", cwd=work).out


def test_saved_rules_as_an_editor_leaves_them(home, server, work):
    saved = SavedRules(home.data, work)
    saved.add(["edit(src/**)"])
    saved.path.write_text(f"\n{saved.path.read_text()}\n", encoding="utf-8-sig", newline="\r\n")
    server.script(calls(write("a"), write("../b")), say("Done."))
    home.run("run", "go", cwd=work / "src", code=4)
    assert (names(work), names(work / "src")) == ([], ["a"])

    saved.path.write_text("")
    assert saved.read() == []

    saved.path.write_text('format = 1\nproject = ""\nallow = ["edit(src"]')
    server.script(calls(write("c")), say("Done."))
    error = home.run("run", "go", cwd=work, code=2).err
    assert str(saved.path) in error and "permissions remove --all" in error and names(work) == []
    home.run("permissions", "remove", "--all", cwd=work)
    assert not saved.path.exists()

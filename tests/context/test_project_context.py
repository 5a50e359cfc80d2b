"""The environment and the instruction files reach the model, once, and only ever by appending."""

import asyncio
import json
import os
import time

import pytest

from agentcli import Agent
from agentcli.config.settings import Settings
from agentcli.context import environment
from agentcli.context.project import Project
from agentcli.workspace.workspace import Workspace

from support.project import write
from support.server import call, calls, refuse, say


def read(checkout, folder="", also=(), **settings):
    """The instructions of a folder as one text, and the warnings."""
    workspace, warnings = Workspace.at(checkout.dir / folder), []
    project = Project(workspace, Settings.parse(settings, "test"), checkout.home.config, is_small_model=False)
    found = project.instructions([checkout.dir / each for each in also])
    project.report(warnings.append)
    return "\n".join(each.text for each in found if each.text), "\n".join(warnings)


def converse(checkout, talk, **options):
    async def main():
        async with Agent.from_config().session(thread="t", cwd=checkout.dir, **options) as session:

            async def ask(text):
                await session.send(text)
                assert (await session.wait_idle())["reason"] == "done"

            await talk(session, ask)

    asyncio.run(main())


def test_the_first_request_and_then_only_what_changed(checkout, server):
    write(checkout.home.dir, {"AGENTS.md": "MINE"})
    checkout.commit(
        {
            "AGENTS.md": "ROOT",
            "CLAUDE.md": "ROOT",
            "a/CLAUDE.md": "MIDDLE",
            "a/b/x": "",
            "c/AGENTS.md": "AWAY",
        }
    )
    outcome = checkout.run("run", "one", folder="a/b")
    assert (outcome.out, outcome.err) == ("Hello.\n", "")
    system, context, prompt = (each["content"] for each in server.requests[0].messages)
    assert prompt == "one" and str(checkout.dir) not in system
    for fact in (str(checkout.dir / "a/b"), time.strftime("%Y-%m-%d"), "trunk, with no uncommitted"):
        assert fact in context
    assert context.index("MINE") < context.index("ROOT") < context.index("MIDDLE")
    assert context.count("ROOT") == 1 and "AWAY" not in context

    checkout.run("run", "-c", "two", folder="a/b")
    assert len(server.requests[1].messages) == 5
    checkout.write({"AGENTS.md": "REVISED"})
    (checkout.dir / "a/CLAUDE.md").unlink()
    checkout.run("run", "-c", "three", folder="a/b")
    update = server.requests[2].messages[-2]["content"]
    assert "REVISED" in update and " M AGENTS.md" in update and "CLAUDE.md no longer apply" in update
    assert "MINE" not in update and "Working directory" not in update
    server.assert_each_request_extends_the_last()

    checkout.run("run", "-c", "--no-project-context", "four")
    assert "ROOT" not in server.requests[3].text and "trunk" not in server.requests[3].text


def test_deeper_folders_come_after_the_step_that_first_touches_them(checkout, server):
    checkout.commit(
        {f"{name}/AGENTS.md": f"RULE-{name}." for name in ("a", "a/b", "c", "d")} | {"a/b/x": "x"}
    )
    server.script(
        calls(("read_file", {"path": "a/b/x"}), ("read_file", {"path": "a/b/x"})),
        call("shell", command="cd c && true"),
        say("Done."),
        call("read_file", path="a/b/x"),
        say("Done."),
    )
    checkout.run("run", "-y", "go")
    checkout.run("run", "-y", "-c", "again")
    assert [each["role"] for each in server.requests[1].messages[-3:]] == ["tool", "tool", "user"]
    assert "RULE-" not in server.requests[0].text and "RULE-c" in server.requests[2].last
    counts = [server.requests[-1].text.count(f"RULE-{name}.") for name in ("a", "a/b", "c", "d")]
    assert counts == [1, 1, 1, 0]
    server.assert_each_request_extends_the_last()


def test_the_context_outlives_undo_and_summaries(in_process, server):
    in_process.commit({"AGENTS.md": "ROOT", "a/AGENTS.md": "DEEP", "a/x": "x"})
    server.script(say("Ok."), call("read_file", path="a/x"), say("Ok."))

    async def talk(session, ask):
        await ask("taken back")
        await session.undo()
        await ask("one")
        await ask("two")
        await session.compact()
        await ask("three")
        await session.undo()
        await ask("four")

    converse(in_process, talk)
    summarised = next(each for each in server.requests if "Summarise" in each.text)
    assert "ROOT" not in summarised.text and "A summary of" in server.requests[-1].text
    for request in (server.requests[2], *server.requests[-2:]):
        assert [request.text.count(each) for each in ("ROOT", "DEEP", "Working directory")] == [1, 1, 1]


def test_a_directory_whose_name_is_not_utf8_is_described_once(checkout, server):
    folder = os.fsdecode(b"caf\xe9")
    checkout.write({f"{folder}/AGENTS.md": "RULE"})
    for _ in range(2):
        checkout.run("run", "--thread", "t", "go", folder=folder)
    assert len(server.requests[1].messages) == 5 and "RULE" in server.requests[1].text


def test_damaged_context_in_a_thread_is_named(checkout):
    checkout.run("run", "--thread", "t", "go")
    stored = checkout.home.thread_file("t")
    stored.write_text(stored.read_text().replace('"sections":{', '"sections":{"more":null,'))
    assert "line 2 is damaged" in checkout.run("run", "--thread", "t", "go", code=1).err


def test_a_moving_window_always_holds_the_context(in_process, server):
    in_process.write({"AGENTS.md": "ROOT"})

    async def talk(_, ask):
        for number in range(4):
            await ask(f"prompt {number}")

    converse(in_process, talk, memory={"options": {"last_messages": 2}})
    assert [request.text.count("ROOT") for request in server.requests] == [1] * 4


def test_a_model_that_is_too_small_for_the_context_goes_without(checkout, server):
    checkout.write({"AGENTS.md": "A rule.\n" * 3_000})
    too_long = refuse(400, "This model's maximum context length is 1000 tokens.")
    server.script(lambda request: too_long if len(request.text) > 10_000 else say("Ok."))
    outcome = checkout.run("run", "go")
    assert outcome.out == "Ok.\n" and "goes without the project context" in outcome.err


def test_entering_a_checkout_runs_none_of_its_programs(checkout, server):
    checkout.commit({".gitattributes": "* filter=marker\n", "file": "one"})
    for key in ("core.fsmonitor", "filter.marker.clean", "core.pager"):
        checkout.git("config", key, f"touch {checkout.home.dir}/ran; cat")
    checkout.write({"file": "two"})
    checkout.run("run", "go")
    assert " M file" in server.requests[0].text and not (checkout.home.dir / "ran").exists()


@pytest.mark.parametrize(
    ("link", "target", "problem"),
    [
        ("AGENTS.md", "../private/AGENTS.md", "outside the project"),
        ("AGENTS.md", ".env", "may hold keys"),
        ("AGENTS.md", ".git/description", "may hold keys"),
        ("AGENTS.md", "denied/notes.md", "deny rule"),
        ("AGENTS.md", "AGENTS.md", "not a file"),
        ("AGENTS.md", "fifo", "not a file"),
        ("deep", "../private", ""),
    ],
)
def test_links_that_are_not_followed(in_process, link, target, problem):
    names = ("../private/AGENTS.md", ".env", ".git/description", "denied/notes.md")
    in_process.write(dict.fromkeys(names, "SECRET"))
    os.mkfifo(in_process.dir / "fifo")
    (in_process.dir / link).symlink_to(target)
    text, warnings = read(in_process, also=["deep"], deny=["read(denied/**)"])
    assert text == "" and problem in warnings


def test_a_repository_of_dotfiles_does_not_put_all_of_home_inside(in_process):
    (in_process.dir / ".git").rename(in_process.home.dir / ".git")
    in_process.write({"../private": "SECRET"})
    (in_process.dir / "AGENTS.md").symlink_to("../private")
    assert read(in_process)[0] == ""


def test_links_that_are_followed(in_process):
    in_process.write({"docs/rules.md": "SHARED", "../dotfiles/mine.md": "MINE", "a/x": ""})
    (in_process.dir / "AGENTS.md").symlink_to("docs/rules.md")
    (in_process.dir / "a/AGENTS.md").symlink_to("../AGENTS.md")
    (in_process.home.dir / "AGENTS.md").symlink_to("dotfiles/mine.md")
    text, warnings = read(in_process, "a")
    assert (text.count("SHARED"), text.count("MINE"), warnings) == (1, 1, "")


def test_files_as_people_save_them(in_process):
    in_process.write({"AGENTS.md": "# Café\n\nOne.\n"})
    clean = read(in_process)
    in_process.write({"AGENTS.md": "\ufeff\r\n# Café\r\n\r\nOne.\r\n\r\n"})
    assert read(in_process) == clean
    in_process.write({"AGENTS.md": "Café".encode("utf-16"), "CLAUDE.md": "SECOND"})
    text, warnings = read(in_process)
    assert "SECOND" in text and "AGENTS.md is not UTF-8" in warnings


def test_the_cap(in_process):
    long = "é" * 99 + "\n"
    in_process.write(dict.fromkeys(("AGENTS.md", "a/AGENTS.md", "a/b/AGENTS.md"), long * 1000))
    text, warnings = read(in_process, "a/b")
    assert 63_000 < len(text.encode()) < 65_500 and "a/b/AGENTS.md" in text
    assert (
        text.count("left out for its length") == warnings.count("32,000 bytes a file and 64,000 in all") == 3
    )
    assert len(read(in_process, "a/b", context_tokens=4_000)[0].encode()) < 5_000


def test_git_state_is_bounded(checkout, monkeypatch):
    assert environment.git_state(checkout.home.dir) == "This is not a git repository."
    checkout.write({f"new-{number}": "" for number in range(100)})
    state = environment.git_state(checkout.dir)
    assert "No commits yet on trunk" in state and "and 80 more" in state
    monkeypatch.setenv("PATH", "")
    assert environment.git_state(checkout.dir) == ""


def test_instructions_and_skills_with_a_stray_byte_are_sent_with_a_warning(checkout, server):
    checkout.write({"AGENTS.md": b"Don\x92t push.\n", ".agents/skills/a/SKILL.md": b"Caf\xe9 orders\n"})
    server.script(say("Ok."))
    err = checkout.run("run", "go").err
    assert "Don\ufffdt push." in server.requests[0].text and "Caf\ufffd orders" in server.requests[0].text
    assert "AGENTS.md has bytes that are not UTF-8" in err and "SKILL.md has bytes" in err


def test_the_files_that_people_already_have_are_each_sent_once(checkout, server):
    own = {".claude/CLAUDE.md": "W01 @~/notes/mine.md", "notes/mine.md": "W02", ".claude/rules/a.md": "W03"}
    write(checkout.home.dir, own | {".codex/AGENTS.md": "W04"})
    shared = "# Style\nW05, and see @docs/rules.md.\n\n# Tests\nW06"
    checkout.write(
        {
            "AGENTS.md": f"{shared}\n`@docs/no.md` a@docs/no.md @someone\n```\n@docs/no.md\n```",
            "docs/rules.md": "W07 @more\\ rules.txt @../AGENTS.md",
            "docs/more rules.txt": "W08",
            "docs/no.md": "NEVER",
            "docs/AGENTS.md": "NEVER",
            "CLAUDE.md": "@AGENTS.md\n# Style\nW05, and see @docs/rules.md.\n\n# Also\nW09",
            ".claude/CLAUDE.md": "\ufeffW10\r\n",
            ".claude/rules/deep/er.md": "---\ndescription: NEVER\n---\nW11",
            "CLAUDE.local.md": "W12 @missing.md",
            "a/AGENTS.override.md": "W13",
            "a/AGENTS.md": "NEVER",
        }
    )
    (checkout.dir / "a/CLAUDE.md").symlink_to("AGENTS.md")
    (checkout.dir / ".claude/rules/loop").symlink_to(".")
    for _ in range(2):
        assert checkout.run("run", "--thread", "t", "go", folder="a").err == ""
    text = server.requests[1].text
    assert [text.count(f"W{number:02}") for number in range(1, 14)] == [1] * 13 and "NEVER" not in text
    assert text.index("W11") < text.index("W12") < text.index("W13") and len(server.requests[1].messages) == 5


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("../private.md", "outside the project"),
        ("~/private.md", "outside the project"),
        (".env", "may hold keys"),
        (".git/description", "may hold keys"),
        ("denied/notes.md", "deny rule"),
        ("link.md", "outside the project"),
    ],
)
def test_imports_that_are_not_followed(in_process, name, problem):
    names = ("../private.md", ".env", ".git/description", "denied/notes.md")
    in_process.write(dict.fromkeys(names, "SECRET") | {"AGENTS.md": f"See @{name}"})
    (in_process.dir / "link.md").symlink_to("../private.md")
    text, warnings = read(in_process, deny=["read(denied/**)"])
    assert "See" in text and "SECRET" not in text and problem in warnings


@pytest.mark.parametrize(
    "paths",
    [
        '\n  - "lib/**"  # ours\n  - "src/**/*.{ts,tsx}"',
        " lib/**, src/**/*.{ts,tsx}",
        """ ["lib/**", '*.tsx']""",
        " **/*.tsx",
        " src",
    ],
)
def test_the_scope_of_a_rule_as_people_write_it(in_process, paths):
    in_process.write({".claude/rules/web.md": f"---\npaths:{paths}\n---\nSCOPED"})
    assert read(in_process, also=["docs/a.md"]) == ("", "")
    assert "SCOPED" in read(in_process, also=["src/app/a.tsx"])[0]


def test_a_scoped_rule_comes_with_the_first_file_that_it_covers_and_stays(checkout, server):
    rule = "---\npaths: ['*.ts']\n---\nSCOPED"
    checkout.write({"web/.claude/rules/ts.md": rule, "web/a.py": "", "web/a.ts": "", "web/b.ts": ""})
    server.script(*(call("read_file", path=f"web/{name}") for name in ("a.py", "a.ts", "b.ts")), say("Ok."))
    checkout.run("run", "go")
    checkout.run("run", "-c", "more")
    assert [each.text.count("SCOPED") for each in server.requests] == [0, 0, 1, 1, 1]
    assert "no longer apply" not in server.requests[-1].text


def test_a_session_says_what_fills_the_window_and_which_files_were_left_out(in_process, server):
    scoped = "---\npaths: src/**\n---\nSCOPED"
    in_process.write(
        {
            "AGENTS.md": "Rule.\n" * 600,
            "CLAUDE.md": "@AGENTS.md",
            ".claude/rules/a.md": scoped,
            "src/a": "x " * 4000,
        }
    )
    server.script(call("read_file", path="src/a"), say("Ok."))
    seen = []

    async def talk(session, ask):
        seen.append(await session.context_usage())
        await ask("go")
        seen.append(await session.context_usage())

    converse(in_process, talk, context_tokens=50_000)
    before, after = ({each.path.name: each for each in usage.files} for usage in seen)
    assert before["AGENTS.md"].tokens > 900 and "adds nothing" in before["CLAUDE.md"].note
    assert "waits for a call on src/**" in before["a.md"].note and after["a.md"].tokens
    assert (
        "tool results" not in seen[0].parts
        and seen[1].parts["tool results"] > 2_000
        and seen[1].limit == 50_000
    )
    assert len(server.requests) == 2
    assert seen[1].total == pytest.approx(len(json.dumps(server.requests[1].body)) / 4, rel=0.15)

"""Skills are listed by name, loaded on demand, and run as `/NAME`."""

import pytest

from agentcli.context.project_files import ProjectFiles
from agentcli.context.skills import find_skills, invoked
from agentcli.workspace.workspace import Workspace

from support.project import write
from support.sandbox import needs_bubblewrap
from support.server import call, say
from support.terminal import Chat

FIX = (
    "---\nname: fix\ndescription: Fix an issue.\nallowed-tools: Bash shell\n---\nBODY: fix $ARGUMENTS now.\n"
)


def find(checkout, folder=""):
    warnings = []
    return find_skills(ProjectFiles(Workspace.at(checkout.dir / folder), [], warnings.append)), warnings


def prompt(text, skills):
    skill, typed = invoked(text, skills)
    return skill.instructions(typed)


def test_the_model_loads_a_skill_which_grants_nothing(checkout, server):
    manual = "---\ndescription: MANUAL\ndisable-model-invocation: true\n---\nShip."
    checkout.write({".agents/skills/fix/SKILL.md": FIX, ".claude/skills/ship/SKILL.md": manual})
    checkout.write({".claude/skills/bad/SKILL.md": "---\nname: bad\n"})
    server.script(
        call("skill", name="ship"), call("skill", name="fix"), call("shell", command="touch ran"), say("Ok.")
    )
    outcome = checkout.run("run", "go", code=None)
    first, (refused, loaded, _) = server.requests[0], server.requests[-1].tool_results
    assert "- fix: Fix an issue." in first.text and "BODY" not in first.text and "MANUAL" not in first.text
    assert "Ship." not in refused and "BODY" in loaded and str(checkout.dir / ".agents/skills/fix") in loaded
    assert outcome.err.count("bad/SKILL.md: its header is not closed") == 1
    assert not (checkout.dir / "ran").exists()


def test_a_skill_at_the_start_of_a_prompt(checkout, server):
    checkout.write({".agents/skills/fix/SKILL.md": FIX})
    checkout.run("run", "/fix", "the", "parser", stdin="PIPED")
    sent = server.requests[0].last
    assert sent.startswith("BODY: fix the parser now.") and sent.endswith("PIPED")
    checkout.write({".agents/skills/fix/SKILL.md": FIX.replace("BODY", "REVISED")})
    checkout.run("run", "-c", "/usr/bin is full")
    assert server.requests[1].last == "/usr/bin is full"
    server.assert_each_request_extends_the_last()


def test_skills_in_chat(checkout, server):
    with Chat(checkout.home, before="cd checkout; ") as chat:
        chat.exchange("/skills", "/review [BASE]")
        checkout.write({".agents/skills/fix/SKILL.md": FIX, ".agents/skills/help/SKILL.md": "Not ours."})
        chat.exchange("/skills", "Fix an issue. (project)")
        chat.exchange("/help", "/compact")
        chat.exchange("/fix the parser", "Hello.")
        assert "› /fix the parser" in chat.text and "BODY" not in chat.text
    [request] = server.requests
    assert request.last.startswith("BODY: fix the parser now.")


def test_the_listing(checkout):
    checkout.write({"a/.claude/skills/fix/SKILL.md": FIX, ".agents/skills/fix/SKILL.md": "Shadowed."})
    write(
        checkout.home.dir,
        {".claude/skills/fix/SKILL.md": "Shadowed.", ".agents/skills/group/own/SKILL.md": "Mine."},
    )
    listed = checkout.run("skills", "--jsonl", folder="a").chunks
    assert [(each["name"], each["scope"], each["description"]) for each in listed[:2]] == [
        ("fix", "project", "Fix an issue."),
        ("own", "user", "Mine."),
    ]
    assert [(each["name"], each["scope"]) for each in listed[2:]] == [
        ("review", "built-in"),
        ("init", "built-in"),
    ]
    assert "~/.agents/skills/group/own" in checkout.run("skills").out


@pytest.mark.parametrize(
    ("header", "name", "description"),
    [
        ("name: pdf\ndescription: Use when: asked", "pdf", "Use when: asked"),
        ("description: >-\n  Two\n  lines", "folder", "Two lines"),
        ("description: |\n  Use when: asked\n  name: not this", "folder", "Use when: asked name: not this"),
        ("description: Use when: asked,\n  or not", "folder", "Use when: asked, or not"),
        ('name: "pdf"\ndescription: "A \\"word\\""  # note', "pdf", 'A "word"'),
        ('description: "Quoted" at first', "folder", '"Quoted" at first'),
        ("description: [WIP] Soon\nargument-hint: [a] [b]", "folder", "[WIP] Soon"),
        ("name: PDF Tools\ndescription: `code` first", "folder", "`code` first"),
        ("name: no\ndescription: 2024", "no", "2024"),
        ("  Name: pdf\n  Description:\tIndented", "pdf", "Indented"),
        ("name: ../x\nmetadata:\n  name: other\nallowed-tools:\n- Bash", "folder", "Heading"),
        ("description: !!python/object/apply:os.getpid []", "folder", "!!python/object/apply:os.getpid []"),
        ("", "folder", "Heading"),
    ],
)
def test_headers_as_people_write_them(in_process, header, name, description):
    clean = f"---\n{header}\n---\n# Heading\n\n---\nMore."
    for text in (clean, "\ufeff\r\n" + clean.replace("\n", "\r\n").replace("---", "--- ", 2)):
        in_process.write({".agents/skills/folder/SKILL.md": text})
        skills, warnings = find(in_process)
        assert [(each.name, each.description, each.body) for each in skills.values()] == [
            (name, description, "# Heading\n\n---\nMore.")
        ]
        assert not warnings


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "no description"),
        ("---\nname: [open\n---\nText.", "never closed"),
        ("---\n- a list\n---\nText.", "needs lines"),
        (FIX.encode("utf-16"), "not UTF-8"),
        pytest.param("x" * 300_000, "larger than 256,000", id="large"),
    ],
)
def test_a_broken_skill_is_a_warning(in_process, content, problem):
    in_process.write({".agents/skills/bad/SKILL.md": content, ".agents/skills/fix/SKILL.md": FIX})
    skills, [warning] = find(in_process)
    assert list(skills) == ["fix"] and problem in warning and "bad/SKILL.md" in warning


def test_only_the_users_own_skills_may_link_out(in_process):
    in_process.write({"../elsewhere/fix/SKILL.md": FIX, "shared/inside/SKILL.md": "Inside.", ".agents/x": ""})
    (in_process.dir / ".agents/skills").symlink_to("../../elsewhere")
    (in_process.dir / ".claude").mkdir()
    (in_process.dir / ".claude/skills").symlink_to("../shared")
    skills, [warning] = find(in_process)
    assert list(skills) == ["inside"] and "outside the project" in warning
    (in_process.home.dir / ".agents").mkdir()
    (in_process.home.dir / ".agents/skills").symlink_to("../elsewhere")
    assert list(find(in_process)[0]) == ["inside", "fix"]


def test_arguments(in_process):
    hidden = "---\nuser-invocable: false\n---\nHidden."
    in_process.write(
        {
            f".agents/skills/{name}/SKILL.md": text
            for name, text in [("fix", FIX), ("plain", "Plain."), ("hidden", hidden)]
        }
    )
    skills, _ = find(in_process)
    assert prompt(r"/fix \1 $ARGUMENTS", skills).startswith(r"BODY: fix \1 $ARGUMENTS now.")
    assert prompt("/fix\n\nonly piped", skills).startswith("BODY: fix only piped now.")
    assert prompt("/plain more", skills).endswith("\n\nmore")
    assert [invoked(text, skills) for text in ("/hidden", "/fix/file", " /fix", "/fixes")] == [None] * 4


@pytest.mark.parametrize(
    ("body", "typed", "expected"),
    [
        ("Move $ARGUMENTS[0] to $ARGUMENTS[1].", 'a "b c"', "Move a to b c."),
        ("Move $0 to $1.", "a $0", "Move a to $0."),
        ("Move $1 to $2.", "a it's", "Move a to it's."),
        ("Only $ARGUMENTS[1]$ARGUMENTS[5].", "a b", "Only b.\n\na b"),
        ("It costs $1.50 or $10: $ARGUMENTS", r"a\b", r"It costs $1.50 or $10: a\b"),
    ],
)
def test_numbered_arguments(in_process, body, typed, expected):
    in_process.write({".claude/commands/do.md": body})
    assert prompt(f"/do {typed}", find(in_process)[0]) == expected


def test_command_files_are_skills_that_run_nothing(checkout, server):
    ship = "---\nallowed-tools: Bash(touch:*)\nargument-hint: [a] [b]\n---\nShip $ARGUMENTS[1]: !`touch ran`"
    script = "Use `awk '{print $1}'` on $ARGUMENTS"
    checkout.write({".claude/commands/git/ship.md": ship, ".claude/skills/cut/SKILL.md": script})
    write(checkout.home.dir, {".claude/commands/mine.md": "MINE", ".codex/prompts/old.md": "OLD $1"})
    for typed in ("/git:ship a b", "/ship a b", "/mine", "/old x", "/cut x"):
        checkout.run("run", typed)
    long, short, mine, old, cut = (each.last for each in server.requests)
    assert long == short and long.startswith("Ship b:") and "has not been run" in long
    assert (mine, old) == ("MINE", "OLD x") and cut.startswith("Use `awk '{print $1}'` on x")
    assert "- git:ship: " in server.requests[0].text and not (checkout.dir / "ran").exists()


@pytest.mark.parametrize("flags", [[], pytest.param(["--auto"], marks=needs_bubblewrap)])
def test_a_linked_folder_of_home_skills_is_listed_and_its_files_are_read(checkout, server, flags):
    home = checkout.home.dir
    write(home, {"kit/pdf/SKILL.md": "See forms.md", "kit/pdf/forms.md": "FORMS", "kit/diary": "NEVER"})
    (home / ".claude/skills").mkdir(parents=True)
    (home / ".claude/skills/kit").symlink_to(home / "kit")
    (home / "kit/pdf/out").symlink_to("../diary")
    folder = "~/.claude/skills/kit/pdf"
    reads = [call("read_file", path=f"{folder}/{name}") for name in ("forms.md", "out")]
    server.script(*reads, call("shell", command="cat ~/kit/pdf/forms.md ~/kit/pdf/out"), say("Ok."))
    checkout.run("run", *flags, "go", code=4)
    forms, _, command = server.requests[-1].tool_results
    assert (
        "- pdf: See" in server.requests[0].text
        and "FORMS" in forms
        and "NEVER" not in server.requests[-1].text
    )
    assert ("FORMS" in command) == bool(flags)


def test_many_skills_all_keep_part_of_their_description_with_a_warning(checkout, server):
    skill = "---\ndescription: {}\n---\nText."
    checkout.write(
        {f".agents/skills/s{n}/SKILL.md": skill.format(f"About {n}. " + "x" * 300) for n in range(181)}
    )
    assert "descriptions of 181 skills exceed 16,000 characters" in checkout.run("run", "go").err
    text = server.requests[0].text
    assert all(f"- s{n}: About {n}. " in text for n in range(181)) and len(text) < 22_000


@pytest.mark.parametrize("typed", ["go", "/long"])
def test_a_skill_outlives_the_summaries_of_its_turn(checkout, server, typed):
    body = "Step.\n" * 500 + "LAST STEP"
    checkout.write({".agents/skills/long/SKILL.md": body, "big": "word " * 2500})
    steps = iter(
        [*([call("skill", name="long")] if typed == "go" else []), *[call("read_file", path="big")] * 5]
    )
    server.script(
        lambda request: say("Short.") if "Summarise this" in request.text else next(steps, say("Ok."))
    )
    assert checkout.run("run", "--context-tokens", "8000", typed).err.count("summarised") > 1
    assert server.requests[-1].text.count("LAST STEP") == 1

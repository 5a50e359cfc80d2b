"""Approvals on a terminal, in `chat` and in `run`."""

import threading

import pytest
from rich.cells import cell_len

from agentcli.core.questions import Answer, Question
from agentcli.ui.question import details, parse_reply, prompt

from support.server import call, say
from support.terminal import Chat, Terminal


def test_chat_shows_what_would_happen_and_takes_no_yes_and_always(home, server):
    home.configure(tools=["shell", "edit_file"])
    notes = home.dir / "notes.txt"
    notes.write_text("old\n")
    server.script(
        call("shell", command="touch refused\necho two"),
        call("edit_file", path="notes.txt", old_text="old", new_text="new"),
        call("shell", command="touch first"),
        say("Done."),
        call("shell", command="touch second"),
        call("edit_file", path="notes.txt", old_text="new", new_text="newer"),
    )
    with Chat(home, "go") as chat:
        chat.wait_for("Allow shell?")
        assert "│ touch refused\n│ echo two\n" in chat.text
        assert chat.draft == "Allow shell? touch refused echo two (2 lines) ›"
        chat.send("u")
        chat.send("too risky")
        chat.wait_for("Allow edit_file?")
        assert "│ -old\n│ +new\n" in chat.text
        chat.send("y")
        chat.wait_for("Allow shell?")
        chat.exchange("a", "Done.")
        chat.send("more")
        chat.wait_for("Allow edit_file?")
        chat.press("C-c")
        chat.wait_for("Interrupted.")
        assert "Allow " not in chat.text and "+ new" not in chat.text  # the question showed the diff
        answers = ["Refused shell: too risky", "Allowed edit_file once.", "Allowed shell until exit."]
        assert [line for line in chat.lines if line.startswith(("Allowed", "Refused"))] == answers
    [thread] = home.run("threads", "list", "--jsonl").chunks
    stored = home.run("threads", "show", thread["threadId"]).out.splitlines()
    assert [line for line in stored if line.startswith(("Allowed", "Refused"))] == answers
    assert "too risky" in server.requests[1].last and notes.read_text() == "new\n"
    assert [(home.dir / name).exists() for name in ("refused", "first", "second")] == [False, True, True]


@pytest.mark.parametrize("command", ["chat", "run"])
def test_a_long_edit_is_named_beside_its_question_and_text_refuses_it(home, server, command):
    home.configure(tools=["write_file"])
    write = call("write_file", path="docs/OLD.rst", content="line\n" * 86)
    server.script(write, write, say("Done."))
    with Terminal(home, f"agentcli {command} go") as terminal:
        terminal.wait_for("Allow write_file? docs/OLD.rst +86 -0 ›")
        terminal.send("use docs/NEW.rst instead")
        terminal.wait_for("Refused write_file: use docs/NEW.rst instead")
        terminal.wait_for("Allow write_file?", 1 + (command == "run"))
        terminal.paste("first\nsecond\n")
        terminal.press("Enter")
        terminal.wait_for("Done.")
    assert (
        "use docs/NEW.rst instead" in server.requests[1].last and "first\nsecond" in server.requests[2].last
    )
    assert not (home.dir / "docs").exists()


def test_a_reply_that_answers_nothing_stays_in_the_draft(home, server):
    home.configure(tools=["shell"])
    server.script(call("shell", command="touch one"), call("shell", command="touch two"))
    with Chat(home, "--thread t go") as chat:
        chat.wait_for("Allow shell? touch one")
        chat.send("/jobs")
        chat.wait_for("There are no jobs.")
        chat.type("half a thought")
        chat.wait_for("› half a thought")
        home.run("approve", "--thread", "t")
        chat.wait_for("Allow shell? touch two")
        chat.type("and another")
        chat.wait_for("› and another")
        chat.press("Escape")
        chat.wait_for("Interrupted.")
        chat.wait_for("› half a thought\n  and another")
    assert (home.dir / "one").exists() and not (home.dir / "two").exists()


@pytest.mark.parametrize("middle", ["x" * 500, "日本語" * 50, "\x1b[2K\n" * 30])
def test_the_last_line_fits_and_keeps_both_ends_of_a_command(middle):
    question = Question(kind="approval", id="c", tool_name="shell", preview=f"make {middle}; rm a.txt")
    line = prompt(question, 80)
    assert line.startswith("Allow shell? make ") and "; rm a.txt" in line
    assert line.isprintable() and cell_len(line) <= 72


def test_keys_typed_ahead_in_chat_stay_in_the_draft(home, server):
    home.configure(tools=["shell"])
    gate = threading.Event()
    server.script(lambda _: gate.wait() and call("shell", command="touch ran"), say("Read."))
    with Chat(home, "go") as chat:
        chat.press("y", "Enter", "y")
        chat.wait_for("y · queued")
        chat.wait_for_draft("y")
        gate.set()
        chat.wait_for("Allow shell?")
        chat.press("Enter")
        chat.exchange("n", "Read.")
        assert chat.draft == "y"
    assert not (home.dir / "ran").exists() and server.requests[-1].last == "y"


def test_a_sub_agent_that_runs_as_a_job_asks_through_the_chat(home, server):
    helper = '[agents.helper]\ninstructions = "HELPER"\ntools = ["shell"]\nbackground = true'
    home.configure(helper, tools=[], agent='agents = ["helper"]')
    script = {
        "HELPER": iter([call("shell", command="touch ran"), say("Touched.")]),
        "You are a test agent.": iter(
            [call("agent-helper", prompt="Touch it"), say("Begun."), say("Woken.")]
        ),
    }
    server.script(lambda request: next(script[request.messages[0]["content"]]))
    with Chat(home, "go") as chat:
        chat.wait_for("Allow shell?")
        assert "│ touch ran" in chat.text
        chat.exchange("y", "Woken.")
    assert (home.dir / "ran").exists() and "Touched." in server.requests[-1].last


@pytest.mark.parametrize("redirection", ["", "> out"])
def test_run_asks_on_the_terminal_though_stdin_is_a_pipe(home, server, redirection):
    home.configure(tools=["shell"])
    gate = threading.Event()
    server.script(
        lambda _: gate.wait() and call("shell", command="touch refused"),
        call("shell", command="touch allowed"),
        say("Done."),
    )
    with Terminal(home, f"echo y | agentcli run go {redirection}") as terminal:
        terminal.press("y", "Enter", "y")
        gate.set()
        terminal.wait_for("Allow shell?")
        terminal.send("no, not that")
        terminal.wait_for("Allow shell?", 2)
        assert "│ touch allowed" in terminal.text
        terminal.send("y")
        terminal.finish()
    assert "not that" in server.requests[1].last
    assert (home.dir / "allowed").exists() and not (home.dir / "refused").exists()
    assert not redirection or (home.dir / "out").read_text() == "Done.\n"


@pytest.mark.parametrize(
    ("kind", "reply", "answer"),
    [
        ("approval", " YES ", Answer()),
        ("approval", "always", Answer(always=True)),
        ("approval", "n", Answer(approved=False)),
        ("approval", "No: use git", Answer(approved=False, reason="use git")),
        ("approval", "", None),
        ("approval", "r", None),
        ("approval", "n use git", Answer(approved=False, reason="use git")),
        ("approval", "no.", Answer(approved=False)),
        ("approval", "no need to", Answer(approved=False, reason="no need to")),
        ("approval", "yes, but wait", Answer(approved=False, reason="yes, but wait")),
        ("approval", "nothing", Answer(approved=False, reason="nothing")),
        ("confirm", "maybe", None),
        ("input", "no", Answer(approved=False)),
        ("input", "[1]", Answer(data=[1])),
        ("input", "NaN", Answer(data="NaN")),
        ("input", "no idea", Answer(data="no idea")),
        ("input", "", None),
    ],
)
def test_what_a_reply_means(kind, reply, answer):
    assert parse_reply(Question(kind=kind, id="c", tool_name="shell"), reply) == answer


def test_no_part_of_a_command_can_hide():
    command = "rm x\r\x1b[2Kls \u202e" + "w" * 30 + "\n" * 20 + "ls"
    question = Question(kind="approval", id="c", tool_name="shell", preview=command, syntax="sh")
    _, *body, count = [line.plain for line in details(question, 30)]
    assert "".join(line.removeprefix("│ ") for line in body) == "rm x␍␛[2Kls �" + "w" * 30 + "ls"
    assert count == "That was 22 lines."

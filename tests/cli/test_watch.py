"""The live view of `status --watch`, in a real terminal."""

import time

from agentcli.cli.watch.selection import SETTLING, Selection

from support.home import wait_for
from support.project import Checkout
from support.server import call, say
from support.terminal import Terminal


def press(terminal, key, shown):
    """Presses a key as a person does, after looking at what is shown."""
    terminal.wait_for(shown)
    time.sleep(SETTLING * 2)
    terminal.press(key)


def test_a_long_question_is_read_and_approved_and_its_run_stopped_in_42_columns(home, server):
    home.configure(tools=["shell"])
    command = ": \x1b[2J\n" * 25 + "touch ran; echo TICK-$((1+1)); echo; sleep 600 # END"
    server.script(call("shell", command=command), say("Started."))  # a second question would hide the output
    home.run("run", "--detach", "--thread", "t", "go")
    with Terminal(home, "agentcli status --watch", width=42) as terminal:
        press(terminal, "y", "│ : ␛[2J")
        terminal.wait_for("Read all of the question first")
        assert home.status()["t"]["question"]
        terminal.press("Space")
        press(terminal, "y", "# END")
        press(terminal, "x", "TICK-2")
        terminal.wait_for("› interrupted")
        assert (home.dir / "ran").exists()
        terminal.press("C-c")
        terminal.finish(130)


def test_a_task_is_answered_reviewed_opened_and_landed(home, server):
    home.configure(tools=["shell", "ask_user"])
    checkout = Checkout(home)
    checkout.commit({"a.txt": "red\n"})
    checkout.git("config", "user.name", "User")
    checkout.git("config", "user.email", "user@example.com")
    server.script(
        call("ask_user", question="Which colour?"),
        call("shell", command="echo blue > a.txt"),
        say("It is blue."),
    )
    checkout.run("run", "--detach", "-y", "--worktree", "--thread", "t", "Paint it")
    with Terminal(home, "agentcli status --watch") as terminal:
        press(terminal, "s", "│ Which colour?")
        terminal.wait_for("Esc cancel")
        terminal.send("Blue, only")
        press(terminal, "d", "l land")
        terminal.wait_for("+blue")
        assert "Blue, only" in server.requests[1].last
        terminal.press("q")
        press(terminal, "Enter", "It is blue.")
        terminal.wait_for(" tok")
        terminal.press("C-d")
        press(terminal, "l", "l land")
        terminal.wait_for("t: landed on trunk")
        terminal.wait_for("Nothing is going on")
        terminal.press("q")
        terminal.finish()
    wait_for(lambda: checkout.git("show", "trunk:a.txt") == "blue\n")


def row(name, question=None):
    return {"threadId": name, "state": "done", "question": question and {"questionId": question}}


def test_a_key_waits_for_what_appeared_by_itself_and_for_any_question():
    selection = Selection()
    selection.update([row("a"), row("b"), row("c"), row("d", "q-1")])
    selection.note_drawn(0)
    selection.move(1)
    selection.note_drawn(10)
    assert selection.takes_key(10)

    selection.update([row("new"), row("d", "q-1"), row("c"), row("b")])
    selection.note_drawn(20)
    assert [each["threadId"] for each in selection.rows] == ["b", "c", "d", "new"]
    assert selection.line["threadId"] == "b" and selection.takes_key(20)

    selection.update([row("c"), row("d", "q-1")])
    assert not selection.takes_key(30)  # it has not been drawn
    selection.note_drawn(30)
    assert not any(selection.takes_key(30 + held / 10) for held in range(30))
    assert selection.line["threadId"] == "c" and selection.takes_key(40)

    selection.move(1)
    selection.note_drawn(50)
    assert not selection.takes_key(50.1) and selection.takes_key(60)
    selection.update([row("c"), row("d", "q-2")])
    selection.note_drawn(70)
    assert not selection.takes_key(70.1)

"""The edits of one step are one question."""

import pytest

from support.home import wait_for
from support.project import Checkout
from support.server import calls, say
from support.terminal import Chat


def edit(path, old, new):
    return "edit_file", {"path": path, "old_text": old, "new_text": new}


def write(path, content):
    return "write_file", {"path": path, "content": content}


STEP = [
    edit("a.py", "one", "two"),
    write("lib/new.py", "made\n"),
    edit("a.py", "two", "three"),  # it fits only after the first
    edit("b.py", "absent", "x"),
    edit("lib/new.py", "made", "changed"),
]


@pytest.fixture
def checkout(home):
    checkout = Checkout(home)
    checkout.commit({"a.py": "one\n", "b.py": "b\n"})
    return checkout


def next_question(checkout, after=None):
    def question():
        found = checkout.home.status().get("t", {}).get("question")
        return found if found and found["questionId"] != (after and after["questionId"]) else None

    return wait_for(question)


def test_one_answer_refuses_or_allows_them_all(checkout, home, server):
    server.script(calls(*STEP), calls(*STEP), calls(write("c.py", ""), edit("b.py", "b", "c")), say("Done."))
    with Chat(home, "--thread t go", before="cd checkout;") as chat:
        chat.wait_for("Allow 4 edits? a.py, new.py ›")
        assert "│ -two\n│ +three\n" in chat.text and "  +2 -2  a.py\n  +2 -1  lib/new.py\n" in chat.text
        chat.send("keep the name")
        chat.wait_until(lambda: len(server.requests) == 2 and "Allow 4 edits?" in chat.text)
        assert checkout.git("status", "--short") == "" and chat.text.count("was not approved") == 1
        chat.exchange("a", "Done.")
        answers = ["Refused 4 edits: keep the name", "Allowed edit_file and write_file until exit."]
        assert [line for line in chat.lines if line.startswith(("Allowed", "Refused"))] == answers
    stored = home.run("threads", "show", "t").out.splitlines()
    assert [line for line in stored if line.startswith(("Allowed", "Refused"))] == answers
    assert ["keep the name" in each for each in server.requests[1].tool_results] == [1, 1, 1, 0, 1]
    assert "refused the edits of this step together" in server.requests[1].tool_results[0]
    assert [checkout.read(name) for name in ("a.py", "lib/new.py", "b.py")] == ["three\n", "changed\n", "c\n"]


def test_unusual_edits_ask_by_themselves_and_the_answer_outlasts_the_run(checkout, home, server):
    unusual = [write("../outside.txt", "x"), write(".env", "KEY=1"), write(".git/hooks/pre-commit", "x")]
    server.script(calls(STEP[0], *unusual, write("denied.py", "x"), *STEP[1:]), say("Done."))
    checkout.run("run", "--detach", "--thread", "t", "--deny", "edit(denied.py)", "go")
    question = next_question(checkout)
    assert [each["path"] for each in question["args"]["edits"]] == ["a.py", "lib/new.py"] * 2
    assert question["path"] is None and "needs approval for 4 edits" in home.run("status").out
    home.kill_detached()
    home.run("approve", question["questionId"])
    for _, args in unusual:
        question = next_question(checkout, question)
        assert question["args"] == args
        home.kill_detached()
        home.run("deny", question["questionId"])
    home.wait_for_state("t", "done")
    assert checkout.git("status", "--short") == " M a.py\n?? lib/\n"
    assert [checkout.read(name) for name in ("a.py", "lib/new.py")] == ["three\n", "changed\n"]


def test_a_file_that_changed_after_it_was_shown_is_asked_about_again(checkout, home, server):
    server.script(calls(edit("a.py", "one", "two"), edit("b.py", "b", "c")), say("Done."))
    checkout.run("run", "--detach", "--thread", "t", "go")
    both = next_question(checkout)
    checkout.write({"b.py": "mine\nb\n"})
    home.run("approve", both["questionId"])
    again = next_question(checkout, both)
    assert " mine\n-b\n+c\n" in again["preview"] and "a.py" not in again["preview"]
    assert (checkout.read("a.py"), checkout.read("b.py")) == ("two\n", "mine\nb\n")
    home.run("deny", again["questionId"])
    home.wait_for_state("t", "done")

"""`/plan` and the choice at its end, `/start` and `/context`."""

import re

import pytest

from support.project import Checkout
from support.sandbox import needs_bubblewrap
from support.server import call, say
from support.terminal import Chat

pytestmark = needs_bubblewrap
WRITE = {"path": "b.txt", "content": "made\n"}


@pytest.fixture
def checkout(home):
    checkout = Checkout(home)
    checkout.commit({"a.txt": "one\n"})
    return checkout


def test_a_plan_is_revised_and_then_carried_out(checkout, home, server):
    server.script(
        say("PLAN ONE"), say("PLAN TWO"), say("PLAN SIX"), call("write_file", **WRITE), say("Done.")
    )
    with Chat(home, before="cd checkout;") as chat:
        chat.paste("/plan split\nthe file")
        chat.press("Enter")
        chat.wait_for("1-4 to choose")
        assert "  plan · " in chat.text
        chat.send("in two")
        chat.wait_for("What now?", 2)
        chat.press("Escape")
        chat.wait_for("Still in plan mode")
        chat.send("in six")
        chat.wait_for("What now?", 3)
        chat.send("1")
        chat.wait_for("Allow write_file?")
        chat.exchange("y", "Done.")
        chat.exchange("/model mock/other", "mock/other")
        chat.exchange("more", "Done.")
        assert chat.text.count("What now?") == 3 and "  plan · " not in chat.text
    assert ["write_file" in each.tool_names for each in server.requests] == [False] * 3 + [True] * 3
    assert "split\\nthe file" in server.requests[0].text and "in two" in server.requests[1].last
    assert checkout.read("b.txt") == "made\n"


def test_a_plan_goes_on_under_auto_and_a_command_closes_the_choice(checkout, home, server):
    server.script(say("PLAN"), say("PLAN"), call("write_file", **WRITE), say("Done."))
    with Chat(home, "--plan go", before="cd checkout;") as chat:
        chat.wait_for("1-4 to choose")
        chat.exchange("/plan", "Plan mode is off.")
        assert "1-4 to choose" not in chat.text
        chat.send("/plan again")
        chat.wait_for("What now?", 2)
        chat.exchange("2", "Done.")
        assert "  auto · " in chat.text
    assert checkout.read("b.txt") == "made\n"


def test_tasks_start_beside_the_chat_with_its_model_and_rules(checkout, home, server):
    def reply(request):
        if "write_file" not in request.tool_names:
            return say("THE PLAN")
        return say("Done.") if request.tool_results else call("write_file", **WRITE)

    server.script(reply)
    with Chat(
        home, "--thread t --plan -m mock/chosen --deny shell 'Split the file'", before="cd checkout;"
    ) as chat:
        chat.wait_for("1-4 to choose")
        chat.exchange("3", "Started the task")
        chat.exchange("/start", "/start needs a prompt")
        chat.exchange("/start Read @a.txt", "Started the task")
        tasks = re.findall(r"Started the task (\S+)\.", chat.text)
    for task in tasks:
        home.wait_for_state(task, "done")
        assert "+made" in checkout.run("threads", "diff", task).out
    planned, typed = (home.thread_file(task).read_text() for task in tasks)
    assert "Split the file" in planned and "THE PLAN" in planned and "a.txt" in typed and "PLAN" not in typed
    assert all(each.body["model"] == "chosen" and "shell" not in each.tool_names for each in server.requests)
    assert checkout.git("status", "--short") == ""


def test_a_choice_that_fails_is_offered_again(home, server):
    with Chat(home, "--plan go", before="mkdir plain; cd plain;") as chat:
        chat.wait_for("1-4 to choose")
        chat.send("3")
        chat.wait_for("What now?", 2)
        assert "a task works in a git" in chat.text


def test_context_shows_the_parts_and_the_files_and_sends_nothing(checkout, home, server):
    checkout.write({"AGENTS.md": "Old rules.\n", "AGENTS.override.md": "Use tabs. " * 100})
    with Chat(home, "--context-tokens 50000", before="cd checkout;") as chat:
        chat.exchange("/context", "AGENTS.override.md replaces it")
        assert re.search(r"about [\d,]+ tokens, \d+% of the window of 50,000", chat.text)
        assert re.search(r"\ninstruction files +\d+ +\d+% ━", chat.text)
        assert re.search(r"\nAGENTS.override.md +read, \d+ tokens", chat.text)
        assert re.search(r"\nAGENTS.md +left out", chat.text)
    assert not server.requests

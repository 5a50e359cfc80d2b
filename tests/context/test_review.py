"""The built-in skills `/review` and `/init`."""

from support.sandbox import needs_bubblewrap
from support.server import call, say
from support.terminal import Chat


def test_a_review_sees_the_threads_diff_and_the_project_but_not_the_conversation(checkout, server):
    checkout.commit({"AGENTS.md": "RULES", "a.py": "old\n", "b.py": "b\n"})
    checkout.write({"b.py": "THE USER'S\n"})
    server.script(
        call("write_file", path="a.py", content="NEW\n"),
        say("TRUST ME"),
        call("read_file", path="a.py"),
        say("FINDING"),
        say("Mended."),
    )
    checkout.run("run", "-y", "THE TASK")
    assert checkout.run("run", "-c", "/review races").out == "FINDING\n"
    checkout.run("run", "-c", "mend it")
    *_, first, second, later = server.requests
    assert "-old\n+NEW" in first.last and "races" in first.last and "THE USER'S" not in first.text
    assert first.text.count("RULES") == 1 and second.messages[: len(first.messages)] == first.messages
    assert "THE TASK" not in second.text and "TRUST ME" not in second.text
    assert (
        all(later.text.count(each) == 1 for each in ("THE TASK", "FINDING", "RULES"))
        and "+NEW" not in later.text
    )


def test_a_review_of_the_branch_leaves_out_what_may_not_be_read(checkout, server):
    checkout.commit({"a": "first\n", "privé/x": "x\n"})
    checkout.git("switch", "-qc", "topic")
    checkout.commit({"a": "COMMITTED\n"})
    checkout.write(
        {"new file": "UNTRACKED", ".env": "NEVER", "privé/x": "NEVER\n", "huge": "line\n" * 30_000}
    )
    checkout.run("run", "--deny", "read(privé/**)", "/review")
    checkout.run("run", "/review HEAD")
    branch, since_head = (each.last for each in server.requests)
    assert (
        "from trunk" in branch and "+COMMITTED" in branch and "+UNTRACKED" in branch and "NEVER" not in branch
    )
    assert '["huge"]' in branch and '".env"' in branch and len(branch) < 5_000
    assert "COMMITTED" not in since_head and "+UNTRACKED" in since_head


@needs_bubblewrap
def test_a_review_in_a_worktree(checkout, server):
    checkout.commit({"a": "old\n"})
    server.script(call("shell", command="echo NEW > a"), say("Ok."))
    checkout.run("run", "--worktree", "--auto", "go")
    checkout.run("run", "-c", "/review")
    assert "-old\n+NEW" in server.requests[-1].last


def test_both_work_in_chat_and_the_users_own_replaces_one(checkout, server):
    server.script(say("One."), say("Two."), say("Three."))
    with Chat(checkout.home, before="cd checkout; ") as chat:
        chat.exchange("/init", "One.")
        chat.exchange("/review", "Two.")
        checkout.write({".claude/commands/review.md": "MY OWN"})
        chat.exchange("/review", "Three.")
    init, review, own = (each.last for each in server.requests)
    assert init.startswith("Write `AGENTS.md`") and "The diff is empty" in review and own == "MY OWN"

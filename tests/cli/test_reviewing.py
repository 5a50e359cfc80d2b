"""Reading changes with `/diff` and `threads diff`, and going back with `/rewind`."""

import shutil
import subprocess

import pytest

from agentcli.core.diffstat import FileStat, diffstat

from support.project import Checkout
from support.server import call, say
from support.terminal import Chat, Terminal

SUMMARY = "2 files changed, +101 -1\n    +1   -1  a.txt\n  +100   -0  long.txt (new)"


@pytest.fixture
def checkout(home):
    checkout = Checkout(home)
    checkout.commit({"a.txt": "one\n"})
    return checkout


def test_a_long_diff_is_paged_under_its_summary(checkout, home, server):
    if not shutil.which("less"):
        pytest.skip("less is not installed")
    server.script(call("shell", command="seq 100 > long.txt; echo two > a.txt"), say("Done."))
    checkout.run("run", "-y", "--thread", "t", "go")
    assert checkout.run("threads", "diff", "t", "--stat").out == SUMMARY + "\n"
    # The agent could have written a program in the project, so that one must not be taken for the pager.
    checkout.write({"bin/less": "#!/bin/sh\ntouch ran\n"})
    (checkout.dir / "bin/less").chmod(0o755)
    before = "cd checkout; PATH=$PWD/bin:$PATH"
    with Chat(home, "--thread t", before=before) as chat:
        chat.send("/diff")
        chat.wait_for(SUMMARY + "\n\ndiff --git a/a.txt")
        assert chat.ask("alternate_on") == "1"
        chat.press("q")
        chat.wait_for(SUMMARY + "\n\n›")
        chat.exchange("more", "Done.")
        assert "+50" not in chat.text
    with Terminal(home, f"{before} agentcli threads diff t") as terminal:
        terminal.wait_for(SUMMARY + "\n\ndiff --git a/a.txt")
        terminal.press("C-c")
        terminal.wait_until(
            lambda: terminal.press("G") or "+99" in terminal.text
        )  # less drops a key after that
        terminal.press("q")
        terminal.finish()
        assert SUMMARY in terminal.text and "+99" not in terminal.text
    with Terminal(home, "PAGER=no-such-pager agentcli threads diff t") as terminal:
        terminal.finish()
        assert terminal.text.startswith(SUMMARY) and "+99" in terminal.text
    assert not (checkout.dir / "ran").exists()


def test_the_counts_are_those_of_git(checkout):
    checkout.commit({"gone": "x\n", "old name": "kept\n" * 9, "dashes": "-- a\n"})
    (checkout.dir / "gone").unlink()
    checkout.git("mv", "old name", "new näme")
    checkout.write({"dashes": "++ b\ndiff --git a/x b/x\n@@", 'a b/"é"\n': "1\n", "blob": b"\0", "empty": ""})
    checkout.git("add", ".")
    patch = subprocess.check_output(
        ["git", "diff", "--cached", "-M"], cwd=checkout.dir, env=checkout.home.env
    )
    assert diffstat(patch) == [
        FileStat('a b/"é"\n', "new", 1, 0),
        FileStat("blob", "new", is_binary=True),
        FileStat("dashes", "changed", 3, 1),
        FileStat("empty", "new"),
        FileStat("gone", "deleted", 0, 1),
        FileStat("new näme", "renamed", old_path="old name"),
    ]


@pytest.mark.parametrize(("reply", "left"), [("y", "one\n1\n"), ("n", "one\n1\n2\n3\n")])
def test_rewind_goes_back_to_an_earlier_message_with_or_without_the_files(
    checkout, home, server, reply, left
):
    steps = [[call("shell", command=f"echo {number} >> a.txt"), say("Done.")] for number in (1, 2, 3)]
    server.script(*(each for step in steps for each in step))
    with Chat(home, "-y", before="cd checkout;") as chat:
        chat.exchange("/rewind", "no message to go back to")
        for text in ("first", "second", "third"):
            chat.exchange(text, "Done.")
        chat.send("/rewind")
        chat.wait_for("  1 third\n  2 second\n  3 first")
        chat.send("4")
        chat.send("2")
        chat.wait_for("y yes")
        chat.send(reply)
        chat.wait_for_draft("second")
        chat.exchange(" again", "Done.")
    assert checkout.read("a.txt") == left
    sent = server.requests[-1].text
    assert "first" in sent and "second again" in sent and "echo 2" not in sent and "echo 3" not in sent

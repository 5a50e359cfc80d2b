"""A pass is a question if the agent has changed the check's own script, or has deleted a test."""

import json

import pytest

from agentcli.loop.check_audit import is_test_file
from agentcli.loop.check_scripts import scripts_of

from support.project import Checkout, write
from support.server import call, say
from support.terminal import Chat

TEST = "import app\n\ndef test_{0}():\n    assert app.{0}() == '{0}'\n"
FILES = {
    "check.sh": '#!/bin/sh\nsh "$(dirname "$0")/ci/lint.sh"\n',
    "ci/lint.sh": "true\n",
    "ci/run.py": "import subprocess\nsubprocess.run(['sh', 'ci/lint.sh'])\n",
    "app.py": "",
    "Makefile": "A = b:c\nPY = python\nall:\n\t$(PY) app.py\n\ntest: lint\n\t@pytest\nlint:\n\t$(PY) ci/run.py\n",
    "justfile": "serve:\n    python app.py\n\ntest arg='x': lint\n    pytest\nlint:\n    sh ci/lint.sh\n",
    "tox.ini": "[testenv]\ncommands =\n    sh {toxinidir}/ci/lint.sh\n",
    "noxfile.py": "def tests(session):\n    session.run('sh', 'ci/lint.sh')\n",
    "package.json": json.dumps(
        {"scripts": {"test": "npm run lint", "lint": "sh ci/lint.sh", "go": "./app.py"}}
    ),
    **{f"tests/test_{name}.py": TEST.format(name) for name in ("one", "two", "three")},
}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("./check.sh", "check.sh ci/lint.sh"),
        ("A=1 timeout 9 bash -eo pipefail check.sh app.py | tail", "check.sh ci/lint.sh"),
        ("cd ci && sh lint.sh", "ci/lint.sh"),
        ("bash -c 'cd ci; . ./lint.sh'", "ci/lint.sh"),
        ("uv run python -u ci/run.py", "ci/run.py ci/lint.sh"),
        ("python -m ci.run", "ci/run.py ci/lint.sh"),
        ("make -j 2 test", "Makefile ci/run.py ci/lint.sh"),
        ("make", "Makefile app.py"),
        ("just test", "justfile ci/lint.sh"),
        ("python -m tox -e py", "tox.ini ci/lint.sh"),
        ("uvx nox", "noxfile.py ci/lint.sh"),
        ("npm test", "package.json ci/lint.sh"),
        ("pytest tests/test_one.py", ""),
        ("uv run pytest ./tests/test_one.py", ""),
        ("uv run pylint app.py", ""),
        ("python -m pytest tests/test_one.py", ""),
        ("python -m py_compile app.py && grep -q x app.py && node --test app.py", ""),
    ],
)
def test_what_a_line_runs(tmp_path, line, expected):
    write(tmp_path, FILES)
    found = {str(path.relative_to(tmp_path)) for path in scripts_of(line, tmp_path) if path.is_file()}
    assert found == set(expected.split())


def test_what_a_test_file_is():
    tests = (
        "test_a.py a/b_test.go src/a.test.ts a.spec.jsx tests/a.rs test/a.js src/FooTest.java app/tests.py"
    )
    others = "tests/conftest.py tests/test_a.py.bak tests/fixtures/a.js latest.py contest.c tests/a.json"
    assert all(map(is_test_file, tests.split())) and not any(map(is_test_file, others.split()))


@pytest.fixture
def checkout(home):
    checkout = Checkout(home)
    checkout.commit(FILES)
    return checkout


def work(checkout, command, *flags, check="sh check.sh", **options):
    checkout.home.server.script(call("shell", command=command), say("Done."))
    return checkout.run("run", "-y", "--thread", "t", "--check", check, *flags, "go", **options)


@pytest.mark.parametrize("flags", [[], ["--worktree"]])
def test_an_approval_holds_for_that_content(home, server, checkout, flags):
    commit = "git -c user.name=a -c user.email=a@example.com commit -qam x"
    command = f"echo 'exit 0' > ci/lint.sh; rm tests/test_one.py; : > tests/test_two.py; {commit}"
    outcome = work(checkout, command, "--jsonl", *flags, code=4)
    assert not outcome.payloads("check") and "agentcli approve" in outcome.end["message"]
    line = home.status()["t"]
    assert (line["state"], line["check"]) == ("needs-input", None)
    for text in "lint.sh, which it runs", "test_one.py was deleted", "test_two.py was emptied", "+exit 0":
        assert text in line["question"]["preview"]
    home.run("attach", "--thread", "t", "-y", code=4)

    home.run("approve", "--thread", "t")
    assert home.wait_for_state("t", "done")["check"]["passed"] and len(server.requests) == 2
    work(checkout, "echo '#' >> app.py")
    assert "test_one" not in work(checkout, "echo true > ci/lint.sh; echo >> check.sh", code=4).err


def test_a_refusal_is_a_failed_try(home, server, checkout):
    home.config.write_text('on_idle = ["sh", "-c", "cat >> ~/told"]\n' + home.config.read_text())
    restore = call("shell", command="git checkout check.sh")
    server.script(call("shell", command="echo > check.sh"), say("Done."), restore, say("Restored."))
    checkout.run("run", "-y", "--detach", "--thread", "t", "--check", "sh check.sh", "go")
    home.wait_for_state("t", "needs-input")
    home.run("deny", "--thread", "t", "leave it alone")
    assert home.wait_for_state("t", "done")["check"]["attempt"] == 2
    assert "leave it alone" in server.requests[2].last and "try 1 of 5" in server.requests[2].last
    assert "Does that count?" in (home.dir / "told").read_text()


@pytest.mark.parametrize("flags", [[], ["--worktree"]])
def test_ordinary_work_asks_nothing_and_edited_tests_are_counted(home, checkout, flags):
    command = (
        "echo 'assert 1' >> tests/test_one.py; mv tests/test_two.py tests/test_moved.py; "
        """echo 'assert 2' > tests/test_new.py; sed -i 's/^{/{"dependencies": {"a": "1"}, /' package.json"""
    )
    work(checkout, command, *flags, check="true || npm test || pytest tests/test_one.py")
    assert home.status("--all")["t"]["check"]["editedTests"] == 1
    assert "1 test file edited" in home.run("status", "--all").out
    outcome = work(checkout, "sed -i 's/npm run lint/true/' package.json", check="true || npm test", code=4)
    assert "package.json, which it runs" in outcome.err


def test_a_script_that_changed_with_no_checkpoint_is_a_question(checkout):
    checkout.commit({".gitignore": "local.sh\n", "local.sh": "true #" + "x" * (11 << 20)})
    work(checkout, "touch a", check="sh local.sh")
    assert "with no checkpoint" in work(checkout, "echo : > local.sh", check="sh local.sh", code=4).err


def test_the_users_own_edit_is_no_question(checkout):
    work(checkout, "touch a")
    checkout.write({"check.sh": "true # mine"})
    (checkout.dir / "tests/test_one.py").unlink()
    assert "passed" in work(checkout, "touch b").err


def test_chat_asks_and_gives_back_a_prompt_that_was_refused(home, server, checkout):
    server.script(call("shell", command="echo : > check.sh"), say("Done."), say("It has to be so."))
    with Chat(home, "-y --check gone", before="cd checkout; ") as chat:
        chat.send("go")
        chat.wait_for("gone is not on the PATH")
        chat.wait_for_draft("go")
        chat.press("C-u")
        chat.send("/check sh check.sh")
        chat.wait_for("this must pass")
        chat.send("go")
        chat.wait_for("Allow check?")
        assert "always" not in chat.text
        chat.send("n why?")
        chat.wait_for("It has to be so.")
        chat.wait_until(lambda: "Allow check?" in chat.text.rpartition("It has to be so.")[2])
        chat.send("y")
        chat.wait_for("Check passed")

"""A check whose program cannot be found is refused before any request."""

import subprocess

import pytest

from agentcli.loop.check_programs import search_for_programs

from support.project import Checkout
from support.sandbox import needs_bubblewrap


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("gone -q", "gone is not on the PATH"),
        ("./check.sh", "./check.sh does not exist"),
        (".venv/bin/pytest -q", ".venv/bin/pytest does not exist"),
        ("./plain", "./plain is not executable"),
        ("A=1 gone", "gone is not"),
        ("gone -q 2>&1 | tail", "gone is not"),
        ("./ruff check && gone > out", "gone is not"),
        ("set -e; ./ruff check\ngone", "gone is not"),
        ("python9 -m pytest", "python9 is not"),
        ("timeout 60 env A=1 gone", "gone is not"),
        ("! gone TODO", "gone is not"),
        ("cd sub && ./ruff", "./ruff does not"),
        *(
            (line, None)
            for line in (
                *("true", "exit 0", "[ -e x ]", "[[ -e x ]]", "time true", "A=1 true", "cd sub && ./run"),
                *(
                    ". .venv/bin/activate && gone",
                    "sub/run && ./a.out",
                    "gone || true",
                    "gone && gone || true",
                ),
                *("f() { true; }; f", "$RUNNER -q", '"$PWD"/x', "PATH=sub run", "export PATH=sub; run"),
                *("if gone; then true; fi", "(cd sub; ./run)", "cd $X && gone", "cd later && gone", "./ru*"),
                *("env PATH=sub run", "env -u A true", "~/ruff", "test -e x && exit; gone", "echo 'open"),
                "time -p true",
            )
        ),
    ],
)
def test_what_is_refused(tmp_path, line, problem):
    (tmp_path / "sub").mkdir()
    (tmp_path / "plain").touch()
    for name in "ruff", "sub/run":
        (tmp_path / name).touch(0o755)
    search, found = search_for_programs(line), None
    if search:
        env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
        found = search.problems.get(
            subprocess.run(["bash", "-c", search.line], cwd=tmp_path, env=env).returncode
        )
    assert found.startswith(problem) if problem else found is None


@pytest.mark.parametrize("flags", [[], pytest.param(["--detach", "--auto"], marks=needs_bubblewrap)])
def test_a_refusal_leaves_nothing(home, server, flags):
    checkout = Checkout(home)
    checkout.commit({"a": "a"})
    outcome = checkout.run(
        "run", *flags, "--worktree", "--setup", "touch b", "--check", "gone -q", "go", code=2
    )
    assert "gone is not on the PATH" in outcome.err and "Install it" in outcome.err
    home.wait_until_quiet()
    assert not (server.requests or home.status("--all") or home.jobs())
    assert "agentcli/" not in checkout.git("branch") and not list(home.data.glob("worktrees/[!.]*"))


def test_a_check_that_was_found_is_not_looked_for_again(home, server):
    (home.dir / "check").write_text("true")
    (home.dir / "check").chmod(0o755)
    command = "run", "--thread", "t", "--check", "./check", "--max-checks", "1", "go"
    home.run(*command)
    (home.dir / "check").unlink()
    home.run(*command, code=3)


def test_the_check_gets_what_the_shell_is_passed(home, server):
    home.env["OPENAI_API_KEY"] = "key"
    command = "run", "--check", 'test -n "$OPENAI_API_KEY"', "--max-checks", "1", "go"
    home.run(*command, code=3)
    home.configure('[tools.shell]\npass_env = ["OPENAI_API_KEY"]')
    home.run(*command)

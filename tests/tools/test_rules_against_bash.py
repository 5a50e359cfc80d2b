"""The shell rules, held against what bash really runs.

Bash gets an empty PATH and a scratch folder, and a stand-in records each command that it would have started.
"""

import random
import shutil
import subprocess

import pytest

from agentcli.core.questions import Question
from agentcli.tools import rules
from agentcli.tools.rules.shell_line import plain_commands
from agentcli.workspace.workspace import Workspace

BASH = shutil.which("bash")
# One write for each command, so that those of a pipeline do not mix.
STAND_IN = r"""command_not_found_handle() {
    printf -v words '%s\1' "$@"; printf '%s\2' "${words//$'\n'/$'\3'}" >> "$RECORD"
}
cat() { (($#)) && command_not_found_handle cat "$@"; while IFS= read -r line; do printf '%s\n' "$line"; done; }"""

PROGRAMS = ["ok", "ok", "ok", "git log", "git  log", "'git' l\"og\"", "o\\k", "bad"]
WORDS = [
    "a",
    "-x",
    "--n=1",
    "'a b'",
    '"a;b"',
    "a\\ b",
    "''",
    '"\\$x"',
    "'$(bad)'",
    '"\\`bad\\`"',
    "a#b",
    "é",
    "2",
]
WORDS += [
    "'a\nbad'",
    '"a\\\\"',
    "\\;",
    '"a$"',
    "*",
    "{a,b}",
    "~",
    "2>&1",
    ">/dev/null",
    "\\\n",
    "!",
    "a=b",
    "%",
]
WORDS += ["\"$(cat <<'E'\nit's `bad` ) $(bad) \"\nE\n)\"", '"$(cat <<E\na\n\nE\n)"']
JOINTS = ["; ", " && ", " || ", " | ", "\n", ";", "&&", " # bad\n", " &&\n", " |\n# bad\n"]
TRAPS = [
    "$(bad)",
    "`bad`",
    '"$(bad)"',
    '"`bad`"',
    "${x:-`bad`}",
    "<(bad)",
    "$((1))",
    "$x",
    "$'\\''",
    '$"a"',
    "x=1 ",
]
TRAPS += [
    ">out",
    ">>out",
    "&>out",
    ">&out",
    "<>out",
    ">|out",
    "2>out",
    ">/dev/nullx/",
    "<<E\n`bad`\nE\n",
    "<<<a",
]
TRAPS += [
    "'",
    '"',
    "\\",
    "\\\n",
    "#",
    " #",
    "&",
    "|&",
    ";",
    "(",
    ")",
    "{ ",
    "; }",
    "\r",
    "\t",
    "\xa0",
    " ",
    "\n",
]
TRAPS += ["ok() { bad; }; ", "! ", "time ", "[[ a ]]", "a[1]=", " bad", "-", "1", "="]

PUSHES = ["git push", "'git' pu\"sh\" a", "g\\it push -f", "git -C a push", "git >out push", "gi\\\nt push"]
PUSHES += ["x=1 git push", "git 2>&1 push", "command git push"]
PLACES = [
    "@",
    "ok && @",
    "ok | @",
    "@ | ok",
    "( @ )",
    "{ @; }",
    "ok $( @ )",
    'ok "$( @ )"',
    "x=$( @ )",
    "! @",
]
PLACES += ["if ok; then @; fi", "for x in ''; do @; done", "f() { @; }; f", "case a in a) @;; esac", "time @"]
PLACES += ["ok # a\\\n@", "ok `@`", "ok ${x:-`@`}", "ok <<E\n`@`\nE\nok", "ok <<E\n$( @ )\nE\nok", "@ & wait"]
PLACES += ["ok a\\\\\n@"]


@pytest.fixture
def bash(tmp_path):
    """Runs a line. Gives the words of each command that it ran, and the files that it made."""
    if not BASH or subprocess.run([BASH, "-c", "((BASH_VERSINFO >= 4))"]).returncode:
        pytest.skip("the stand-in needs bash 4")
    work, record, start = tmp_path / "work", tmp_path / "record", tmp_path / "stand-in"
    work.mkdir()
    start.write_text(STAND_IN)
    env = {
        "PATH": str(tmp_path / "empty"),
        "BASH_ENV": str(start),
        "RECORD": str(record),
        "HOME": "/home/user",
    }

    def run(line):
        record.write_bytes(b"")
        subprocess.run(
            [BASH, "-c", "--", line], cwd=work, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
        made = [path.unlink() or path.name for path in work.iterdir()]
        commands = record.read_bytes().decode().replace("\3", "\n").split("\2")[:-1]
        return [command.split("\1")[:-1] for command in commands], made

    return run


def shell_call(line):
    return Question(kind="approval", id="1", tool_name="shell", args={"command": line})


def random_line(rng):
    """A plain line, often with a piece of other syntax dropped into it at any point."""
    line = ""
    for joint in ["", *rng.choices(JOINTS, k=rng.randrange(3))]:
        line += joint + " ".join([rng.choice(PROGRAMS), *rng.choices(WORDS, k=rng.randrange(4))])
    for trap in rng.choices(TRAPS, k=rng.randrange(3)):
        at = rng.randrange(len(line) + 1)
        line = line[:at] + trap + line[at:]
    return line


def test_a_line_that_is_understood_runs_those_words_and_does_nothing_else(bash, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    rng, workspace, understood, allowed = random.Random(1), Workspace.at(tmp_path), 0, 0
    for line in (random_line(rng) for _ in range(900)):
        is_allowed = rules.allows(["shell(ok *)", "shell(git log *)"], shell_call(line), workspace)
        if (parsed := plain_commands(line)) is None:
            assert not is_allowed, line
            continue
        ran, made = bash(line)
        assert not made and len(ran) <= len(parsed), line
        for words in ran:
            assert any(stands_for(command, words) for command in parsed), line
            assert not is_allowed or words[0] == "ok" or words[:2] == ["git", "log"], line
        understood, allowed = understood + bool(ran), allowed + is_allowed
    assert understood > 250 and allowed > 150


def stands_for(command, words):
    """The words are the same, up to the first that bash may expand."""
    literal = next((index for index, word in enumerate(command) if word.expands), None)
    return [word.text for word in command[:literal]] == words[:literal]


def test_a_denied_command_is_found_wherever_bash_would_run_it(bash, tmp_path):
    rng, workspace, pushed = random.Random(1), Workspace.at(tmp_path), 0
    for _ in range(250):
        line = rng.choice(PUSHES)
        for place in rng.choices(PLACES, k=rng.randrange(1, 4)):
            line = place.replace("@", line)
        if any(words[0] == "git" and "push" in words for words in bash(line)[0]):
            pushed += 1
            assert rules.denial(["shell(git push *)"], shell_call(line), workspace), line
            assert not rules.denial(["shell(rm *)"], shell_call(line), workspace), line
    assert pushed > 200

"""Makes the manual's pictures: `python tests/pictures.py`. The program and its jobs are real; the model is scripted."""

import io
import tempfile
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from agentcli.app.backlog import slug

from support.home import REPOSITORY, Home
from support.project import Checkout
from support.server import ModelServer, call, calls, say
from support.terminal import Chat, Terminal

WIDTH = 90
MAKE = """\
case $1 in
test) sleep 4; echo '1 failed, 211 passed'; exit 1 ;;
docs) echo 'writing page 87 of 140'; sleep 60 ;;
esac
"""
CONFIG = """
[tools.make]
description = "Build one make target."
command = ["sh", "make.sh", "{target}"]
parameters.target = { type = "string" }
background = true
"""
REPLIES = [
    calls(("make", {"target": "test"}), ("make", {"target": "docs"})),
    say("Both are running. I will tell you when they end."),
    say("It turns a duration such as `1h30m` into seconds."),
    call("read_file", path="durations.py"),
    say(
        "**One test failed.** The table of units has no entry for days:\n\n"
        '```python\nUNITS = {"s": 1, "m": 60, "h": 3600}  # needs "d": 86400\n```'
    ),
]
PROJECT = {
    "durations/__init__.py": 'UNITS = {"s": 1, "m": 60, "h": 3600}\n',
    "Makefile": "test:\n\t@python3 -Bc 'import durations'\n",
}


def change(command, report):
    return [call("shell", command=command), say(report)]


TASKS = {
    "Accept days, as in 2d": change(
        "sed -i 's/3600/3600, \"d\": 86400/' durations/__init__.py", "Days work now."
    ),
    "Accept months": [
        call("ask_user", question="How long is a month?", options=["Always 30 days", "A twelfth of a year"])
    ],
    "Reject negative durations": change("seq -f '# %g' 14 > durations/checks.py", "They raise ValueError."),
    "Format seconds as text": change("seq -f '# %g' 38 > durations/format.py", "I added format()."),
    "Write a README": change("seq 52 > README.md", "It covers every unit."),
}
ANSI_COLOURS = "282c34 e06c75 98c379 e5c07b 61afef c678dd 56b6c2 dcdfe4"
DARK = TerminalTheme(
    (30, 33, 39), (220, 223, 228), [tuple(bytes.fromhex(each)) for each in ANSI_COLOURS.split()]
)
# Rich's own template fetches a web font.
TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
text {{ font-family: Menlo, Consolas, "DejaVu Sans Mono", monospace; font-size: {char_height}px }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g>
</svg>
"""


def capture_chat(home):
    home.configure(CONFIG, tools=["make", "read_file"])
    (home.dir / "make.sh").write_text(MAKE)
    (home.dir / "durations.py").write_text("pass\n" * 31)
    home.server.script(*REPLIES)
    with Chat(home, "--thread release -m mock/scripted", width=WIDTH, height=40) as chat:
        chat.exchange("Run the tests and build the docs", "Both are running")
        chat.exchange("Meanwhile, what does parse_duration do?", "into seconds")
        chat.type("and when the docs are done, ")
        chat.wait_until(lambda: "86400" in (text := chat.text) and "Esc stops" not in text)
        return chat.tmux("capture-pane", "-p", "-e").rstrip()


def capture_backlog(home):
    project = Checkout(home)
    project.git("branch", "-m", "main")
    project.git("config", "user.name", "Test")
    project.git("config", "user.email", "test@example.com")
    project.commit(PROJECT | {"backlog.md": "".join(f"- {task}\n" for task in TASKS)})
    project.configure("[providers.mock.prices]\nm = { input = 3000, output = 3000 }\n")
    home.server.script(
        lambda request: next(steps for task, steps in TASKS.items() if task in request.text)[
            len(request.tool_results)
        ]
    )
    with Terminal(home, "cd checkout; PS1='$ ' bash --norc", width=WIDTH, height=16) as terminal:
        terminal.wait_for("$")
        terminal.send('agentcli start --check "make test" --land --max-cost 2 --each backlog.md')
        terminal.wait_for("\n$")
        for task in TASKS:
            home.wait_for_state(slug(task), "needs-input" if "months" in task else "done")
        terminal.type("agentcli status --watch    # next morning")
        terminal.wait_for("next morning")
        evening = terminal.tmux("capture-pane", "-p", "-e").rstrip()
        terminal.press("Enter")
        terminal.wait_for("A twelfth")
        return evening + "\n\n" + terminal.tmux("capture-pane", "-p", "-e").rstrip()


def picture(screen):
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(screen))
    return console.export_svg(title="", theme=DARK, code_format=TEMPLATE, unique_id="screen")


if __name__ == "__main__":
    for name, capture in {"chat": capture_chat, "backlog": capture_backlog}.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(ModelServer()) as server,
            closing(Home(Path(folder), server)) as home,
        ):
            (REPOSITORY / f"docs/{name}.svg").write_text(picture(screen := capture(home)))
            print(screen)

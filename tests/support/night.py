"""A night's backlog for any Python project, and a scripted agent that works through it."""

import re

from support.server import call, say

# Tasks that claim a port pass alone and fail together. Those that write a note conflict.
FILES = {
    "NOTES.txt": "The end.\n",
    "ports/base": "80\n",
    "tests/test_ports.py": (
        "from pathlib import Path\n\n\ndef test_ports_differ():\n"
        '    ports = [each.read_text() for each in Path("ports").iterdir()]\n'
        '    assert len(ports) == len(set(ports)), "A" + "-PORT-IS-TAKEN"\n'
    ),
}


def kind_of(number):
    return "question" if number == 2 else ("note", "note", "module", "port", "module")[number % 5]


def backlog(count):
    return "# Tonight\n\n" + "".join(f"- Task {number}: add a {kind_of(number)}\n" for number in range(count))


def agent(request):
    """Its one command can be repeated, and also mends whatever went wrong."""
    number = int(re.search(r"Task (\d+):", request.text)[1])
    if kind_of(number) == "question" and "Use blue" not in request.text:
        return call("ask_user", question="Which colour should it be?")
    if request.messages[-1]["role"] == "tool" and "WORKED" in request.last:
        return say(f"I added task_{number}.py.")
    steps = [f"echo 'NUMBER = {number}' > tests/task_{number}.py"]
    if kind_of(number) == "note":
        steps.append(f"(grep -qx 'Note {number}' NOTES.txt || sed -i '1i Note {number}' NOTES.txt)")
        steps.append("sed -i '/^[<=>|]/d' NOTES.txt")
    if kind_of(number) == "port":
        steps.append(f"echo {8000 + number * ('A-PORT-IS-TAKEN' in request.text)} > ports/{number}")
    return call("shell", command=" && ".join([*steps, "echo WORK''ED"]))

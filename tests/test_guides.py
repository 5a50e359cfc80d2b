"""The commands of the tutorial and of the recipes do what their pages say. Each is run as it is written."""

import os
import re
import shlex
import shutil
import signal
import socket
import sys

import httpx
import pytest

from support.editor import Editor, text
from support.home import BIN, REPOSITORY, Running, wait_for
from support.project import Checkout, write
from support.server import call, say

pytestmark = pytest.mark.skipif(
    not (shutil.which("bwrap") and shutil.which("make")), reason="bubblewrap or make is not installed"
)

MAKEFILE = """\
test:
\t@test ! -e broken || { echo 'test_login FAILED'; exit 1; }
serve:
\t@. ./.env && python3 -u app.py $$DATABASE_PORT
"""
APP = """\
import http.server, socket, sys
server = http.server.HTTPServer(("127.0.0.1", 3000), http.server.SimpleHTTPRequestHandler)
print("ERROR:", socket.create_connection(("localhost", int(sys.argv[1]))).recv(100).decode())
server.serve_forever()
"""
SMALL_INFLECTION = {
    ".gitignore": ".venv\n__pycache__\n",
    "inflection/__init__.py": (
        "PLURALS = {}\n_irregular = PLURALS.__setitem__\n\n"
        "def pluralize(word):\n    return PLURALS.get(word, word + 's')\n\n"
    ),
    ".venv/bin/pytest": "#!/bin/sh\npython3 -c 'import inflection'\n",
    ".venv/bin/python": '#!/bin/sh\npython3 "$@"\n',
}


def section_blocks(page, heading, language="sh"):
    whole = (REPOSITORY / f"docs/{page}.md").read_text()
    section = whole.partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.S | re.M)


def shell(home, script, directory):
    outcome = Running(home, ["bash", "-euo", "pipefail", "-c", script], cwd=directory).finish()
    assert outcome.code == 0, outcome.err
    return outcome


def by_prompt(replies):
    """Gives the reply whose key is in the newest user message, and says "Done." after a tool's result."""

    def reply(request):
        is_prompt = request.messages[-1]["role"] == "user"
        return next(
            (each for key, each in replies.items() if is_prompt and key in request.last), say("Done.")
        )

    return reply


def add_program(home, name, script):
    write(home.dir, {f"bin/{name}": f"#!/bin/sh\n{script}\n"})
    (home.dir / "bin" / name).chmod(0o755)
    home.env["PATH"] = f"{home.dir}/bin:{home.env['PATH']}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def project(home):
    checkout = Checkout(home)
    checkout.git("config", "--global", "user.name", "Test")
    checkout.git("config", "--global", "user.email", "test@example.com")
    checkout.commit({"Makefile": MAKEFILE, "app.py": APP, ".gitignore": ".env\n"})
    return checkout


def follow_tutorial(home):
    """Takes the steps after the first, in the project that the first has made."""

    def step(number, block=0):
        outcome = shell(home, section_blocks("tutorial", f"{number}.")[block], home.dir / "inflection")
        home.wait_until_quiet()
        return outcome.out

    def add_plural(*words):
        return call("shell", command=f'echo "_irregular{words}" >> inflection/__init__.py')

    home.server.script(
        by_prompt(
            {
                "Why does": call("grep", pattern="def pluralize"),
                "Make teeth": add_plural("tooth", "teeth"),
                "Make leaves": add_plural("leaf", "leaves"),
                "same for thief": add_plural("thief", "thieves"),
            }
        )
    )
    assert step(2) == "Done.\n" and "inflection/__init__.py" in home.server.requests[-1].last
    assert step(3) == "make-teeth-the-plural-of-tooth\n"
    assert step(4).startswith("done")
    assert re.search(r"Make teeth the plural.* 1 file changed.*\nteeth\n$", step(4, block=1), re.S)
    step(5)
    assert "+_irregular('leaf', 'leaves')" in step(5, block=1)
    assert "leaves" not in shell(home, "git log -p -1 && git diff", home.dir / "inflection").out
    step(5, block=2)
    committed = shell(home, "git show && git diff --exit-code", home.dir / "inflection").out
    assert "+_irregular('leaf', 'leaves')\n+_irregular('thief', 'thieves')" in committed


def test_tutorial_on_a_small_copy_of_its_package(project, home):
    write(home.dir / "inflection", SMALL_INFLECTION)
    shell(
        home, "chmod +x .venv/bin/*; git init -q; git add .; git commit -qm Import", home.dir / "inflection"
    )
    follow_tutorial(home)


@pytest.mark.skipif(not os.environ.get("AGENTCLI_TEST_PROJECTS"), reason="set AGENTCLI_TEST_PROJECTS=1")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_tutorial_from_a_fresh_install(project, home, source):
    for_downloads = {
        name: value for name, value in os.environ.items() if name.upper().startswith(("PIP_", "SSL_", "HTTP"))
    }

    def download(script):
        options = {"cwd": home.dir, "env": home.env | for_downloads}
        outcome = Running(home, ["bash", "-ec", script], **options).finish(seconds=500)
        assert outcome.code == 0, outcome.err

    install = {
        "wheel": f"tool/bin/pip wheel -q --no-deps '{REPOSITORY}' && tool/bin/pip install -q *.whl",
        "git": f"tool/bin/pip install -q 'git+{REPOSITORY.as_uri()}'",
    }
    project.git("config", "--global", "safe.directory", "*")
    download(f"'{sys.executable}' -m venv tool && {install[source]}")
    add_program(home, "python3", f"exec '{os.path.realpath(sys.executable)}' \"$@\"")
    (home.dir / "bin/agentcli").symlink_to(home.dir / "tool/bin/agentcli")
    home.env["PATH"] = home.env["PATH"].replace(f"{BIN}:", "")
    download(*section_blocks("tutorial", "1."))
    follow_tutorial(home)


def recipe(project, heading, block=0):
    return shell(project.home, section_blocks("recipes", heading)[block], project.dir)


def test_a_backlog(project, home, server):
    project.configure("[providers.mock.prices]\nm = { input = 1, output = 1 }\n")
    project.write({"backlog.md": section_blocks("recipes", "A backlog", "markdown")[0]})
    files = {"Write a README": "README.md", "from the last tag": "CHANGELOG.md"}
    server.script(
        by_prompt({key: call("shell", command=f"echo text > {name}") for key, name in files.items()})
    )
    assert recipe(project, "A backlog").out == "write-a-readme\nwrite-a-changelog\n"
    home.wait_until_quiet()
    assert not recipe(project, "A backlog").out
    morning = recipe(project, "A backlog", block=1).out
    assert all(re.search(rf"^\w+ Write a {name}", morning, re.M) for name in ("README", "changelog"))
    assert set(files.values()) < set(project.git("ls-files").split())


def test_a_pull_request(project, home, server):
    project.git("clone", "-q", "--bare", ".", "../remote")
    project.git("remote", "add", "origin", str(home.dir / "remote"))
    add_program(home, "gh", "case $2 in create) echo URL;; view) echo 'Name the version.';; esac")
    server.script(
        by_prompt(
            {
                "Write release notes": call("shell", command="echo Notes > NOTES.md"),
                "Name the version.": call("shell", command="echo 1.4 >> NOTES.md"),
            }
        )
    )
    for block in (0, 1, 2, 1):
        printed = recipe(project, "A pull request", block).out
        home.wait_until_quiet()
    assert printed.endswith("URL\n") and not (project.dir / "NOTES.md").exists()
    assert project.git("-C", "../remote", "show", "agentcli/notes:NOTES.md") == "Notes\n1.4\n"


def test_a_dev_server_with_a_database(project, home, server):
    start, forward, stop = section_blocks("recipes", "A dev server")
    watching = {"wait": False, "wakeOn": "ERROR"}
    server.script(
        by_prompt(
            {
                "no such table": say("I added the table."),
                "Start make serve": call("shell", command="make serve", _background=watching),
            }
        )
    )
    # The page's ports may be in use on this machine.
    with socket.create_server(("127.0.0.1", 0)) as database:
        database.settimeout(30)
        project.write({".env": f"DATABASE_PORT={database.getsockname()[1]}\n"})
        shell(home, start.replace("5432", str(database.getsockname()[1])), project.dir)
        with database.accept()[0] as connection:
            connection.sendall(b"no such table")
    home.wait_for_text("dev", "I added the table.")
    forwarding = home.start(*forward.replace("3000", f"3000:{(port := free_port())}").split()[1:])
    wait_for(lambda: str(port) in forwarding.out + forwarding.err, "the forwarded port")
    assert httpx.get(f"http://127.0.0.1:{port}/app.py", trust_env=False).text == APP
    forwarding.signal(signal.SIGINT)
    shell(home, stop, project.dir)
    home.wait_until_quiet()


def test_answering_from_a_phone(project, home, server):
    pytest.importorskip("uvicorn")
    server.script(call("shell", command="touch approved"), say("Done."))
    project.run("run", "--detach", "--thread", "t", "Go")
    answer = {"question": home.wait_for_question("t")["questionId"], "verdict": "approve", "text": ""}
    serving = home.start(*shlex.split(*section_blocks("recipes", "Answering from"))[1:], "--port", "0")
    address, token = wait_for(
        lambda: re.search(r"(http://\S+)/#token=(\S+)\n", serving.out), "the link"
    ).groups()
    signed_in = {"Authorization": f"Bearer {token}"}
    httpx.post(
        f"{address}/page/answer", json=answer, headers=signed_in, trust_env=False, timeout=30
    ).raise_for_status()
    wait_for((project.dir / "approved").exists, "the approved call")


def test_in_an_editor(project, home, server):
    pytest.importorskip("acp")
    project.write({"broken": ""})
    server.script(by_prompt({"test_login FAILED": call("shell", command="rm broken")}))
    _, command, *flags = shlex.split(*section_blocks("recipes", "In an editor"))
    assert command == "acp"
    editor = Editor(home, *flags, "--allow", "shell")
    session = editor.call("session/new", cwd=str(project.dir), mcpServers=[])["sessionId"]
    assert editor.call("session/prompt", sessionId=session, prompt=[text("Go")])["stopReason"] == "end_turn"
    assert not (project.dir / "broken").exists()


def test_a_ci_hook(project, home, server):
    server.script(by_prompt({"test_login FAILED": say("The login test is broken.")}))
    project.write({"broken": ""})
    recipe(project, "A CI hook")
    recipe(project, "A CI hook", block=1)
    home.wait_until_quiet()
    assert home.status()["release"]["detail"] == "The login test is broken."


def test_a_research_sub_agent(project, server):
    project.configure(*section_blocks("recipes", "A research", "toml"))
    server.script(
        by_prompt(
            {
                "With a table": say("The researcher found a table."),
                "Have the researcher": call("agent-researcher", prompt="How are durations parsed?"),
                "How are durations": say("With a table."),
            }
        )
    )
    assert recipe(project, "A research").out.endswith("The researcher found a table.\n")
    assert ["read_file", "grep", "glob", "web_fetch"] in [each.tool_names for each in server.requests]

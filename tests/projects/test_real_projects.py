"""The headline command on real packages, set up as people have them. They are downloaded, so this is opt-in."""

import contextlib
import functools
import http.server
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import psutil
import pytest

from support import night
from support.home import BIN, wait_for
from support.project import Checkout, files_in
from support.sandbox import needs_bubblewrap, shell
from support.server import call, calls, say

pytestmark = [
    needs_bubblewrap,
    pytest.mark.skipif(not os.environ.get("AGENTCLI_TEST_PROJECTS"), reason="set AGENTCLI_TEST_PROJECTS=1"),
    pytest.mark.timeout(1200),
]

ENCODING = "src/itsdangerous/encoding.py"
PYTHON_EDITS = f"echo '# Harmless.' >> {ENCODING}", f"sed -i 's/rstrip(b\"=\")/upper()/' {ENCODING}"
NODE_EDITS = "echo '// Harmless.' >> index.js", "sed -i 's/res.push(x)/res.push(0)/' index.js"
FOR_DOWNLOADS = ("PIP_", "UV_", "NPM_", "npm_", "SSL_", "NODE_EXTRA", "HTTP", "http")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("downloads")
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps"]
    subprocess.run(
        [*pip, "--no-binary", "itsdangerous", "itsdangerous==2.2.0", "six==1.17.0"], cwd=folder, check=True
    )
    subprocess.run(["npm", "pack", "--silent", "concat-map@0.0.1"], cwd=folder, check=True)
    return folder


class Project(Checkout):
    def __init__(self, home, archive):
        super().__init__(home)
        with tarfile.open(archive) as packed:
            packed.extractall(home.dir / "unpacked", filter="data")
        shutil.copytree(next((home.dir / "unpacked").iterdir()), self.dir, dirs_exist_ok=True)
        self.git("config", "--global", "user.name", "Test")
        self.git("config", "--global", "user.email", "test@example.com")
        (tools := home.dir / ".local/bin").mkdir(parents=True)
        shutil.copy(shutil.which("uv", path=f"{BIN}:{os.environ['PATH']}"), tools)
        (tools / "python3").symlink_to(os.path.realpath(sys.executable))
        home.env["PATH"] = f"{tools}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"

    def set_up(self, line):
        """Runs what the user once ran, with the network, and commits."""
        passed = {name: value for name, value in os.environ.items() if name.startswith(FOR_DOWNLOADS)}
        subprocess.run(["bash", "-ec", line], cwd=self.dir, env=self.home.env | passed, check=True)
        self.commit({".gitignore": "node_modules\n.venv\n__pycache__\n*.egg-info\n"})

    def activate(self, environment):
        self.home.env |= {
            "VIRTUAL_ENV": str(environment),
            "PATH": f"{environment}/bin:{self.home.env['PATH']}",
        }

    def users_files(self):
        folders = [self.dir, *(self.home.dir / name for name in (".cache", ".npm", "envs"))]
        return (
            [files_in(each) for each in folders],
            self.git("status", "--porcelain"),
            self.git("log", "trunk"),
        )

    def try_edits(self, check, edits, *flags):
        before = self.users_files()
        for edit, code in zip(edits, (0, 3), strict=True):
            self.home.server.script(call("shell", command=edit), say("Done."))
            self.run(
                "run",
                "--worktree",
                *(flags or ["--auto"]),
                "--check",
                check,
                "--max-checks",
                "1",
                "go",
                code=code,
            )
        self.home.wait_until_quiet()
        assert self.users_files() == before


@pytest.fixture
def python_project(home, downloads):
    return Project(home, downloads / "itsdangerous-2.2.0.tar.gz")


def test_an_editable_venv_by_path_and_active(python_project):
    python_project.set_up("python3 -m venv .venv; .venv/bin/pip install -q -e . pytest freezegun")
    python_project.try_edits(".venv/bin/pytest -q", PYTHON_EDITS)
    python_project.activate(python_project.dir / ".venv")
    python_project.try_edits("pytest -q", PYTHON_EDITS)
    python_project.try_edits("pytest -q", PYTHON_EDITS, "-y")


def test_an_environment_outside_the_project_survives_an_install_outside_the_sandbox(python_project, home):
    python_project.set_up("uv venv -q ~/envs/app; uv pip install -q -p ~/envs/app -e . pytest freezegun")
    python_project.activate(home.dir / "envs/app")
    python_project.try_edits("pytest -q", PYTHON_EDITS)
    before = python_project.users_files()
    install = shell("uv pip install --offline -e . && echo INSTALLED", outside_sandbox=True)
    home.server.script(calls(install, shell(PYTHON_EDITS[1])), say("Done."))
    python_project.run(
        "run", "--worktree", "--auto", "-y", "--check", "pytest -q", "--max-checks", "1", "go", code=3
    )
    assert "INSTALLED\\n" in home.server.requests[-1].text and python_project.users_files() == before


def test_uv_run(python_project):
    python_project.set_up("uv add -q --dev pytest freezegun")
    python_project.try_edits("uv run pytest -q", PYTHON_EDITS)
    python_project.try_edits("uv run pytest -q", PYTHON_EDITS, "--auto", "--allow", "net(localhost:5432)")


def test_npm(home, downloads):
    project = Project(home, downloads / "concat-map-0.0.1.tgz")
    project.set_up("npm install --silent")
    project.try_edits("npm test", NODE_EDITS)


def test_a_dependency_a_server_and_a_commit_take_one_question(python_project, home, server, downloads):
    python_project.set_up("python3 -m venv .venv; .venv/bin/pip install -q -e . pytest freezegun")
    python_project.activate(python_project.dir / ".venv")
    (index := home.dir / "index/six").mkdir(parents=True)
    shutil.copy(next(downloads.glob("six-*.whl")), index)
    test = "import urllib.request\ndef test_served():\n    import six\n    urllib.request.urlopen('http://localhost:3000')\n"
    before = python_project.users_files()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=index.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.2", 0), handler) as packages:
        threading.Thread(target=packages.serve_forever).start()
        host = f"127.0.0.2:{packages.server_port}"
        install = f"pip install -q --retries 0 --force-reinstall --index-url http://{host} six"
        server.script(
            call("shell", command=install),
            call("shell", command=install, hosts=[host]),
            call("shell", command="python -m http.server 3000 & sleep 1"),
            call("write_file", path="tests/test_served.py", content=test),
            call(
                "shell",
                command="pytest -q tests/test_served.py && git add -A && git commit -qm 'Test the server'",
            ),
            say("Done."),
        )
        try:
            python_project.run(
                "run", "--detach", "--worktree", "--auto", "--check", "pytest -q", "--thread", "t", "go"
            )
            assert host in home.wait_for_state("t", "needs-input")["detail"]
            assert f"blocked the network to {host}" in server.requests[1].last
            home.run("approve", "--thread", "t")
            home.wait_for_text("t", '"Done."')
            assert home.run("attach", "--thread", "t", "--json").chunks[-1]["check"]["passed"]
        finally:
            packages.shutdown()
    assert "exit code" not in "".join(request.last for request in server.requests[2:])
    assert python_project.git("log", "-1", "--format=%s %an", "agentcli/t") == "Test the server Test\n"
    home.run("stop", "--thread", "t", "--jobs")
    home.wait_until_quiet()
    assert python_project.users_files() == before


def test_a_night_of_thirty_tasks_with_kills_and_the_users_own_commits(python_project, home, server):
    project, check = python_project, "pytest -q tests/test_ports.py tests/test_itsdangerous/test_encoding.py"
    project.write(night.FILES)
    project.set_up("uv venv -q; uv pip install -q -e . pytest")
    project.activate(project.dir / ".venv")
    home.config.write_text("max_tasks = 3\n" + home.config.read_text())
    server.script(night.agent)
    project.write({"README.md": "staged\n"})
    project.git("add", "README.md")
    project.write({"README.md": "unstaged\n", "backlog.md": night.backlog(30)})
    tasks = project.run("start", "--check", check, "--land", "--each", "backlog.md").out.split()

    chance, commits = random.Random(os.environ.get("AGENTCLI_TEST_SEED", "1")), []
    for number in range(20):
        time.sleep(chance.uniform(1, 4))
        if number % 10 == 5:
            home.kill_all()
        elif ours := home.processes("agentcli."):
            with contextlib.suppress(psutil.Error):
                command = (chosen := chance.choice(ours)).cmdline()
                # Until its exec, a child such as git shows its parent's command.
                if "agentcli." in " ".join(command) and command != chosen.parent().cmdline():
                    chosen.kill()
        home.run("attach", "--all", "--detach")
        if number % 3 == 0:
            project.write({(name := f"mine-{number}.txt"): "mine\n"})
            line = (
                f"git add {name} && git commit -qm {name} {name}"  # it fails while a landing has git's lock
            )
            wait_for(lambda line=line: not subprocess.call(line, shell=True, cwd=project.dir, env=home.env))
            commits.append(name)

    def has_ended():
        asking = [task for task in tasks if task != tasks[2] and home.saved_state(task).get("questions")]
        assert not asking, home.saved_state(asking[0])
        return not home.processes()

    wait_for(has_ended, "the end of the night", 600)

    lines = home.status("--all")
    assert len(tasks) == len(lines) == 30 and lines[tasks[2]]["state"] == "needs-input"
    for number, task in enumerate(tasks):
        assert (project.dir / f"tests/task_{number}.py").exists() == (lines[task]["state"] == "done"), lines[
            task
        ]
    assert sum(line["state"] == "done" for line in lines.values()) >= 27
    home.run("send", "--thread", tasks[2], "Use blue")
    home.wait_until_quiet()
    project.run("threads", "land", "--all")

    told = "".join(each.text for each in server.requests)
    assert "CONFLICT" in told and "A-PORT-IS-TAKEN" in told
    landings = re.findall(r"(\w+) agentcli: land (\S+)", project.git("reflog", "--format=%H %gs", "trunk"))
    assert sorted(task for _, task in landings) == sorted(tasks)
    assert set(commits) <= set(project.git("log", "--format=%s").split()) and not project.git(
        "log", "--merges"
    )
    assert project.git("status", "-s") == "MM README.md\n?? backlog.md\n"
    assert (project.git("show", ":README.md"), project.read("README.md")) == ("staged\n", "unstaged\n")
    notes = [f"Note {number}" for number in range(30) if night.kind_of(number) == "note"]
    assert sorted(project.read("NOTES.txt").splitlines()) == sorted([*notes, "The end."])
    for commit, _ in landings:
        project.git("checkout", "-qf", commit)
        subprocess.run(check, shell=True, cwd=project.dir, env=home.env, check=True)

"""A scratch home in which the installed command runs, with no real key in reach."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from support import preloaded

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[2]
# AGENTCLI_TEST_PATH names folders with other versions of the system's programs.
PATH = ":".join(filter(None, [str(BIN), os.getenv("AGENTCLI_TEST_PATH"), "/usr/local/bin:/usr/bin:/bin"]))

# The `job` tool runs until its gate is opened, so that a test decides when it ends.
CONFIG = """\
default_agent = "main"
{top}

[providers.mock]
api = "openai-chat"
base_url = "{url}"

[agents.main]
model = "mock/m"
instructions = "You are a test agent."
tools = {tools}
{agent}

[tools.echo]
description = "Repeat a text."
command = ["printf", "[%s]", "{{text}}"]
parameters.text = {{ type = "string" }}

[tools.job]
description = "A long job."
command = [
    "sh", "-c", 'echo "$1" >> ran; until [ -e "gate-$1" ]; do sleep 0.1; done; echo "RESULT-$1-END"',
    "sh", "{{name}}",
]
parameters.name = {{ type = "string" }}
background = true

{extra}
"""


def wait_for(condition, what="the condition", seconds=30):
    """Polls until `condition` gives something true, and returns that. It slows down, to leave the cores free."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.15)
    return value


def kill(*processes):
    """Kills them and waits. A dying process has no command or environment any more, but still holds its locks."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in processes), "the killed processes end")


def is_gone(pid):
    """A process shows as a zombie as soon as its first thread has ended, so the others are counted too."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def with_few_resources():
    """For `preexec_fn`: as after `ulimit -n 256` and a `ulimit -v` of 1 GiB."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def script_tool(name, script, settings=""):
    """The TOML of a tool without parameters that runs a shell script."""
    return (
        f'[tools.{name}]\ndescription = "A tool."\ncommand = ["sh", "-c", {json.dumps(script)}]\n{settings}\n'
    )


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def chunks(self):
        return json_lines(self.out)

    @property
    def types(self):
        return [chunk["type"] for chunk in self.chunks]

    @property
    def end(self):
        assert self.types[-1] == "run-end"
        return self.chunks[-1]["payload"]

    def payloads(self, chunk_type):
        return [chunk["payload"] for chunk in self.chunks if chunk["type"] == chunk_type]


class Running:
    """A command in progress. Its output goes to files, so it can be read at any time."""

    def __init__(self, home, args, may_fork=False, **options):
        self._out, self._err = (home.dir / f"{name}-{len(home.started)}" for name in ("stdout", "stderr"))
        with self._out.open("wb") as out, self._err.open("wb") as err:
            defaults = {
                "stdin": subprocess.DEVNULL,
                "stdout": out,
                "stderr": err,
                "cwd": home.dir,
                "env": home.env,
            }
            options = defaults | options
            if may_fork and preloaded.can_start(options):
                self.process = preloaded.Fork(args, **options)
            else:
                self.process = subprocess.Popen(args, start_new_session=True, **options)
        home.started.append(self.process)

    @property
    def out(self):
        return self._out.read_bytes().decode()

    @property
    def err(self):
        return self._err.read_bytes().decode()

    def wait_for(self, text, times=1):
        # As bytes, because the file may end in the middle of a character that is being written.
        wait_for(lambda: self._out.read_bytes().count(text.encode()) >= times, f"{text!r} on stdout")

    def wait_for_turns(self, turns):
        self.wait_for('"type":"finish"', turns)

    def finish(self, stdin=None, seconds=60):
        self.process.communicate(stdin, timeout=seconds)
        assert "Traceback (most recent" not in self.err, self.err
        return Outcome(self.process.returncode, self.out, self.err)

    def signal(self, number):
        self.process.send_signal(number)
        return self.finish()


class Home:
    def __init__(self, directory, server, may_fork=False):
        self._may_fork = may_fork  # see `preloaded`; a benchmark must not
        self.dir = directory
        self.server = server
        self.config = directory / "config.toml"
        self.data = directory / "data"
        self.started = []
        self._older = set(psutil.process_iter())
        self.env = {
            "PATH": PATH,
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "AGENTCLI_CONFIG": str(self.config),
            "AGENTCLI_HOME": str(self.data),
        }
        self.configure()

    def configure(self, extra="", tools=("echo", "job"), agent="", top=""):
        """`extra` adds tables, `agent` adds keys to [agents.main], and `top` adds top-level keys."""
        text = CONFIG.format(
            url=self.server.url, tools=json.dumps(list(tools)), agent=agent, extra=extra, top=top
        )
        self.config.write_text(text)

    def start(self, *args, **options):
        return Running(self, [str(BIN / "agentcli"), *args], self._may_fork, **options)

    def run(self, *args, stdin=None, code=0, **options):
        """Runs the command to its end and checks the exit code (unless `code` is None)."""
        if stdin is not None:
            options["stdin"] = subprocess.PIPE
        outcome = self.start(*args, **options).finish(stdin.encode() if isinstance(stdin, str) else stdin)
        assert code in (None, outcome.code), f"exit {outcome.code}: {outcome.err}"
        return outcome

    def open_gate(self, *names):
        for name in names:
            (self.dir / f"gate-{name}").touch()

    def jobs(self):
        return self.run("jobs", "list", "--all", "--jsonl").chunks

    def wait_for_jobs(self, *statuses):
        wait_for(lambda: sorted(job["status"] for job in self.jobs()) == sorted(statuses), f"jobs {statuses}")

    def status(self, *flags):
        """The lines of `status`, by thread."""
        return {line["threadId"]: line for line in self.run("status", "--jsonl", *flags).chunks}

    def wait_for_state(self, thread, state):
        return wait_for(
            lambda: (line := self.status("--all").get(thread)) and line["state"] == state and line, state
        )

    def saved_state(self, thread):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.data / "paused" / f"{thread}.json").read_text())
        return {}

    def wait_for_question(self, thread):
        """Waits until a question is stored, and returns it as `status` shows it."""
        wait_for(lambda: self.saved_state(thread).get("questions"), "a question")
        return wait_for(lambda: self.status()[thread]["question"], "a question")

    def wait_for_text(self, thread, text):
        file = self.thread_file(thread)
        wait_for(lambda: file.exists() and text in file.read_text(), f"{text!r} in the thread")

    def wait_until_quiet(self):
        wait_for(lambda: not self.processes(), "every process gone")

    def kill_detached(self):
        [process] = self.processes("--detach")
        kill(process)

    def thread_file(self, thread):
        return self.data / "threads" / f"{thread}.jsonl"

    def log(self, thread):
        """The text of a thread's run log."""
        return "".join(path.read_text() for path in sorted(self.data.glob(f"logs/{thread}/*.jsonl")))

    def stored(self):
        """The bytes of every file in the data directory. A supervisor may delete some while they are read."""
        contents = []
        for folder, _, names in os.walk(self.data):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    contents += [path.read_bytes()] if path.is_file() else []
        return b"\n".join(contents)

    def processes(self, text=""):
        """Everything alive that was started in this home, however it detached itself, with `text` in its command."""
        # The system shows a fork with the environment and command of the process that it was forked from.
        forks = [each for each in self.started if isinstance(each, preloaded.Fork) and each.poll() is None]
        pids = {each.pid for each in forks if text in " ".join(map(str, each.args))}
        found = []
        for process in set(psutil.process_iter()) - self._older:
            with contextlib.suppress(psutil.Error):  # it may end as we look
                is_ours = process.environ().get("HOME") == str(self.dir)
                if process.pid in pids or (is_ours and text in " ".join(process.cmdline())):
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)

    def kill_all(self):
        while leftovers := self.processes():
            kill(*leftovers)

    def close(self):
        self.kill_all()
        for process in self.started:
            process.kill()
            process.wait()

"""Starts the command's processes as forks of one that has already imported it.

Imports are nine tenths of a short command's time, and the tests run thousands. Each fork has its own session,
directory, environment and streams, and runs the installed script. AGENTCLI_TEST_COLD=1 turns this off.
"""

import atexit
import gc
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module

# Python reads these as it starts, so a fork cannot be given others.
READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_")
START_ENV = {"LANG": "C.UTF-8"}
PACKAGES = ["app", "cli", "context", "loop", "providers", "threads", "tools", "ui", "workspace"]
LIBRARIES = ["jsonschema", "rich.table"]
NEED_EXTRAS = ("embedd",)


def can_start(options):
    """Tells whether a fork can stand for `subprocess.Popen` with these options."""
    return (
        options.keys() <= {"stdin", "stdout", "stderr", "cwd", "env"}
        and options["stdin"] in (subprocess.DEVNULL, subprocess.PIPE)
        and all(hasattr(options[name], "fileno") for name in ("stdout", "stderr"))
        and {key: value for key, value in options["env"].items() if key.startswith(READ_AT_START)}
        == START_ENV
    )


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, stdin, stdout, stderr, cwd, env):
        self.args, self.returncode = args, None
        with ExitStack() as ours:
            request = ours.enter_context(tempfile.TemporaryFile("w"))
            mask = os.umask(0o022)
            os.umask(mask)
            json.dump([args, os.path.abspath(cwd), env, mask], request, default=os.fsdecode)
            request.seek(0)
            reports, report = os.pipe()
            source, self._stdin = (
                os.pipe() if stdin == subprocess.PIPE else (os.open(os.devnull, os.O_RDWR), None)
            )
            ours.callback(os.close, report)
            ours.callback(os.close, source)
            socket.send_fds(
                _server(), [b"."], [source, stdout.fileno(), stderr.fileno(), request.fileno(), report]
            )
        self._reports = os.fdopen(reports, "rb", buffering=0)
        self.pid = int(self._reports.readline())

    def communicate(self, data=None, timeout=None):
        if self._stdin is not None:
            with suppress(BrokenPipeError), open(self._stdin, "wb") as stdin:
                self._stdin = None
                stdin.write(data or b"")
        self.wait(timeout)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server():
    """Starts the process that forks. It ends when this one does."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=START_ENV, cwd="/")

    @atexit.register
    def stop():
        ours.close()
        process.wait()

    return ours


def _preload():
    # As the command does before it imports them.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    sys.modules["httpx._main"] = None
    for package in (import_module(f"agentcli.{name}") for name in PACKAGES):
        for module in pkgutil.iter_modules(package.__path__):
            if not any(word in module.name for word in NEED_EXTRAS):
                import_module(f"{package.__name__}.{module.name}")
    for name in LIBRARIES:
        import_module(name)
    for table in (
        sys.modules["agentcli.config.file"].Config,
        sys.modules["agentcli.config.settings"].Settings,
    ):
        table.model_rebuild()
    gc.freeze()


def _serve():
    """Returns only in a fork that is to run the command, with the descriptors of its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 5)[1]:
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            sys.exit()
    # A process in between waits for the command, which is not the test's child.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *passed, report = descriptors
    if pid := os.fork():
        for descriptor in passed:
            os.close(descriptor)
        os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.write(report, b"%d\n" % os.getpid())
    os.close(report)
    return passed


def _run(*descriptors):
    with open(descriptors[3]) as request:
        sys.argv, directory, env, mask = json.load(request)
    for number, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        options = {
            "errors": old.errors,
            "newline": "\n",
            "buffering": 1 if number == 2 else -1,
            "closefd": False,
        }
        stream = open(number, old.mode, **options)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.chdir(directory)
    os.umask(mask)
    os.environ.clear()
    os.environ.update(env)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _preload()
    _run(*_serve())

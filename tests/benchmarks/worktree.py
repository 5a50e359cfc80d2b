"""What a ready worktree and a sandboxed call cost. See docs/performance.md.

PYTHONPATH=tests python tests/benchmarks/worktree.py [ANOTHER_AGENTCLI]
"""

import functools
import http.server
import os
import statistics
import subprocess
import sys
import threading
import time

from speed import large_repository, report, scratch

from support.home import BIN
from support.project import Checkout
from support.server import call, say

ROUNDS = 5
CALLS = 60
PACKAGES = "numpy pandas pytest"
PROOF = ".venv/bin/python -c 'import pandas; print(42)'"


def kilobytes(*paths):
    return int(subprocess.check_output(["du", "-skc", *paths]).split()[-2])


def run(checkout, *args, program=BIN / "agentcli"):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
    subprocess.run([program, *args], cwd=checkout.dir, env=checkout.home.env, **options)


def ready_worktree(home, checkout):
    checkout.commit({".gitignore": "node_modules\n"})
    checkout.write({f"node_modules/p{each % 1000}/{each}.js": "code();\n" * 400 for each in range(50_000)})
    asked = []
    home.server.script(lambda _: asked.append(time.perf_counter()) or say("FINI"))

    def bare(name):
        start = time.perf_counter()
        checkout.git("worktree", "add", "-q", home.dir / name)
        return time.perf_counter() - start

    def ours(name):
        start = time.perf_counter()
        run(checkout, "run", "--worktree", "--auto", "--thread", name, "go")
        return asked[-1] - start

    ways, rounds = {"git worktree add": bare, "agentcli": ours}, []
    for number in range(ROUNDS + 1):
        rounds.append({name: os.sync() or way(f"t{number}") for name, way in ways.items()})
    report(
        "To the first request, with 20,000 files and 50,000 of dependencies", rounds[1:], "git worktree add"
    )
    own = [home.data / each for each in ("worktrees/t1", "worktrees/t1.state", "sandbox/threads/t1")]
    extra, dependencies = (
        kilobytes(*own) - kilobytes(home.dir / "t1"),
        kilobytes(checkout.dir / "node_modules"),
    )
    print(
        f"  beyond a bare worktree, a thread takes {extra:,} kB: {extra / dependencies:.1%} of the dependencies"
    )


def sandboxed_call(home, checkout):
    asked = []

    def step(request):
        asked.append(time.perf_counter())
        return say("FINI") if len(request.tool_results) == CALLS else call("shell", command="true")

    def timed(program, flag):
        asked.clear()
        run(checkout, "run", flag, "go", program=program)
        return statistics.median(map(float.__sub__, asked[1:], asked))

    home.server.script(step)
    ways = {"-y": (BIN / "agentcli", "-y"), "--auto": (BIN / "agentcli", "--auto")}
    if len(sys.argv) > 1:
        ways["the other's --auto"] = (sys.argv[1], "--auto")
    rounds = [{name: timed(*way) for name, way in ways.items()} for _ in range(ROUNDS)]
    report("From one request to the next, around `true`", rounds, list(ways)[-1])


def fresh_install():
    """A new worktree that is ready to import real dependencies, beside installing them again with a warm cache."""
    with scratch(say("FINI")) as home:
        checkout, rounds = Checkout(home), []
        checkout.commit({".gitignore": ".venv\n"})
        install = f"{sys.executable} -m venv .venv && .venv/bin/pip install -q {PACKAGES}"
        subprocess.run(install, shell=True, cwd=checkout.dir, check=True)
        for name in ("t0", "t1", "t2"):
            start = time.perf_counter()
            line = f"git worktree add -q ../{name} && cd ../{name} && {install} && {PROOF}"
            subprocess.run(line, shell=True, cwd=checkout.dir, check=True, stdout=subprocess.DEVNULL)
            middle = time.perf_counter()
            home.server.script(call("shell", command=PROOF), say("FINI"))
            run(checkout, "run", "--worktree", "--auto", "--thread", name, "go")
            assert home.server.requests[-1].last == "42\n"
            rounds.append({"pip": middle - start, "agentcli": time.perf_counter() - middle})
        report(f"To a worktree that has imported {PACKAGES}", rounds, "pip")
        own = [home.data / each for each in ("worktrees/t1", "worktrees/t1.state", "sandbox/threads/t1")]
        print(f"  disk: {kilobytes(*own):,} kB, beside {kilobytes(home.dir / 't1'):,} kB")


def download():
    """Fetching 200 MB from this machine, as curl times it."""
    with scratch(say("FINI")) as home:
        checkout, rounds = Checkout(home), []
        (home.dir / "large").write_bytes(bytes(200_000_000))
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=home.dir)
        with http.server.ThreadingHTTPServer(("127.0.0.2", 0), handler) as files:
            threading.Thread(target=files.serve_forever, daemon=True).start()
            host = f"127.0.0.2:{files.server_port}"
            line = f"curl -fs -o /dev/null -w '%{{time_total}}' http://{host}/large"

            def timed(*flags):
                home.server.script(call("shell", command=line), say("FINI"))
                run(checkout, "run", *flags, "go")
                return float(home.server.requests[-1].last)

            for _ in range(ROUNDS):
                rounds.append({"direct": timed("-y"), "proxy": timed("--auto", "--allow", f"net({host})")})
    report("A download of 200 MB", rounds, "direct")


if __name__ == "__main__":
    with large_repository(say("FINI")) as made:
        sandboxed_call(*made)
        ready_worktree(*made)
    fresh_install()
    download()

"""The installed command beside its peers, taking turns against one scripted server. See docs/performance.md.

PEERS=FOLDER PYTHONPATH=tests python tests/benchmarks/speed.py [WORKLOAD...]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from support.home import BIN, Home
from support.project import Checkout
from support.server import ModelServer, Reply, call, calls, delta, ending, say

ROUNDS = 15
HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("PEERS", "peers")).resolve()
PI_PROVIDER = {"api": "openai-completions", "apiKey": "none", "models": [{"id": "m"}]}
NAP = """
[tools.nap]
description = "Sleep."
command = ["./nap", "{seconds}"]
parameters.seconds = { type = "number" }
background = true
"""


@contextmanager
def scratch(*replies):
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(ModelServer()) as server,
        closing(Home(Path(folder), server)) as home,
    ):
        server.script(*replies)
        home.configure(NAP, tools=["nap", "echo"])
        files = {
            "nap": '#!/bin/bash\nsleep "$1"; echo $EPOCHREALTIME >> ended; echo Slept.',
            "extra-openai-models.yaml": f"- {{model_id: m, model_name: m, api_base: '{server.url}'}}",
            "config.yaml": "model: mock:m\nsave_session: true\ncompress_threshold: 0\n"
            f"clients: [{{type: openai-compatible, name: mock, api_base: '{server.url}'}}]",
            "models.json": json.dumps({"providers": {"mock": PI_PROVIDER | {"baseUrl": server.url}}}),
        }
        for name, text in files.items():
            (home.dir / name).write_text(f"{text}\n")
        (home.dir / "nap").chmod(0o755)
        home.env |= {"LLM_USER_PATH": folder, "LLM_LOAD_PLUGINS": "", "AICHAT_CONFIG_DIR": folder}
        home.env |= {"MASTRA_TELEMETRY_DISABLED": "1", "PI_OFFLINE": "1", "PI_CODING_AGENT_DIR": folder}
        yield home


def command(tool, home):
    name, *flags = tool.split()
    return {
        "agentcli": [BIN / "agentcli", "run", *flags],
        "floor": [PEERS / "v-floor/bin/python", HERE / "floor.py", home.server.url],
        "llm": [PEERS / "v-llm/bin/llm", "-m", "m"],
        "aichat": [PEERS / "conda/bin/aichat"],
        "pi": [PEERS / "conda/bin/node", PEERS / "pi/node_modules/.bin/pi", "--model", "mock/m", "-p"],
        "mastra": [PEERS / "conda/bin/node", PEERS / "mastra/mastra.mjs", home.server.url],
    }[name] + ["go"]


def seconds(tool, home, folder=None):
    start = time.perf_counter()
    done = subprocess.run(
        command(tool, home),
        cwd=folder or home.dir,
        env=home.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    took = time.perf_counter() - start
    assert done.returncode == 0 and b"FINI" in done.stdout, (tool, done.stderr[-500:])
    return took


def report(title, rounds, baseline):
    medians = {tool: statistics.median(each[tool] for each in rounds) for tool in rounds[0]}
    print(title)
    for tool, median in medians.items():
        print(
            f"  {tool:32}{median * 1000:8.0f} ms {median / medians[baseline]:6.2f} × {baseline}", flush=True
        )


def race(title, tools, reply):
    with scratch(reply) as home:
        rounds = [{tool: seconds(tool, home) for tool in tools} for _ in range(ROUNDS + 1)]
    report(title, rounds[1:], "floor")


def one_shot():
    race("One short answer", ["agentcli", "floor", "llm", "mastra", "aichat"], say("Hello ", "FINI"))


def long_stream():
    block = b"".join(delta(content="word " if number % 20 else "\n\n") for number in range(100))
    tools = ["agentcli", "agentcli --jsonl", "floor", "llm", "mastra", "aichat"]
    race("20,000 deltas into a pipe", tools, Reply([*[block] * 200, delta(content="FINI"), ending()]))


def job_round(tool, count, length):
    """From the last job's end to the next request, and from the first request to that one less the sleeping."""
    with scratch(calls(*[("nap", {"seconds": length})] * count), say("FINI")) as home:
        seconds(tool, home)
        ends = [float(each) for each in (home.dir / "ended").read_text().split()]
        assert len(ends) == count
        woke = min(request.at for request in home.server.requests if request.at > max(ends))
        return woke - max(ends), woke - home.server.requests[0].at - length


def jobs():
    ours = "agentcli --until-idle --jsonl"
    rounds = [{tool: job_round(tool, 1, 0.5) for tool in (ours, "mastra")} for _ in range(ROUNDS)]
    for column, title in enumerate(["Job end to follow-up request", "One job's whole overhead"]):
        report(title, [{tool: each[column] for tool, each in one.items()} for one in rounds], "mastra")
    work = {"agentcli": (ours, 100), "mastra": ("mastra", 100)}
    rounds = [{label: job_round(*each, 0)[1] for label, each in work.items()} for _ in range(ROUNDS)]
    report("100 instant jobs", rounds, "mastra")


def coding_step(request):
    """Reads, runs and writes by turns, with the tools of whoever asks."""
    step = len(request.tool_results)
    read, shell, write = (
        ("read", "bash", "write") if "bash" in request.tool_names else ("read_file", "shell", "write_file")
    )
    moves = [
        call(read, path="NOTES.md"),
        call(shell, command="echo RAN$((6 * 7))"),
        call(write, path="out.txt", content=str(step)),
    ]
    return say("FINI") if step == 60 else moves[step % 3]


@contextmanager
def large_repository(reply):
    with scratch(reply) as home:
        checkout = Checkout(home)
        checkout.configure()
        checkout.git("config", "gc.auto", "0")
        modules = {
            f"package{number % 200}/module{number}.py": "".join(
                f"value_{number}_{line} = {line}\n" for line in range(80)
            )
            for number in range(20_000)
        }
        checkout.commit(modules | {"NOTES.md": "notes\n" * 400})
        yield home, checkout


def built_in():
    """A short answer from the built-in agent, which first reads the project's context."""
    with large_repository(say("Hello ", "FINI")) as (home, checkout):
        rounds = [
            {tool: seconds(tool, home, checkout.dir) for tool in ("agentcli", "floor")}
            for _ in range(ROUNDS + 1)
        ]
    report("One short answer in 20,000 files", rounds[1:], "floor")


def coding():
    """One turn of the built-in agent in a large repository, with its checkpoints."""
    with large_repository(coding_step) as (home, checkout):

        def timed(tool):
            (checkout.dir / "out.txt").unlink(missing_ok=True)
            took = seconds(tool, home, checkout.dir)
            assert "RAN42" in home.server.requests[-1].text and checkout.read("out.txt") == "59"
            return took

        tools = ["agentcli --max-steps 99 -y", "agentcli --max-steps 99 --auto", "pi"]
        rounds = [{tool: timed(tool) for tool in tools} for _ in range(ROUNDS + 1)]
        report("60 steps in 20,000 files", rounds[1:], "pi")
        shutil.copytree(checkout.dir.rename(home.dir / "original"), checkout.dir)
        rounds = [{tool: timed(tool) for tool in tools} for _ in range(ROUNDS + 1)]
        report("The same in a copy of the repository", rounds[1:], "pi")


def old_threads():
    """`status` in a store of 10,000 copies of a detached thread that has been seen."""
    with scratch(say("FINI")) as home:
        home.run("run", "--detach", "--thread", "sample", "go")
        home.run("attach", "--thread", "sample")
        home.wait_until_quiet()
        for path in [each for each in home.data.rglob("*") if each.is_file() and "sample" in str(each)]:
            text = path.read_text()
            for name in (f"t{number}" for number in range(10_000)):
                (copy := Path(str(path).replace("sample", name))).parent.mkdir(exist_ok=True)
                copy.write_text(text.replace("sample", name))

        def timed(data):
            start = time.perf_counter()
            home.run("status", env=home.env | {"AGENTCLI_HOME": str(data)})
            return time.perf_counter() - start

        rounds = [{"10,000": timed(home.data), "none": timed(home.dir / "empty")} for _ in range(ROUNDS + 1)]
    report("`status` with old threads", rounds[1:], "none")


def footprint():
    peaks = []
    with scratch(
        say("FINI", lambda: peaks.append(psutil.Process(running.process.pid).memory_full_info().pss))
    ) as home:
        running = home.start("run", "go")
        running.finish()
    print(f"A one-shot holds {peaks[0] / 1e6:.0f} MB")
    with scratch(call("shell", command="touch a")) as home:
        home.configure(tools=["shell"])
        for _ in range(10):
            home.run("run", "--detach", "go")
        time.sleep(5)
        shares = [each.memory_full_info().pss for each in home.processes()]
    print(f"Ten runs at a question: {len(shares)} processes, {sum(shares) / peaks[0]:.1f} × that memory")
    with scratch(call("nap", seconds=60), say("FINI")) as home:
        home.start("run", "--until-idle", "go").wait_for("FINI")
        before = sum(sum(each.cpu_times()[:2]) for each in home.processes())
        time.sleep(20)
        used = sum(sum(each.cpu_times()[:2]) for each in home.processes()) - before
    print(f"Waiting uses {used / 20:.2%} of a core, the supervisor included")


if __name__ == "__main__":
    shutil.copy(HERE / "mastra.mjs", PEERS / "mastra")  # beside its node_modules
    workloads = {
        each.__name__: each
        for each in (one_shot, long_stream, jobs, built_in, coding, old_threads, footprint)
    }
    for name in sys.argv[1:] or workloads:
        workloads[name]()

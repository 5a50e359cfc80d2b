"""Random work under random faults: every message, answer and result is stored once, and no call runs twice.

The work is prompts, sent messages, answers, timers, cancellations, attaches and chats that are hung up. The faults are
KILL of one process or of all at once, STOP and a full disk. AGENTCLI_SOAK_ROUNDS=30 runs the long form, and
AGENTCLI_SOAK_SEED gives another order.
"""

import contextlib
import glob
import os
import random
import re
import signal
import time
from collections import Counter
from itertools import count, takewhile

import psutil
import pytest

from agentcli.loop.wording import INTERRUPTED_CALL, NOT_STARTED

from support.disk import small_disk
from support.home import json_lines, wait_for
from support.pty_chat import PtyChat
from support.server import calls, say

ROUNDS = int(os.environ.get("AGENTCLI_SOAK_ROUNDS", "1"))
SEED = int(os.environ.get("AGENTCLI_SOAK_SEED", "1"))
THREADS = ["t1", "t2"]

# A round plays each action this many times, in a random order.
ROUND = {
    "prompt": 4,
    "send": 6,
    "chat": 2,
    "answer": 5,
    "finish": 4,
    "cancel": 1,
    "attach": 2,
    "kill": 5,
    "reboot": 1,
    "suspend": 2,
    "fill_disk": 1,
}
TOOLS = """
[tools.risky]
description = "Needs approval."
command = ["sh", "-c", 'echo "$1" >> ran; echo "RESULT-$1-END"', "sh", "{name}"]
parameters.name = { type = "string" }
approval = true

[tools.slow]
description = "Takes a while, in the foreground."
command = ["sh", "-c", 'echo "$1" >> ran; sleep 0.5; echo "RESULT-$1-END"', "sh", "{name}"]
parameters.name = { type = "string" }
"""


def model(request):
    """A message such as "MESSAGE-1 job-2 risky-3" makes it call those tools, with those words as their names."""
    new = takewhile(lambda each: each["role"] != "assistant", reversed(request.messages))
    lines = re.findall(r"MESSAGE-\d+ (.*)", "\n".join(each["content"] for each in new))
    wanted = [
        ("wake_me", {"after": "1s", "note": f"RESULT-{name}-END"})
        if name.startswith("timer")
        else (name.split("-")[0], {"name": name})
        for name in " ".join(lines).split()
    ]
    return calls(*wanted) if wanted else say("No", 0.03, "ted.")


class Chaos:
    def __init__(self, home, disk):
        self.home = home
        self.disk = disk
        self.random = random.Random(SEED)
        self.numbers = count(1)
        self.commands = []
        self.sends = []  # the arguments of each
        self.answers = []
        self.chats = []
        self.messages = {}  # the thread of each, by its text
        self.gated = []
        self.later = []  # what is to be undone, each with the number of steps until then
        self.full_disks = []  # when each began and ended
        self.kills = 0

    def play_round(self):
        actions = list(Counter(ROUND).elements())
        self.random.shuffle(actions)
        for action in actions:
            getattr(self, action)()
            # Most kills should land in a process that is at work, not in one that is starting.
            wait_for(
                lambda: sum(map(is_running, self.home.processes("agentcli"))) <= 1, "processes to start", 60
            )
            time.sleep(self.random.uniform(0, 0.1))
            due, self.later = self.later, [(steps - 1, undo) for steps, undo in self.later if steps]
            for undo in (undo for steps, undo in due if not steps):
                undo()

    def calm_down(self):
        """Ends every fault, sends every key again, and sees all work to its end."""
        home = self.home
        for _, undo in self.later:
            undo()
        home.open_gate(*self.gated)
        for arguments in self.sends:
            home.run(*arguments)

        def needs_a_run(line):
            is_cut_off = line["state"] == "interrupted" and home.saved_state(line["threadId"])
            return line["state"] == "unattended" or is_cut_off

        def is_over():
            was_quiet = not home.processes()
            for thread, line in (status := home.status()).items():
                if line["question"]:
                    self.answers.append(self.start("approve", "--thread", thread))
                    self.answers[-1].finish()
                elif needs_a_run(line):
                    home.run("attach", "--detach", "--thread", thread)
            return was_quiet and not any(each["question"] or needs_a_run(each) for each in status.values())

        wait_for(is_over, "the end of all work", 60 + 20 * ROUNDS)

    def start(self, *args):
        self.commands.append(self.home.start(*args))
        return self.commands[-1]

    def message(self, *tools):
        names = [
            f"{tool}-{next(self.numbers)}" for tool in self.random.choices(tools, k=self.random.randint(1, 3))
        ]
        self.gated += [name for name in names if name.startswith("job")]
        text, thread = f"MESSAGE-{next(self.numbers)} {' '.join(names)}", self.random.choice(THREADS)
        self.messages[text] = thread
        return thread, text

    def undo_later(self, undo):
        self.later.append((self.random.randint(0, 3), undo))

    def prompt(self):
        thread, text = self.message("job", "job", "job", "timer")
        flags = self.random.choice([[], ["--until-idle"], ["--until-idle"], ["--detach"]])
        self.start("run", "--thread", thread, *flags, text)

    def send(self):
        thread, text = self.message("job", "timer", "risky", "risky")
        flags = self.random.choice([[], [], ["--queue"], ["--no-wake"], ["--from", "ci"]])
        self.sends.append(("send", "--thread", thread, "--key", text, *flags, text))
        self.start(*self.sends[-1])

    def chat(self):
        thread, text = self.message("job", "risky", "slow", "slow")
        self.chats.append(chat := PtyChat(self.home, "--thread", thread, text))
        self.commands.append(chat.running)
        chat.wait_until_open()
        if self.random.random() < 0.5:
            self.undo_later(chat.hang_up)
        else:
            time.sleep(self.random.uniform(0, 0.6))
            chat.hang_up()

    def answer(self):
        asking = [thread for thread in THREADS if self.home.saved_state(thread).get("questions")]
        for thread in asking:
            for verb in self.random.choice([["approve"], ["deny"], ["approve", "deny"], ["approve"] * 2]):
                reason = [f"REASON-{next(self.numbers)}-END"] * (verb == "deny")
                self.answers.append(self.start(verb, "--thread", thread, *reason))

    def finish(self):
        self.random.shuffle(self.gated)
        some = self.random.randint(1, 6)
        self.home.open_gate(*self.gated[:some])
        del self.gated[:some]

    def cancel(self):
        # Path.glob raises if a folder is removed while it looks, as an inbox is when it empties.
        owed = sorted(os.path.basename(path)[:12] for path in glob.glob("inbox/*/*", root_dir=self.home.data))
        if owed := [name for name in owed if not name.startswith("message")]:
            self.start("jobs", "cancel", self.random.choice(owed))

    def attach(self):
        self.start("attach", "--thread", self.random.choice(THREADS), *self.random.choice([[], ["--detach"]]))

    def kill(self):
        with contextlib.suppress(psutil.Error, IndexError):
            self.random.choice(self.home.processes("agentcli")).kill()
            self.kills += 1

    def reboot(self):
        self.home.kill_all()
        self.kills += 1
        self.start("attach", "--all", "--detach")

    def suspend(self):
        def resume():
            with contextlib.suppress(psutil.Error):
                process.resume()

        with contextlib.suppress(psutil.Error, IndexError):
            (process := self.random.choice(self.home.processes("agentcli"))).suspend()
            self.undo_later(resume)

    def fill_disk(self):
        def empty():
            self.disk.empty()
            self.full_disks.append((began, time.time()))

        if self.disk and not (self.disk.path / "filler").exists():
            began = time.time()
            self.disk.fill()
            self.undo_later(empty)

    def promised_messages(self):
        """Those that were sent with a key, or whose command ended as it does when all is well."""
        promised = {arguments[-1] for arguments in self.sends}
        promised |= {each.process.args[-1] for each in self.commands if each.process.returncode == 0}
        for chat in self.chats:
            met_full_disk = any(
                chat.opened_at < end and began < chat.hung_up_at + 5 for began, end in self.full_disks
            )
            if chat.was_open and chat.running.process.returncode == 128 + signal.SIGHUP and not met_full_disk:
                promised.add(chat.running.process.args[-1])
        return promised & self.messages.keys()


def is_running(process):
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_RUNNING
    return False


@pytest.fixture
def disk(home):
    """A disk that can be filled, or None on a system that allows no private mounts."""
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(small_disk(home, "64m"))
        except pytest.skip.Exception:
            made = None
        yield made


@pytest.mark.timeout(120 + 120 * ROUNDS)
def test_nothing_is_lost_or_doubled(home, server, disk):
    home.configure(TOOLS, tools=["job", "risky", "slow", "wake_me"])
    for running in [home.start("run", "--thread", thread, "hello") for thread in THREADS]:
        running.finish()
    server.script(model)
    chaos = Chaos(home, disk)
    for _ in range(ROUNDS):
        chaos.play_round()
    chaos.calm_down()
    for command in chaos.commands:
        command.finish()  # this fails on a traceback

    jobs, ran = home.jobs(), Counter((home.dir / "ran").read_text().split())
    assert set(ran.values()) == {1}
    assert not glob.glob("inbox/*/*", root_dir=home.data) + glob.glob("paused/*", root_dir=home.data)
    results = {}
    for thread in THREADS:
        records = json_lines(home.thread_file(thread).read_text())
        messages = [each for each in records if each["type"] == "message"]
        check_messages(chaos, thread, messages)
        check_jobs([job for job in jobs if job["threadId"] == thread], messages)
        results |= results_by_name(messages)
    assert ran.keys() <= results.keys()
    answered = check_answers(chaos.answers, ran, results)
    print(
        f"{len(chaos.messages)} messages, {answered} answers, {len(chaos.chats)} chats, {chaos.kills} kills, "
        f"{len(jobs)} jobs: {dict(Counter(job['status'] for job in jobs))}"
    )


def text_of(messages):
    return "\n".join(part.get("text", "") for each in messages for part in each["parts"])


def check_messages(chaos, thread, messages):
    stored = Counter(re.findall(r"MESSAGE-.*", text_of(messages)))
    own = {text for text, its_thread in chaos.messages.items() if its_thread == thread}
    assert own & chaos.promised_messages() <= stored.keys() <= own
    assert set(stored.values()) <= {1}
    # Whatever came through the inbox has been answered.
    unanswered = takewhile(lambda each: each.get("finish") != "stop", reversed(messages))
    assert not [each for each in unanswered if each.get("metadata", {}).keys() & {"inboxKey", "jobs"}]


def check_jobs(jobs, messages):
    delivered = [entry["key"] for each in messages for entry in each.get("metadata", {}).get("jobs", [])]
    assert Counter(delivered) == Counter(job["taskId"] for job in jobs)
    assert set(re.findall(r"background as job (\w+)", str(messages))) <= set(delivered)
    told = str([each["parts"] for each in messages if "jobs" in each.get("metadata", {})])
    for job in jobs:
        if job["status"] == "completed":
            assert told.count(job["args"].get("note") or f"RESULT-{job['args']['name']}-END") == 1


def results_by_name(messages):
    """The result of each call that has a name, or "" if it has none. No call may have two."""
    parts = [part for each in messages for part in each["parts"]]
    results = [part for part in parts if part["type"] == "tool-result"]
    by_id = {part["id"]: str(part["result"]) for part in results}
    assert len(by_id) == len(results)
    named = [part for part in parts if part["type"] == "tool-call" and "name" in part["args"]]
    return {part["args"]["name"]: by_id.get(part["id"], "") for part in named}


def check_answers(commands, ran, results):
    """Each question took one answer, and was dealt with as that said. Returns how many were answered."""
    accepted = [
        (re.search(r"risky-\d+", each.out)[0], each.process.args[-1]) for each in commands if each.out
    ]
    assert len(dict(accepted)) == len(accepted)
    for name, last_word in accepted:
        was_cut_off = results[name] in (INTERRUPTED_CALL, NOT_STARTED, "")  # by a kill or a full disk
        if last_word.startswith("REASON"):
            assert name not in ran and (last_word in results[name] or was_cut_off), results[name]
        else:
            assert f"RESULT-{name}-END" in results[name] or was_cut_off, results[name]
    # An `approve` that was killed, or could start no run, may have stored its answer without printing it.
    unsure = sum(
        each.process.returncode not in (0, 2, 4) and "approve" in each.process.args for each in commands
    )
    assert len({name for name in ran if name.startswith("risky")} - dict(accepted).keys()) <= unsure
    return len(accepted)

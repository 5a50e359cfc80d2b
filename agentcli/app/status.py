"""How threads stand: what is done, what is going on, and what needs somebody. Looking starts nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from shlex import quote
from typing import NamedTuple, TypeVar

from agentcli.app.changes import Changes
from agentcli.app.old_journals import import_journals
from agentcli.app.pending import Pending
from agentcli.app.run_notes import RunNotes, detached_runs, unseen_warnings
from agentcli.app.untaken import measure, stamp_of, update_mark
from agentcli.app.wake import suspended_holder
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import StorageError, explain
from agentcli.core.files import is_locked, names_in, project_of
from agentcli.core.messages import Json, Message, as_text, timestamp
from agentcli.core.questions import Question
from agentcli.jobs.control import JobControl
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.providers import prices
from agentcli.threads import endings, leases, state_files
from agentcli.threads.endings import LastEnding
from agentcli.threads.origin import Origin
from agentcli.threads.replay import as_title
from agentcli.threads.state import FOLDER as STATE_FOLDER
from agentcli.threads.state import StateFile
from agentcli.threads.store import ThreadStore
from agentcli.threads.tasks import QueueFiles
from agentcli.threads.thread import Thread, read_header
from agentcli.threads.work import UNTAKEN, WorkSize
from agentcli.workspace.landing_record import NOT_DONE, LandingRecord
from agentcli.workspace.worktrees import Worktree

# From the most to the least in need of somebody.
STATES = (
    "needs-input",
    "unattended",
    "failed",
    "incomplete",
    "interrupted",
    "done",
    "working",
    "waiting",
    "queued",
)
_STATE_OF_REASON = {
    "done": "done",
    "needs-input": "needs-input",
    "aborted": "interrupted",
    endings.UNFINISHED: "interrupted",
    **dict.fromkeys(("incomplete", "timeout", "idle-timeout"), "incomplete"),
}
_DETAIL_LENGTH = 300
_COMMAND_FOR = {"commit": "threads pr ID", "update": "threads update ID", "land": "threads land ID"}
# Old threads leave nothing in these.
NOTABLE_FOLDERS = ("inbox", STATE_FOLDER, leases.FOLDER, endings.UNSEEN, UNTAKEN)

Report = Callable[[str], None]
_Value = TypeVar("_Value")


class ThreadStatus(NamedTuple):
    state: str
    detail: str
    commands: list[str]  # what to type next, without the program's name; the first matters most


async def list_statuses(root: Path, report: Report, *, everything: bool, project: Path | None) -> list[Json]:
    """Describes the threads that are active, need somebody or ended unseen, or else all. `report` is told of damage."""
    import_journals(root, report)
    await _mark_lost_jobs(JobStore(root, report))
    lines = []
    for name in _thread_names(root) if everything else notable_names(root):
        try:
            if header := read_header(path := root / "threads" / f"{name}.jsonl"):
                view = _ThreadView.of(Thread(path, header.id, header.resource, header.parent), report)
                if not header.parent and view.is_in(project):
                    view = await view.measured()
                    lines += [view.describe()] if everything or view.is_notable else []
        except FileNotFoundError:
            continue  # it was deleted while we looked
        except (StorageError, OSError) as error:
            report(str(explain(error)))
    lines.sort(key=lambda line: line["updatedAt"], reverse=True)
    return sorted(lines, key=lambda line: STATES.index(line["state"]))


def notable_threads(root: Path) -> list[Thread]:
    """Lists the threads that are active or ended unseen, and perhaps a few more. Old ones add nothing to its cost."""
    threads = (ThreadStore(root).at(root / "threads" / f"{name}.jsonl") for name in notable_names(root))
    return [each for each in threads if each and not each.parent]


def describe(thread: Thread) -> Json:
    """Returns one thread's line of the listing."""
    return _ThreadView.of(thread).describe()


def last_answer(thread: Thread) -> str:
    since_prompt = takewhile(lambda each: each.role != "user", thread.newest_first())
    return next((each.text for each in since_prompt if each.text), "")


@dataclass(frozen=True)
class _ThreadView:
    thread: Thread
    lease_holders: list[leases.LeaseHolder]
    runs: list[RunNotes]  # the detached ones
    pending: Pending
    ending: LastEnding | None
    origin: Origin | None
    worktree: Worktree | None
    landing: LandingRecord
    size: WorkSize | None  # as it was last measured

    @classmethod
    def of(cls, thread: Thread, report: Report = lambda _: None) -> "_ThreadView":
        # A run stores its ending before it ends its lease, so in this order one that just ended never looks killed.
        root, holders = thread.root, leases.lease_holders(thread.root, thread.id)
        recorded = detached_runs(thread)
        worktree = _unless_damaged(lambda: Worktree.of(root, thread.id), report)
        landing = worktree and _unless_damaged(lambda: LandingRecord.load(worktree.state_folder), report)
        return cls(
            thread,
            holders,
            recorded,
            Pending.of(thread),
            _unless_damaged(lambda: LastEnding.load(thread), report),
            _unless_damaged(lambda: Origin.load(root, thread.id), report),
            worktree,
            landing or LandingRecord(),
            _unless_damaged(lambda: WorkSize.load(thread), lambda _: None),  # it is then measured again
        )

    async def measured(self) -> "_ThreadView":
        """Runs git only if the work may have changed since its size was stored, and no run is changing it."""
        if not (worktree := self.worktree):
            return self
        if self.size and self.size.stamp == stamp_of(self.thread, worktree):
            update_mark(self.thread, worktree, self.size)
            return self
        if self._is_in_turn or self._is_running or self._is_detached:
            return replace(self, size=self.size if self._has_untaken_work else None)
        return replace(self, size=await in_thread(partial(measure, self.thread, worktree)))

    @property
    def is_notable(self) -> bool:
        is_unseen = not self.ending.is_seen if self.ending else self._has_replay
        is_active = self._is_pending or bool(self.landing.goal) or self._is_in_turn or self._is_detached
        return is_unseen or is_active or self._has_untaken_work

    @property
    def directory(self) -> str | None:
        return self.origin.directory if self.origin else next((job.cwd for job in self.pending.jobs), None)

    def is_in(self, project: Path | None) -> bool:
        return not project or bool(self.directory and project_of(Path(self.directory)) == project)

    def describe(self) -> Json:
        thread, questions = self.thread, self.pending.questions
        state, detail, commands = self._status()
        if state in ("working", "waiting"):
            detail = suspended_holder(thread) or detail
        moments = [thread.path.stat().st_mtime, self.pending.latest_at, self.ending.at if self.ending else 0]
        return {
            "threadId": thread.id,
            "title": thread.details().title,
            "directory": self.directory,
            "branch": self.worktree and self.worktree.state.branch,
            "worktree": self.worktree and str(self.worktree.path),
            "changes": self.size
            and {key: getattr(self.size, key) for key in ("files", "added", "removed", "taken")},
            "takenTo": (self.size and self.size.went) or None,
            "state": state,
            "detail": as_title(detail, _DETAIL_LENGTH),
            "updatedAt": timestamp(max(moments)),
            "question": questions[0].question.describe() if questions else None,
            "retryAt": timestamp(run.retry.at) if (run := self.pending.state.run) and run.retry else None,
            "check": self.ending and self.ending.check,
            "warnings": unseen_warnings(self.runs),
            "jobs": [job.as_task() for job in self.pending.jobs],
            "next": [f"agentcli {command.replace('ID', quote(thread.id))}" for command in commands],
            "usage": prices.thread_usage(thread),
        }

    @property
    def _is_detached(self) -> bool:
        return any(run.is_live for run in self.runs)

    @property
    def _is_pending(self) -> bool:
        """The results of jobs that were stopped with their thread need nobody."""
        pending = self.pending
        others = pending._replace(jobs=[job for job in pending.jobs if job.status != "cancelled"])
        return bool(others or (pending and not StateFile(self.thread).is_stopped))

    @property
    def _is_running(self) -> bool:
        ending, holders = self.ending, [each.id for each in self.lease_holders]
        return bool(ending and ending.reason == endings.UNFINISHED and ending.presence in holders)

    @property
    def _has_untaken_work(self) -> bool:
        return bool(self.worktree and self.size and not self.size.taken)

    @property
    def _has_replay(self) -> bool:
        return any(run.warnings or not run.is_seen for run in self.runs)

    @property
    def _is_in_turn(self) -> bool:
        return is_locked(self.thread.path)

    def _status(self) -> ThreadStatus:
        pending, is_leased = self.pending, bool(self.lease_holders) or self._is_detached
        if questions := pending.questions:
            return ThreadStatus(
                "needs-input", questions[0].question.summary, _answering(questions[0].question)
            )
        following = ["attach --thread ID"] if self._is_detached else []
        if (queue := QueueFiles(self.thread.root)).waits_for_place(self.thread):
            return self._queued(queue)
        run = pending.state.run
        if run and run.retry and run.is_live(self.thread):
            return ThreadStatus("waiting", run.retry.summary, following)
        awaited = [job for job in pending.jobs if job.active and job.waited_for]
        if self._is_in_turn or ((self._is_running or self._is_detached) and not awaited):
            return ThreadStatus("working", _activity(next(self.thread.newest_first(), None)), following)
        if not is_leased and is_locked(state_files.lock_path(self.thread.root, self.thread.id, "wake")):
            return ThreadStatus("working", "its run is starting", ["attach --thread ID"])
        if is_leased and awaited:
            return ThreadStatus("waiting", _jobs_line(awaited), following)
        if StateFile(self.thread).is_stopped:
            commands = ["chat --thread ID", *self._reviewing()[:1]]
            return ThreadStatus("interrupted", "it was stopped, and waits for your next message", commands)
        if (goal := self.landing.goal) and not is_leased and not pending.messages:
            detail = f"{NOT_DONE[goal]}, as its run was cut off"
            return ThreadStatus("interrupted", detail, [_COMMAND_FOR[goal], "threads diff ID"])
        if run and run.goes_on and not (pending.jobs or pending.messages or pending.state.questions):
            return ThreadStatus("interrupted", "its run was cut off, and can go on", ["attach --thread ID"])
        ended = self._ended()
        if pending.needs_a_run and not (ended.state == "needs-input" and self._has_open_calls()):
            why = f" ({ended.detail})" if ended.state in ("failed", "incomplete") else ""
            return ThreadStatus("unattended", self._describe_pending() + why, ["attach --thread ID"])
        if ended.state == "done" and (watchers := [job for job in pending.jobs if job.runs_unawaited]):
            return ThreadStatus("waiting", _jobs_line(watchers), [*ended.commands, "stop --thread ID --jobs"])
        return ended

    def _queued(self, queue: QueueFiles) -> ThreadStatus:
        if StateFile(self.thread).is_stopped:
            detail = "it was stopped, and waits for your next message"
            return ThreadStatus("interrupted", detail, ["send --thread ID TEXT"])
        if self.lease_holders or (queue.count_claims() and not queue.pause_reason):
            return ThreadStatus("queued", "it waits for a place", [])
        why = f"the queue is paused: {queue.pause_reason}" if queue.pause_reason else "no task is at work"
        return ThreadStatus("queued", why, ["attach --all --detach"])

    def _has_open_calls(self) -> bool:
        """Tells whether a client tool's result is due, without which no run could deliver anything."""
        last = next((each for each in self.thread.newest_first() if each.role != "tool"), None)
        return bool(last and last.calls and self.pending.state.is_empty)

    def _describe_pending(self) -> str:
        if jobs := [job for job in self.pending.jobs if not job.runs_unawaited]:
            return _jobs_line(jobs)
        return "a message waits for an answer" if self.pending.messages else "its turn is paused"

    def _ended(self) -> ThreadStatus:
        reason, message = self._last_reason()
        state = _STATE_OF_REASON.get(reason, "failed")
        showing = "attach --thread ID" if self._has_replay else "chat --thread ID"
        if state == "done":
            return ThreadStatus(state, last_answer(self.thread), [*self._reviewing(), showing])
        if state == "interrupted":
            message = "its run was killed" if reason == endings.UNFINISHED else "its run was stopped"
        commands = ["chat --thread ID", *self._reviewing()[:1], showing]
        has_failed_check = self.ending and self.ending.check and not self.ending.check["passed"]
        if self._has_untaken_work and message == self.landing.failure != "" and not has_failed_check:
            commands.insert(0, "threads land ID")  # something of the user's was in the way
        return ThreadStatus(state, message or "", list(dict.fromkeys(commands)))

    def _reviewing(self) -> list[str]:
        if self._has_untaken_work:
            ways = ["threads land ID", "threads apply ID"]
            return ["threads diff ID", *(ways if self.ending and self.ending.check else reversed(ways))]
        return ["threads diff ID"] if not self.size and Changes(self.thread).may_exist() else []

    def _has_landed_since(self, moment: float) -> bool:
        """Tells whether its work has landed after a moment, with nothing added to the thread since."""
        return self.landing.landed_at > max(moment, self.thread.path.stat().st_mtime)

    def _last_reason(self) -> tuple[str, str | None]:
        """An older agentcli stored no ending, so then the last message must tell."""
        if self.ending:
            if self.ending.reason == endings.UNFINISHED and self._has_landed_since(self.ending.at):
                return "done", None  # its run was killed with nothing left to do
            return self.ending.reason, self.ending.message
        last = next(self.thread.newest_first(), None)
        if last and last.role == "assistant" and not last.calls and last.finish != "aborted":
            reason = {"error": "error", "length": "incomplete", "content-filter": "incomplete"}.get(
                last.finish or "", "done"
            )
            return reason, "its last answer was cut short"
        return "aborted", None


def _unless_damaged(load: Callable[[], _Value | None], report: Report) -> _Value | None:
    """Reads a file that a thread can be listed without."""
    try:
        return load()
    except StorageError as error:
        report(str(error))
        return None


def notable_names(root: Path) -> list[str]:
    """Names the threads that could be listed."""
    return sorted({name.partition(".")[0] for folder in NOTABLE_FOLDERS for name in names_in(root / folder)})


def _thread_names(root: Path) -> list[str]:
    return [name.removesuffix(".jsonl") for name in names_in(root / "threads") if name.endswith(".jsonl")]


async def _mark_lost_jobs(store: JobStore) -> None:
    """Marks the jobs whose supervisor has died. Timers are not fired, and remote runners are not asked."""
    await JobControl(store).current([job for job in store.outstanding() if not (job.runner or job.due_at)])


def _answering(question: Question) -> list[str]:
    """A question that is too long for the listing gets a command that shows it first."""
    if not question.is_short:
        return ["attach --thread ID"]
    if question.wants_message:
        return ["send --thread ID TEXT", "chat --thread ID"]
    return [f"approve {question.question_id}", f"deny {question.question_id}"]


def _activity(last: Message | None) -> str:
    if last and last.calls:
        return _call_line(last.calls[-1].name, last.calls[-1].args)
    return last.text if last and last.role == "assistant" else "waiting for the model"


def _jobs_line(jobs: list[Job]) -> str:
    job, more = jobs[0], f", and {len(jobs) - 1} more" if len(jobs) > 1 else ""
    if job.due_at and job.active:
        return f"timer for {timestamp(job.due_at)[:16].replace('T', ' ')} UTC{more}: {job.args['note']}"
    state = "lost" if job.is_lost else "queued" if job.is_queued else job.status
    return f"job {state}{more}: {_call_line(job.tool_name, job.args)}"


def _call_line(name: str, args: Json) -> str:
    return f"{name} {next((as_text(value) for key, value in args.items() if key != '_background'), '')}"

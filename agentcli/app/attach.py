"""Coming back to a thread: its detached runs are replayed and followed, and then what they left is delivered."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from shlex import quote

from agentcli.app.answers import mark_shown, relay_questions
from agentcli.app.follow import RunFollower
from agentcli.app.old_journals import import_journals, refuse_older_run
from agentcli.app.pending import Pending, pending_threads
from agentcli.app.run_log import Entry
from agentcli.app.run_notes import RunNotes, detached_runs, mark_all_seen, old_nights
from agentcli.app.session import Batches, Session
from agentcli.app.status import notable_threads
from agentcli.app.wake import suspended_holder
from agentcli.config.settings import Settings
from agentcli.core.chunks import Chunk
from agentcli.core.errors import EXIT_CODES, StorageError, explain
from agentcli.core.events import Event, Failed, Notice, RunEnded
from agentcli.core.files import is_locked
from agentcli.core.messages import Usage
from agentcli.core.questions import Ask, Question
from agentcli.jobs.store import JobStore
from agentcli.loop.run import RunProgress
from agentcli.loop.verdict import Ending, verdict_on_jobs, waiting_for_answer
from agentcli.threads import endings
from agentcli.threads.endings import LastEnding
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread

_OWN_SETTINGS = {"thread", "resource", "run_id", "max_idle", "timeout", "fail_on_job_error"}
_KILLED = RunEnded("error", "the detached run was killed")
_QUESTION_DELAY = 0.5  # the run itself answers a sub-agent's question at once if a rule allows the call
_POLL = 0.1
_ON_IDLE_WAIT = 2  # seconds for which a live run's `on_idle` is waited for, in case it fails


def latest_pending(root: Path, resource: str | None, report: Callable[[str], None]) -> Thread | None:
    """Finds the latest thread with anything outstanding. Servers come last, and sub-agents' threads do not count.

    Damaged files are reported. If no other thread is left, they raise `StorageError`.
    """
    store, problems = ThreadStore(root), list[str]()
    pending = pending_threads(root, problems.append)
    ranked = [(each.needs_a_run, each.latest_at, each.thread.id) for each in pending]
    import_journals(root, report)
    for thread in notable_threads(root):
        ranked += [(True, each.started_at, thread.id) for each in _unseen_runs(thread)]
    threads = (store.at(store.path(thread_id)) for *_, thread_id in sorted(ranked, reverse=True))
    latest = next((each for each in threads if each and resource in (None, each.resource)), None)
    if problems and not latest:
        raise StorageError("\n".join(problems))
    for problem in problems:
        report(problem)
    return latest


def has_replay(thread: Thread) -> bool:
    """Tells whether a detached run is live, or has left something that nobody has seen."""
    refuse_older_run(thread)
    import_journals(thread.root)
    return bool(_unseen_runs(thread))


def has_pending(thread: Thread) -> bool:
    return bool(Pending.of(thread))


def nothing_to_attach(root: Path, thread: Thread | None) -> RunEnded:
    """Ends an `attach` that found nothing to do, unless a damaged job may be the reason."""
    JobStore(root).require_readable(thread.id if thread else None)
    if thread:
        mark_all_seen(thread)
    return RunEnded("done", thread_id=thread.id if thread else None)


def _unseen_runs(thread: Thread) -> list[RunNotes]:
    return [each for each in detached_runs(thread) if each.warnings or not each.is_seen]


class AttachedRun:
    """Joins the chunks of a thread's detached runs, and of a run of our own for what they left, into one run."""

    def __init__(
        self, thread: Thread, given: Settings, ask: Ask | None, open_session: Callable[[Settings], Session]
    ) -> None:
        self.session: Session | None = None  # set if a run took place in this process
        self._run: RunProgress | None = None
        self._thread = thread
        self._given = given
        self._ask = ask
        self._asking_since: float | None = None
        self._open_session = open_session
        self._deadline = time.monotonic() + given.timeout
        self._run_id = given.run_id
        self._ignored_settings = given.model_fields_set - _OWN_SETTINGS
        self._seq = 0
        self._has_left = False
        self._last_job_chunk: dict[str, str] = {}
        self._ends: list[RunEnded] = []
        self._shown_warnings: set[str] = set()
        self._abort_code: int | None = None

    def abort(self, exit_code: int) -> None:
        """Stops our own run, or stops following a detached one, which goes on."""
        self._abort_code = self._abort_code or exit_code
        if self.session:
            self.session.abort(exit_code)

    async def batches(self) -> Batches:
        thread, runs = self._thread, detached_runs(self._thread)
        unseen, old = _unseen_runs(thread), {each.path for each in old_nights(runs)}
        shown = [each for each in unseen if each.path in old]
        left_out, waiting = len(shown), [each for each in unseen if each.path not in old]
        # Another viewer may mark a later run as seen before we get to it, so we go by what is new to us.
        known = {each.path for each in runs}
        while waiting := waiting or [each for each in detached_runs(thread) if each.path not in known]:
            known.update(each.path for each in waiting)
            notes = waiting.pop(0)
            if notes.start and (start := self._splice([notes.start])):
                yield start
            if left_out:
                count, left_out = f"{left_out} older detached run{'s' * (left_out > 1)}", 0
                yield self._numbered(Notice("info", f"left out {count}; see: {self._show_command}"))
            async for batch in self._replay(notes):
                yield batch
            if self._has_left or self._abort_code:
                break
            shown.append(notes)
        else:
            endings.mark_seen(thread)
            async for batch in self._own_run():
                yield batch
        end = self._combined_end()
        earlier = [each.message for each in self._ends if each.message not in (None, end.message)]
        yield self._numbered(*(Notice("warning", f"earlier: {message}") for message in earlier), end)
        for notes in shown if not self._abort_code else ():
            # A warning that came meanwhile leaves the run for the next `attach`.
            now = notes.reread()
            if now and (now.path in old or self._shown_warnings.issuperset(now.warnings)):
                now.mark_seen()

    @property
    def _show_command(self) -> str:
        return f"agentcli threads show {quote(self._thread.id)}"

    async def _replay(self, notes: RunNotes) -> Batches:
        """Shows a run that has not been seen, with its questions, and then the warnings that it did not log."""
        if not notes.is_seen:
            relaying = asyncio.create_task(relay_questions(self._thread, self._ask)) if self._ask else None
            try:
                with closing(RunFollower(self._thread, notes.position)) as follower:
                    async for batch in self._follow(notes, follower):
                        yield batch
            finally:
                if relaying:
                    relaying.cancel()
                    await asyncio.wait([relaying])
        deadline = time.monotonic() + _ON_IDLE_WAIT
        while (notes := notes.reread() or notes).is_locked and time.monotonic() < deadline:
            if self._has_left or self._abort_code:
                break
            await asyncio.sleep(_POLL / 10)
        if missed := [each for each in notes.warnings if each not in self._shown_warnings]:
            self._shown_warnings.update(missed)
            yield self._numbered(*(Notice("warning", each) for each in missed))

    async def _follow(self, notes: RunNotes, follower: RunFollower) -> Batches:
        ends, in_turn, heard_at = len(self._ends), False, time.monotonic()
        suspension = None
        while True:
            is_live = is_locked(notes.path)  # asked first, so that its last chunks are not missed
            entries, now = follower.read(), time.monotonic()
            batch = _chunks_of_run(entries, notes.writer)
            for chunk in batch:
                in_turn = chunk.type == "start" or (in_turn and chunk.type not in ("finish", "error"))
                heard_at = heard_at if chunk.type == "background-task-progress" else now
            if batch := self._splice(batch):
                yield batch
            if len(self._ends) > ends:
                if self._ends[-1].reason == "aborted":
                    self._ends[-1] = self._ends[-1]._replace(message="the detached run was stopped")
                return
            if not (entries or is_live):
                break
            if self._ignored_settings and is_live:
                names, self._ignored_settings = ", ".join(sorted(self._ignored_settings)), set()
                yield self._numbered(Notice("warning", f"the detached run keeps its own {names}"))
            if not entries and (question := self._open_question()):
                heard_at = now
                if not self._ask:
                    await mark_shown(self._thread, [question.question_id])
                    self._ends.append(RunEnded("needs-input", waiting_for_answer(self._thread.id, question)))
                    self._has_left = True
                    return
            if not entries and suspension != (suspension := suspended_holder(self._thread)) and suspension:
                yield self._numbered(Notice("warning", suspension))
            if leaving := self._reason_to_leave(0 if in_turn and not suspension else now - heard_at):
                stop = f"agentcli stop --thread {quote(self._thread.id)}"
                message = f"{leaving[1]}. The detached run goes on; end it with: {stop}"
                self._ends.append(RunEnded(leaving[0], message, self._abort_code))
                self._has_left = True
                return
            await (asyncio.sleep(0) if entries else follower.wait(_POLL))
        self._ends.append(end := self._unlogged_end(notes.reread() or notes))
        if end is not _KILLED:
            problem = f"the end of this replay was not saved; see: {self._show_command}"
            yield self._numbered(Notice("warning", problem))

    def _unlogged_end(self, notes: RunNotes) -> RunEnded:
        """Tells how a run ended whose end is not in the log. It was killed, unless that was pruned or had no room."""
        if notes.end:
            return notes.end
        with suppress(StorageError):
            ending = LastEnding.load(self._thread)
            is_its_own = ending and ending.pid == notes.pid and ending.at >= notes.started_at
            if ending and is_its_own and ending.reason in EXIT_CODES:
                return RunEnded(ending.reason, ending.message, check=ending.check)
        return _KILLED

    def _open_question(self) -> Question | None:
        """Returns what the detached run has been waiting to be told, if anything."""
        questions, now = Pending.of(self._thread).questions, time.monotonic()
        self._asking_since = (self._asking_since or now) if questions else None
        if self._asking_since and now - self._asking_since >= _QUESTION_DELAY:
            return questions[0].question
        return None

    def _reason_to_leave(self, silence: float) -> Ending | None:
        if self._abort_code:
            return "aborted", "interrupted"
        if time.monotonic() > self._deadline:
            return "timeout", "attach reached its --timeout"
        if silence > self._given.max_idle:
            return "idle-timeout", f"nothing happened for {self._given.max_idle:g}s (--max-idle)"
        return None

    async def _own_run(self) -> Batches:
        seconds = max(self._deadline - time.monotonic(), 0)
        try:
            if not Pending.of(self._thread):
                return
            session = self._open_session(
                self._given.model_copy(update={"timeout": seconds} if seconds < inf else {})
            )
            self.session, (self._run, batches) = session, session.run_once("attach", [])
        except Exception as error:
            explained = explain(error)
            self._ends.append(RunEnded(explained.reason, str(explained)))
            yield self._numbered(Failed(explained))
            return
        async for batch in batches:
            if batch := self._splice(batch):
                yield batch

    def _splice(self, batch: list[Chunk]) -> list[Chunk]:
        """Keeps the first `run-start`, puts every `run-end` aside, and drops a job's state if it was just shown."""
        kept = []
        for chunk in batch:
            self._run_id = self._run_id or chunk.run_id
            is_repeat = chunk.type == "run-start" and self._seq > 0
            if chunk.type.startswith("background-task-") and (task_id := chunk.payload.get("taskId")):
                is_repeat = (
                    chunk.type != "background-task-output" and self._last_job_chunk.get(task_id) == chunk.type
                )
                self._last_job_chunk[task_id] = chunk.type
            if chunk.type == "notice" and chunk.payload["kind"] == "warning":
                is_repeat = "pruned" in chunk.payload and chunk.payload["message"] in self._shown_warnings
                self._shown_warnings.add(chunk.payload["message"])
            if chunk.type == "run-end":
                self._ends.append(RunEnded.load(chunk.payload))
            elif not is_repeat:
                kept.append(self._number(chunk))
        return kept

    def _number(self, chunk: Chunk) -> Chunk:
        self._seq += 1
        return Chunk(chunk.type, chunk.payload, self._run_id or "", self._seq - 1)

    def _numbered(self, *events: Event) -> list[Chunk]:
        return [self._number(event.chunk()) for event in events]

    def _combined_end(self) -> RunEnded:
        """Adds up what the runs did. The latest bad ending stands, unless it has been overtaken since."""
        ends, store = self._ends, JobStore(self._thread.root)
        jobs = store.outstanding(self._thread.id)
        tasks = {task["id"]: task for end in ends for task in end.tasks}
        tasks |= {job.id: job.as_task() for job in [*store.load_all(tasks), *jobs]}
        pending = sorted(job.id for job in jobs if not job.runs_unawaited)
        candidates = ends[-1:] if self._run and self._run.turns else ends
        bad = [
            end
            for index, end in enumerate(candidates)
            if end.reason != "done"
            and (pending or self._has_left or end.reason != "idle-timeout")
            and not _is_overtaken(end, candidates[index + 1 :])
        ]
        good = RunEnded(*verdict_on_jobs(tasks.values(), fail_on_job_error=self._given.fail_on_job_error))
        ending, objects = bad[-1] if bad else good, [end.object for end in ends if end.object is not None]
        return ending._replace(
            thread_id=self._thread.id,
            turns=sum(end.turns for end in ends),
            text="\n\n".join(filter(None, (end.text for end in ends))),
            usage=sum((end.usage for end in ends), Usage()),
            object=objects[-1] if objects and ending.reason != "invalid-output" else None,
            tasks=list(tasks.values()),
            pending_task_ids=pending,
            check=next((end.check for end in reversed(ends) if end.check), None),
        )


def _chunks_of_run(entries: list[Entry], writer: str) -> list[Chunk]:
    """Picks one writer's chunks up to its `run-end`, and the notice of a gap. The user knows their own prompt."""
    chunks = []
    for chunk, its_writer, _ in entries:
        if its_writer in (writer, "") and "isPrompt" not in chunk.payload:
            chunks.append(chunk)
            if chunk.type == "run-end":
                break
    return chunks


def _is_overtaken(end: RunEnded, later: list[RunEnded]) -> bool:
    """Tells whether a later run went on with one that was cut off or asked, or passed the check that it failed."""
    if end is _KILLED or end.reason == "aborted" or end.question:
        return any(each.turns or each.check for each in later)
    has_failed_check = end.reason == "incomplete" and end.check and not end.check["passed"]
    return bool(has_failed_check) and any(each.check and each.check["passed"] for each in later)

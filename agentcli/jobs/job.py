"""A job: what to run, for whom, and its current state."""

import time
from dataclasses import dataclass, field, fields, replace
from types import NoneType
from typing import Any, Literal, Self, cast, get_args

from agentcli.core.launch import CallContext, Delegation, Launch, Outcome, field_values
from agentcli.core.messages import Json, check_fields, check_times, new_id, timestamp
from agentcli.core.questions import ID_PREFIX, Question

Status = Literal["pending", "running", "suspended", "completed", "failed", "cancelled"]

# Format 2 added the stored keys from `due_at` on, and format 3 added `variables` and `view` to `launch`.
FORMAT = 3

_MAX_BACKOFF = 30
# The keys of job.json. Each is the field of the same name, except for `context` and those in `_STORED_AS`.
_STORED_KEYS = """id thread_id agent_id run_id call_id tool_name args launch cwd has_events timeout max_retries pools
    later_pools queues wake_on waited_for depth parent_id runner origin created_at status admitted rejected note
    supervisor supervisor_pid pid worker attempt resumes started_at completed_at result error question answer usage
    due_at files details is_check leader left_by is_lost"""
_STORED_AS = {"later_pools": "promotion_pools", "queues": "may_queue"}
_FIELDS = {key: _STORED_AS.get(key, key) for key in ["format", *_STORED_KEYS.split()]}
# What listings and delivery rely on, and so what is checked when a job is read.
_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(["id", "thread_id", "agent_id", "call_id", "tool_name", "cwd", "supervisor"], str),
    **dict.fromkeys(["args", "pools", "promotion_pools", "origin"], dict),
    **dict.fromkeys(["created_at", "attempt", "resumes", "max_retries", "depth"], (int, float)),
    **dict.fromkeys(["started_at", "completed_at", "due_at", "timeout"], (int, float, NoneType)),
    **dict.fromkeys(["question", "answer", "usage", "runner", "details"], (dict, NoneType)),
    **dict.fromkeys(["error", "note", "wake_on", "parent_id", "left_by"], (str, NoneType)),
    **dict.fromkeys(["pid", "supervisor_pid"], (int, NoneType)),
    **dict.fromkeys(["leader", "files"], list),
    **dict.fromkeys(["is_check", "is_lost"], bool),
}
_LEADER = {"pid": int, "started": (int, float), "boot": str}


@dataclass(kw_only=True, eq=False)
class JobSpec:
    """What to run, and for whom."""

    thread_id: str
    agent_id: str
    run_id: str
    call_id: str
    tool_name: str
    args: Json
    launch: Launch | None  # None when it runs inside the process that started it, or on another machine
    cwd: str
    has_events: bool = False  # it writes structured output, apart from its log
    request_context: Json = field(default_factory=dict)
    delegation: Delegation | None = None  # set if it is a sub-agent
    timeout: float | None = None  # of each attempt
    max_retries: int = 0
    pools: dict[str, int] = field(default_factory=dict)  # it needs one slot of each; values are their sizes
    promotion_pools: dict[str, int] = field(default_factory=dict)  # what a foreground call needs as a job
    may_queue: bool = True  # otherwise it is rejected when no slot is free
    wake_on: str | None = None
    waited_for: bool = True
    due_at: float | None = None  # set if it is a timer
    is_check: bool = False  # it is the run's check, and no call of the model's
    depth: int = 0  # 0 unless a sub-agent started it
    parent_id: str | None = None  # that sub-agent's job
    runner: Json | None = None  # the name and table of a remote runner
    origin: Json = field(default_factory=dict)  # the run's config and flags, for a later `attach`


@dataclass(kw_only=True)
class Job(JobSpec):
    """A `JobSpec` with its current state."""

    format: int = FORMAT  # in which it was read; it is always written in the present one
    id: str = field(default_factory=new_id)
    created_at: float = field(default_factory=time.time)
    status: Status = "pending"
    admitted: bool = False  # its runner has started, queued or rejected it
    rejected: bool = False
    note: str | None = None  # tells the user why it is not making progress
    supervisor: str = ""
    supervisor_pid: int | None = None
    pid: int | None = None
    leader: list[Any] = field(default_factory=list)  # the fields of a `Leader`, which say whose pid that is
    left_by: str | None = None  # set if it stands for the processes that this other job left running
    is_lost: bool = False  # its supervisor died, and it is pending until a run retries it
    worker: str | None = None  # pid@host of the remote worker
    attempt: int = 0
    resumes: int = 0
    started_at: float | None = None
    completed_at: float | None = None
    result: Any = None
    error: str | None = None
    question: Json | None = None
    answer: Json | None = None
    usage: Json | None = None
    files: list[Json] = field(default_factory=list)
    details: Json | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed", "cancelled")

    @property
    def active(self) -> bool:
        """Whether it will make progress without anyone's help."""
        return self.status in ("pending", "running")

    @property
    def runs_unawaited(self) -> bool:
        """Whether it is active and nobody waits for its end, as with a server."""
        return self.active and not self.waited_for

    @property
    def is_queued(self) -> bool:
        """Whether it waits for a slot on this machine, and has yet to run."""
        return (
            self.status == "pending" and self.admitted and not (self.attempt or self.runner or self.is_lost)
        )

    @property
    def is_agent(self) -> bool:
        return self.delegation is not None

    @property
    def may_retry(self) -> bool:
        return self.attempt <= self.max_retries and not self.rejected

    def dump(self) -> Json:
        data = {key: getattr(self, name) for key, name in _FIELDS.items()} | {"format": FORMAT}
        context = {"requestContext": self.request_context, **(self.delegation or {})}
        return data | {"launch": self.launch and field_values(self.launch), "context": context}

    @classmethod
    def load(cls, data: Json) -> Self:
        job = cls(**{name: data[key] for key, name in _FIELDS.items() if key in data})
        job.launch, context = data["launch"] and Launch(**data["launch"]), dict(data.get("context", {}))
        job.request_context = context.pop("requestContext", {})
        job.delegation = cast(Delegation, context) if "depth" in context else None
        job._check()
        return job

    def _check(self) -> None:
        """Raises `TypeError` or `ValueError` for a value that a listing, a delivery or a stop could not use."""
        values = field_values(self)
        check_fields(values, _TYPES)
        check_times(values, "created_at", "started_at", "completed_at", "due_at")
        if self.status not in get_args(Status):
            raise ValueError(f"unknown status {self.status!r}")
        if self.status == "suspended":
            Question.load(self.question or {})
        if self.leader:
            check_fields(dict(zip(_LEADER, self.leader, strict=True)), _LEADER)
        for file in self.files:
            check_fields(file, {"name": str, "media_type": str, "data": str})
        if self.due_at:
            check_fields(self.args, {"note": str})
        if self.is_check:
            check_fields(self.args, {"command": str, "attempt": int, "after": str})

    def again(self) -> "Job":
        """Makes a new job for the same call."""
        job = Job(**{spec.name: getattr(self, spec.name) for spec in fields(JobSpec)})
        job.delegation = self.delegation and {**self.delegation, "budget": {}}
        job.pools, job.promotion_pools, job.may_queue = self.pools or self.promotion_pools, {}, True
        return job

    def for_leftovers(self) -> "Job":
        """Makes the job of the processes that this one left running. Like a server, it has no slot or timeout."""
        job = self.again()
        job.pools, job.timeout, job.max_retries, job.waited_for, job.is_check = {}, None, 0, False, False
        job.left_by, job.leader, job.has_events = self.id, self.leader, False
        job.supervisor, job.supervisor_pid = self.supervisor, self.supervisor_pid
        job.status, job.admitted, job.attempt, job.started_at = "running", True, 1, time.time()
        return job

    def open_question(self) -> Question:
        assert self.question
        question_id = f"{ID_PREFIX}{self.id}-{self.resumes}"
        return replace(Question(**self.question), task_id=self.id, question_id=question_id)

    def conclude(self, outcome: Outcome) -> None:
        self.status, self.result, self.error = outcome.status, outcome.result, outcome.error
        self.question, self.usage = outcome.question or self.question, outcome.usage or self.usage
        self.files, self.details = outcome.files, outcome.details
        self.admitted, self.note, self.is_lost = True, None, False
        self.leader = []  # its pid may now be reused
        self.completed_at = time.time() if self.ended else None

    def fail(self, error: str) -> None:
        self.conclude(Outcome("failed", error=error))

    def reject(self) -> None:
        self.rejected = True
        self.fail("too many jobs are running; try again when one has ended")

    def back_off(self) -> float:
        """Makes a failed job pending again, and returns the seconds until its next attempt."""
        self.status, self.pid, self.completed_at = "pending", None, None
        self.note = f"attempt {self.attempt} failed, and another follows"
        return float(min(0.5 * 2 ** min(self.attempt - 1, 10), _MAX_BACKOFF))

    def call_context(self) -> CallContext:
        context = CallContext(
            taskId=self.id,
            toolCallId=self.call_id,
            toolName=self.tool_name,
            runId=self.run_id,
            threadId=self.thread_id,
            requestContext=self.request_context,
            directory=self.cwd,
        )
        if self.resumes:
            context.update({"question": self.question, "answer": self.answer, "usage": self.usage})
        return context

    def identity(self) -> Json:
        """Returns the keys that every chunk about this job carries."""
        return {
            "taskId": self.id,
            "toolCallId": self.call_id,
            "toolName": self.tool_name,
            "agentId": self.agent_id,
            "runId": self.run_id,
        }

    def waiting(self) -> Json:
        """Returns what it waits for, if that is a slot or a time."""
        return ({"queued": True} if self.is_queued else {}) | (
            {"dueAt": timestamp(self.due_at)} if self.due_at else {}
        )

    def outcome(self) -> Json:
        """Returns its times and its result, error or question, as far as they are known."""
        times = {"startedAt": self.started_at, "completedAt": self.completed_at}
        known: Json = {key: timestamp(moment) for key, moment in times.items() if moment}
        if self.status == "completed":
            known["result"] = self.result
        elif self.status == "failed":
            known["error"] = {"message": self.error}
        elif self.status == "suspended" and self.question:
            asked = self.open_question()
            approval = {"toolName": asked.tool_name, "args": asked.args, "preview": asked.preview}
            known["suspendData"] = asked.data if asked.kind == "input" else {"approval": approval}
        return known

    def as_task(self) -> Json:
        """Returns its entry in `run-end`."""
        return {"id": self.id, "taskId": self.id, "toolName": self.tool_name, "status": self.status}

    def describe(self) -> Json:
        """Returns its line in a listing."""
        facts = {
            "threadId": self.thread_id,
            "status": self.status,
            "pid": self.pid,
            "supervisorPid": self.supervisor_pid,
            "args": self.args,
            "attempt": self.attempt,
            "createdAt": timestamp(self.created_at),
        }
        runner = self.runner and self.runner["name"]
        optional = {"note": self.note, "usage": self.usage, "runner": runner, "worker": self.worker}
        optional["leftBy"] = self.left_by
        known = {key: value for key, value in optional.items() if value}
        return self.identity() | facts | self.outcome() | self.waiting() | known

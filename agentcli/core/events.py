"""What happens in a run, as typed events. Each knows its chunk: the Mastra form in which callers see it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, cast

from agentcli.core.chunks import Chunk, ChunkType, NoticeKind
from agentcli.core.errors import EXIT_CODES, AgentError, Reason
from agentcli.core.messages import EVENT, Json, Message, ToolCall, ToolResult, Usage
from agentcli.core.questions import Question

PartKind = Literal["text", "reasoning"]


class Event(Protocol):
    def chunk(self) -> Chunk: ...


Emit = Callable[[Event], None]


class RunStarted(NamedTuple):
    thread_id: str | None
    resource_id: str | None = None
    agent_id: str | None = None
    model: str | None = None
    structured: bool = False

    def chunk(self) -> Chunk:
        who = {"threadId": self.thread_id, "resourceId": self.resource_id, "agentId": self.agent_id}
        structured = {"structured": True} if self.structured else {}
        return Chunk("run-start", {"version": 1, **who, "model": self.model, **structured})


class TurnStarted(NamedTuple):
    agent_id: str
    message_id: str

    def chunk(self) -> Chunk:
        return Chunk("start", {"id": self.agent_id, "messageId": self.message_id})


class StepStarted(NamedTuple):
    answer: Message

    def chunk(self) -> Chunk:
        return Chunk("step-start", {"messageId": self.answer.id, "model": self.answer.model, "warnings": []})


class Finished(NamedTuple):
    """The end of a step or of a turn."""

    type: Literal["step-finish", "finish"]
    answer: Message
    text: str
    usage: Usage

    def chunk(self) -> Chunk:
        step = {"messageId": self.answer.id, "stepResult": {"reason": self.answer.finish}}
        return Chunk(self.type, step | {"output": {"text": self.text, "usage": self.usage.dump()}})


class PartProgress(NamedTuple):
    """Text or reasoning starts, grows or ends."""

    kind: PartKind
    phase: Literal["start", "delta", "end"]
    id: str
    text: str = ""

    def chunk(self) -> Chunk:
        payload = {"id": self.id, "text": self.text} if self.text else {"id": self.id}
        return Chunk(cast(ChunkType, f"{self.kind}-{self.phase}"), payload)


class CallProgress(NamedTuple):
    """The model starts, continues or completes a tool call."""

    type: Literal[
        "tool-call-input-streaming-start", "tool-call-delta", "tool-call-input-streaming-end", "tool-call"
    ]
    call: ToolCall
    delta: str = ""

    def chunk(self) -> Chunk:
        if self.type == "tool-call":
            return Chunk(self.type, self.call.describe())
        delta = {"argsTextDelta": self.delta} if self.delta else {}
        return Chunk(self.type, {"toolCallId": self.call.id, "toolName": self.call.name} | delta)


class CallAnswered(NamedTuple):
    call: ToolCall
    result: ToolResult
    details: Json | None = None  # for the user's eyes only

    def chunk(self) -> Chunk:
        if self.result.failed:
            return Chunk("tool-error", self.call.describe() | {"error": {"message": self.result.result}})
        details = {"details": self.details} if self.details else {}
        return Chunk("tool-result", self.call.describe() | {"result": self.result.result} | details)


class SourceFound(NamedTuple):
    """A page that the provider's own search used."""

    url: str
    title: str

    def chunk(self) -> Chunk:
        return Chunk("source", {"sourceType": "url", "url": self.url, "title": self.title})


class MessageReceived(NamedTuple):
    """A message that was sent to the thread enters the conversation."""

    message: Message
    is_prompt: bool = False  # the run's own prompt, which only the run log gets

    def chunk(self) -> Chunk:
        message = self.message
        event = message.metadata if message.kind == EVENT else {}  # its own text is fenced for the model
        payload = {
            "messageId": message.id,
            "text": event.get("text", message.text),
            "from": event.get("from"),
        }
        return Chunk("message-received", payload | ({"isPrompt": True} if self.is_prompt else {}))


class QuestionAsked(NamedTuple):
    question: Question

    def chunk(self) -> Chunk:
        return Chunk("question", self.question.describe())


class QuestionAnswered(NamedTuple):
    question: Question
    approved: bool

    def chunk(self) -> Chunk:
        return Chunk(
            "question-answered", {"questionId": self.question.question_id, "approved": self.approved}
        )


class Checked(NamedTuple):
    """The run's check has ended."""

    command: str
    passed: bool
    exit_code: int | None  # None if it did not exit by itself
    attempt: int
    edited_tests: int = 0  # test files that the thread has changed

    def chunk(self) -> Chunk:
        outcome = {"passed": self.passed, "exitCode": self.exit_code, "attempt": self.attempt}
        return Chunk("check", {"command": self.command} | outcome | {"editedTests": self.edited_tests})


class Landed(NamedTuple):
    """The user's branch has been moved to the thread's work."""

    branch: str
    commit: str

    def chunk(self) -> Chunk:
        return Chunk("landed", {"branch": self.branch, "commit": self.commit})


class ObjectParsed(NamedTuple):
    """A structured answer: partial while it streams, then validated."""

    type: Literal["object", "object-result"]
    value: Any

    def chunk(self) -> Chunk:
        return Chunk(self.type, {"object": self.value})


class Notice(NamedTuple):
    """A line for the user, such as the wait before a retry or a download's progress."""

    kind: NoticeKind
    message: str
    fraction: float | None = None

    def chunk(self) -> Chunk:
        return Chunk("notice", {"kind": self.kind, "message": self.message, "fraction": self.fraction})


class Failed(NamedTuple):
    error: AgentError

    def chunk(self) -> Chunk:
        error = {"name": type(self.error).__name__, "message": str(self.error)}
        withdrawn = {"promptWithdrawn": True} if self.error.withdrew_prompt else {}
        return Chunk("error", {"error": error} | withdrawn)


class Aborted:
    def chunk(self) -> Chunk:
        return Chunk("abort", {"error": {"message": "interrupted"}})


class RunEnded(NamedTuple):
    reason: Reason
    message: str | None = None
    exit_code: int | None = None  # only where it differs from the reason's, as after a signal
    thread_id: str | None = None
    turns: int = 0
    text: str = ""
    usage: Usage = Usage()
    object: Any = None
    tasks: Sequence[Json] = ()
    pending_task_ids: Sequence[str] = ()
    pending_calls: Sequence[Json] = ()
    check: Json | None = None  # the payload of the last `check` chunk
    question: Json | None = None  # the one that the thread waits on

    def chunk(self) -> Chunk:
        payload = {
            "reason": self.reason,
            "exitCode": self.exit_code or EXIT_CODES[self.reason],
            "message": self.message,
            "threadId": self.thread_id,
            "turns": self.turns,
            "text": self.text,
            "usage": self.usage.dump(),
            "object": self.object,
            "tasks": list(self.tasks),
            "pendingTaskIds": list(self.pending_task_ids),
            "pendingToolCalls": list(self.pending_calls),
        }
        optional = {"check": self.check, "question": self.question}
        return Chunk("run-end", payload | {key: value for key, value in optional.items() if value})

    @classmethod
    def load(cls, end: Json) -> Self:
        return cls(
            reason=end["reason"],
            message=end["message"],
            exit_code=end["exitCode"],
            thread_id=end["threadId"],
            turns=end["turns"],
            text=end["text"],
            usage=Usage.load(end["usage"]),
            object=end["object"],
            tasks=end["tasks"],
            pending_task_ids=end["pendingTaskIds"],
            pending_calls=end["pendingToolCalls"],
            check=end.get("check"),
            question=end.get("question"),
        )


def empty_run(end: RunEnded, run_id: str, *between: Event) -> list[Chunk]:
    """Makes the chunks of a run that never got as far as having an agent."""
    chunks = (event.chunk() for event in (RunStarted(end.thread_id), *between, end))
    return [Chunk(chunk.type, chunk.payload, run_id, seq) for seq, chunk in enumerate(chunks)]

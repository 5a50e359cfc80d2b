"""Chunks: a run's events in Mastra's form. Every view, the JSONL and the Python API read these."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from agentcli.core.messages import Json

ChunkType = Literal[
    "run-start",
    "start",
    "step-start",
    "text-start",
    "text-delta",
    "text-end",
    "reasoning-start",
    "reasoning-delta",
    "reasoning-end",
    "object",
    "object-result",
    "tool-call-input-streaming-start",
    "tool-call-delta",
    "tool-call-input-streaming-end",
    "tool-call",
    "tool-output",
    "tool-result",
    "tool-error",
    "step-finish",
    "finish",
    "background-task-started",
    "background-task-running",
    "background-task-progress",
    "background-task-output",
    "background-task-suspended",
    "background-task-resumed",
    "background-task-completed",
    "background-task-failed",
    "background-task-cancelled",
    "source",
    "message-received",
    "question",
    "question-answered",
    "check",
    "landed",
    "notice",
    "error",
    "abort",
    "run-end",
    "tool-call-approval",  # this and the next are only for Mastra's client
    "tool-call-suspended",
]

_OBJECTS = ("object", "object-result")  # their value stands beside `type`, as in Mastra

NoticeKind = Literal["info", "warning", "progress"]


@dataclass
class Chunk:
    """One event, as docs/scripting.md lists them."""

    type: ChunkType
    payload: Json
    run_id: str = ""
    seq: int = 0
    position: int | None = field(
        default=None, compare=False
    )  # in the thread's log, if it was read from there

    @property
    def object(self) -> Any:
        """The value of an `object` or `object-result` chunk."""
        return self.payload.get("object")

    def dump(self) -> Json:
        data = {
            "type": self.type,
            "runId": self.run_id,
            "from": "AGENT",
            "seq": self.seq,
            "payload": self.payload,
        }
        return data | self.payload | {"payload": {}} if self.type in _OBJECTS else data

    @classmethod
    def load(cls, data: Json) -> Self:
        payload = {"object": data["object"]} if data["type"] in _OBJECTS else data["payload"]
        return cls(data["type"], payload, data["runId"], data["seq"])

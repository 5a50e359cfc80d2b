"""One model request: its stream is passed on as events, and stored as a message."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Protocol

from agentcli.core.errors import StorageError
from agentcli.core.events import CallProgress, Emit, Notice, PartKind, PartProgress, SourceFound, StepStarted
from agentcli.core.messages import Json, Message, Reasoning, Text, ToolCall, new_id
from agentcli.core.text import load_json
from agentcli.providers.model import (
    MAX_ARGUMENTS,
    CallDelta,
    CallStart,
    Delta,
    Event,
    Fallback,
    Finish,
    Model,
    PartEnd,
    Restart,
    SearchPart,
)

_DRAFT_INTERVAL = 0.5


class AnswerStore(Protocol):
    """Where an answer is stored, such as a `Conversation`."""

    def add(self, *messages: Message) -> None: ...

    def add_draft(self, message: Message, text: str) -> None: ...


class Step:
    def __init__(self, model: Model, conversation: AnswerStore, emit: Emit) -> None:
        self.message = Message("assistant", [], model=model.name)
        self._conversation = conversation
        self._emit = emit
        self._open: PartKind | None = None
        self._part_id = ""
        self._pieces: list[str] = []
        self._calls: dict[str, tuple[ToolCall, list[str]]] = {}
        self._undrafted: list[str] = []
        self._draft_timer: asyncio.TimerHandle | None = None

    async def run(self, events: AsyncGenerator[Event, None]) -> Message:
        """Streams the answer and stores it, or as much of it as came."""
        message = self.message
        self._emit(StepStarted(message))
        try:
            async with aclosing(events):
                async for event in events:
                    self._take(event)
        except BaseException as error:
            message.finish = "error" if isinstance(error, Exception) else "aborted"
            raise
        finally:
            if self._draft_timer:
                self._draft_timer.cancel()
            self._close_part()
            self._close_calls()
            if message.parts:
                self._conversation.add(message)
        return message

    def _take(self, event: Event) -> None:
        match event:
            case Delta():
                if event.text:
                    self._extend(event.kind, event.text)
            case PartEnd():
                if self._open == event.kind:
                    self._close_part(event.native)
                elif event.native:
                    self._close_part()
                    self._add_part(event.kind, "", event.native)
            case CallStart():
                self._close_part()
                call = ToolCall(event.id, event.name, {})
                self._calls[call.id] = (call, [])
                self.message.parts.append(call)
                self._emit(CallProgress("tool-call-input-streaming-start", call))
            case CallDelta():
                call, pieces = self._calls[event.id]
                call.native = event.native or call.native
                if event.arguments:
                    pieces.append(event.arguments)
                    self._emit(CallProgress("tool-call-delta", call, event.arguments))
            case SearchPart():
                self._close_part()
                self._add_part("reasoning", "", event.native)
            case SourceFound():
                sources = self.message.metadata.setdefault("sources", [])
                if all(source["url"] != event.url for source in sources):
                    sources.append({"url": event.url, "title": event.title})
                    self._emit(event)
            case Restart():
                self._close_part()
                self.message.parts, self._calls, self._undrafted = [], {}, []
                self.message.metadata.pop("sources", None)
            case Notice():
                self._emit(event)
            case Fallback():
                self.message.model = event.model
            case Finish():
                self.message.finish, self.message.usage = event.reason, event.usage

    def _extend(self, kind: PartKind, text: str) -> None:
        if self._open != kind:
            self._close_part()
            self._open, self._part_id = kind, new_id()
            self._emit(PartProgress(kind, "start", self._part_id))
        self._pieces.append(text)
        self._emit(PartProgress(kind, "delta", self._part_id, text))
        if kind == "text":
            self._undrafted.append(text)
            if self._draft_timer is None:
                self._draft_timer = asyncio.get_running_loop().call_later(_DRAFT_INTERVAL, self._save_draft)

    def _save_draft(self) -> None:
        self._draft_timer = None
        with suppress(StorageError):  # storing the whole answer will report it
            self._conversation.add_draft(self.message, "".join(self._undrafted))
            self._undrafted.clear()

    def _close_part(self, native: Json | None = None) -> None:
        if self._open:
            self._add_part(self._open, "".join(self._pieces), native)
            self._emit(PartProgress(self._open, "end", self._part_id))
            self._open, self._pieces = None, []

    def _add_part(self, kind: PartKind, text: str, native: Json | None) -> None:
        self.message.parts.append(Text(text, native) if kind == "text" else Reasoning(text, native))

    def _close_calls(self) -> None:
        if self.message.finish not in ("stop", "tool-calls"):
            # Their arguments may be cut short, so they are neither run nor kept.
            self.message.parts = [part for part in self.message.parts if not isinstance(part, ToolCall)]
            return
        for call, pieces in self._calls.values():
            parse_arguments(call, "".join(pieces))
            self.message.finish = "tool-calls"
            self._emit(CallProgress("tool-call-input-streaming-end", call))
            self._emit(CallProgress("tool-call", call))


def parse_arguments(call: ToolCall, text: str) -> None:
    if len(text) > MAX_ARGUMENTS:
        call.malformed = f"they are larger than {MAX_ARGUMENTS >> 20} MiB"
        return
    try:
        args = load_json(text.strip() or "{}", strict=False)  # models put raw newlines in strings
    except ValueError as error:
        call.malformed = f"{text[:300]} ({error})"
        return
    if isinstance(args, dict | None):
        call.args = args or {}
    else:
        call.malformed = text[:300]

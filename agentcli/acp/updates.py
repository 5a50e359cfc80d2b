"""From chunks and stored messages to the updates that an editor shows."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from acp import schema

from agentcli.acp.content import Content, finished_edit, heading, plain, text_block, verbatim
from agentcli.core.chunks import Chunk
from agentcli.core.events import MessageReceived
from agentcli.core.messages import EVENT, JOB_RESULTS, Json, Message, as_text, encode, new_id, to_json
from agentcli.threads.replay import is_prompt
from agentcli.ui.history import job_result_chunks, part_chunks
from agentcli.ui.sanitize import strip_controls

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AvailableCommandsUpdate
)

_LIVE_OUTPUT = (
    4000  # characters. Each update replaces the one before, so it carries only the end of the output.
)


class Updates:
    """A job is one tool call, which stays in progress until the job ends."""

    def __init__(self, send: Callable[[Update], None], directory: Path) -> None:
        self._send = send
        self._directory = directory
        self._open: dict[str, str] = {}  # calls that have not ended, with their latest output
        self._ended: set[str] = set()
        self._jobs: set[str] = set()  # the calls that are jobs
        self._previewed: set[str] = set()  # the calls whose whole diff a question has shown
        self._message_id = new_id()
        self._is_in_text = False  # the last update was a piece of the agent's message
        self._needs_break = False

    def show(self, chunk: Chunk) -> None:
        payload = chunk.payload
        match chunk.type:
            case "step-start":
                self._fail_open_calls("Not run.")  # a new prompt closes them without a chunk
                self._begin_message(payload["messageId"])
            case "text-delta":
                self._say(payload["text"])
            case "reasoning-delta":
                content = text_block(payload["text"])
                self._emit(
                    schema.AgentThoughtChunk(
                        session_update="agent_thought_chunk", content=content, message_id=self._message_id
                    )
                )
            case "tool-call":
                self._start_call(payload)
            case "tool-result" if str(payload["toolCallId"]) not in self._jobs:
                self._end_call(payload, "completed", self._result(payload))
            case "tool-error" | "background-task-failed":
                self._end_call(payload, "failed", _output(payload["error"]["message"]))
            case "background-task-started" | "background-task-running":
                self._update_call(payload, status="in_progress")
                self._jobs.add(str(payload["toolCallId"]))
            case "tool-output" | "background-task-output":
                self._add_output(payload, payload.get("output") or payload.get("payload"))
            case "background-task-completed":
                self._end_call(payload, "completed", _output(payload["result"]))
            case "background-task-cancelled":
                self._end_call(payload, "failed", verbatim("The job was cancelled."))
            case "message-received":
                sender = f"From {payload['from']}: " if payload["from"] else ""
                self._show_user(payload["messageId"], text_block(sender + payload["text"]))
            case "source":
                self.note(f"Source: {payload['url']}")
            case "check":
                self.note(f"The check {'passed' if payload['passed'] else 'failed'}: {payload['command']}")
            case "landed":
                self.note(f"Landed on {payload['branch']} as {payload['commit'][:12]}.")
            case "notice" if payload["kind"] != "progress":
                self.note(payload["message"])
            case "abort" | "error":
                self._fail_open_calls("Interrupted.")

    def replay(self, messages: Sequence[Message]) -> None:
        arguments = {call.id: call.args for message in messages for call in message.calls}
        for message in messages:
            chunks: list[Chunk] = []
            if is_prompt(message):
                self._show_prompt(message)
            elif message.kind == EVENT:
                chunks = [MessageReceived(message).chunk()]
            elif message.kind == JOB_RESULTS:
                chunks = list(job_result_chunks(message, arguments))
            elif message.role in ("assistant", "tool"):
                self._begin_message(message.id)
                details = message.metadata.get("details")
                chunks = [each for part in message.parts for each in part_chunks(part, arguments, details)]
            for chunk in chunks:
                self.show(chunk)

    def note(self, text: str) -> None:
        """Shows a notice as a quote, since the protocol can carry it only as a message of the agent's."""
        self.say("\n".join(f"> {line}" for line in strip_controls(text).splitlines()))

    def say(self, text: str) -> None:
        """Shows a message of its own."""
        interrupted = self._message_id
        self._begin_message(new_id())
        self._say(text)
        self._begin_message(interrupted)

    def end_message(self) -> None:
        """Notes that the editor has shown a prompt after the agent's last words."""
        self._is_in_text = False

    def is_open(self, call_id: str) -> bool:
        return str(call_id) in self._open

    def keep_preview(self, call_id: str) -> None:
        """Leaves the diff that a question showed in place when its call completes."""
        self._previewed.add(call_id)

    def _emit(self, update: Update) -> None:
        self._is_in_text = isinstance(update, schema.AgentMessageChunk)
        self._send(update)

    def _begin_message(self, message_id: str) -> None:
        self._message_id, self._needs_break = message_id, True

    def _say(self, text: str) -> None:
        # Some editors join messages that follow one another, whatever their ids.
        content = text_block("\n\n" * (self._needs_break and self._is_in_text) + text)
        self._needs_break = False
        self._emit(
            schema.AgentMessageChunk(
                session_update="agent_message_chunk", content=content, message_id=self._message_id
            )
        )

    def _show_prompt(self, message: Message) -> None:
        for file in message.files:
            image = schema.ImageContentBlock(type="image", data=file.data, mime_type=file.media_type)
            self._show_user(message.id, image if file.is_image else text_block(f"[{file.name}]\n"))
        if message.text:
            self._show_user(message.id, text_block(message.text))

    def _show_user(
        self, message_id: str, content: schema.TextContentBlock | schema.ImageContentBlock
    ) -> None:
        self._emit(
            schema.UserMessageChunk(
                session_update="user_message_chunk", content=content, message_id=message_id
            )
        )

    def _start_call(self, call: Json) -> None:
        call_id, name, args = str(call["toolCallId"]), call["toolName"], call.get("args") or {}
        title, kind = heading(name, args)
        path = self._directory / args["path"] if kind in ("read", "edit") else None
        self._open[call_id] = ""
        self._ended.discard(call_id)
        self._jobs.discard(call_id)
        self._emit(
            schema.ToolCallStart(
                session_update="tool_call",
                tool_call_id=call_id,
                title=title,
                kind=kind,
                status="pending",
                raw_input=json.loads(encode(to_json(args))),
                locations=[schema.ToolCallLocation(path=plain(str(path)))] if path else None,
            )
        )

    def _update_call(self, call: Json, **changes: Any) -> None:
        """Also announces a call that the editor has not seen, such as the check."""
        if (call_id := str(call["toolCallId"])) in self._ended:
            return
        if call_id not in self._open:
            self._start_call(call)
        # It goes to a card further up, and so does not end the message in progress.
        self._send(
            schema.ToolCallProgress(session_update="tool_call_update", tool_call_id=call_id, **changes)
        )

    def _add_output(self, call: Json, output: object) -> None:
        match output:
            case {"type": "output", "text": str(text)} | {
                "type": "text-delta",
                "payload": {"text": str(text)},
            }:
                if (call_id := str(call["toolCallId"])) in self._open:
                    self._open[call_id] = (self._open[call_id] + text)[-_LIVE_OUTPUT:]
                    self._update_call(call, status="in_progress", content=_output(self._open[call_id]))

    def _end_call(self, call: Json, status: schema.ToolCallStatus, content: list[Content]) -> None:
        call_id = str(call["toolCallId"])
        keeps_content = status == "completed" and call_id in self._previewed
        self._update_call(call, status=status, content=None if keeps_content else content)
        self._open.pop(call_id, None)
        self._previewed.discard(call_id)
        self._ended.add(call_id)

    def _fail_open_calls(self, why: str) -> None:
        for call_id in [each for each in self._open if each not in self._jobs]:
            self._end_call({"toolCallId": call_id}, "failed", verbatim(why))

    def _result(self, call: Json) -> list[Content]:
        match call:
            case {
                "toolName": "write_file" | "edit_file",
                "args": dict(args),
                "details": {"path": str(path), "added": int(), "removed": int()},
            }:
                return finished_edit(self._directory / path, args, as_text(call["result"]), call["details"])
        return _output(call["result"])


def _output(result: object) -> list[Content]:
    return verbatim(strip_controls(as_text(result)))

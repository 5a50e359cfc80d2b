"""Renders stored messages the way they looked live."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from rich.text import Text

from agentcli.core.chunks import Chunk
from agentcli.core.messages import JOB_RESULTS, Json, Message, Part, Reasoning, ToolCall, ToolResult, as_text
from agentcli.core.messages import Text as TextPart
from agentcli.core.questions import Answer, Question
from agentcli.ui import blocks
from agentcli.ui.blocks import dim_block
from agentcli.ui.excerpts import Excerpts
from agentcli.ui.inline import dim
from agentcli.ui.question import answered
from agentcli.ui.sanitize import one_line
from agentcli.ui.transcript import Transcript

# These patterns parse the text that `loop.wording` writes for the model.
_ACKNOWLEDGEMENT = re.compile(
    r"\S+ (has started in the background as job|is queued as job|has set the timer) (\w+)\."
)
_JOB_OUTPUT = re.compile(r"^<(tool-output-\w+)>\n(.*?)\n</\1>$", re.S | re.M)


def render(
    messages: Sequence[Message],
    width: int,
    *,
    prompt_lines: int | None = None,
    excerpts: Excerpts | None = None,
) -> list[Text]:
    """Renders messages as lines, showing at most `prompt_lines` lines of each user message."""
    transcript = Transcript(excerpts=excerpts)
    arguments = {call.id: call.args for message in messages for call in message.calls}
    for message in messages:
        if message.kind == JOB_RESULTS:
            for chunk in job_result_chunks(message, arguments):
                transcript.show(chunk)
        elif message.role == "user" and not message.kind:
            transcript.end_turn()
            transcript.add(partial(render_user_message, message, max_lines=prompt_lines))
        elif message.kind == "event" and {"from", "text"} <= message.metadata.keys():
            transcript.add(
                blocks.outside_event(message.metadata["from"], message.metadata["text"], prompt_lines)
            )
        elif message.role in ("user", "system"):
            transcript.add(dim_block(message.text))
        else:
            if (approval := message.metadata.get("approval")) and message.results:
                result = message.results[0]
                transcript.add(_answer_line(approval, result, arguments.get(result.id, {})))
            for part in message.parts:
                for chunk in part_chunks(part, arguments, message.metadata.get("details")):
                    transcript.show(chunk)
            for source in message.metadata.get("sources", ()):
                transcript.show(Chunk("source", source))
            if message.role == "assistant" and not message.calls:
                transcript.end_turn()
            if message.finish in ("aborted", "error"):
                transcript.add(dim_block("Interrupted."))
    transcript.end_turn()
    return transcript.take(width)


def render_user_message(message: Message, width: int, max_lines: int | None = None) -> list[Text]:
    return blocks.user_message(message.text, max_lines, [file.name for file in message.files])(width)


def _answer_line(approval: Json, result: ToolResult, args: Json) -> Text:
    rules = list(map(str, approval.get("rules") or ()))
    question = Question(kind="approval", id=result.id, tool_name=result.name, args=args, rules=rules)
    if edits := approval.get("edits"):
        question = replace(question, args={"edits": edits}, syntax="diff")
    given = {key: approval[key] for key in ("approved", "reason", "always", "remember") if key in approval}
    return dim(answered(question, Answer(**given)))


def part_chunks(part: Part, arguments: dict[str, Json], details: Json | None) -> list[Chunk]:
    match part:
        case TextPart():
            return [Chunk("text-delta", {"text": part.text}), Chunk("text-end", {})]
        case Reasoning():
            return [Chunk("reasoning-delta", {"text": part.text}), Chunk("reasoning-end", {})]
        case ToolCall():
            return [Chunk("tool-call", {"toolCallId": part.id, "toolName": part.name, "args": part.args})]
        case ToolResult():
            call = {"toolCallId": part.id, "toolName": part.name, "args": arguments.get(part.id)}
            text = as_text(part.result)
            if part.failed:
                return [Chunk("tool-error", call | {"error": {"message": text}})]
            if job := _ACKNOWLEDGEMENT.match(text):
                how = {"taskId": job[2], "queued": "queued" in job[1], "isTimer": "timer" in job[1]}
                return [Chunk("background-task-started", call | how)]
            return [Chunk("tool-result", call | {"result": text, "details": details})]
    return []


def job_result_chunks(message: Message, arguments: dict[str, Json]) -> Iterable[Chunk]:
    outputs = (block[2] for block in _JOB_OUTPUT.finditer(message.text))
    for job, output in zip(message.metadata.get("jobs", ()), outputs, strict=False):
        payload = job | {"args": arguments.get(job["toolCallId"])}
        if job["status"] in ("completed", "failed", "cancelled"):
            outcome = {"result": output, "error": {"message": output}}  # the status decides which is shown
            yield Chunk("background-task-" + job["status"], payload | outcome)
        else:
            yield Chunk("notice", {"kind": "info", "message": f"{job['toolName']}: {one_line(output)}"})

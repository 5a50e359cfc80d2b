"""Chunks, messages and answers in the shapes that Mastra's server sends to its client."""

from collections.abc import Iterator, Sequence

from agentcli.core.chunks import Chunk
from agentcli.core.messages import File, Json, Message, Reasoning, Text, ToolCall, ToolResult, to_json
from agentcli.threads.thread import Thread


def suspension(question: Chunk) -> Chunk:
    """Returns the chunk with which Mastra ends a stream at a question."""
    asked = question.payload
    call = {key: asked[key] for key in ("toolCallId", "toolName", "args")}
    if asked["kind"] == "approval":
        return Chunk("tool-call-approval", call, question.run_id, question.seq)
    return Chunk(
        "tool-call-suspended", call | {"suspendPayload": asked["data"]}, question.run_id, question.seq
    )


def full_output(chunks: Sequence[Chunk], messages: Sequence[Message]) -> Json:
    """Returns what `generate` gives, from a run's chunks and the messages that it added."""
    output: Json = {"text": "", "finishReason": "other", "toolCalls": [], "toolResults": [], "steps": []}
    for chunk in chunks:
        payload = chunk.payload
        match chunk.type:
            case "tool-call" | "tool-result":
                output["toolCalls" if chunk.type == "tool-call" else "toolResults"].append(chunk.dump())
            case "step-finish":
                output["steps"].append(payload["output"] | {"finishReason": payload["stepResult"]["reason"]})
            case "finish":
                output |= payload["output"] | {"finishReason": payload["stepResult"]["reason"]}
                output["totalUsage"] = output["usage"]
            case "object-result":
                output["object"] = chunk.object
            case "tool-call-approval" | "tool-call-suspended":
                output |= {"finishReason": "suspended", "suspendPayload": payload}
    return output | {"runId": chunks[-1].run_id, "response": response(messages)}


def response(messages: Sequence[Message]) -> Json:
    """Returns the AI SDK's core messages. With their ids, sending them back adds nothing to a thread."""
    return {
        "messages": [
            {"id": each.id, "role": each.role, "content": list(_core_parts(each))}
            for each in messages
            if each.role in ("assistant", "tool")
        ]
    }


def stored_messages(thread: Thread) -> list[Json]:
    """Returns messages as Mastra's memory has them, where a result is a part of the message with its call."""
    stored, invocations = [], {}
    for message in thread.messages():
        parts: list[Json] = []
        for part in message.parts:
            match part:
                case Text():
                    parts.append({"type": "text", "text": part.text})
                case Reasoning():
                    parts.append({"type": "reasoning", "reasoning": part.text, "details": []})
                case File():
                    parts.append({"type": "file", "mimeType": part.media_type, "data": part.url})
                case ToolCall():
                    invocations[part.id] = part.describe() | {"state": "call"}
                    parts.append({"type": "tool-invocation", "toolInvocation": invocations[part.id]})
                case ToolResult() if part.id in invocations:
                    invocations[part.id].update(state="result", result=part.result)
        if message.role != "tool":
            where = {"threadId": thread.id, "resourceId": thread.resource, "createdAt": message.created_at}
            content = {"format": 2, "parts": parts, "content": message.text}
            stored.append({"id": message.id, "role": message.role, "content": content} | where)
    return stored


def data_stream_line(flat: Json) -> str:
    """Writes a legacy chunk as a line of AI SDK 4's data stream. One that has no such line gives nothing."""
    rest = {key: value for key, value in flat.items() if key != "type"}
    match flat["type"]:
        case "text-delta" | "reasoning":
            return f"{'0' if flat['type'] == 'text-delta' else 'g'}:{to_json(flat['textDelta'])}\n"
        case "error":
            return f"3:{to_json(flat['error']['message'])}\n"
    codes = {"step-start": "f", "tool-call": "9", "tool-result": "a", "step-finish": "e", "finish": "d"}
    return f"{code}:{to_json(rest)}\n" if (code := codes.get(flat["type"])) else ""


def _core_parts(message: Message) -> Iterator[Json]:
    for part in message.parts:
        if isinstance(part, Text):
            yield {"type": "text", "text": part.text}
        elif isinstance(part, ToolCall):
            yield {"type": "tool-call"} | part.describe()
        elif isinstance(part, ToolResult):
            yield {"type": "tool-result", "toolCallId": part.id, "toolName": part.name, "result": part.result}

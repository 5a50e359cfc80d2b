"""What `Agent.stream_legacy` returns: the same run, in the shapes of AI SDK 4."""

from collections.abc import AsyncIterator, Awaitable
from typing import Any

from agentcli.app.session import Session, SingleRun
from agentcli.app.streams import Output, RecordedRun
from agentcli.compat.legacy import LegacyChunks, OutputMode, legacy_usage
from agentcli.core.chunks import Chunk
from agentcli.core.messages import Json


class Record(dict[str, Any]):
    """A dict with Mastra's keys, which are also attributes in snake_case, such as `chunk.text_delta`."""

    def __getattr__(self, name: str) -> Any:
        first, *rest = name.split("_")
        if (key := first + "".join(map(str.title, rest))) not in self:
            raise AttributeError(name)
        return Record(self[key]) if key == "usage" else self[key]


class LegacyStream(RecordedRun):
    def __init__(self, session: Session, run: SingleRun, mode: OutputMode) -> None:
        super().__init__(session, run)
        self._mode = mode
        self._for_callbacks = LegacyChunks(mode)

    @property
    def full_stream(self) -> AsyncIterator[Record]:
        flattener = LegacyChunks(self._mode)
        return (Record(flat) async for chunk in self._replay() for flat in flattener.flatten(chunk))

    @property
    def partial_object_stream(self) -> AsyncIterator[Any]:
        return self.object_stream

    @property
    def tool_calls(self) -> Awaitable[list[Record]]:
        return self._first(lambda turn: list(_flat(turn)["toolCalls"]))

    @property
    def tool_results(self) -> Awaitable[list[Record]]:
        return self._first(lambda turn: list(_flat(turn)["toolResults"]))

    @property
    def usage(self) -> Awaitable[Record]:
        return self._first(lambda turn: Record(_flat(turn)["usage"]))

    async def _call(self, name: str, value: Any) -> None:
        for each in self._for_callbacks.flatten(value) if isinstance(value, Chunk) else [_flat(value)]:
            await super()._call(name, Record(each))


def _flat(output: Output) -> Json:
    calls = {
        call.id: Record(toolCallId=call.id, toolName=call.name, args=call.args) for call in output.tool_calls
    }
    return {
        "text": output.text,
        "finishReason": output.finish_reason,
        "usage": legacy_usage(output.usage.dump()),
        "toolCalls": list(calls.values()),
        "toolResults": [Record(calls[each.id], result=each.result) for each in output.tool_results],
        "object": output.object,
    }

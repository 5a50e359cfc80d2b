"""Notices when the model makes the same call again and again, and it fails in the same way."""

import json
import re
from collections import Counter

from agentcli.core.messages import Message, ToolCall, as_text

_WARN_AT = 3
_STOP_AT = 6
# What differs between two runs of a failing command although nothing has changed: durations, times and ids.
_NOISE = re.compile(r"\b(?:\d[\d.:]*+ ?m?s\b|\d++[.:][\d.:]++(?!%)|(?:0x)?[0-9a-f]{8,}+)")
_PAUSES = re.compile(r"(?:^|[;&|(\n]|\bdo)\s*+sleep\s")


class RepeatedFailures:
    """Counts the steps in which a call has failed alike, since the last call that did something new or waited."""

    def __init__(self) -> None:
        self.limit: str | None = None  # why the turn must stop
        self._failures = Counter[int]()
        self._successes: set[int] = set()

    def reset(self) -> None:
        self._failures.clear()

    def count(self, calls: list[ToolCall], answers: list[Message]) -> str | None:
        """Takes in a step. Returns a note for the model, if one is due."""
        results = {result.id: result for message in answers for result in message.results}
        failed: dict[int, str] = {}
        for call in (each for each in calls if each.id in results):
            result = results[call.id]
            text = _NOISE.sub("", as_text(result.result))
            key = hash((call.name, json.dumps(call.args, sort_keys=True), text))
            if _waits(call) or not (result.failed or key in self._successes):
                self._successes.add(key)
                self.reset()
            elif result.failed:
                failed[key] = call.name
        self._failures.update(failed.keys())
        times, name = max(((self._failures[key], name) for key, name in failed.items()), default=(0, ""))
        if times >= _STOP_AT:
            self.limit = f"stopped because the same call of {name} failed {times} times, in the same way"
        elif times >= _WARN_AT:
            return (
                f"This call of {name} has now failed {times} times in the same way, and the run is stopped at "
                f"{_STOP_AT}. Change what makes it fail, take another way, or end your turn and say what is in the way."
            )
        return None


def _waits(call: ToolCall) -> bool:
    return call.name == "shell" and bool(_PAUSES.search(str(call.args.get("command"))))

"""Opens and closes spans as a run's chunks arrive, and sets their attributes."""

import os
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from agentcli.config.settings import Settings
from agentcli.config.telemetry import TelemetryOptions
from agentcli.core.messages import Json, Message, as_text, encode

_OPERATIONS = {
    "run": "invoke_workflow",
    "turn": "invoke_agent",
    "step": "chat",
    "tool": "execute_tool",
    "job": "execute_tool",
}
# These vendors have another name in the semantic conventions.
_PROVIDERS = {"gemini": "gcp.gemini", "google": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}
_USAGE = {
    "inputTokens": "gen_ai.usage.input_tokens",
    "outputTokens": "gen_ai.usage.output_tokens",
    "reasoningTokens": "gen_ai.usage.reasoning.output_tokens",
    "cachedInputTokens": "gen_ai.usage.cache_read.input_tokens",
}


@dataclass
class _Step:
    span: Span
    calls: list[Json] = field(default_factory=list)
    answered_at: int | None = None  # when the model finished; `step-finish` comes only after the tools


class SpanTree:
    """The open spans of one run. `_input`, `_output` and `_fail` drop all text that is not to be recorded."""

    def __init__(self, tracer: Tracer, options: TelemetryOptions, parent: Span) -> None:
        self._tracer = tracer
        self._options = options
        self._parent = parent
        self._common: Json = {"agentcli.function_id": options.function_id}
        self._common |= {f"agentcli.metadata.{key}": value for key, value in options.metadata.items()}
        self._agent = ""
        self._request: Json = {}  # attributes that every step gets
        self._prompt: Json = {}  # attributes that are cleared once the first step has them
        self._run: Span | None = None
        self._turn: Span | None = None
        self._step: _Step | None = None
        self._tools: dict[str, Span] = {}  # by tool call id
        self._jobs: dict[str, Span] = {}  # by job id
        self._agents: dict[Span, SpanTree] = {}  # sub-agents, by the tool or job that they run as

    @classmethod
    def for_run(cls, settings: Settings, prompt: list[Message], tracer: Tracer) -> Self:
        parent = trace.get_current_span()
        if not parent.get_span_context().is_valid:  # a CI job or a script may have begun the trace
            carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
            parent = trace.get_current_span(propagate.extract(carrier))
        tree = cls(tracer, settings.telemetry, parent)
        sampling = settings.model_settings.model_dump(exclude={"stop_sequences", "reasoning_effort"})
        tree._request = {f"gen_ai.request.{name}": value for name, value in sampling.items()}
        tree._request |= tree._input("gen_ai.system_instructions", _text_parts(settings.instructions) or None)
        messages = [{"role": message.role, "parts": _text_parts(message.text)} for message in prompt]
        tree._prompt = tree._input("gen_ai.input.messages", messages or None)
        return tree

    def show(self, type: str, payload: Json, run_id: str) -> None:
        if type == "run-start":
            self._start_run(payload, run_id)
        elif self._run is None:
            return  # we attached to this sub-agent after its run started
        elif type.startswith("background-task-"):
            self._follow_job(type.removeprefix("background-task-"), payload)
        match type:
            case "start":
                self._end_turn()
                self._turn = self._open("turn", self._agent, self._run, self._prompt)
            case "step-start":
                self._start_step(payload["model"])
            case "tool-call":
                self._start_tool(payload)
            case "tool-output" if payload["toolCallId"] in self._tools:
                self._follow_agent(self._tools[payload["toolCallId"]], payload["output"])
            case "tool-result" | "tool-error":
                span = self._tools.pop(payload["toolCallId"], None)
                self._end_call(span or self._open_call("tool", payload, self._turn), payload)
            case "step-finish" if self._step:
                _set(self._step.span, self._response(payload, self._step.calls))
                self._end_step()
            case "finish" if self._turn:
                _set(self._turn, self._response(payload, []))
                self._end_turn()
            case "error" | "abort":
                self._fail_turn(payload["error"].get("name", type), payload["error"]["message"])
            case "run-end":
                self._end_run(payload)

    def _start_run(self, payload: Json, run_id: str) -> None:
        self._close()  # a sub-agent that is retried starts again
        self._agent = payload["agentId"]
        self._common |= {
            "gen_ai.agent.name": self._agent,
            "gen_ai.conversation.id": payload["threadId"],
            "agentcli.run.id": run_id,
        }
        attributes = {"gen_ai.workflow.name": self._agent} | self._prompt
        self._run = self._open("run", self._agent, self._parent, attributes)

    def _start_step(self, name: str) -> None:
        self._end_step()
        provider, _, model = name.partition("/")
        identity = {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": model}
        if self._turn:
            _set(self._turn, identity)
        self._step = _Step(self._open("step", model, self._turn, identity | self._request | self._prompt))
        self._prompt = {}

    def _start_tool(self, payload: Json) -> None:
        if step := self._step:
            step.answered_at = step.answered_at or time.time_ns()
            call = {"type": "tool_call", "id": payload["toolCallId"], "name": payload["toolName"]}
            step.calls.append(call | self._input("arguments", payload["args"]))
        self._tools[payload["toolCallId"]] = self._open_call("tool", payload, self._turn)

    def _follow_job(self, event: str, payload: Json) -> None:
        job_id = payload.get("taskId")
        if job_id not in self._jobs:
            if job_id is None or event in ("output", "progress"):
                return
            # A job that an earlier run started has no tool span here, and reports its own times.
            call = self._tools.get(payload["toolCallId"])
            self._jobs[job_id] = self._open_call("job", payload, call or self._run)
            if call in self._agents:  # it began in the foreground
                self._agents[self._jobs[job_id]] = self._agents.pop(call)
        span = self._jobs[job_id]
        if event == "output":
            self._follow_agent(span, payload["payload"])
        elif event != "progress":
            status = "pending" if event in ("started", "resumed") else event
            _set(span, {"agentcli.job.status": status, "agentcli.job.attempt": payload.get("attempt")})
        if event in ("completed", "failed", "cancelled"):
            self._end_call(self._jobs.pop(job_id), payload)

    def _follow_agent(self, span: Span, output: Json) -> None:
        """Passes a sub-agent's output, which consists of its own chunks, to a nested tree."""
        if output.get("type") == "run-start":
            self._agents.setdefault(span, SpanTree(self._tracer, self._options, span))
        if span in self._agents and "payload" in output:
            self._agents[span].show(output["type"], output["payload"], output["runId"])

    def _open_call(self, kind: str, payload: Json, parent: Span | None) -> Span:
        attributes = {
            "gen_ai.tool.name": payload["toolName"],
            "gen_ai.tool.call.id": payload["toolCallId"],
            "agentcli.job.id": payload.get("taskId"),
        } | self._input("gen_ai.tool.call.arguments", payload.get("args"))
        started_at = _nanoseconds(payload.get("startedAt"))
        return self._open(kind, payload["toolName"], parent, attributes, started_at)

    def _open(
        self, kind: str, subject: str, parent: Span | None, attributes: Json, at: int | None = None
    ) -> Span:
        naming = {"gen_ai.operation.name": _OPERATIONS[kind], "agentcli.span": kind}
        return self._tracer.start_span(
            _attribute(f"{_OPERATIONS[kind]} {subject}"),
            trace.set_span_in_context(parent or self._run or self._parent, context.Context()),
            SpanKind.CLIENT if kind == "step" else SpanKind.INTERNAL,
            _attributes(self._common | naming | attributes),
            start_time=at,
        )

    def _end_call(self, span: Span, payload: Json) -> None:
        if span in self._agents:
            self._agents.pop(span)._close()
        if "error" in payload:
            self._fail(span, "tool_error", payload["error"]["message"])
        _set(span, self._output("gen_ai.tool.call.result", payload.get("result")))
        # A job reports when it ended, but in whole milliseconds, which could precede the span's start.
        ended = _nanoseconds(payload.get("completedAt"))
        span.end(ended and max(ended, getattr(span, "start_time", 0)))

    def _end_step(self) -> None:
        for span in self._tools.values():
            self._end_call(span, {})
        self._tools.clear()
        if self._step:
            self._step.span.end(self._step.answered_at)
        self._step = None

    def _end_turn(self) -> None:
        self._end_step()
        if self._turn:
            self._turn.end()
        self._turn = None

    def _fail_turn(self, kind: str, message: str | None) -> None:
        request = self._step.span if self._step and not self._step.answered_at else None
        for span in filter(None, [self._turn, request, *self._tools.values()]):
            self._fail(span, kind, message)
        self._end_turn()

    def _end_run(self, end: Json) -> None:
        assert self._run
        outcome = {"agentcli.run.reason": end["reason"], "agentcli.run.exit_code": end["exitCode"]}
        _set(self._run, outcome | _usage(end["usage"]) | self._reply(_text_parts(end["text"]), end["reason"]))
        if end["exitCode"]:
            self._fail_turn(end["reason"], end["message"])
            self._fail(self._run, end["reason"], end["message"])
        self._close()

    def _close(self) -> None:
        self._end_turn()
        for span in self._jobs.values():  # these jobs keep running, as `agentcli.job.status` shows
            self._end_call(span, {})
        self._jobs.clear()
        if self._run:
            self._run.end()
        self._run = None

    def _response(self, finish: Json, calls: list[Json]) -> Json:
        reason, output = finish["stepResult"]["reason"], finish["output"]
        reply = self._reply(_text_parts(output["text"]) + calls, reason)
        return {"gen_ai.response.finish_reasons": (str(reason),)} | _usage(output["usage"]) | reply

    def _reply(self, parts: list[Json], reason: str) -> Json:
        message = {"role": "assistant", "parts": parts, "finish_reason": reason}
        return self._output("gen_ai.output.messages", [message])

    def _input(self, key: str, value: object) -> Json:
        return {key: value} if self._options.record_inputs else {}

    def _output(self, key: str, value: object) -> Json:
        return {key: value} if self._options.record_outputs else {}

    def _fail(self, span: Span, kind: str, message: str | None) -> None:
        # An error's message may quote both inputs and outputs.
        recorded = message and self._options.record_inputs and self._options.record_outputs
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, _attribute(message) if recorded else None)


def _set(span: Span, attributes: Json) -> None:
    span.set_attributes(_attributes(attributes))


def _attributes(values: Json) -> Json:
    return {key: _attribute(value) for key, value in values.items() if value is not None}


def _attribute(value: object) -> Any:
    """Encodes structures as JSON, and replaces lone surrogates, which make the exporter drop the batch."""
    return value if isinstance(value, bool | int | float | tuple) else encode(as_text(value)).decode()


def _text_parts(text: str) -> list[Json]:
    return [{"type": "text", "content": text}] if text else []


def _usage(usage: Json) -> Json:
    return {attribute: usage.get(key) for key, attribute in _USAGE.items()}


def _nanoseconds(timestamp: str | None) -> int | None:
    return int(datetime.fromisoformat(timestamp).timestamp() * 1e9) if timestamp else None

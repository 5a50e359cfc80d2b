"""Mastra's routes under /api/agents. A run is detached, and a response is a reader of its log."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentcli.app.legacy_stream import LegacyStream
from agentcli.app.pending import Pending
from agentcli.app.resume import resume_session
from agentcli.app.run_log import RunLog
from agentcli.app.run_lookup import RunCursor, question_of_call, recent_runs, thread_of_live_run
from agentcli.app.run_notes import mark_all_seen
from agentcli.app.runtime import Runtime
from agentcli.app.session import Session
from agentcli.app.threads import Threads
from agentcli.app.wake import is_leased
from agentcli.compat import wire
from agentcli.compat.options import read_legacy_options, read_options
from agentcli.config.resolve import Options
from agentcli.core.chunks import Chunk
from agentcli.core.errors import AgentError, UsageError, unknown
from agentcli.core.message_formats import read_messages
from agentcli.core.messages import Json, Message
from agentcli.core.questions import Answer, Question
from agentcli.loop.run_context import Frontend
from agentcli.server.bodies import Stream, event, json_response, read_json, refuse_others, text_in
from agentcli.server.request_options import CURRENT, LEGACY, options_in, refuse_widening
from agentcli.threads.origin import Origin
from agentcli.threads.tasks import QueueFiles

_RESOURCE = "api"  # of the threads of calls that name none, so that `--continue` never takes one


class AgentRoutes:
    def __init__(self, config: Path | None, report: Callable[[str], None]) -> None:
        self._config = config
        self._threads = Threads(report)

    def routes(self) -> list[Route]:
        actions = {
            self.run: "stream stream-until-idle generate",
            self.run_legacy: "stream-legacy generate-legacy",
            self.answer: "approve-tool-call decline-tool-call approve-tool-call-generate decline-tool-call-generate",
            self.send: "send-message queue-message",
            self.abort: "runs/{run}/abort",
        }
        return [
            Route("/agents", self.list_agents),
            Route("/agents/{agent}", self.show_agent),
            *(
                Route(f"/agents/{{agent}}/{path}", action, methods=["POST"])
                for action, paths in actions.items()
                for path in paths.split()
            ),
        ]

    async def list_agents(self, _: Request) -> Response:
        runtime = Runtime.load(self._config)
        return json_response({name: _describe(runtime, name) for name in runtime.config.all_agents})

    async def show_agent(self, request: Request) -> Response:
        return json_response(_describe(*self._agent(request)))

    async def run(self, request: Request) -> Response:
        body = await read_json(request)
        options = options_in(body, CURRENT)
        until_idle = (
            bool(read_options(options).settings.until_idle) or _action(request) == "stream-until-idle"
        )
        if not until_idle and "maxIdleMs" in body:
            raise UsageError("maxIdleMs needs untilIdle")
        cursor = await self._start(request, options, _prompt(body.get("messages")))
        return await _respond(request, cursor, until_idle=until_idle)

    async def run_legacy(self, request: Request) -> Response:
        """The legacy call has no jobs and no questions, so it runs in this process and ends with its request."""
        body = await read_json(request)
        (given, mode), prompt = read_legacy_options(options_in(body, LEGACY)), _prompt(body.get("messages"))
        session = self._session(request, given, Frontend("legacy", offers_tools=mode != "output"))
        run = LegacyStream(session, session.run_once("prompt", prompt), mode)
        if _action(request) == "generate-legacy":
            output: Json = {
                "text": await run.text,
                "finishReason": await run.finish_reason,
                "usage": await run.usage,
            }
            output |= {"toolCalls": await run.tool_calls, "toolResults": await run.tool_results}
            output |= {"object": await run.object, "response": wire.response(await run.message_list)}
            return json_response(output)

        async def lines() -> AsyncGenerator[str, None]:
            async with run:
                if mode == "output":
                    # AI SDK 4 sends the bare text of the object, so only a broken response can tell of a failure.
                    async for flat in run.full_stream:
                        yield flat.get("textDelta", "")
                    return
                with suppress(AgentError):  # it has come as a chunk
                    async for flat in run.full_stream:
                        yield wire.data_stream_line(flat)

        return Stream(lines(), "text/plain")

    async def answer(self, request: Request) -> Response:
        body, (runtime, _) = await read_json(request), self._agent(request)
        # The client repeats its tools, which the waiting run still has.
        refuse_others(body, ["runId", "toolCallId", "reason", "clientTools"])
        cursor = question_of_call(runtime.threads.root, text_in(body, "runId"), text_in(body, "toolCallId"))
        if not (cursor and cursor.question_id):
            raise HTTPException(404, "that run has no open question about that call")
        answer = Answer(approved=_action(request).startswith("approve"), reason=text_in(body, "reason", ""))
        await self._threads.answer(cursor.question_id, answer)
        return await _respond(request, cursor, until_idle=False)

    async def send(self, request: Request) -> Response:
        body, (runtime, name) = await read_json(request), self._agent(request)
        refuse_others(body, ["message", "threadId", "resourceId", "runId"])
        content = given.get("contents") if isinstance(given := body.get("message"), dict) else given
        refuse_others(given if isinstance(given, dict) else [], ["contents"], "message.")
        [message] = _prompt({"role": "user", "content": content})[:1]
        if "threadId" in body:
            resource = text_in(body, "resourceId") if "resourceId" in body else None
            thread = runtime.threads.open(text_in(body, "threadId"), resource)
        elif live := thread_of_live_run(runtime.threads.root, text_in(body, "runId")):
            thread = live
        else:
            raise HTTPException(404, "no run with that runId is in progress; give a threadId")
        origin = Origin.load(thread.root, thread.id)
        if not (is_leased(thread) or QueueFiles(thread.root).has(thread)):
            if origin and origin.agent == name:  # it keeps its config and flags, such as plan mode
                session = resume_session(thread, Options().settings, Frontend("detached"))
                cursor = await _detach(session, [message])
            else:
                memory = {"thread": thread.id, "resource": thread.resource}
                cursor = await self._start(request, {"memory": memory}, [message])
            return json_response({"accepted": True, "runId": cursor.run_id})
        if origin and origin.agent != name:
            raise UsageError(
                f"that thread is at work with the agent {origin.agent}; send the message to that one"
            )
        if message.files:
            raise UsageError("message: a thread that is at work takes only text")
        await self._threads.send(thread.id, message.text, queue=_action(request) == "queue-message")
        return json_response({"accepted": True, "runId": next(iter(recent_runs(thread)), "")})

    async def abort(self, request: Request) -> Response:
        if thread := thread_of_live_run(self._agent(request)[0].threads.root, request.path_params["run"]):
            await self._threads.stop(thread.id)
        return json_response({"aborted": bool(thread)})

    def _agent(self, request: Request) -> tuple[Runtime, str]:
        runtime, name = Runtime.load(self._config), request.path_params["agent"]
        if name not in runtime.config.all_agents:
            raise HTTPException(404, unknown("agent", name, runtime.config.all_agents))
        return runtime, name

    def _session(self, request: Request, given: Options, frontend: Frontend) -> Session:
        """A thread goes on in its own directory, and stays in plan mode. A new one works in the server's."""
        (runtime, name), settings = self._agent(request), given.settings
        thread = None if settings.thread is None else runtime.threads.open(settings.thread, settings.resource)
        origin = Origin.load(thread.root, thread.id) if thread else None
        directory = origin.directory if origin else None
        refuse_widening(
            settings, runtime.table(name, Options().settings, directory), runtime.config.agents.values()
        )
        if origin and origin.settings.get("plan"):
            given = replace(given, settings=settings.model_copy(update={"plan": True}))
        return runtime.session(name, given, thread, frontend, directory)

    async def _start(self, request: Request, options: Json, prompt: list[Message]) -> RunCursor:
        given = read_options(
            {"memory": {"resource": _RESOURCE}} | {k: v for k, v in options.items() if v != {}}
        )
        if given.settings.thread is None:
            raise UsageError("memory needs a thread or a resource")
        # The run always answers its jobs. `untilIdle` only says whether the response waits for that.
        given = replace(given, settings=given.settings.model_copy(update={"until_idle": True}))
        return await _detach(self._session(request, given, Frontend("detached")), prompt)


async def _detach(session: Session, prompt: list[Message]) -> RunCursor:
    position = RunLog(thread := session.require_thread()).end()
    last = (await session.detach(prompt))[-1]
    if last.type == "run-end":
        raise (UsageError if last.payload["reason"] == "usage" else AgentError)(last.payload["message"])
    return RunCursor(thread, last.run_id, position)


async def _respond(request: Request, cursor: RunCursor, *, until_idle: bool) -> Response:
    batches = _until_the_response_ends(cursor, until_idle)

    async def events() -> AsyncGenerator[str, None]:
        async with aclosing(batches):
            async for batch in batches:
                yield "".join(event(chunk.dump()) for chunk in batch)
        yield "data: [DONE]\n\n"

    if not _action(request).endswith("generate"):
        return Stream(events())
    chunks = [chunk async for batch in batches for chunk in batch]
    if failure := next((each for each in chunks if each.type == "error"), None):
        raise AgentError(failure.payload["error"]["message"])
    first = next((each.payload["messageId"] for each in chunks if each.type == "step-start"), None)
    messages = cursor.thread.messages() if first else []
    earlier = sum(1 for _ in takewhile(lambda each: each.id != first, messages))
    return json_response(wire.full_output(chunks, messages[earlier:]))


async def _until_the_response_ends(cursor: RunCursor, until_idle: bool) -> AsyncGenerator[list[Chunk], None]:
    """That is at the run's end, at a question, or else at a turn's end if the caller does not wait for jobs."""
    thread = cursor.thread
    async with aclosing(cursor.batches()) as batches:
        async for batch in batches:
            for count, chunk in enumerate(batch, 1):
                if chunk.type == "question" and _holds_up_run(chunk, Pending.of(thread)):
                    yield [*batch[:count], wire.suspension(chunk)]
                    return
                if chunk.type == "finish" and not until_idle and Pending.of(thread).jobs:
                    yield batch[:count]
                    return
                if chunk.type == "run-end" and "question" not in chunk.payload:
                    mark_all_seen(thread)
            yield batch


def _holds_up_run(question: Chunk, pending: Pending) -> bool:
    is_open = any(each.question.question_id == question.payload["questionId"] for each in pending.questions)
    return is_open and not Question.from_description(question.payload).wants_message


def _action(request: Request) -> str:
    return str(request.scope["path"]).rpartition("/")[2]


def _prompt(messages: object) -> list[Message]:
    if not (prompt := read_messages(messages or [])):
        raise UsageError("there are no messages")
    return prompt


def _describe(runtime: Runtime, name: str) -> Json:
    agent = runtime.config.agent(name, runtime.config_path)
    provider, _, model = (agent.model or "").partition("/")
    return {
        "id": name,
        "name": name,
        "description": agent.description,
        "instructions": agent.instructions,
        "provider": provider,
        "modelId": model,
        "tools": {each: {"id": each} for each in agent.tools},
        "agents": {each: {"id": each, "name": each} for each in agent.agents},
        "workflows": {},
    }

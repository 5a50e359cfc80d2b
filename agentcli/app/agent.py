"""The Python API. docs/python.md describes it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from agentcli.app.legacy_stream import LegacyStream
from agentcli.app.runtime import PathLike, Runtime
from agentcli.app.session import Session
from agentcli.app.streams import Stream
from agentcli.compat.options import functions_by_name, read_legacy_options, read_options
from agentcli.config.resolve import Mode, Options
from agentcli.config.settings import AgentConfig
from agentcli.config.tools import Policy, ToolConfig
from agentcli.core.concurrency import call_user_code
from agentcli.core.errors import UsageError, unknown
from agentcli.core.message_formats import read_messages
from agentcli.core.messages import Json, Message
from agentcli.core.questions import Answer, Ask, Question
from agentcli.loop.run_context import Frontend
from agentcli.tools.function import POLICY

_Function = TypeVar("_Function", bound=Callable[..., Any])


def tool(*, name: str | None = None, **policy: Any) -> Callable[[_Function], _Function]:
    """Gives a function the keys of a `[tools.NAME]` table, as in `@tool(background=True, timeout="30m")`."""
    known = {*Policy.model_fields, "description", "pass_env"}
    if extra := policy.keys() - known:
        raise UsageError(f"@tool: {unknown('key', min(extra), known)}")
    config = ToolConfig.parse(policy, "@tool")

    def decorate(function: _Function) -> _Function:
        vars(function).update({POLICY: config, "tool_name": name})
        return function

    return decorate


class Agent:
    def __init__(
        self,
        model: str | None = None,
        *,
        name: str = "python",
        tools: Sequence[Callable[..., Any] | str] = (),
        agents: Sequence[str] = (),
        mcp: Sequence[str] = (),
        extends: str | None = None,
        config: PathLike | None = None,
        **options: Any,
    ) -> None:
        """Defines an agent. Names refer to the config, and `options` are the defaults of every call."""
        runtime, names = Runtime.load(config), [each for each in tools if isinstance(each, str)]
        keys = {"tools": names, "agents": list(agents), "mcp": list(mcp), "extends": extends}
        table = AgentConfig.parse(keys, "Agent")
        self._set_up(
            Runtime(runtime.config.with_agent(name, table), runtime.config_path),
            name,
            options | {"model": model},
        )
        self._defaults.python.functions.update(
            functions_by_name([each for each in tools if not isinstance(each, str)])
        )

    @classmethod
    def from_config(cls, name: str | None = None, config: PathLike | None = None, **options: Any) -> Self:
        agent = cls.__new__(cls)
        agent._set_up(Runtime.load(config), name, options)
        return agent

    def session(self, **options: Any) -> Session:
        """Makes a session, to be used with `async with`. It can do whatever chat can."""
        if extra := sorted(options.keys() & {"abort_signal", "on_chunk", "on_step_finish", "on_finish"}):
            raise UsageError(f"{extra[0]} is for stream(); a session has events() and abort()")
        return self._session(read_options(options), "session")

    def stream(self, messages: Any, **options: Any) -> Stream:
        """Makes one run, which starts when its stream is first used. A bad option raises `UsageError` at once."""
        session = self._session(read_options(options), "run")
        return Stream(session, session.run_once("prompt", _prompt(messages)))

    def attach(self, **options: Any) -> Stream:
        """With no new prompt, delivers a thread's pending results, and waits until idle."""
        session = self._session(read_options({"until_idle": True} | options), "run")
        if not (session.thread and session.thread.path.exists()):
            raise UsageError('attach needs an existing thread: pass memory={"thread": ID}')
        return Stream(session, session.run_once("attach", []))

    def stream_until_idle(self, messages: Any, **options: Any) -> Stream:
        _deprecated("stream_until_idle", "stream(…, until_idle=True)")
        return self.stream(messages, **{"until_idle": True} | options)

    def stream_legacy(self, messages: Any, **options: Any) -> LegacyStream:
        _deprecated("stream_legacy", "stream(…)")
        given, output_mode = read_legacy_options(options)
        session = self._session(given, "legacy", offers_tools=output_mode != "output")
        return LegacyStream(session, session.run_once("prompt", _prompt(messages)), output_mode)

    def _set_up(self, runtime: Runtime, name: str | None, options: Json) -> None:
        self.name = name or runtime.config.default_agent_name
        runtime.config.agent(self.name, runtime.config_path)  # an unknown name is refused at once
        self._runtime = runtime
        self._is_chosen = name is not None
        self._defaults = read_options(options)

    def _session(self, given: Options, mode: Mode, *, offers_tools: bool = True) -> Session:
        options, thread = self._defaults.overlaid(given), None
        wanted = self._runtime.table(self.name, options.settings, options.cwd)
        if wanted.thread is not None:
            thread = self._runtime.open_thread(self.name, options.settings, cwd=options.cwd)
        elif wanted.here or wanted.anywhere:
            thread = self._runtime.open_thread(self.name, options.settings, latest=True, cwd=options.cwd)
        elif "memory" in given.settings.model_fields_set:
            raise UsageError('memory options need a thread: pass memory={"thread": ID, "options": …}')
        ask = _as_ask(options.callbacks["ask"]) if "ask" in options.callbacks else None
        frontend = Frontend(
            mode, ask, answers_jobs=ask is not None, asks_per_call=True, offers_tools=offers_tools
        )
        return self._runtime.session(
            self.name, options, thread, frontend, options.cwd, is_agent_chosen=self._is_chosen
        )


def _prompt(messages: Any) -> list[Message]:
    if not (prompt := read_messages(messages)):
        raise UsageError("there are no messages; to collect a thread's jobs, use attach()")
    return prompt


def _as_ask(function: Callable[..., Any]) -> Ask:
    async def ask(question: Question) -> Answer | None:
        reply = await call_user_code(function, question)
        if reply is None or isinstance(reply, Answer):
            return reply
        return Answer(approved=reply is True) if question.kind == "approval" else Answer(data=reply)

    return ask


def _deprecated(name: str, replacement: str) -> None:
    warnings.warn(f"{name}() is deprecated; use {replacement}", DeprecationWarning, stacklevel=3)

"""A tool, whatever stands behind it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self

from agentcli.config.tools import Policy
from agentcli.core.errors import AgentError, explain
from agentcli.core.launch import CallContext, Launch, Outcome, field_values
from agentcli.core.messages import File, Json, to_json
from agentcli.core.questions import Preview


class _Suspended(BaseException):
    """Ends a call that suspends itself. It is no `Exception`, so a tool's `except Exception` cannot swallow it."""


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """Given to a function tool that has a parameter of this type, or an unannotated `context` or `ctx`."""

    request_context: Json
    thread_id: str
    run_id: str
    tool_call_id: str
    write: Callable[[str], None]  # streams output while the tool runs
    directory: Path = field(default_factory=Path.cwd)  # the run's, which may not be the process's
    resumed: bool = False
    resume_data: Any = None
    files: list[File] = field(default_factory=list)  # images added here go to the model with the result
    details: Json = field(default_factory=dict)  # what is put here is shown to the user, and not to the model

    def suspend(self, data: Any = None) -> NoReturn:
        """Stops here and shows `data` to the user. On resuming, the function runs again with `resume_data` set."""
        raise _Suspended(data)

    @classmethod
    def of(cls, call: CallContext, write: Callable[[str], None]) -> Self:
        answer = call.get("answer")
        data = answer and answer["data"]
        if answer and data is None:
            data = {"approved": answer["approved"], "reason": answer["reason"]}
        return cls(
            request_context=call["requestContext"],
            thread_id=call["threadId"],
            run_id=call["runId"],
            tool_call_id=call["toolCallId"],
            write=lambda text: write(str(text)),
            directory=Path(call.get("directory") or Path.cwd()),
            resumed=bool(answer),
            resume_data=data,
        )


Execute = Callable[[Json, ToolContext], Awaitable[Any]]


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A tool that runs as a process (`launch`) or as Python code (`execute`).

    With both, only its jobs get a process. With neither it is a client tool, which the run's caller executes.
    """

    name: str
    description: str
    parameters: Json  # a JSON Schema of type object
    policy: Policy = field(default_factory=Policy.model_construct)
    launch: Callable[[Json], Launch] | None = None
    execute: Execute | None = None
    is_agent: bool = False
    asks_user: bool = False  # it is `ask_user`, which the run itself carries out
    suits_plan: bool = False  # it is offered in plan mode, where it cannot change anything unasked
    changes_files: bool = False  # a built-in tool whose calls run in order
    max_timeout: float | None = (
        None  # the longest that a call may ask for, if that is above its policy's timeout
    )
    due: Callable[[Json], float] | None = None  # makes it a timer, and gives the time at which a call fires
    explain_failure: Callable[[Json, str], str] = lambda args, error: error  # may add a hint for the model
    # These may raise `ToolError`.
    preview: Callable[[Json], Preview] = lambda args: Preview(to_json(args), "json")
    # A file tool's preview and summary, given the texts that earlier edits will leave. It adds its own to those.
    plan_edit: Callable[[Json, dict[Path, str]], tuple[Preview, Json]] | None = None
    is_risky: Callable[[Json], bool] = lambda args: False  # asks even without `policy.approval`
    is_contained: Callable[[Json], bool] = lambda args: False  # it stays in the sandbox, and so need not ask
    is_secret: Callable[[Json], bool] = lambda args: False  # its file may hold keys
    read_path: Callable[[Json], Path | None] = lambda args: None  # the file or folder that a call reads
    # The only file that a call changes, if that is known.
    changed_path: Callable[[Json], Path | None] = lambda args: None

    def needs_approval(self, args: Json) -> bool:
        must_ask = self.is_risky(args) or self.is_secret(args)
        return must_ask or (self.policy.approval and not self.is_contained(args))

    @property
    def is_client_tool(self) -> bool:
        return not (self.launch or self.execute or self.due or self.asks_user)


class ToolServer(Protocol):
    """Tools that are only known once something has been started or asked."""

    @property
    def instructions(self) -> str:
        """What the server wants the model to know, once `tools` has been called."""

    async def tools(self, warn: Callable[[str], object] = ...) -> list[Tool]:
        """Lists the tools, after connecting if need be. `warn` is told of any that has a fault."""

    async def aclose(self) -> None:
        """Disconnects. It may be used again afterwards."""


async def outcome_of(
    execute: Execute, args: Json, call: CallContext, write: Callable[[str], None]
) -> Outcome:
    """Runs Python code as a tool. Whatever it raises becomes a failed outcome, which the model is told of."""
    context = ToolContext.of(call, write)
    try:
        result = await execute(args, context)
        files = [field_values(file) for file in context.files]
        return Outcome("completed", result, files=files, details=context.details or None)
    except _Suspended as suspension:
        question = {"kind": "input", "id": call["toolCallId"], "tool_name": call["toolName"], "args": args}
        return Outcome("suspended", question=question | {"data": suspension.args[0]})
    except (AgentError, MemoryError) as error:
        return Outcome("failed", error=str(explain(error)))
    except (Exception, SystemExit) as error:
        return Outcome("failed", error=f"{type(error).__name__}: {error}")

"""What passes between a job's runner and the process that it starts.

The keys of the typed dicts are stored in job folders, so they cannot change.
"""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, NotRequired, Self, TypedDict

from agentcli.core.clipping import clip, clip_result
from agentcli.core.files import has_git, project_of
from agentcli.core.messages import Json, encode, to_json

# This variable holds the address and headers of a caller's model, which its sub-agents need and which are never stored.
CALLER_SECRETS = "AGENTCLI_CALLER_SECRETS"
SERVE_TOKEN = "AGENTCLI_SERVE_TOKEN"
# On a `Channel`, this byte comes between the events and the outcome. JSON never holds it.
END_OF_EVENTS = b"\0"
_MOVED_MODULES = {"agentcli.tools.mcp_host": "agentcli.tools.mcp.host"}  # as stored jobs may name them


def module_command(module: str) -> list[str]:
    """The command that runs one of our modules, and imports nothing from a project, which a command can write.

    `-P` keeps out the working directory, and `-E` a PYTHONPATH that leads into a project.
    """
    ours = Path(__file__).parents[2]
    folders = (
        [Path(each) for each in os.environ["PYTHONPATH"].split(os.pathsep)] if os.getenv("PYTHONPATH") else []
    )
    in_project = (not each.is_absolute() or has_git(project_of(each)) for each in folders)
    return [sys.executable, *["-E"] * (ours not in folders and any(in_project)), "-P", "-m", module]


class NetworkSpec(TypedDict):
    """The patterns of the `net` rules that are in force."""

    allow: list[str]
    deny: list[str]


class ViewSpec(TypedDict):
    """What a command is to see: its thread's sandbox, or the whole machine with a worktree in its checkout's place."""

    folder: str  # the thread's own, by which its holder is found
    bwrap: str | None
    nsenter: str | None
    is_confined: bool
    directory: str
    mounts: list[tuple[str, str, str]]  # the path, the access and the real path of each, outermost first
    scratch: list[str]  # the real paths of the private home and /tmp
    links: dict[str, str]
    stand_ins: list[str]
    network: NetworkSpec | None  # None for the machine's own
    allows_unix_sockets: bool


@dataclass(frozen=True)
class Launch:
    """A process to start. It is stored with its job, so it never holds the value of a secret variable."""

    argv: list[str]
    stdin: str = ""
    withheld: list[str] = field(default_factory=list)  # environment variables that it must not see
    merges_output: bool = False  # stderr is part of the result
    reports: bool = False  # it is one of our modules, and uses a `Channel`
    variables: dict[str, str] = field(default_factory=dict)
    view: ViewSpec | None = None

    @classmethod
    def of_module(
        cls, module: str, request: Json, withheld: list[str], variables: Mapping[str, str] = {}
    ) -> Self:
        return cls(
            module_command(module), to_json(request), withheld, reports=True, variables=dict(variables)
        )

    @property
    def command(self) -> list[str]:
        """What to run. One of our modules runs under this installation, whichever stored it."""
        module = self.argv[-1]
        return module_command(_MOVED_MODULES.get(module, module)) if self.reports else self.argv

    def with_network(self, allow: list[str], deny: list[str]) -> Self:
        """Opens hosts to a command that has the sandbox's network."""
        if not (self.view and self.view["network"]):
            return self
        return replace(self, view=self.view | {"network": NetworkSpec(allow=allow, deny=deny)})


@dataclass(frozen=True)
class Outcome:
    """How one attempt at a call ended."""

    status: Literal["completed", "failed", "cancelled", "suspended"]
    result: Any = None
    error: str | None = None
    question: Json | None = None  # why it is suspended: the fields of a `Question`
    usage: Json | None = None  # of a sub-agent
    files: list[Json] = field(default_factory=list)  # images for the model, as the fields of a `File`
    details: Json | None = None  # for the user's eyes only, such as the diff of an edit

    def clipped(self, folder: Path) -> "Outcome":
        """Cuts a long result or error down to its two ends, and saves the whole in the job's folder."""
        whole = folder / "result"
        return replace(
            self, result=clip_result(self.result, whole), error=self.error and clip(self.error, whole)
        )


class SharedBudget(TypedDict, total=False):
    """The limits that a sub-agent shares with its caller."""

    maxTurns: int | None
    countsTurns: bool  # true unless it is given
    maxTotalTokens: int | None
    maxCost: float | None
    deadline: float | None
    ledger: str  # the file to which every local process appends what it spends
    spent: tuple[int, int]  # turns and tokens so far, for a remote sub-agent that cannot read the ledger


class Delegation(TypedDict):
    """What a sub-agent inherits from its caller."""

    home: str
    resourceId: str | None
    depth: int
    allow: list[str]
    deny: NotRequired[list[str]]
    auto: NotRequired[bool]
    plan: NotRequired[bool]
    hooks: NotRequired[Json]
    # The caller's hook cannot be passed on, so each call is put to the caller.
    hasPythonHook: NotRequired[bool]
    budget: NotRequired[SharedBudget]
    isPatient: NotRequired[bool]  # its caller waits out rate limits and outages


class CallContext(TypedDict):
    """What the code behind a tool is told about its call. The last three keys are set after a suspension."""

    taskId: str
    toolCallId: str
    toolName: str
    runId: str
    threadId: str
    requestContext: Json
    directory: NotRequired[str]
    question: NotRequired[Json | None]
    answer: NotRequired[Json | None]
    usage: NotRequired[Json | None]


class Channel:
    """A child's link to its runner. Events go to the real stdout, and whatever else is printed goes to the log."""

    def __init__(self) -> None:
        envelope = json.load(sys.stdin.buffer)
        self.request: Json = json.loads(envelope["request"])
        self.context: CallContext = envelope["context"]
        self.delegation: Delegation = envelope["context"]  # its keys are present only for a sub-agent
        if "folder" not in envelope:
            sys.exit(
                "it did not run, because agentcli was upgraded while it waited; `agentcli jobs retry` runs it"
            )
        self._folder = Path(envelope["folder"])
        self._events: BinaryIO = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def send(self, *events: Json) -> None:
        self._events.write(b"".join(encode(to_json(event)) + b"\n" for event in events))
        self._events.flush()

    def log(self, text: str) -> None:
        sys.stderr.buffer.write(encode(text))
        sys.stderr.flush()

    def write_output(self, text: str) -> None:
        """Logs a tool's output, and streams it to whoever watches the job."""
        self.log(text)
        self.send({"type": "output", "text": text})

    def finish(self, outcome: Outcome) -> None:
        """Sends the outcome. It goes through the pipe, so that a full disk cannot turn a success into a failure."""
        self._events.write(
            END_OF_EVENTS + encode(to_json(field_values(outcome.clipped(self._folder)))) + b"\n"
        )
        self._events.flush()


def field_values(record: Any) -> Json:
    """Returns a dataclass's fields, without the deep copy that `asdict` makes."""
    return {spec.name: getattr(record, spec.name) for spec in fields(record)}

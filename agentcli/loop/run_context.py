"""What a run is given: its agent, its front end, and the parts of its session that it uses."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from agentcli.config.file import Config
from agentcli.config.resolve import Mode
from agentcli.config.settings import Settings
from agentcli.core.events import Emit, Notice
from agentcli.core.launch import Delegation
from agentcli.core.messages import Json, Message
from agentcli.core.questions import Ask
from agentcli.jobs.thread_jobs import ThreadJobs
from agentcli.loop.asking import Asker
from agentcli.loop.budget import Budget
from agentcli.loop.checkpointing import Checkpointer
from agentcli.loop.progress import Progress
from agentcli.providers.model import Model
from agentcli.threads.origin import Origin
from agentcli.threads.thread import Thread
from agentcli.tools.hooks import Hook, ToolHooks
from agentcli.tools.permissions import Permissions
from agentcli.tools.tool import Tool, ToolServer
from agentcli.workspace.workspace import Workspace

if TYPE_CHECKING:
    from agentcli.context.project import Project
    from agentcli.loop.processors import Processors
    from agentcli.loop.structured import OutputSchema


class Place(Protocol):
    """A task's place among those that may work at once. One that waits for a person or a timer gives it up."""

    @property
    def is_held(self) -> bool: ...

    async def take(self, on_waiting: Callable[[], object]) -> None: ...

    def give_up(self) -> None: ...


class Frontend(NamedTuple):
    """Whoever drives a session: a way to ask questions, and a mode, which decides how long a run waits."""

    mode: Mode
    ask: Ask | None = None  # None when nobody can be asked
    answers_jobs: bool = False  # `ask` also gets the questions of suspended jobs, which otherwise end the run
    asks_per_call: bool = False  # a program answers, so the edits of a step are not joined into one question
    offers_tools: bool = True
    joins_deltas: bool = False  # it shows only the text, so the pieces that arrive together may come as one
    delegation: Delegation | None = None  # set when the front end is the agent that called this one
    task_id: str | None = None  # the job that such a sub-agent runs as
    place: Place | None = None  # of a task's detached run

    @property
    def is_detached(self) -> bool:
        return self.mode == "detached"

    @property
    def offers_more_steps(self) -> bool:
        """Whether a turn that reaches `max_steps` asks to go on."""
        return self.mode == "chat"

    @property
    def has_jobs(self) -> bool:
        return self.mode != "legacy"

    @property
    def keeps_questions(self) -> bool:
        """Whether a question stays open after the run is stopped, as it does when nobody was watching."""
        return self.mode in ("detached", "attach")


class LoadedAgent(NamedTuple):
    """An agent with its options merged, and every file and function that they name loaded."""

    name: str
    config: Config
    config_path: Path
    settings: Settings
    workspace: Workspace  # with the sandbox, if the agent has one
    check_workspace: Workspace  # where `check` runs, which may be sandboxed even if the tools are not
    is_guided: bool  # it is the built-in agent, or extends it
    project: "Project | None"  # None without project context
    origin: Origin
    model: Model
    tools: dict[str, Tool]
    servers: list[ToolServer]
    context_messages: list[Message]  # sent with each request, and not stored
    instructions: Callable[[Json], Any] | None  # makes them from the request context, in place of the setting
    before_hook: Hook | None
    after_hook: Hook | None
    has_python_hook: bool  # the before-hook is a function of this process
    processors: list[Callable[..., Any]]
    schema: "OutputSchema | None"

    async def aclose(self, keep: Container[ToolServer] = ()) -> None:
        """Closes the connections to the model and to the MCP servers, except those in `keep`."""
        await self.model.aclose()
        for server in self.servers:
            if server not in keep:
                await server.aclose()


class RunContext(NamedTuple):
    run_id: str
    agent: LoadedAgent
    frontend: Frontend
    thread: Thread | None  # None without memory
    jobs: ThreadJobs
    checkpoints: Checkpointer
    budget: Budget
    permissions: Permissions
    progress: Progress
    asker: Asker
    hooks: ToolHooks
    processors: "Processors | None"
    emit: Emit

    @property
    def settings(self) -> Settings:
        return self.agent.settings

    @property
    def workspace(self) -> Workspace:
        return self.agent.workspace

    @property
    def retries_through_outages(self) -> bool:
        """Whether requests ride out long outages, as they do when nobody is watching."""
        delegation = self.frontend.delegation
        is_unwatched = delegation.get("isPatient", False) if delegation else self.frontend.is_detached
        return is_unwatched and "max_retries" not in self.settings.model_fields_set

    def warn(self, message: str) -> None:
        self.emit(Notice("warning", message))

    def may_be_job(self, tool: Tool) -> bool:
        """Tells whether a call may go to the background. A result needs a thread, and legacy streams have no jobs."""
        return bool(tool.policy.background and self.thread and self.frontend.has_jobs)

    @property
    def depth(self) -> int:
        """How many agents are above this one."""
        return self.frontend.delegation["depth"] if self.frontend.delegation else 0

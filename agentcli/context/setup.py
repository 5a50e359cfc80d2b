"""The facts about a run that decide what its model is shown."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from agentcli.config.providers import ProviderConfig
from agentcli.config.settings import Settings
from agentcli.core.events import Notice
from agentcli.core.messages import Usage
from agentcli.providers import catalog
from agentcli.providers.model import Model
from agentcli.threads.thread import Thread
from agentcli.workspace.workspace import Workspace

if TYPE_CHECKING:
    from agentcli.context.project import Project


class ContextSetup(NamedTuple):
    agent_id: str
    settings: Settings
    model: Model
    providers: Mapping[str, ProviderConfig]
    thread: Thread | None  # None without memory
    workspace: Workspace
    project: "Project | None"  # None without project context
    is_guided: bool  # it is the built-in agent, or extends it
    is_sub_agent: bool
    notify: Callable[[Notice], None]  # shows a line to the user
    charge: Callable[[Usage], None]  # counts toward the run's limits
    retries_through_outages: bool = False  # a request for a summary waits out rate limits and outages

    @property
    def is_small_model(self) -> bool:
        return catalog.is_embedded(self.model.name, self.providers)

"""One config and one data directory, from which sessions are opened."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Self

from agentcli.app.kept import Continuation
from agentcli.app.loader import AgentLoader
from agentcli.app.recovery import recover
from agentcli.app.session import Session
from agentcli.app.upgrading import refuse_older_work
from agentcli.app.worktrees import drop_if_unused, enter_worktree
from agentcli.config.file import Config, load_config
from agentcli.config.paths import data_directory
from agentcli.config.resolve import Options, in_project
from agentcli.config.settings import AgentConfig, Settings
from agentcli.core.errors import UsageError
from agentcli.core.events import Notice
from agentcli.core.launch import CALLER_SECRETS, SERVE_TOKEN
from agentcli.core.messages import new_id
from agentcli.loop.run_context import Frontend
from agentcli.providers import catalog
from agentcli.threads.store import DEFAULT_RESOURCE, ThreadStore
from agentcli.threads.tasks import QueueFiles
from agentcli.threads.thread import Thread
from agentcli.workspace.workspace import Workspace

PathLike = str | os.PathLike[str]


class Runtime:
    def __init__(self, config: Config, config_path: Path, home: Path | None = None) -> None:
        self.config = config
        self.config_path = config_path
        self._home = home

    @classmethod
    def load(cls, config_path: PathLike | None = None, home: Path | None = None) -> Self:
        return cls(*load_config(Path(config_path) if config_path else None), home)

    @property
    def threads(self) -> ThreadStore:
        return ThreadStore(self._home or data_directory())

    def loader(self, cwd: PathLike | None = None, thread: Thread | None = None) -> AgentLoader:
        """Makes a loader whose tools work in `cwd`, and see no API key."""
        runner_keys = filter(None, (runner.api_key_env for runner in self.config.runners.values()))
        secrets = {*catalog.key_variables(self.config.providers), *runner_keys, CALLER_SECRETS, SERVE_TOKEN}
        return AgentLoader(self.config, self.config_path, Workspace.at(cwd, secrets), thread)

    def table(self, agent: str | None, given: Settings, cwd: PathLike | None = None) -> AgentConfig:
        """Returns an agent's table, under that of the project around `cwd` and under a caller's settings."""
        name, directory = agent or self.config.default_agent_name, Workspace.at(cwd).directory
        config = in_project(self.config, name, directory, given, "run", catalog, has_thread=True)
        return config.agent(name, self.config_path).overlaid(given)

    def open_thread(
        self, agent: str | None, given: Settings, *, latest: bool = False, cwd: PathLike | None = None
    ) -> Thread:
        """Opens the thread that the caller or the agent names, or else the latest or a new one."""
        wanted = self.table(agent, given, cwd)
        if not latest:
            return self.threads.open(new_id() if wanted.thread is None else wanted.thread, wanted.resource)
        is_anywhere, resource = wanted.anywhere and not given.here, wanted.resource or DEFAULT_RESOURCE
        project = None if is_anywhere else Workspace.at(cwd).project
        if thread := self.threads.latest(resource, project):
            return thread
        where = f" in {project}" if project else ""
        other = ", or add --anywhere for the latest of any project" if self.threads.latest(resource) else ""
        raise UsageError(
            f"there is no thread to continue{where} yet; leave out --continue to start one{other}"
        )

    def session(
        self,
        agent: str | None,
        options: Options,
        thread: Thread | None,
        frontend: Frontend,
        cwd: PathLike | None = None,
        *,
        is_agent_chosen: bool = True,
    ) -> Session:
        """Makes a session. A thread keeps its worktree, what protects it, and its agent unless another is named."""
        if thread:
            refuse_older_work(thread)
            if frontend.place is None and QueueFiles(thread.root).has_unbegun(thread):
                raise UsageError(
                    f"task {thread.id!r} is queued and has not begun; add to it with `agentcli send`, "
                    "or follow the queue with `agentcli status --watch`"
                )
        last = thread.last_agent if thread and not agent else None
        name = agent or (last if last and last in self.config.agents else self.config.default_agent_name)
        loader = self.loader(cwd, thread)
        config = loader.config_for(name, options.settings, frontend.mode)
        table, notice = config.agent(name, self.config_path), None
        if thread and thread.path.exists() and not frontend.delegation:
            changes_agent = bool(agent and is_agent_chosen) and agent != thread.last_agent
            settings, notice = Continuation(
                thread, config, self.config_path, table, options.settings, frontend.mode, changes_agent
            ).settings()
            options = replace(options, settings=settings)
        wanted = table.overlaid(options.settings)
        try:
            recover(self.threads.root, lambda outcome: loader.notices.append(Notice("warning", outcome)))
            loader.workspace, notices = enter_worktree(loader.workspace, thread, is_wanted=wanted.worktree)
            loader.notices += notices
            loader.notices += [notice] if notice else []
            return Session(loader, name, options, thread, frontend)
        except BaseException:
            drop_if_unused(thread)
            raise

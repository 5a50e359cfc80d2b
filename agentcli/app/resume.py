"""Making a session that goes on where a thread last worked."""

from pathlib import Path

from agentcli.app.kept import changes_protection, keep_protection, with_latest_protection
from agentcli.app.runtime import Runtime
from agentcli.app.session import Session
from agentcli.app.wake import as_settings
from agentcli.app.worktrees import worktree_of
from agentcli.config.resolve import Options, with_inherited
from agentcli.config.settings import Settings
from agentcli.core.errors import UsageError
from agentcli.jobs.store import JobStore
from agentcli.loop.run_context import Frontend
from agentcli.threads.origin import Origin
from agentcli.threads.state import StateFile
from agentcli.threads.thread import Thread


def resume_session(
    thread: Thread,
    given: Settings,
    frontend: Frontend,
    *,
    config: Path | None = None,
    agent: str | None = None,
) -> Session:
    """Makes a session in the directory, and with the config, agent and flags, of the thread's newest job or prompt.

    `attach` goes by the job, whose result it came for. A detached run goes by the prompt.
    """
    worktree_of(thread)  # this brings the origin up to date if the project has moved
    origin, given = Origin.load(thread.root, thread.id), _with_saved_approvals(thread, given)
    jobs = JobStore(thread.root).outstanding(thread.id)
    if jobs and not (origin and frontend.mode == "detached"):
        job = jobs[-1]
        settings = with_latest_protection(job.origin.get("settings", {}), origin)
        origin = Origin(job.cwd, job.origin.get("config"), job.agent_id, settings)
    is_changed = changes_protection(given)
    origin = origin or Origin(".", None, thread.last_agent or "", {})
    if origin.config and not (config or Path(origin.config).exists()):
        raise UsageError(
            f"{origin.config}, the config that this thread was using, is gone; name one with --config"
        )
    runtime = Runtime.load(config or origin.config, thread.root)
    if not (is_chosen := bool(agent)):
        given = with_inherited(origin.settings, given, f"thread {thread.id}")
        if origin.agent in runtime.config.all_agents:
            agent = origin.agent
        elif not (given.model or config):
            raise UsageError(
                f"{runtime.config_path} no longer has this thread's agent, {origin.agent}; name one with --agent"
            )
    session = runtime.session(
        agent or runtime.config.default_agent_name,
        Options(given),
        thread,
        frontend,
        origin.directory,
        is_agent_chosen=is_chosen,
    )
    if is_changed:
        keep_protection(thread, session.agent.origin)
    return session


def _with_saved_approvals(thread: Thread, given: Settings) -> Settings:
    """Adds what the thread's unfinished run was allowed, as the new session is about to resume it."""
    if not (run := StateFile(thread).read().run_to_resume(thread)):
        return given
    allow = list(dict.fromkeys([*run.approvals.allow, *given.allow]))
    return given.overlaid(as_settings({"allow": allow, "auto": run.approvals.auto and not given.no_auto}))

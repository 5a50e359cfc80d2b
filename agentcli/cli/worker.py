"""`worker`: run other machines' jobs on this one."""

import asyncio
import os
from typing import Annotated

from agentcli.app.worker import WorkerRegistry
from agentcli.cli.collector import resume_garbage_collection
from agentcli.cli.options import ConfigFile, option
from agentcli.config.file import load_config
from agentcli.config.paths import data_directory
from agentcli.core.errors import UsageError, unknown
from agentcli.core.messages import timestamp
from agentcli.jobs.store import JobStore
from agentcli.jobs.temporal import require_sdk
from agentcli.ui.report import print_info
from agentcli.ui.sanitize import one_line


def worker(
    runner: Annotated[str | None, option("NAME", "The runner to serve, if the config has several.")] = None,
    concurrency: Annotated[
        int | None,
        option("N", "Jobs at once. Default: jobs.global_concurrency, 10.", min=1, max=10_000),
    ] = None,
    config_file: ConfigFile = None,
) -> None:
    """Run a Temporal runner's jobs on this machine.

    SIGTERM or Ctrl-C lets the running ones finish.
    """
    config, path = load_config(config_file)
    if not config.runners:
        raise UsageError(f'{path} has no runner; add a table [runners.NAME] with engine = "temporal"')
    if runner is None and len(config.runners) > 1:
        raise UsageError(f"--runner is needed; choose from {', '.join(config.runners)}")
    name = next(iter(config.runners)) if runner is None else runner
    if name not in config.runners:
        raise UsageError(f"--runner: {unknown('runner', name, config.runners)}")
    require_sdk(UsageError)
    from agentcli.jobs.temporal.service import WorkerService

    os.environ["AGENTCLI_WORKER"] = name  # its sub-agents run this runner's tools right here
    home = data_directory()
    registry = WorkerRegistry(config, path, name, home)
    slots = concurrency or config.jobs.global_concurrency
    service = WorkerService(JobStore(home), config.runners[name], registry.job_for, slots, _log)
    resume_garbage_collection()
    has_agents = any(tool.is_agent for tool in registry.tools.values())
    asyncio.run(service.serve(list(registry.tools), has_agents=has_agents))


def _log(text: str) -> None:
    print_info(f"{timestamp()} {one_line(text, 1000)}")

"""Finishes the title and the indexing after an answer. What takes too long moves to a process of its own."""

import asyncio
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from agentcli.config.providers import ProviderConfig
from agentcli.config.settings import Settings
from agentcli.context.setup import ContextSetup
from agentcli.context.titles import TitleGenerator, generate_title
from agentcli.core.errors import explain
from agentcli.core.events import Notice
from agentcli.core.messages import Json
from agentcli.threads.store import ThreadStore
from agentcli.workspace.processes import start_module

if TYPE_CHECKING:
    from agentcli.context.recall import Recall

_TITLE_TIMEOUT = 120
_Work: TypeAlias = "TitleGenerator | Recall"


async def finish_or_detach(work: Sequence[_Work], setup: ContextSetup, *, aborted: bool) -> None:
    """Waits briefly for the work and detaches the rest. Failures are only warnings, as the answer is complete."""
    remaining: Json = {}

    async def finish(each: _Work) -> None:
        try:
            if not aborted:
                await asyncio.wait_for(each.finish(), each.timeout)
        except TimeoutError:
            remaining.update(each.remaining_work())
        except Exception as error:
            setup.notify(Notice("warning", f"{each.description} failed: {explain(error)}"))
        finally:
            if each.task:
                each.task.cancel()
                await asyncio.gather(each.task, return_exceptions=True)

    await asyncio.gather(*map(finish, work))
    if remaining and (thread := setup.thread):
        providers = {name: each.model_dump(exclude_unset=True) for name, each in setup.providers.items()}
        try:
            start_module(
                __name__, remaining | {"root": thread.root, "thread": thread.id, "providers": providers}
            )
        except OSError as error:
            setup.notify(Notice("warning", f"starting memory's background work failed: {explain(error)}"))


async def _main(remaining: Json) -> None:
    from agentcli.context.recall import finish_indexing  # a run with only titles on does not load the index

    thread = ThreadStore(Path(remaining["root"])).open(remaining["thread"])
    providers = {name: ProviderConfig.parse(table, name) for name, table in remaining["providers"].items()}
    work = [finish_indexing(remaining["recall"], thread, providers)] if "recall" in remaining else []
    if "title" in remaining:
        title = generate_title(thread, Settings.parse(remaining["title"], "title"), providers, lambda _: None)
        work.append(asyncio.wait_for(title, _TITLE_TIMEOUT))
    await asyncio.gather(*work, return_exceptions=True)  # the next run finds what is missing, and tries again


if __name__ == "__main__":
    os.nice(5)
    asyncio.run(_main(json.load(sys.stdin.buffer)))

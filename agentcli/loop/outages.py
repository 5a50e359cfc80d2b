"""Waiting out a long rate limit or an outage. The time of the next try is saved, so it outlasts the process."""

import asyncio
import time

from agentcli.core.errors import ProviderError
from agentcli.core.events import Notice
from agentcli.loop.run_context import RunContext
from agentcli.threads.state import Retry

_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 15 * 60.0
_LONGEST_OUTAGE = 24 * 3600.0
_CLOCK_POLL = 10  # a sleep does not count the time for which the machine is suspended


class Outage:
    """The tries of one request, after the provider's own quick retries."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._pause = _FIRST_PAUSE
        self._gives_up_at = min(time.time() + _LONGEST_OUTAGE, context.budget.deadline)

    async def plan_retry(self, error: ProviderError) -> bool:
        """Saves when to try again. Returns False if waiting would not help, or would outlast the run's time."""
        context, due = self._context, time.time() + max(error.retry_after or 0, self._pause)
        if not (error.is_temporary and context.retries_through_outages and due < self._gives_up_at):
            return False
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        context.progress.retry = Retry(at=due, cause=str(error).partition("\n")[0])
        await context.progress.save()
        return True

    async def wait(self) -> bool:
        """Waits for the retry that this run or the one before it planned. Returns whether there was one."""
        progress = self._context.progress
        if not (retry := progress.retry):
            return False
        self._context.emit(Notice("info", retry.summary))
        while (left := retry.at - time.time()) > 0:
            await asyncio.sleep(min(left, _CLOCK_POLL))
        progress.retry = None
        await progress.save()
        return True

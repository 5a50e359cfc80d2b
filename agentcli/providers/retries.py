"""Decides whether a failed request is sent again, and after how long."""

import random
import time

from agentcli.providers.failures import Failure
from agentcli.providers.model import Request

PATIENCE = 120.0  # seconds of quick retries with nobody watching; the run itself waits out a longer outage
_LONGEST_PAUSE = 60.0
_MAX_RESTARTS = 3  # each one pays for the answer again


class Retries:
    """The retries of one request."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._count = self._restarts = 0
        self._renewed_at: int | None = None
        self._deadline: float | None = None

    def may_renew_key(self) -> bool:
        """A key is renewed once, and once more after each wait, during which it may have expired."""
        is_due, self._renewed_at = self._renewed_at != self._count, self._count
        return is_due

    def may_restart(self, has_text_or_calls: bool) -> bool:
        """Whether an answer that has begun may start again. A reader of its text would get that twice."""
        self._restarts += 1
        within_limit = self._restarts <= max(_MAX_RESTARTS, self._request.max_retries)
        return within_limit and (self._request.retries_through_outages or not has_text_or_calls)

    def next_wait(self, failure: Failure) -> tuple[float, str] | None:
        """Returns the seconds to wait and a few words on the retry, or None to give up."""
        delay = failure.delay(self._count) if self._count < self._request.max_retries else None
        self._count += 1
        if self._request.retries_through_outages and failure.retry and failure.cause is None:
            return self._patient_wait(failure, delay)
        if delay is None:
            return None
        return delay, f"retry {self._count} of {self._request.max_retries} in {delay:.1f}s"

    def _patient_wait(self, failure: Failure, delay: float | None) -> tuple[float, str] | None:
        self._deadline = self._deadline or time.monotonic() + PATIENCE
        left = self._deadline - time.monotonic()
        if delay is None:
            # The pause grows even if the server asks for none, so that it is not flooded for minutes.
            pause = min(0.25 * 2.0 ** min(self._count, 10), _LONGEST_PAUSE) * random.uniform(0.75, 1)
            delay = max(pause, failure.retry_after or 0)
        if delay > left:
            return None
        return delay, f"retry {self._count} in {delay:.1f}s"

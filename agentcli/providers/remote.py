"""A model that is reached over HTTP: sends one request in any protocol, and retries it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from agentcli.config.providers import Prices, check_headers
from agentcli.core.errors import ContextOverflow, ProviderError, UsageError
from agentcli.core.events import Notice
from agentcli.core.messages import Json, Message, Usage, encode, to_json
from agentcli.providers.context_window import OLLAMA_FIX, ROOMY_WINDOW, ContextWindow
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import Failure
from agentcli.providers.fitting import fit, take_options
from agentcli.providers.history import DIGEST_KEY, repair
from agentcli.providers.limits import ArgumentsTooLarge
from agentcli.providers.model import (
    CallStart,
    Delta,
    Event,
    Finish,
    PartEnd,
    Request,
    Restart,
    SearchPart,
    Warnings,
)
from agentcli.providers.reading import join_deltas, read_response
from agentcli.providers.refusals import Refusals, effort_warnings
from agentcli.providers.retries import Retries
from agentcli.providers.wire import ProtocolModule, Reader

if TYPE_CHECKING:
    from agentcli.providers.connection import Connection

_MAX_PAUSES = 10
_IMPLAUSIBLE_BYTES_PER_TOKEN = 10  # prose and code run at 3 to 5


@dataclass(eq=False)
class _Answer:
    """One answer so far. It takes several requests if the provider pauses, or one of them fails."""

    usage: Usage = field(default_factory=Usage)
    paused: Sequence[Json] = ()
    pauses: int = 0
    feedback: Sequence[Message] = ()  # tells the model why its provider refused a tool call
    has_new_parts: bool = False  # since its last pause
    has_text_or_calls: bool = False

    def note(self, event: Event) -> None:
        if not isinstance(event, Notice):
            self.has_new_parts = True
            if isinstance(event, CallStart) or (isinstance(event, Delta) and event.kind == "text"):
                self.has_text_or_calls = True


@dataclass(repr=False)  # a repr would show the key
class _Attempt:
    """One HTTP request, ready to be sent."""

    request: Request  # without what the provider has refused, but with its history as stored
    url: str
    key: str
    body: Json
    reader: Reader
    digest: str | None
    warnings: list[str]
    warnings_if_accepted: list[str]  # several efforts may be tried, and only the last is worth a warning


class RemoteModel:
    def __init__(self, endpoint: Endpoint, protocol: ProtocolModule) -> None:
        self.name = endpoint.name
        self._endpoint = endpoint
        self._protocol = protocol
        self._connection: Connection | None = None
        self._warnings = Warnings(endpoint.name)
        self._refusals = Refusals(endpoint)
        self._window = ContextWindow(endpoint)
        self._cut_last_answer = False

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        endpoint = await self._with_credentials(request)
        if endpoint.quirks.truncates_prompts:
            for warning in await self._refuse_overflow(request):
                yield warning
        answer, retries = _Answer(), Retries(request)
        while True:
            attempt = self._prepare(request, endpoint, answer)
            reader = attempt.reader
            try:
                async with aclosing(self._send(attempt, endpoint)) as batches:
                    async for events in batches:
                        for event in events:
                            answer.note(event)
                            yield event
            except Failure as failure:
                if answer.has_new_parts:  # a request that gave nothing is not charged for
                    answer.usage += self._usage(reader)
                if isinstance(failure, ArgumentsTooLarge) and not self._cut_last_answer:
                    # The model is told through the call's result. If it does the same again, the run fails.
                    self._cut_last_answer = True
                    yield Finish("tool-calls", answer.usage)
                    return
                async with aclosing(self._recover(failure, attempt, endpoint, answer, retries)) as recovery:
                    async for event in recovery:
                        yield event
                continue
            answer.usage += self._usage(reader)
            if not reader.paused_answer:
                break
            if answer.pauses == _MAX_PAUSES:
                yield Notice("warning", f"{self.name} paused its answer more than {_MAX_PAUSES} times")
                break
            answer.paused, answer.pauses, answer.has_new_parts = (
                reader.paused_answer,
                answer.pauses + 1,
                False,
            )
        self._cut_last_answer = False
        reason = reader.stopped_early or ("tool-calls" if reader.has_calls else "stop")
        yield Finish(reason, answer.usage, reader.filled_context)

    async def context_window(self, needed: float) -> int | None:
        return await self._window.find(needed)

    async def aclose(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.aclose()

    async def _refuse_overflow(self, request: Request) -> list[Notice]:
        """Refuses a request that Ollama would cut without a word, and warns of a small window."""
        needed = request.estimated_tokens()
        if not (window := await self._window.find(needed)):
            return []
        problem = f"has a context window of only {window:,} tokens"
        if needed > window:
            raise ContextOverflow(
                f"{self.name} {problem}, and the request has about {needed:,}; {OLLAMA_FIX}"
            )
        warning = f"{problem}, so the thread will often be summarised; {OLLAMA_FIX}"
        return self._warnings.fresh([warning] if window < ROOMY_WINDOW else [])

    async def _with_credentials(self, request: Request) -> Endpoint:
        if self._endpoint.key.needs_command:  # a fallback's key command waits until the fallback is needed
            await asyncio.to_thread(self._endpoint.key.load)
        try:
            headers = check_headers(request.headers)
        except ValueError as error:
            raise UsageError(f"headers: {error}") from None
        return replace(self._endpoint, headers={**self._endpoint.headers, **headers})

    async def _recover(
        self, failure: Failure, attempt: _Attempt, endpoint: Endpoint, answer: _Answer, retries: Retries
    ) -> AsyncGenerator[Event, None]:
        """Gets ready for another attempt: with a new key, a changed request, or a wait. Or else raises."""
        summary, error = failure.summary(endpoint), failure.error(endpoint)
        if not answer.has_new_parts:
            if (
                failure.status == 401
                and retries.may_renew_key()
                and await self._renew_key(attempt.key, error)
            ):
                return
            if (dropped := self._refusals.learn(failure, attempt.request, attempt.body)) is not None:
                if dropped:
                    yield Notice("warning", f"{summary} (trying without {dropped})")
                return
        elif not retries.may_restart(answer.has_text_or_calls):
            raise error from None
        if (wait := retries.next_wait(failure)) is None:
            raise error from None
        delay, retrying = wait
        if answer.has_new_parts:
            retrying += "; the answer starts again"
            answer.paused, answer.has_new_parts, answer.has_text_or_calls = (), False, False
            yield Restart()
        if failure.cause == "bad-call":
            answer.feedback = [
                Message.user(f"Your tool call was refused. Correct it and call again.\n{summary}")
            ]
        yield Notice("warning", f"{summary} ({retrying})")
        await asyncio.sleep(delay)

    async def _renew_key(self, refused: str, refusal: ProviderError) -> bool:
        try:
            return await asyncio.to_thread(self._endpoint.key.renew, refused)
        except UsageError as error:
            refusal.args = (f"{str(refusal).splitlines()[0]}\n{error}",)
            raise refusal from None

    def _prepare(self, request: Request, endpoint: Endpoint, answer: _Answer) -> _Attempt:
        warnings: list[str] = []
        request = replace(
            request, messages=[*request.messages, *answer.feedback], paused_answer=answer.paused
        )
        asked, options = take_options(request, endpoint.provider, warnings)
        allowed, endpoint = self._refusals.fit(asked, endpoint)
        fitted, options = fit(allowed, options, endpoint, self._refusals.files, warnings)
        sent, digest = repair(fitted, endpoint, self._refusals.signed_ids)
        url, body = self._protocol.build_request(sent, endpoint, options, warnings)
        reader, body = self._protocol.Reader(sent, endpoint), self._refusals.strip(body)
        return _Attempt(
            allowed, url, endpoint.key.value, body, reader, digest, warnings, effort_warnings(asked, allowed)
        )

    async def _send(self, attempt: _Attempt, endpoint: Endpoint) -> AsyncGenerator[Sequence[Event], None]:
        """Sends one request and yields its events, one list for each network read."""
        from agentcli.providers.connection import Connection  # httpx would slow the start of a chat

        yield self._warnings.fresh(attempt.warnings)
        body, reader = encode(to_json(attempt.body)), attempt.reader
        self._connection = self._connection or Connection(self._endpoint)
        chunks = self._connection.send(attempt.url, endpoint.all_headers(), body)
        async with aclosing(chunks), aclosing(read_response(chunks, reader, endpoint)) as batches:
            async for events in batches:
                if attempt.warnings_if_accepted and (events or reader.complete):
                    yield self._warnings.fresh(attempt.warnings_if_accepted)
                for event in events if attempt.digest else ():
                    if isinstance(event, PartEnd | SearchPart) and event.native:
                        event.native = event.native | {DIGEST_KEY: attempt.digest}
                yield join_deltas(events) if attempt.request.joins_deltas else events
        if endpoint.quirks.truncates_prompts and _seems_truncated(attempt.request, reader.usage, len(body)):
            yield self._warnings.fresh([f"seems to have read only part of the conversation; {OLLAMA_FIX}"])

    def _usage(self, reader: Reader) -> Usage:
        prices = self._endpoint.config.prices.get(self._endpoint.model)
        return _with_cost(replace(reader.usage, cache_write_tokens=reader.cache_writes), prices)


def _seems_truncated(request: Request, usage: Usage, sent_bytes: int) -> bool:
    text_bytes = sent_bytes - sum(len(file.data) for m in request.messages for file in m.files)
    # No context window is as small as a thousand tokens, so a lower count has another cause.
    return 1000 < usage.input_tokens < text_bytes / _IMPLAUSIBLE_BYTES_PER_TOKEN


def _with_cost(usage: Usage, prices: Prices | None) -> Usage:
    """Sets the cost from configured prices, which override the reported cost. Needs token counts."""
    if prices is None or not usage.total_tokens:
        return usage
    priced_tokens = [
        (usage.input_tokens - usage.cached_input_tokens - usage.cache_write_tokens, prices.input),
        (usage.cached_input_tokens, prices.cached_input),
        (usage.cache_write_tokens - usage.cache_write_1h_tokens, prices.cache_write),
        (
            usage.cache_write_1h_tokens,
            2 * prices.input if prices.cache_write_1h is None else prices.cache_write_1h,
        ),
        (usage.output_tokens, prices.output),
    ]
    cost = sum(tokens * (prices.input if price is None else price) for tokens, price in priced_tokens)
    return replace(usage, cost=round(cost / 1e6, 10))

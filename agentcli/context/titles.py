"""Generates a title for a thread that has none, once the answer has started."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from itertools import islice

from agentcli.config.providers import ProviderConfig
from agentcli.config.settings import Settings
from agentcli.context.setup import ContextSetup
from agentcli.context.side_request import CutShort, Spend, ask
from agentcli.core.messages import Json, Usage
from agentcli.providers import catalog
from agentcli.threads.replay import as_title
from agentcli.threads.thread import Thread

_INSTRUCTIONS = (
    "Write a title of at most eight words for a conversation that starts with the user's message, in its "
    "language. Do not answer the message. Write only the title."
)
_LONGEST_OPENING = 2_000
_LONGEST_TITLE = 80
_MAX_MESSAGES = 40  # a longer thread gets no title, so that it is not searched for one on every run


class TitleGenerator:
    description = "the title"

    def __init__(self, setup: ContextSetup, thread: Thread, spend: Spend) -> None:
        self._setup = setup
        if name := setup.settings.memory.generate_title.model:
            catalog.check_model(name, setup.providers)
        # An embedded model has one engine, which the answer needs, and is too large to load a second time.
        self._embedded = catalog.is_embedded(name or setup.model.name, setup.providers)
        self.timeout = 10.0 if self._embedded else 1.0
        self._thread = thread
        self._spend = spend
        self._answered = False
        self.task: asyncio.Task[None] | None = None

    def on_answer_started(self) -> None:
        self._answered = True
        if not self._embedded:
            self._start()

    async def finish(self) -> None:
        if self._answered:
            await self._start()

    def remaining_work(self) -> Json:
        if self._embedded:
            return {}
        settings = self._setup.settings
        needed = {"model", "base_url", "headers", "provider_options", "max_retries", "memory"}
        return {"title": settings.model_dump(include=needed, exclude_unset=True) | {"model": settings.model}}

    def _start(self) -> asyncio.Task[None]:
        if self.task is None:
            title = generate_title(self._thread, self._setup.settings, self._setup.providers, self._spend)
            self.task = asyncio.create_task(title)
        return self.task


async def generate_title(
    thread: Thread, settings: Settings, providers: Mapping[str, ProviderConfig], spend: Spend
) -> None:
    if any(islice(thread.newest_first(), _MAX_MESSAGES, None)):
        return
    if thread.details().has_own_title or not (prompt := thread.first_prompt()):
        return
    options = settings.memory.generate_title
    if options.model:  # the run's headers and address are for the run's provider
        settings = Settings.model_construct(model=options.model, provider_options=settings.provider_options)
    assert settings.model
    model = catalog.open_model(settings.model, providers, base_url=settings.base_url, defer_key_command=True)
    details: Json = {"model": model.name}

    def count(usage: Usage) -> None:
        spend(usage)
        details["usage"] = usage.dump()

    try:
        async with aclosing(model):
            opening = "\n".join([prompt.text, *(file.name for file in prompt.files)])[
                :_LONGEST_OPENING
            ].strip()
            answer = await ask(model, settings, options.instructions or _INSTRUCTIONS, opening, count)
    except CutShort as cut:
        if "\n" not in (answer := cut.text.lstrip()):  # else the first line, which is the title, is whole
            await _store(thread, details)
            raise
    title = as_title(answer.splitlines()[0].strip('#*"“”` '), _LONGEST_TITLE)
    await _store(thread, details | {"title": title, "generated": True})


async def _store(thread: Thread, details: Json) -> None:
    writer = Thread(thread.path, thread.id, thread.resource)  # takes its own lock, so it waits for the turn
    async with writer.locked():
        if not writer.is_empty:  # else it was deleted meanwhile
            writer.add_details(details)

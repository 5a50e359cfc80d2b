"""Asks a model for a summary or a title. Nothing of the exchange is stored or shown."""

from collections.abc import Callable
from contextlib import aclosing

from agentcli.config.providers import ModelSettings
from agentcli.config.settings import Settings
from agentcli.core.errors import ContextOverflow, ProviderError
from agentcli.core.events import Notice
from agentcli.core.messages import Message, Usage
from agentcli.providers.model import Delta, Finish, Model, Request, Restart

Spend = Callable[[Usage], None]


class CutShort(ProviderError):
    """The answer reached the model's output limit. `text` is as much of it as came."""

    def __init__(self, model: str, text: str) -> None:
        super().__init__(f"{model} reached its output limit before it had finished")
        self.text = text


async def ask(
    model: Model,
    settings: Settings,
    instructions: str,
    text: str,
    spend: Spend,
    on_notice: Callable[[Notice], None] = lambda _: None,
    retries_through_outages: bool = False,
) -> str:
    """Returns the model's whole answer. The agent's stop sequences, length limit and sampling settings are not used."""
    request = Request(
        [Message.user(text)],
        ModelSettings.model_construct(),
        instructions,
        max_retries=settings.max_retries,
        retries_through_outages=retries_through_outages,
        headers=settings.headers,
        provider_options=settings.provider_options,
    )
    pieces: list[str] = []
    async with aclosing(model.stream(request)) as events:
        async for event in events:
            if isinstance(event, Delta) and event.kind == "text":
                pieces.append(event.text)
            elif isinstance(event, Restart):
                pieces.clear()
            elif isinstance(event, Notice):
                on_notice(event)
            elif isinstance(event, Finish):
                spend(event.usage)
                if event.filled_context:
                    raise ContextOverflow(f"{model.name} filled its context window")
                if event.reason == "length":
                    raise CutShort(model.name, "".join(pieces))
                if event.reason in ("error", "content-filter", "aborted"):
                    raise ProviderError(f"{model.name} stopped early ({event.reason})")
    if answer := "".join(pieces).strip():
        return answer
    raise ProviderError(f"{model.name} gave an empty answer")

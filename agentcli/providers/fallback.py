"""A chain of models: when one has used up its retries, the next one answers."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from agentcli.core.errors import ContextOverflow, ProviderError
from agentcli.core.events import Notice
from agentcli.providers.model import Event, Fallback, Model, Request, Restart, Warnings


class FallbackModel:
    def __init__(self, models: Sequence[Model], unusable: Sequence[str]) -> None:
        """Tries `models` in order. `unusable` holds the reason for each fallback that was left out."""
        self.name = models[0].name
        self._models = models
        self._current = 0  # the model that last answered, so that later steps skip the failing ones
        self._unusable = [f"is without one of its fallbacks: {problem}" for problem in unusable]
        self._warnings = Warnings(self.name)

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        for warning in self._warnings.fresh(self._unusable):
            yield warning
        order = [*self._models[self._current :], *self._models[: self._current]]
        # A patient request tries every model quickly before it waits for any of them.
        tries = [(model, False) for model in order] + [
            (model, True) for model in order if request.retries_through_outages
        ]
        waits: dict[str, float | None] = {}  # what each model that may recover asked for
        for index, (model, retries_through_outages) in enumerate(tries):
            successor = tries[index + 1][0] if index + 1 < len(tries) else None
            if self._current or index:
                yield Fallback(model.name)
            fitted = self._request_for(
                model, replace(request, retries_through_outages=retries_through_outages)
            )
            if request.headers and not fitted.headers:
                withheld = f"keeps its headers from {model.name}: they may hold a key"
                for warning in self._warnings.fresh([withheld]):
                    yield warning
            began = False
            try:
                async with aclosing(model.stream(fitted)) as events:
                    async for event in events:
                        began = began or not isinstance(event, Notice)
                        yield event
            except ProviderError as error:
                if error.is_temporary:
                    waits[model.name] = error.retry_after
                if waits and not successor and type(error) is ProviderError:
                    error.is_temporary = True
                    error.retry_after = min(waits.values(), key=lambda wait: wait or 0)
                # On a context overflow the caller shortens the conversation, so do not fall back.
                if (
                    (began and not request.retries_through_outages)
                    or not successor
                    or isinstance(error, ContextOverflow)
                ):
                    raise
                if began:
                    yield Restart()
                yield Notice("warning", f"{str(error).splitlines()[0]} (falling back to {successor.name})")
            else:
                self._current = self._models.index(model)
                return

    async def context_window(self, needed: float) -> int | None:
        return await self._models[self._current].context_window(needed)

    async def aclose(self) -> None:
        self._current = 0
        for model in self._models:
            await model.aclose()

    def _request_for(self, model: Model, request: Request) -> Request:
        """Removes the headers and options meant for other providers in the chain, which avoids false warnings."""
        others = {_provider(other) for other in self._models} - {_provider(model)}
        options = {name: each for name, each in request.provider_options.items() if name not in others}
        headers = request.headers if _provider(model) == _provider(self) else {}
        return replace(request, headers=headers, provider_options=options)


def _provider(model: Model) -> str:
    return model.name.partition("/")[0]

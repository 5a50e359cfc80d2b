"""Finds how many tokens a model takes: from the server that runs it, the price data, or its vendor's list."""

import asyncio
from contextlib import suppress

from agentcli.core.errors import AgentError
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.vendors import VENDORS

OLLAMA_FIX = "start Ollama with OLLAMA_CONTEXT_LENGTH=64000, or raise the context length in its app"
ROOMY_WINDOW = 32_000  # the user is warned of a smaller one
# A smaller request is not worth a look-up. The few hosted models that it overflows refuse it, which is handled.
_FITS_HOSTED = 24_000
_FITS_OLLAMA = 1_000
_LISTING_SECONDS = 10


class ContextWindow:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._tokens: int | None = None
        self._is_looked_up = False

    async def find(self, needed: float) -> int | None:
        """Returns the window, or None if it is unknown or `needed` tokens are too few to ask."""
        if self._endpoint.quirks.truncates_prompts:
            # It is asked each time, as the user may restart it with a larger window.
            return await self._from_ollama() if needed > _FITS_OLLAMA else None
        if needed > _FITS_HOSTED and not self._is_looked_up:
            from agentcli.providers import prices

            known = await asyncio.to_thread(prices.context_window, self._endpoint.name)
            self._tokens, self._is_looked_up = known or await self._from_listing(), True
        return self._tokens

    async def _from_ollama(self) -> int | None:
        from agentcli.providers import queries

        with suppress(AgentError):  # the request itself will report what is wrong
            return await queries.ollama_window(self._endpoint)
        return None

    async def _from_listing(self) -> int | None:
        from agentcli.providers import queries

        endpoint = self._endpoint
        if (endpoint.config.quirks or endpoint.provider) in VENDORS:
            with suppress(AgentError, TimeoutError):
                async with asyncio.timeout(_LISTING_SECONDS):
                    listed = await queries.list_models(endpoint, retries=0)
                return next((each["contextTokens"] for each in listed if each["id"] == endpoint.model), None)
        return None

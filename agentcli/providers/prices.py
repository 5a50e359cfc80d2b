"""What requests cost: as reported or configured, or else estimated from the list prices in genai-prices.

Only the library's bundled data is used. It takes a tenth of a second to load, so it is imported on use.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentcli.config.providers import ProviderConfig
from agentcli.core.messages import Json, Usage
from agentcli.providers.vendors import VENDORS
from agentcli.threads import spending
from agentcli.threads.index import Database
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_CLOUD_SELLERS = {"bedrock": "aws", "vertex": "google"}  # as the price data calls them
_REPORT_COST = ("openrouter", "xai")
# Nobody can host these for themselves, so behind a gateway of any name their maker's price is a fair estimate.
_CLOSED_MODEL = re.compile(r"claude|gemini|grok|gpt-\d|o\d")


def estimate(usage: Usage, model: str | None) -> float | None:
    """Estimates one request's cost in dollars. Returns None if `model`, as PROVIDER/NAME, has no list price."""
    prices = _list_prices(model or "")
    if "input_mtok" not in prices:
        return None
    cached, written = usage.cached_input_tokens, usage.cache_write_tokens
    for_an_hour = usage.cache_write_1h_tokens if "cache_write_1h_mtok" in prices else 0
    counts = {
        "input_mtok": max(0, usage.input_tokens - cached - written),
        "cache_read_mtok": cached,
        "cache_write_mtok": written - for_an_hour,
        "cache_write_1h_mtok": for_an_hour,
        "output_mtok": usage.output_tokens,
    }
    # The library's `calc_price` gives the same result, but is too slow to call for every stored request.
    cost = sum(
        count * _rate(prices.get(kind, prices["input_mtok"]), usage.input_tokens)
        for kind, count in counts.items()
    )
    return round(cost / 1e6, 10)


def with_estimate(usage: Usage, model: str | None) -> Usage:
    """Gives one request's usage an estimated cost, unless it has a reported or configured one."""
    if usage.cost is not None or not usage.total_tokens or (cost := estimate(usage, model)) is None:
        return usage
    return replace(usage, cost=cost, cost_is_estimate=True)


def can_price(model: str, providers: Mapping[str, ProviderConfig]) -> bool:
    """Whether a model's requests will have a cost: a configured, a reported or an estimated one."""
    provider, _, name = model.partition("/")
    config = providers.get(provider) or ProviderConfig.model_construct()
    reports_cost = (config.quirks or provider) in _REPORT_COST
    return name in config.prices or reports_cost or estimate(Usage(), model) is not None


def context_window(model: str) -> int | None:
    """The most input tokens that a well-known model takes."""
    known = _find(model)
    return known.context_window if known else None


def thread_usage(thread: Thread) -> Json:
    """Totals what a thread and its sub-agents have used. `cost` is missing if no price is known."""
    return _dump(_total_of(thread.path) + sub_agents_usage(ThreadStore(thread.root), thread.id))


def sub_agents_usage(store: ThreadStore, thread_id: str, since: str = "") -> Usage:
    """Totals what a thread's sub-agents have used, in all or since a time in ISO 8601."""
    _, *below = spending.with_sub_agents(thread_id, store.sub_agents_of)
    return sum((_total_of(store.path(each), since) for each in below), Usage())


def add_usage(database: Database, root: Path, listed: list[Json]) -> list[Json]:
    """Adds `usage` to each thread of a listing from the index. Only files that have changed are read."""
    totals = spending.indexed_totals(database, root, [each["threadId"] for each in listed], _total_of)
    return [each | {"usage": _dump(total)} for each, total in zip(listed, totals, strict=True)]


def format_cost(usage: Json, digits: int = 2) -> str:
    """Formats the cost in a dumped `Usage` as "$0.12", as "~$0.12" for an estimate, or as "-" if it is unknown."""
    if (cost := usage.get("cost")) is None:
        return "-"
    digits = max(digits, 4) if 0 < cost < 0.01 else digits
    return f"{'~' if usage.get('costIsEstimate') else ''}${cost:,.{digits}f}"


def _total_of(path: Path, since: str = "") -> Usage:
    return sum((with_estimate(usage, model) for usage, model in spending.requests_in(path, since)), Usage())


def _dump(total: Usage) -> Json:
    return total.dump() | {"costIsEstimate": total.cost_is_estimate}


@cache
def _find(model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    provider, _, name = model.partition("/")
    own = _CLOUD_SELLERS.get(provider, provider)
    sellers = [own, None] if provider not in VENDORS and _CLOSED_MODEL.match(name) else [own]
    for seller in sellers:
        with suppress(LookupError):
            return get_snapshot().find_provider_model(name, None, seller, None)[1]
    return None


@cache
def _list_prices(model: str) -> dict[str, Any]:
    known = _find(model) if model else None
    prices = vars(known.get_prices(datetime.now(UTC))) if known else {}
    return {kind: price for kind, price in prices.items() if price is not None}


def _rate(price: Any, input_tokens: int) -> float:
    """Dollars for a million tokens. Some models charge more for all of a request once its input is long."""
    if not hasattr(price, "tiers"):
        return float(price)
    return float(next((tier.price for tier in price.tiers[::-1] if input_tokens > tier.start), price.base))

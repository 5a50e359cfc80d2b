"""The turns, tokens, money and time that a prompt may use, with its follow-up turns and sub-agents.

Sub-agents are other processes, so from the first one on, everybody appends their spending to one ledger file.
A line holds turns and tokens, and then dollars if there is a limit on them.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import TypeVar

from agentcli.config.file import Config
from agentcli.config.providers import ProviderConfig
from agentcli.config.settings import AgentConfig, Settings
from agentcli.core.errors import UsageError
from agentcli.core.files import open_private
from agentcli.core.launch import Delegation, SharedBudget
from agentcli.core.messages import Usage, new_id
from agentcli.threads.state import SavedBudget, Spent

Number = TypeVar("Number", int, float)


def require_prices(
    model: str, settings: Settings, sub_agents: list[str], config: Config, delegation: Delegation | None
) -> None:
    """Refuses a limit on cost if the model, a fallback or a sub-agent's model has no known price."""
    if not (settings.max_cost or (delegation and delegation.get("budget", {}).get("maxCost"))):
        return
    from agentcli.providers import prices

    # With a base URL, models are not named as PROVIDER/NAME. `Budget` stops the run if such a one has no price.
    models = [model, *([] if settings.base_url else settings.fallback_models)]
    for agent in _with_their_sub_agents(sub_agents, config):
        models += [] if agent.base_url else [*filter(None, [agent.model]), *agent.fallback_models]
    for name in models:
        if not prices.can_price(name, config.providers):
            provider, _, short = name.partition("/")
            raise UsageError(
                f"--max-cost needs a price, and none is known for {name}. Use --max-total-tokens, or give dollars "
                f"for a million tokens under [providers.{provider}]:\n"
                f'  prices."{short}" = {{ input = 1.0, output = 4.0 }}'
            )


def _with_their_sub_agents(names: list[str], config: Config) -> list[AgentConfig]:
    found = list(names)
    for name in found:  # this also visits what it appends
        found += [each for each in config.agents[name].agents if each not in found]
    return [config.agents[name] for name in found]


class Budget:
    def __init__(
        self, settings: Settings, inherited: SharedBudget, root: Path, providers: Mapping[str, ProviderConfig]
    ) -> None:
        self.deadline = inf
        self._settings = settings
        self._inherited = inherited
        # These three are for all agents together.
        self._max_turns = inherited.get("maxTurns", settings.max_turns)
        self._max_tokens = inherited.get("maxTotalTokens", settings.max_total_tokens)
        self._max_cost = inherited.get("maxCost", settings.max_cost)
        self._root = root
        self._ledger = Path(inherited["ledger"]) if inherited.get("ledger") else None
        self._spent = Spent()
        self._last_model: str | None = None
        self._unpriced: str | None = None  # a model that answered at a cost that could not be known

    def start_clock(self) -> None:
        self.deadline = min(time.time() + self._settings.timeout, self._inherited.get("deadline") or inf)

    def count_turn(self) -> None:
        self._spend(Spent(turns=int(self._inherited.get("countsTurns", True))))

    def charge(self, usage: Usage, model: str | None) -> None:
        """Counts a request. A remote sub-agent names no model, and is taken to use its caller's."""
        self._last_model = model or self._last_model
        has_cost_limit = self._max_cost or self._settings.max_cost
        self._spend(Spent(tokens=usage.total_tokens, cost=self._cost_of(usage) if has_cost_limit else 0))

    def share(self, *, with_deadline: bool) -> SharedBudget:
        """Returns what a sub-agent needs in order to stay within the same limits."""
        if self._ledger is None:
            self._ledger = self._root / "budgets" / new_id()
            self._record(self._spent)
        spent = self._spent_by_all()
        return SharedBudget(
            maxTurns=self._max_turns,
            maxTotalTokens=self._max_tokens,
            maxCost=self._max_cost,
            ledger=str(self._ledger),
            deadline=self.deadline if with_deadline and self.deadline < inf else None,
            spent=(spent.turns, spent.tokens),
        )

    def snapshot(self) -> SavedBudget:
        return SavedBudget(
            spent=self._spent,
            spent_by_all=self._spent_by_all(),
            ledger=self._ledger.name if self._ledger else None,
            deadline=self.deadline if self.deadline < inf else None,
        )

    def restore(self, saved: SavedBudget) -> None:
        """Goes on from what a run has used. Its deadline also binds every later run of this budget."""
        self._spent, self.deadline = saved.spent, min(self.deadline, saved.deadline or inf)
        self._inherited = SharedBudget(deadline=saved.deadline)
        self._ledger = self._root / "budgets" / saved.ledger if saved.ledger else None
        if self._ledger and not self._ledger.exists():  # it was removed, as no sub-agent was left
            self._record(saved.spent_by_all)

    def turn_limit(self) -> str | None:
        """Says why no further turn may start, or returns None if one may."""
        if limit := _reached(
            (self._settings.max_turns, self._spent.turns), (self._max_turns, self._spent_by_all().turns)
        ):
            return f"stopped after {limit} turns; raise --max-turns"
        return self.token_limit()

    def token_limit(self) -> str | None:
        """Says why no further request may be sent, or returns None if one may."""
        settings, own, everybody = self._settings, self._spent, self._spent_by_all()
        if tokens := _reached((settings.max_total_tokens, own.tokens), (self._max_tokens, everybody.tokens)):
            return f"stopped at the limit of {tokens:,} tokens; raise --max-total-tokens"
        if dollars := _reached((settings.max_cost, own.cost), (self._max_cost, everybody.cost)):
            return f"stopped at the limit of ${dollars:g}; raise --max-cost"
        if self._unpriced:
            return f"stopped because --max-cost cannot be kept: {self._unpriced} did not say what it used or cost"
        return None

    def remove_ledger(self) -> None:
        """Removes the ledger if it is ours. No sub-agent may be left running."""
        if self._ledger and not self._inherited.get("ledger"):
            self._ledger.unlink(missing_ok=True)

    def _cost_of(self, usage: Usage) -> float:
        from agentcli.providers import prices

        cost = prices.with_estimate(usage, self._last_model).cost
        if cost is None:
            self._unpriced = self._last_model
        return cost or 0

    def _spent_by_all(self) -> Spent:
        with suppress(FileNotFoundError):
            if self._ledger:
                total = Spent()
                for turns, tokens, *cost in map(bytes.split, self._ledger.read_bytes().splitlines()):
                    total = total.plus(
                        Spent(turns=int(turns), tokens=int(tokens), cost=sum(map(float, cost)))
                    )
                return total
        return self._spent

    def _spend(self, more: Spent) -> None:
        self._spent = self._spent.plus(more)
        self._record(more)

    def _record(self, spent: Spent) -> None:
        if self._ledger:
            line = f"{spent.turns} {spent.tokens}" + (f" {spent.cost}\n" if spent.cost else "\n")
            with open(open_private(self._ledger, os.O_WRONLY | os.O_APPEND), "wb") as ledger:
                ledger.write(line.encode())


def _reached(*limits_and_spending: tuple[Number | None, Number]) -> Number | None:
    return next((limit for limit, spent in limits_and_spending if limit and spent >= limit), None)

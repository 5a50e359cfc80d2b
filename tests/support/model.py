"""Runs model steps in this process, which is the cheap way to cover many kinds of stream."""

import asyncio
import json
import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from agentcli.config.providers import ModelSettings, ProviderConfig
from agentcli.core.errors import AgentError
from agentcli.core.events import Notice
from agentcli.core.messages import File, Message
from agentcli.loop.step import Step as RunStep
from agentcli.providers.catalog import key_variables, open_model
from agentcli.providers.model import CallDelta, CallStart, Delta, Finish, Request
from agentcli.providers.vendors import VENDORS

KEY = "sk-test-0123456789"
PNG = File.of("dot.png", "image/png", b"\x89PNG\r\n\x1a\n\0")
PDF = File.of("paper.pdf", "application/pdf", b"%PDF-1.7\n\0")


@pytest.fixture
def no_keys(monkeypatch):
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]
    clouds = [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUD_ML_", "ANTHROPIC_"))]
    addresses = [vendor.url_variable or vendor.host_variable for vendor in VENDORS.values()]
    for name in [*key_variables({}), *filter(None, addresses), *proxies, *clouds]:
        monkeypatch.delenv(name, raising=False)


@dataclass
class Step:
    events: list = field(default_factory=list)
    error: str | None = None
    error_type: type | None = None

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def text(self):
        return "".join(delta.text for delta in self.of(Delta) if delta.kind == "text")

    @property
    def reasoning(self):
        return "".join(delta.text for delta in self.of(Delta) if delta.kind == "reasoning")

    @property
    def calls(self):
        """Each call's name and its arguments as written."""
        return [
            (call.name, "".join(delta.arguments for delta in self.of(CallDelta) if delta.id == call.id))
            for call in self.of(CallStart)
        ]

    @property
    def notices(self):
        return [notice.message for notice in self.of(Notice)]

    @property
    def finish(self):
        assert self.error is None
        assert self.of(Finish) == self.events[-1:]
        return self.events[-1]


def request(*messages, settings=None, **options):
    return Request(messages or [Message.user("Hi")], ModelSettings(**settings or {}), **options)


def model_at(server, provider="mock", model="m", **config):
    """A model of a provider, a well-known one perhaps, that is configured to be the scripted server."""
    return open_model(f"{provider}/{model}", {provider: ProviderConfig(base_url=server.url, **config)})


def run_steps(model, *requests):
    async def run():
        steps = []
        for one in requests:
            steps.append(step := Step())
            try:
                async for event in model.stream(one):
                    step.events.append(event)
            except AgentError as error:
                step.error, step.error_type = str(error), type(error)
        await model.aclose()
        return steps

    return asyncio.run(run())


def ask(server, *messages, provider="mock", config=None, **options):
    return run_steps(model_at(server, provider, **config or {}), request(*messages, **options))[0]


def sent(server, *messages, **options):
    """The request that a step made, and that the server accepted."""
    assert ask(server, *messages, **options).error is None
    return server.requests[-1]


def converse(model, *messages, **options):
    """One step's answer, as a run stores it and a later one loads it."""

    async def run():
        conversation = SimpleNamespace(add=lambda *_: None, add_draft=lambda *_: None)
        try:
            return await RunStep(model, conversation, lambda *_: None).run(
                model.stream(request(*messages, **options))
            )
        finally:
            await model.aclose()

    return Message.load(json.loads(json.dumps(asyncio.run(run()).dump())))

"""Finds out what works on this machine, and how to mend what does not."""

import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal
from urllib.request import getproxies

from agentcli.app.config_check import check_config
from agentcli.app.runtime import PathLike, Runtime
from agentcli.app.workspaces import open_workspaces
from agentcli.config.file import Config
from agentcli.config.paths import config_path
from agentcli.config.resolve import resolve
from agentcli.config.settings import Settings
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.events import Notice
from agentcli.core.hosts import WEB_PORTS, Site
from agentcli.core.messages import Message, ToolResult, Usage, new_id
from agentcli.core.routes import proxy_for
from agentcli.loop.step import Step
from agentcli.providers import catalog, endpoint, prices
from agentcli.providers.context_window import OLLAMA_FIX, ROOMY_WINDOW
from agentcli.providers.model import Model, Request, ToolSpec
from agentcli.workspace.git import run_git
from agentcli.workspace.workspace import Workspace

_GIT_SECONDS = 10
_TOOL = ToolSpec("get_code", "Returns today's code.", {"type": "object", "properties": {}})
_PROMPT = "Call the tool get_code, and then answer with only the code that it returns."


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


async def doctor(
    model: str | None = None,
    *,
    agent: str | None = None,
    base_url: str | None = None,
    config: PathLike | None = None,
    live: bool = False,
) -> AsyncGenerator[Finding, None]:
    """Checks git, the sandbox, the config and the model, and yields each finding as it is made. None holds a key.

    Only with `live` is anything sent: two small requests, for a tool call and for its result.
    """
    system = f"{platform.system()} {platform.release()}"
    yield Finding("agentcli", "ok", f"{version('agentcli')} on Python {platform.python_version()}, {system}")
    yield await in_thread(_git)
    for finding in await in_thread(_sandbox):
        yield finding
    stage = "config"
    try:
        runtime = Runtime.load(config)
        for finding in _config(runtime):
            yield finding
        stage = "model"
        chosen = {key: value for key, value in {"model": model, "base_url": base_url}.items() if value}
        settings, why = _choose_model(runtime, agent, Settings.parse(chosen, "doctor"))
        findings = list(_model(settings, why, runtime.config.providers))
    except AgentError as error:
        findings = [_failure(stage, error)]
    for finding in findings:
        yield finding
    if any(each.status == "failed" for each in findings):
        return
    if not live:
        yield Finding("provider", "warning", "not tried", "Add --live to send it two small requests.")
        return
    async with aclosing(_try_live(settings, runtime.config.providers)) as stages:
        async for finding in stages:
            yield finding


def _failure(name: str, error: AgentError) -> Finding:
    detail, _, fix = str(error).partition("\n")
    return Finding(name, "failed", detail, fix)


def _git() -> Finding:
    here = Workspace.at(None).directory
    try:
        done = run_git(Path("/"), "version", timeout=_GIT_SECONDS)
        inside = run_git(here, "rev-parse", "--show-toplevel", timeout=_GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        done = None
    if not done or done.returncode:
        return Finding(
            "git", "warning", "not found, so there are no checkpoints or worktrees", "Install git."
        )
    release = done.stdout.decode(errors="replace").strip().removeprefix("git version ")
    if inside.returncode:
        return Finding("git", "ok", f"{release}; there is no repository here, which --worktree needs")
    return Finding("git", "ok", f"{release}; this directory is in a repository")


def _sandbox() -> list[Finding]:
    """Opens the sandbox of `--auto` in an empty project, which has it prove that it confines a command."""
    with tempfile.TemporaryDirectory(prefix="agentcli-") as project:
        try:
            opened, _ = open_workspaces(
                Workspace.at(project),
                None,
                Settings.parse({"auto": True}, "doctor"),
                Config.parse({}, "doctor"),
                config_path(),
                is_confined=True,
            )
        except UsageError as error:
            return [replace(_failure("sandbox", error), status="warning")]
        assert opened.tools.sandbox
        holding = opened.tools.sandbox.holding
        try:
            if sys.platform != "linux":
                fix = "Give --worktree a --setup command that installs them."
                return [
                    Finding("sandbox", "ok", "sandbox-exec confines commands, so --auto works"),
                    Finding("overlays", "warning", "only Linux can give a worktree your dependencies", fix),
                ]
            found = [Finding("sandbox", "ok", "bubblewrap and namespaces work, and so does --auto")]
            with suppress(OSError):
                if holding.can_overlay(Path(project).resolve()):
                    return [
                        *found,
                        Finding("overlays", "ok", "commands get private copies of caches and dependencies"),
                    ]
            problem = "the kernel refuses them, so caches start empty and dependencies are copied"
            return [
                *found,
                Finding(
                    "overlays", "warning", problem, "They need Linux 5.11, and a TMPDIR on a local disk."
                ),
            ]
        finally:
            holding.release()


def _config(runtime: Runtime) -> Iterator[Finding]:
    path, warnings = runtime.config_path, check_config(runtime)
    yield Finding(
        "config", "ok", f"{path} is valid" if path.exists() else f"there is no {path}, and none is needed"
    )
    yield from (Finding("config", "warning", each) for each in warnings)


def _choose_model(runtime: Runtime, agent: str | None, given: Settings) -> tuple[Settings, str]:
    """Returns the settings that a run here would have, and why it would have that model."""
    name = agent or runtime.config.default_agent_name
    config = runtime.loader().config_for(name, given, "run")
    table = config.agent(name, runtime.config_path)
    settings = resolve(config, table, given, "run", catalog)
    reasons = {
        "as you asked": given.model,
        "from AGENTCLI_MODEL": os.environ.get("AGENTCLI_MODEL"),
        "from this project's table in the config": config.project.model,
        f"from agents.{name} in the config": table.model,
        "as no vendor's key is set": catalog.is_embedded(settings.model or "", config.providers),
        "the default of the first vendor with a key": True,
    }
    return settings, next(why for why, applies in reasons.items() if applies)


def _model(settings: Settings, why: str, providers: endpoint.Providers) -> Iterator[Finding]:
    assert settings.model
    if settings.base_url is None and catalog.is_embedded(settings.model, providers):
        problems = catalog.check_model(settings.model, providers)
        yield Finding("model", "failed" if problems else "ok", f"{settings.model}, {why}", "".join(problems))
        return
    found = endpoint.resolve(settings.model, providers, settings.base_url)
    url = found.base_url
    try:
        proxy = proxy_for(
            url.scheme, Site.of(url.hostname or "", url.port or WEB_PORTS[url.scheme]), getproxies()
        )
    except OSError as error:
        raise UsageError(str(error)) from None
    yield Finding("model", "ok", f"{found.name}, {why}")
    yield Finding(
        "address", "ok", f"{found.address} ({found.api}){f', through {proxy.hostname}' if proxy else ''}"
    )
    if found.missing_key:
        yield Finding("key", "failed", found.missing_key)
    else:
        yield Finding("key", "ok", found.key.origin if found.key.available else "none is sent")
    if prices.can_price(found.name, providers):
        yield Finding("price", "ok", "known, so --max-cost works")
    else:
        fix = f"Set providers.{found.provider}.prices, or use --max-total-tokens."
        yield Finding("price", "warning", "unknown, so --max-cost is refused", fix)


class _Unstored:
    def add(self, *messages: Message) -> None:
        pass

    def add_draft(self, message: Message, text: str) -> None:
        pass


async def _try_live(settings: Settings, providers: endpoint.Providers) -> AsyncGenerator[Finding, None]:
    """Has the model call a tool and read its result, with the settings that a run would send."""
    messages, code, stage = [Message.user(_PROMPT)], new_id()[:6], "request"
    notices: list[Notice] = []

    async def ask(model: Model) -> Message:
        request = Request(
            list(messages),
            settings.model_settings,
            "You are testing a connection. Be brief.",
            [_TOOL],
            max_retries=0,
            thread_id="doctor",
            headers=settings.headers,
            provider_options=settings.provider_options,
        )
        step = Step(
            model, _Unstored(), lambda event: notices.append(event) if isinstance(event, Notice) else None
        )
        messages.append(await step.run(model.stream(request)))
        return messages[-1]

    try:
        name = settings.model or ""
        opened = await in_thread(lambda: catalog.open_model(name, providers, base_url=settings.base_url))
        async with aclosing(opened) as model:
            began, answer = time.monotonic(), await ask(model)
            yield Finding(stage, "ok", f"answered in {time.monotonic() - began:.1f}s")
            if answer.calls and all(call.name == _TOOL.name for call in answer.calls):
                yield Finding("tool call", "ok", f"it called {_TOOL.name}")
                stage = "tool result"
                messages.append(
                    Message("tool", [ToolResult(call.id, call.name, code) for call in answer.calls])
                )
                if code in (await ask(model)).text:
                    yield Finding(stage, "ok", "it read the result and repeated it")
                else:
                    yield Finding(
                        stage, "warning", "the provider took the result, but the model did not repeat it"
                    )
            else:
                fix = "Choose a model that can call tools, or turn that on in its server."
                yield Finding(
                    "tool call", "failed", f"it did not call {_TOOL.name} (finish: {answer.finish})", fix
                )
            yield _usage(messages, model.name)
            yield _window(await model.context_window(math.inf), settings)
    except AgentError as error:
        yield _failure(stage, error)
    for notice in notices:
        if notice.kind == "warning":
            yield Finding("request", "warning", notice.message)


def _usage(messages: list[Message], model: str) -> Finding:
    total = sum((prices.with_estimate(each.usage, model) for each in messages if each.usage), Usage())
    if not total.total_tokens:
        return Finding("usage", "warning", "none is reported, so limits on cost and tokens cannot be kept")
    cost = "" if total.cost is None else f", {prices.format_cost(total.dump())}"
    return Finding("usage", "ok", f"{total.input_tokens:,} tokens in, {total.output_tokens:,} out{cost}")


def _window(tokens: int | None, settings: Settings) -> Finding:
    if tokens is None and settings.context_tokens:
        return Finding("window", "ok", f"context_tokens is {settings.context_tokens:,}")
    if tokens is None:
        return Finding(
            "window",
            "warning",
            "unknown, so a thread is summarised once it is refused",
            "Set context_tokens.",
        )
    if tokens < ROOMY_WINDOW:
        fix = f"Choose another model, or else {OLLAMA_FIX}."
        return Finding("window", "warning", f"{tokens:,} tokens, which is little for an agent", fix)
    return Finding("window", "ok", f"{tokens:,} tokens")

"""Gives commands the shared options, and turns those that were given into settings."""

from collections.abc import Callable
from functools import cached_property
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Any

import typer

from agentcli.app.runtime import Runtime
from agentcli.app.session import Session
from agentcli.cli import complete
from agentcli.cli.flag_table import FLAGS, GROUPS, Flag
from agentcli.cli.options import Completer, errors_in
from agentcli.config.resolve import Options
from agentcli.config.settings import Settings
from agentcli.core.errors import UsageError
from agentcli.core.messages import Json
from agentcli.loop.run_context import Frontend
from agentcli.threads.thread import Thread

_COMPLETIONS: dict[str, Completer] = {"agent": complete.agents, "thread": complete.threads}


class Flags:
    """The options that were given. One that the command lacks reads as not given."""

    def __init__(self, values: Json) -> None:
        self._given = {
            key: value for key, value in values.items() if value is not False and value not in (None, [])
        }

    def __getitem__(self, key: str) -> Any:
        return self._given.get(FLAGS[key].key)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.load(self["config"])

    def thread(self) -> Thread | None:
        """Opens the thread that the flags mean, or returns None for --no-memory."""
        for key in ("here", "anywhere"):
            if self[key] and not self["continue"]:
                raise UsageError(f"--{key} goes with -c, and says which thread that continues")
        self.at_most_one("here", "anywhere")
        self.at_most_one("thread", "continue", "no_memory")
        for flag in GROUPS["Memory"]:
            if flag.key not in ("no_memory", "context_tokens"):
                self.at_most_one(flag.key, "no_memory")
        if self["no_memory"]:
            return None
        return self.runtime.open_thread(self["agent"], self.settings, latest=bool(self["continue"]))

    def session(self, thread: Thread | None, frontend: Frontend, cwd: Path | None = None) -> Session:
        return self.runtime.session(self["agent"], Options(self.settings), thread, frontend, cwd)

    def at_most_one(self, *keys: str) -> None:
        if len(given := [FLAGS[key].names[0] for key in keys if key in self._given]) > 1:
            raise UsageError(f"{' and '.join(given)} cannot be combined; choose one")

    @cached_property
    def settings(self) -> Settings:
        """The settings that the flags give. They are parsed once, as a file that a flag names may be a pipe."""
        self.at_most_one("auto", "no_auto")
        self.at_most_one("plan", "no_plan")
        self.at_most_one("check", "no_check")
        data: Json = {}
        spellings = {}
        for key, flag in FLAGS.items():
            if flag.setting and (value := self[key]) is not None:
                *tables, name = flag.setting.split(".")
                table = data.setdefault(tables[0], {}) if tables else data
                if not isinstance(table, dict):
                    continue  # it is reported as the wrong type
                # A switch adds nothing to its own feature's options in --memory-options.
                if not (value is True and isinstance(table.get(name), dict | str)):
                    with errors_in(flag.names[0], ValueError):
                        value = flag.convert(value) if flag.convert else value
                    if flag.setting == "allow" and name in table:  # -y does not open all that --allow can
                        table[name] = [*table[name], *value]
                    else:
                        table[name], spellings[flag.setting] = value, flag.names[0]
        return Settings.parse(data, "", spellings) if data else Settings.model_construct()


def with_flags(*, without: str = "") -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Gives a command the shared options, less some groups or keys. They arrive as its argument `flags`."""

    def decorate(command: Callable[..., int]) -> Callable[..., int]:
        own = [each for each in signature(command).parameters.values() if each.name != "flags"]
        left_out = without.split()
        shared = [
            _parameter(flag, panel)
            for panel, group in GROUPS.items()
            for flag in group
            if panel not in left_out and flag.key not in left_out
        ]

        def call(**values: Any) -> int:
            arguments = {each.name: values.pop(each.name) for each in own}
            flags = Flags({key.removesuffix("_"): value for key, value in values.items()})
            return command(flags=flags, **arguments)

        call.__doc__ = command.__doc__
        call.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
        return call

    return decorate


def _parameter(flag: Flag, panel: str) -> Parameter:
    kind, default = (flag.type, None) if flag.metavar else (bool, False)
    # As a default, it is read faster than inside `Annotated`, which counts with seventy options.
    declared = typer.Option(
        default,
        *flag.names,
        metavar=flag.metavar or None,
        help=flag.help,
        autocompletion=_COMPLETIONS.get(flag.key),
        rich_help_panel=panel,
    )
    name = f"{flag.key}_"  # the underscore keeps `continue` from being a keyword
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)

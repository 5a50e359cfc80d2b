"""`status`."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Sequence
from functools import cache
from typing import Annotated

import typer
from rich.text import Text

from agentcli.app.threads import Threads
from agentcli.cli.collector import resume_garbage_collection
from agentcli.cli.console import write
from agentcli.cli.options import Jsonl, option
from agentcli.core.messages import Json
from agentcli.providers import prices
from agentcli.ui import status as view
from agentcli.ui.pipe import json_line
from agentcli.ui.report import print_error, print_info
from agentcli.ui.screen import Screen

NOTHING = "Nothing is going on, and nothing needs you. --all lists every thread."


def status(
    everything: Annotated[bool, option("--all", "Every thread.")] = False,
    here: Annotated[bool, option("--here", "Only this project's.")] = False,
    watch: Annotated[bool, option("--watch", "A live view, from which to answer, review and land.")] = False,
    jsonl: Jsonl = False,
) -> None:
    """Show what needs you, what is running, and what has ended."""
    screen, project = Screen(sys.stdout), "." if here else None
    if watch:
        resume_garbage_collection()
    if watch and not jsonl and os.isatty(0) and os.isatty(1) and screen.can_redraw:
        from agentcli.cli.watch.app import WatchApp

        raise typer.Exit(asyncio.run(WatchApp(everything=everything, here=project).serve()))
    threads = Threads(cache(lambda message: print_error(f"warning: {message}")))
    if watch:
        asyncio.run(_print_changes(threads, threads.watch(all=everything, here=project), screen, jsonl))
    elif lines := asyncio.run(threads.status(all=everything, here=project, marks_shown=False)):
        asyncio.run(_print(threads, lines, screen, jsonl))
    elif not jsonl:
        print_info(NOTHING)


def as_lines(threads: Sequence[Json], width: int) -> list[Text]:
    return view.render(with_cost(threads), width)


def with_cost(threads: Sequence[Json]) -> list[Json]:
    costs = (prices.format_cost(each["usage"]) if "cost" in each["usage"] else "" for each in threads)
    return [each | {"cost": cost} for each, cost in zip(threads, costs, strict=True)]


async def _print(threads: Threads, lines: list[Json], screen: Screen, jsonl: bool) -> None:
    if jsonl:
        write("".join(map(json_line, lines)))
    else:
        screen.write(screen.render(as_lines(lines, screen.size[0])))
    await threads.mark_shown(lines if jsonl else list(filter(view.whole_question, lines)))


async def _print_changes(
    threads: Threads, listings: AsyncIterator[list[Json]], screen: Screen, jsonl: bool
) -> None:
    """Prints each thread again when its line changes."""
    known: dict[str, Json] = {}
    async for lines in listings:
        if changed := [each for each in lines if known.get(each["threadId"]) != each]:
            await _print(threads, changed, screen, jsonl)
            screen.write("" if jsonl else "\n")
        if screen.disconnected:
            return
        known = {each["threadId"]: each for each in lines}

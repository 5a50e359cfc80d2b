"""`start`."""

import asyncio
from pathlib import Path
from typing import Annotated

from agentcli.app.backlog import read_backlog
from agentcli.app.starting import Started, start_tasks
from agentcli.cli.console import write
from agentcli.cli.flags import Flags, with_flags
from agentcli.cli.options import option
from agentcli.cli.read_prompt import Words, read_prompt
from agentcli.core.attachments import attach
from agentcli.core.errors import UsageError
from agentcli.core.messages import Message, Text
from agentcli.ui.pipe import json_line
from agentcli.ui.report import print_error, print_info


@with_flags(without="continue here anywhere no_memory final header context")
def start(
    flags: Flags,
    words: Words = None,
    each: Annotated[
        Path | None, option("--each FILE", "A task for each item of a list, or each line.")
    ] = None,
) -> int:
    """Start a task: detached, in a worktree, in the sandbox.

    It begins when a place is free, and its id is printed.
    With --each, the items that were started before are passed over.
    """
    if each and (words or flags["messages"]):
        raise UsageError(
            "--each takes its prompts from the file; put what they share in --instructions or AGENTS.md"
        )
    if each:
        files = [attach(path) for path in flags["file"] or ()]
        prompts = [[Message("user", [*files, Text(text)])] for text in read_backlog(each)]
    else:
        prompts = [read_prompt(words, flags)]

    def warn(warning: str) -> None:
        if not flags["quiet"]:
            print_error(f"warning: {warning}")

    started = asyncio.run(
        start_tasks(flags.runtime, flags["agent"], flags.settings, prompts, warn, only_new=bool(each))
    )
    as_json = flags["json"] or flags["jsonl"]
    write("".join(json_line({"threadId": name}) if as_json else f"{name}\n" for name in started.thread_ids))
    if not flags["quiet"]:
        print_info(
            _summary(started) if each else "The task is queued or at work; follow it with: agentcli status"
        )
    return 0


def _summary(started: Started) -> str:
    count, earlier = (
        len(started.thread_ids),
        f" {started.repeated} had been started before." * bool(started.repeated),
    )
    if not count:
        return f"There is no new task.{earlier}"
    cost = "Nothing limits their cost; --max-cost sets a limit for each."
    if started.max_cost:
        cost = f"They may cost ${started.max_cost:,.2f} at most, and one more request each."
    return (
        f"Started {count} task{'s' * (count > 1)}, {started.at_once} at a time.{earlier} {cost}\n"
        "Follow them with: agentcli status --watch"
    )

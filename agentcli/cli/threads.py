"""`threads`: find, read, copy and remove stored conversations."""

import asyncio
import shutil
import sys
from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Literal

import typer

from agentcli.app.kept import copy_protection
from agentcli.app.worktrees import worktree_of
from agentcli.cli import changes, complete, landing, sandbox
from agentcli.cli.changes import ThreadId
from agentcli.cli.console import confirm, show_listing, write
from agentcli.cli.options import Jsonl, argument, option
from agentcli.config.paths import data_directory
from agentcli.core.errors import UsageError
from agentcli.core.messages import Json, encode, new_id
from agentcli.jobs.store import JobStore
from agentcli.providers import prices
from agentcli.threads import importing, index, indexing, transfer
from agentcli.threads.ranking import SearchScope
from agentcli.threads.search import excerpt, search
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread
from agentcli.ui.durations import ago
from agentcli.ui.pipe import json_line
from agentcli.ui.report import print_error, print_info

app = typer.Typer(no_args_is_help=True, help="Manage conversations, and review their changes.")

NewId = Annotated[str | None, option("--thread ID", "The new thread's id.")]
Resource = Annotated[str | None, option("--resource ID", "Only this resource's threads.")]
SubAgents = Annotated[bool, option("--all -a", "Also the threads of sub-agents.")]
Format = Literal["jsonl", "markdown", "md"]

_DEFAULT_LIMIT = 20
_QUICK_INDEX_BYTES = 4 << 20


@app.command("list")
def list_threads(
    resource: Resource = None,
    limit: Annotated[int | None, option("--limit -n N", "20 in a table; all with --jsonl.", min=1)] = None,
    sub_agents: SubAgents = False,
    jsonl: Jsonl = False,
) -> None:
    """List threads, the latest first."""

    def priced(database: index.Database) -> list[Json]:
        listed = index.list_threads(database, resource, fetch, sub_agents=sub_agents)
        return prices.add_usage(database, data_directory(), listed)

    truncate = limit is None and not jsonl
    fetch = _DEFAULT_LIMIT + 1 if truncate else limit
    threads = _query_index(priced)
    columns: dict[str, Callable[[Json], object]] = {
        "THREAD": lambda thread: thread["threadId"],
        "UPDATED": lambda thread: ago(thread["updatedAt"]),
        "MESSAGES": lambda thread: thread["messages"],
        "COST": lambda thread: prices.format_cost(thread["usage"]),
        "RESOURCE": lambda thread: thread["resourceId"],
        "TITLE": lambda thread: thread["title"],
    }
    if len({thread["resourceId"] for thread in threads}) == 1:
        del columns["RESOURCE"]
    if not any("cost" in thread["usage"] for thread in threads):
        del columns["COST"]
    show_listing(threads[:_DEFAULT_LIMIT] if truncate else threads, jsonl, columns, "No threads.")
    if truncate and len(threads) > _DEFAULT_LIMIT:
        print_info("There are more; --limit N shows them.")


@app.command()
def show(
    thread_id: ThreadId,
    last: Annotated[int | None, option("--last N", "Only the last N messages.", min=1)] = None,
    full: Annotated[bool, option("--full", "Every call on its own, with all of its output.")] = False,
    jsonl: Jsonl = False,
) -> None:
    """Show a conversation as chat does."""
    newest = _find(thread_id).newest_first()
    messages = [*islice(newest, last and min(last, sys.maxsize))][::-1]
    skipped = sum(1 for _ in newest)
    if jsonl:
        numbered = enumerate(messages, skipped + 1)
        rows = ({"position": number, "text": each.text} | each.dump() for number, each in numbered)
        write("".join(map(json_line, rows)))
        return
    from agentcli.ui import excerpts, history, screen

    cuts = excerpts.Excerpts("--full shows all", in_full=full)
    lines = history.render(messages, shutil.get_terminal_size().columns, excerpts=cuts)
    sys.stdout.buffer.write(encode(screen.Screen(sys.stdout).render(lines)))


# A query is any text, so one that starts with a dash is not taken for an option.
@app.command("search", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
def search_threads(
    words: Annotated[list[str], argument("QUERY", "Any text.")],
    thread: Annotated[str | None, option("--thread ID", "Only this thread.", complete.threads)] = None,
    resource: Resource = None,
    limit: Annotated[int, option("--limit N", "The most results.", min=1)] = _DEFAULT_LIMIT,
    sub_agents: Annotated[bool, option("--all", "Also the threads of sub-agents.")] = False,
    jsonl: Jsonl = False,
) -> None:
    """Find messages by their words, best first."""
    query = " ".join(words)
    scope = SearchScope(resource, None if thread is None else _find(thread).id, sub_agents)
    columns: dict[str, Callable[[Json], object]] = {
        "THREAD": lambda hit: hit["threadId"],
        "AT": lambda hit: hit["position"],
        "DATE": lambda hit: hit["createdAt"][:10],
        "FROM": lambda hit: hit["role"],
        "TEXT": lambda hit: excerpt(hit["text"], query),
    }
    hits = _query_index(lambda database: search(database, query, scope, limit))
    show_listing(hits, jsonl, columns, "No match.")


@app.command()
def export(
    thread_id: ThreadId,
    form: Annotated[Format, option("--format", "JSONL loses nothing, and can be imported.")] = "jsonl",
) -> None:
    """Write a thread to stdout."""
    thread = _find(thread_id)
    if form == "jsonl":
        for record in transfer.export(thread):
            write(json_line(record))
    else:
        write("\n\n".join(transfer.as_markdown(thread)) + "\n")


@app.command("import")
def import_thread(
    file: Annotated[Path, argument("FILE", "An export, or a JSON array of messages; - is stdin.")],
    thread_id: NewId = None,
    resource: Annotated[str | None, option("--resource ID", "Its owner.")] = None,
) -> None:
    """Make a thread from a file, and print its id. No thread is ever overwritten."""
    source = "stdin" if str(file) == "-" else str(file)
    try:
        opened = sys.stdin.buffer if str(file) == "-" else file.open("rb")
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None
    with opened:
        first = next(records := importing.read(opened, source))
    header = first if first["type"] == "thread" else {}
    if thread_id is None:
        thread_id = header.get("id") or new_id()
        if _store().path(thread_id).exists():
            print_info(f"Thread {thread_id!r} exists already, so this copy gets a new id.")
            thread_id = new_id()
    _create(thread_id, resource or header.get("resourceId"), chain([first], records))


@app.command()
def fork(
    thread_id: ThreadId,
    copy_id: NewId = None,
    at: Annotated[int | None, option("--at N", "Keep the first N messages.", min=1)] = None,
) -> None:
    """Copy a conversation, to take it another way, and print the copy's id."""
    thread = _find(thread_id)
    outstanding = JobStore(thread.root).inbox(thread.id).pending()
    records = transfer.fork(thread, at, outstanding)
    copy_protection(thread, _create(new_id() if copy_id is None else copy_id, thread.resource, records))
    if outstanding:
        print_info(f"Pending jobs stay with thread {thread.id!r}, and their results go there.")
    if worktree := worktree_of(thread):
        print_info(f"The worktree {worktree.path} stays with thread {thread.id!r}; the copy has none.")


@app.command()
def rename(thread_id: ThreadId, words: Annotated[list[str], argument("TITLE")]) -> None:
    """Give a thread a title. Its id stays."""

    async def store(thread: Thread, title: str) -> None:
        async with thread.locked(lambda: print_info("Waiting for the thread's turn to end.")):
            if not thread.is_empty:
                thread.add_details({"title": title})

    if not (title := " ".join(" ".join(words).split())):
        raise UsageError("a title cannot be empty")
    asyncio.run(store(_find(thread_id), title))


@app.command()
def delete(
    thread_ids: Annotated[
        list[str], argument("ID", "Ids, which must be whole with --yes.", complete.threads)
    ],
    yes: Annotated[bool, option("--yes -y", "Do not ask.")] = False,
    discard: Annotated[bool, option("--discard", "Even if a worktree holds unapplied work.")] = False,
) -> None:
    """Delete threads for good, with their jobs, sub-agents, attachments, checkpoints and worktrees."""
    from agentcli.app.erase import describe_unapplied, erase

    threads = [_store().find(thread_id, is_whole=yes) for thread_id in dict.fromkeys(thread_ids)]
    discarding = [thread.id for thread in threads] if discard else []
    if not yes:
        at_risk = {thread.id: work for thread in threads if (work := describe_unapplied(thread))}
        for work in at_risk.values():
            print_error(f"warning: {work}")
        names, also = ", ".join(repr(thread.id) for thread in threads), "that work and " if at_risk else ""
        confirm(f"Delete {names} for good, with {also}all jobs and attachments?")
        discarding += at_risk
    asyncio.run(erase(threads, print_info, discarding))


_DEFINED_ELSEWHERE: list[Callable[..., None]] = [
    *(changes.diff, changes.restore, changes.apply),
    *(landing.land, landing.update, landing.pr, landing.prune),
    *(sandbox.shell, sandbox.forward),
]
for command in _DEFINED_ELSEWHERE:
    app.command()(command)


def _store() -> ThreadStore:
    return ThreadStore(data_directory())


def _find(thread_id: str) -> Thread:
    return _store().find(thread_id)


def _create(thread_id: str, resource: str | None, records: Iterable[Json]) -> Thread:
    thread = _store().open(thread_id)
    thread.resource = resource or thread.resource
    asyncio.run(transfer.create(thread, records))
    write(f"{thread.id}\n")
    return thread


def _query_index(query: Callable[[index.Database], list[Json]]) -> list[Json]:
    root = data_directory()

    def ask(database: index.Database) -> list[Json]:
        if not indexing.refresh(database, root, _QUICK_INDEX_BYTES):
            if sys.stderr.isatty():
                print_info("Indexing threads; this is needed only once.")
            indexing.refresh(database, root)
        answer = query(database)
        for problem in index.read_errors(database):
            print_error(f"warning: a thread is left out: {problem}")
        return answer

    return index.Index(root).query(ask) if (root / "threads").exists() else []

"""`memory`: read and change what agents keep in working memory."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from agentcli.cli import complete
from agentcli.cli.console import confirm, write
from agentcli.cli.options import ConfigFile, option
from agentcli.config.file import load_config
from agentcli.config.memory import Scope, WorkingMemoryOptions
from agentcli.config.paths import data_directory
from agentcli.core.errors import AgentError, UsageError, unknown
from agentcli.core.files import write_private
from agentcli.core.messages import encode, new_id
from agentcli.core.text import load_json, read_text
from agentcli.threads.store import DEFAULT_RESOURCE, ThreadStore
from agentcli.threads.working_memory import JSON, TEMPLATE, WorkingMemoryFile, suffix_for
from agentcli.tools.schema import problems
from agentcli.ui.external_editor import run_editor
from agentcli.ui.report import print_info

app = typer.Typer(no_args_is_help=True, help="Show, edit or clear working memory.")

Agent = Annotated[str | None, option("--agent NAME", "The agent whose options apply.")]
Resource = Annotated[str | None, option("--resource ID", "This resource's memory.")]
ThreadId = Annotated[str | None, option("--thread ID", "The memory that this thread uses.", complete.threads)]


@app.command()
def show(
    resource: Resource = None, thread: ThreadId = None, agent: Agent = None, config: ConfigFile = None
) -> None:
    """Print the working memory."""
    notes, _ = _find_notes(resource, thread, agent, config)
    if text := notes.read():
        write(f"{text}\n")
    if not text or sys.stdout.isatty():
        print_info(f"(kept in {notes.path})" if text else "Working memory is empty.")


@app.command()
def edit(
    resource: Resource = None, thread: ThreadId = None, agent: Agent = None, config: ConfigFile = None
) -> None:
    """Open the working memory in $EDITOR. If an agent changes it meanwhile, neither version is lost."""
    notes, options = _find_notes(resource, thread, agent, config)
    original = notes.read()
    initial_text = original or ("{}" if notes.path.suffix == JSON else (options.template or TEMPLATE).strip())
    draft = notes.path.with_stem(f"{notes.path.stem}.edit-{new_id()}")
    write_private(draft, encode(f"{initial_text}\n"))
    try:
        run_editor(draft)
    except AgentError:
        if read_text(draft).strip() == initial_text:
            draft.unlink()
        raise
    text = read_text(draft).strip()
    if text != initial_text:
        kept = f"Your version is in {draft}"
        if problem := _validation_error(text, notes, options):
            raise UsageError(f"not saved: {problem}. {kept}")
        if not notes.replace(original, text):
            raise AgentError(f"not saved: working memory changed while you edited it. {kept}")
    draft.unlink()


@app.command()
def clear(
    resource: Resource = None,
    thread: ThreadId = None,
    agent: Agent = None,
    config: ConfigFile = None,
    yes: Annotated[bool, option("--yes -y", "Do not ask, even on a terminal.")] = False,
) -> None:
    """Empty the working memory."""

    notes, _ = _find_notes(resource, thread, agent, config)
    if notes.path.exists():
        if sys.stdin.isatty() and not yes:
            confirm(f"Clear {notes.path}?")
        notes.clear()


def _find_notes(
    resource: str | None, thread_id: str | None, agent: str | None, config_file: Path | None
) -> tuple[WorkingMemoryFile, WorkingMemoryOptions]:
    """Finds the memory file that the agent's options name, or else one made by a run with other options."""
    config, path = load_config(config_file)
    store = ThreadStore(data_directory())
    thread = None if thread_id is None else store.find(thread_id, resource)
    if agent is None:
        last = thread.last_agent if thread else None
        agent = last if last in config.agents else config.default_agent_name
    if agent not in config.all_agents:
        raise UsageError(f"{path}: {unknown('agent', str(agent), config.all_agents)}")
    options = config.all_agents[str(agent)].memory.working_memory
    owner = thread.resource if thread else resource or DEFAULT_RESOURCE
    scope: Scope = "resource"
    if options.scope == "thread" and not (thread := thread or store.latest(owner)):
        raise UsageError("this agent keeps working memory for each thread, and there is none yet")
    if thread and (options.scope == "thread" or WorkingMemoryFile.existing(store.root, "thread", thread.id)):
        scope, owner = "thread", thread.id
    named = WorkingMemoryFile.at(store.root, scope, owner, suffix_for(options))
    existing = WorkingMemoryFile.existing(store.root, scope, owner)
    return existing[0] if existing and named not in existing else named, options


def _validation_error(text: str, notes: WorkingMemoryFile, options: WorkingMemoryOptions) -> str:
    if notes.path.suffix != JSON or not text:
        return ""
    try:
        return "; ".join(problems(load_json(text), options.json_schema or {}))
    except ValueError as error:
        return f"it is not JSON ({error})"

"""The workspaces in which the parts of one agent run: in the thread's sandbox, beside it, or as the user."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from agentcli.app.worktrees import owner_of
from agentcli.config.file import Config
from agentcli.config.paths import data_directory
from agentcli.config.settings import Settings
from agentcli.context.skills import own_folders
from agentcli.core.errors import ToolError, UsageError
from agentcli.core.events import Notice
from agentcli.core.files import remove_tree
from agentcli.threads.thread import Thread
from agentcli.tools.rules.sandbox import path_rules
from agentcli.tools.rules.saved import SavedRules
from agentcli.workspace.mounts import Mount
from agentcli.workspace.sandbox.bounds import Bounds
from agentcli.workspace.sandbox.protection import named_code
from agentcli.workspace.sandbox.sandbox import Sandbox
from agentcli.workspace.sandbox.scan import PathRules
from agentcli.workspace.sandbox.shown import entries
from agentcli.workspace.sandbox.state import SandboxFolder
from agentcli.workspace.sandbox.toolchains import leads_back, redirected, toolchain_mounts
from agentcli.workspace.sandbox.view import Holding, View
from agentcli.workspace.secrets import secret_variables
from agentcli.workspace.workspace import (
    Workspace,
    Workspaces,
    find_program,
    without_folders,
    writable_projects,
)
from agentcli.workspace.worktrees import Worktree

_ADVICE = (
    "On macOS it needs /usr/bin/sandbox-exec, which does not work inside another sandbox."
    if sys.platform == "darwin"
    else "Install bubblewrap (`apt install bubblewrap`, `dnf install bubblewrap`), and let it make user namespaces: "
    "containers and Ubuntu's AppArmor often forbid that (see docs/security.md)."
)
_MAX_NAMED = 8


def open_workspaces(
    base: Workspace,
    thread: Thread | None,
    settings: Settings,
    config: Config,
    config_path: Path,
    *,
    is_confined: bool,
) -> tuple[Workspaces, list[Notice]]:
    """Readies the thread's worktree and sandbox. Raises `UsageError` unless they do what they promise."""
    worktree, flag = base.worktree, "--auto" if settings.auto else "this thread"
    needs_sandbox = is_confined or bool(settings.check and settings.check_in_sandbox)
    try:
        directory = base.require_directory()
    except ToolError as error:
        if settings.auto:
            raise UsageError(f"{flag}: {error}") from None
        return Workspaces(base, base, base), []  # no tool can run
    root = thread.root if thread else data_directory()
    allow = [*settings.allow, *SavedRules(root, base.project).read_for(directory)]
    rules = path_rules(allow, settings.deny, base)
    holding = _holding(base, owner_of(thread), config)

    def planning(usual: Workspaces, notices: list[Notice]) -> tuple[Workspaces, list[Notice]]:
        """Gives the tools a read-only sandbox. A worktree's set-up still runs where it usually does."""
        try:
            sandbox = _sandbox(usual.tools, holding, rules, settings, config, config_path, is_read_only=True)
            problem = sandbox.failed_proof()
        except (OSError, UsageError) as error:
            problem = str(error).replace("--auto is", "it is").partition(";")[0]
        if not problem:
            tools = replace(usual.tools, sandbox=sandbox)
            return usual._replace(tools=tools, check=usual.check if worktree else tools), notices
        holding.release()
        if usual.tools.sandbox:
            raise UsageError(f"--plan cannot make this thread's sandbox read-only: {problem}")
        return usual, [*notices, Notice("warning", f"--plan has no sandbox, so each command asks: {problem}")]

    try:
        workspace, notices = _with_view(base, holding, worktree, rules, settings)
        if not needs_sandbox:
            opened = Workspaces(workspace, workspace, replace(base, variables=workspace.variables))
            return planning(opened, notices) if settings.plan else (opened, notices)
        or_else = (
            "leave out --auto, and approve the calls or --allow them" if settings.auto else "pass --no-auto"
        )
        try:
            sandbox = _sandbox(workspace, holding, rules, settings, config, config_path)
            problem = sandbox.failed_proof()
        except OSError as error:
            problem = f"it does not start: {error}"
        if problem:
            raise UsageError(f"{flag} needs a sandbox, and {problem}\n{_ADVICE} Or {or_else}.")
    except BaseException:
        holding.release()
        raise
    confined = replace(workspace, sandbox=sandbox)
    helpers = replace(base, variables=without_folders(sandbox.can_change))
    notices += [] if thread and thread.parent else _tell_of_withheld(confined, config)
    opened = Workspaces(confined if is_confined else workspace, confined, helpers)
    return planning(opened, notices) if settings.plan else (opened, notices)


def _holding(base: Workspace, owner: Thread | None, config: Config) -> Holding:
    writable = [Path(os.path.realpath(os.path.expanduser(each))) for each in config.sandbox.writable]
    avoiding = [*writable_projects(base.project), *(each for each in writable if each != each.parent)]
    if owner:
        return Holding(SandboxFolder(owner.root, owner.id), avoiding)
    scratch = Path(tempfile.mkdtemp(prefix="agentcli-"))
    holding = Holding(SandboxFolder(scratch, "unstored"), avoiding)
    weakref.finalize(holding, remove_tree, scratch)
    return holding


def _with_view(
    base: Workspace, holding: Holding, worktree: Worktree | None, rules: PathRules, settings: Settings
) -> tuple[Workspace, list[Notice]]:
    """Puts a worktree at its checkout's path. Where that cannot be done, nothing may lead to the checkout."""
    if not worktree:
        return base, []
    if not (obstacle := _obstacle_to_view(holding, worktree)):
        worktree.add_ignored(rules.gives, holding.can_overlay)
        given = worktree.state.ignored.given if worktree.state.ignored else []
        shown = _toolchains(worktree.checkout, holding, (f"{worktree.checkout}/{each}" for each in given))
        return replace(base, view=View(base.directory, holding, worktree, shown, is_mounted=True)), []
    variables = redirected(worktree.checkout, worktree.path) if settings.setup else {}
    cause = f"the worktree cannot take the checkout's place here, as {obstacle}"
    if way := leads_back(worktree.checkout, os.environ | variables):
        raise UsageError(
            f"--worktree: commands would run the code of {worktree.checkout}, because {way}, and {cause}.\n"
            "Leave that environment, and build one in the worktree with --setup, as in "
            "--setup 'python3 -m venv .venv && .venv/bin/pip install -e .'"
        )
    view = View(base.directory, holding, worktree, (), is_mounted=False)
    notice = Notice(
        "warning", f"{cause}. It has none of your ignored files; --setup can install what it needs"
    )
    return replace(base, view=view, variables=variables), [] if settings.setup else [notice]


def _obstacle_to_view(holding: Holding, worktree: Worktree) -> str | None:
    if sys.platform != "linux":
        return "only Linux can mount it"
    if Path.home().resolve().is_relative_to(worktree.checkout):
        return "the checkout holds your home directory"
    try:
        holding.grant()
    except OSError as error:
        return str(error)
    return None


def _toolchains(project: Path, holding: Holding, known: Iterable[str]) -> list[Mount]:
    return toolchain_mounts(project, lambda folders: holding.grant(folders)["overlays"], known)


def _sandbox(
    workspace: Workspace,
    holding: Holding,
    rules: PathRules,
    settings: Settings,
    config: Config,
    config_path: Path,
    *,
    is_read_only: bool = False,
) -> Sandbox:
    directory, view = workspace.directory, workspace.view
    if not (view and view.is_mounted):
        on_the_way = (each for each in (directory, *directory.parents) if workspace.project in each.parents)
        nearby = (entry.path for folder in on_the_way for entry in entries(str(folder)) if entry.is_dir())
        shown = _toolchains(workspace.project, holding, nearby)
        is_mounted = sys.platform == "linux" and not view
        view = View(directory, holding, view.worktree if view else None, shown, is_mounted=is_mounted)
    code = named_code(_words_run_outside(settings, config, directory), [directory, config_path.parent])
    inside = (word for tool in config.tools.values() if tool.sandbox for word in tool.command or ())
    needed = [*named_code(inside, [directory]), *(own_folders() if settings.project_context else ())]
    bounds = Bounds(view, config.sandbox, config_path, list(code), needed, is_read_only=is_read_only)
    return Sandbox(view, bounds, config.sandbox, rules, is_auto=settings.auto or is_read_only)


def _words_run_outside(settings: Settings, config: Config, directory: Path) -> Iterator[str]:
    """Yields the words of each command, and the file of each function, that runs with no sandbox and no question."""
    agents = [settings, *config.agent_tables.values()]
    given = [
        config.on_idle,
        *(each.on_idle for each in agents),
        *(hook for each in agents for _, hook in each.hooks),
        *(reference for each in agents for reference in each.output_processors),
        *(each.function or (None if each.sandbox else each.command) for each in config.tools.values()),
        *(each.command for each in config.mcp.values()),
        *(each.api_key_command for each in config.providers.values()),
    ]
    for each in filter(None, given):
        if isinstance(each, list):
            yield from each
            if not find_program(each[0], [directory]):  # it is installed in the project alone
                yield shutil.which(each[0]) or ""
        else:
            source = each.rpartition(":")[0]
            yield source if source.endswith(".py") else f"{source.replace('.', '/')}.py"


def _tell_of_withheld(workspace: Workspace, config: Config) -> list[Notice]:
    assert workspace.sandbox
    passed = config.tools["shell"].pass_env if "shell" in config.tools else []
    variables = sorted(set(secret_variables()) - workspace.secrets - set(passed))
    parts = [
        f"{_some_of(names)} ({how})"
        for names, how in (
            (workspace.sandbox.withheld_files, "name a file in .worktreeinclude to give it"),
            (variables, "name a variable in pass_env of [tools.shell] to give it"),
        )
        if names
    ]
    return [Notice("info", f"withheld from the sandbox as secrets: {'; '.join(parts)}")] if parts else []


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more

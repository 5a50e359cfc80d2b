"""`skills`."""

import os
from pathlib import Path

from agentcli.cli.console import show_listing
from agentcli.cli.options import Jsonl
from agentcli.context.built_in_skills import with_built_in
from agentcli.context.project_files import ProjectFiles, home
from agentcli.context.skills import find_skills
from agentcli.ui.report import print_error
from agentcli.workspace.workspace import Workspace


def skills(jsonl: Jsonl = False) -> None:
    """List the skills in reach, and where each comes from."""
    files = ProjectFiles(Workspace.at(None), [], lambda warning: print_error(f"warning: {warning}"))
    columns = {
        "SKILL": lambda skill: skill["name"],
        "FROM": lambda skill: _folder(skill["path"], skill["scope"]),
        "DESCRIPTION": lambda skill: skill["description"],
    }
    items = [skill.describe() for skill in with_built_in(find_skills(files)).values()]
    show_listing(items, jsonl, columns, "")


def _folder(path: str, scope: str) -> str:
    if scope == "built-in":
        return scope
    folder = Path(path).parent
    return f"~/{folder.relative_to(home())}" if scope == "user" else os.path.relpath(folder)

"""What the rules about paths mean for the commands in a sandbox."""

import os
from collections.abc import Collection
from pathlib import Path

from agentcli.tools.rules import paths, patterns
from agentcli.workspace.mounts import Access
from agentcli.workspace.sandbox.scan import PathRules
from agentcli.workspace.workspace import Workspace


def path_rules(allow: Collection[str], deny: Collection[str], workspace: Workspace) -> PathRules:
    """A file that may not be read is hidden, and one that may not be edited is read-only."""
    kinds = {Access.HIDDEN: patterns(deny, "read"), Access.READ: patterns(deny, "edit")}
    tests = [(access, paths.denial(each, workspace)) for access, denied in kinds.items() for each in denied]
    spelled = (each.removesuffix("/**") for denied in kinds.values() for each in denied)
    bases = {workspace.directory, workspace.source or workspace.directory}

    def limit(path: str) -> Access | None:
        return next((access for access, covers in tests if covers(Path(path))), None)

    return PathRules(
        limit if tests else None,
        [base / os.path.expanduser(each) for each in spelled for base in bases],
        paths.naming(patterns(allow, "read"), workspace),
    )

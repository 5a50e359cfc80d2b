"""`doctor`: what works here, and how to mend what does not."""

import asyncio
import shutil
import textwrap
from dataclasses import asdict
from typing import Annotated

from agentcli.app import doctor as checks
from agentcli.cli.console import write
from agentcli.cli.options import ConfigFile, Jsonl, option
from agentcli.ui.pipe import json_line
from agentcli.ui.sanitize import strip_controls

_MARKS = {"ok": "ok", "warning": "warn", "failed": "FAIL"}
_INDENT = 19
_MIN_WIDTH = 40


def doctor(
    live: Annotated[bool, option("--live", "Also try a tool call with the provider.")] = False,
    model: Annotated[str | None, option("--model -m PROVIDER/NAME", "Check this model.")] = None,
    agent: Annotated[str | None, option("--agent NAME", "Check this agent's model.")] = None,
    base_url: Annotated[str | None, option("--base-url URL", "A compatible server.")] = None,
    config: ConfigFile = None,
    jsonl: Jsonl = False,
) -> int:
    """Check git, the sandbox, the config and the model."""

    async def show() -> int:
        code = 0
        async for finding in checks.doctor(model, agent=agent, base_url=base_url, config=config, live=live):
            write(json_line(asdict(finding)) if jsonl else _lines(finding))
            code |= finding.status == "failed"
        return code

    return asyncio.run(show())


def _lines(finding: checks.Finding) -> str:
    width = max(shutil.get_terminal_size().columns, _MIN_WIDTH) - _INDENT - 1
    lines = [
        line
        for paragraph in strip_controls(f"{finding.detail}\n{finding.fix}").splitlines()
        for line in textwrap.wrap(paragraph.strip(), width, break_long_words=False, break_on_hyphens=False)
    ]
    head = f"{_MARKS[finding.status]:6}{finding.name}".ljust(_INDENT)
    return head + f"\n{'':{_INDENT}}".join(lines) + "\n"

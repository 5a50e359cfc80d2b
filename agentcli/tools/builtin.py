"""The tools that need no config."""

from collections.abc import Callable
from dataclasses import replace

from agentcli.tools.ask_user import ask_user_tool
from agentcli.tools.files.search import glob_tool, grep_tool
from agentcli.tools.files.tools import edit_file_tool, read_file_tool, write_file_tool
from agentcli.tools.setup import ToolSetup
from agentcli.tools.shell import shell_tool
from agentcli.tools.timer import wake_me_tool
from agentcli.tools.tool import Tool
from agentcli.tools.web.fetch import web_fetch_tool

_MAKERS: dict[str, Callable[[ToolSetup], Tool]] = {
    "shell": shell_tool,
    "read_file": read_file_tool,
    "write_file": write_file_tool,
    "edit_file": edit_file_tool,
    "grep": grep_tool,
    "glob": glob_tool,
    "web_fetch": web_fetch_tool,
    "wake_me": wake_me_tool,
    "ask_user": ask_user_tool,
}


def builtin_tool(name: str, setup: ToolSetup) -> Tool:
    tool = _MAKERS[name](setup)
    return tool if name in ("write_file", "edit_file") else replace(tool, suits_plan=True)

"""The real file tools in this process, for tables of cases that would be slow as commands."""

import asyncio
from math import inf

from agentcli.config.settings import Settings
from agentcli.core.messages import ToolCall
from agentcli.tools.builtin import builtin_tool
from agentcli.tools.files.versions import SeenVersions
from agentcli.tools.schema import arguments
from agentcli.tools.setup import ToolSetup
from agentcli.tools.tool import ToolContext
from agentcli.workspace.workspace import Workspace


class FileTools:
    """`tools.grep(pattern="x")` gives the call's result, or raises its `ToolError`."""

    def __init__(self, directory, **settings):
        self.dir = directory
        setup = ToolSetup(Workspace.at(directory), Settings(**settings), None, None)
        names = ("read_file", "write_file", "edit_file", "grep", "glob")
        self._tools = {name: builtin_tool(name, setup) for name in names}
        SeenVersions.of(setup).loaded_at = inf  # what `put` makes counts as older than the conversation

    def __getattr__(self, name):
        def call(*, once_allowed=lambda: None, **given):
            tool = self._tools[name]
            args = arguments(ToolCall("c", name, given), tool.parameters)
            self.was_risky = tool.is_risky(args)
            once_allowed()
            self.context = ToolContext(
                request_context={}, thread_id="", run_id="", tool_call_id="c", write=print
            )
            return asyncio.run(tool.execute(args, self.context))

        return call

    def put(self, files):
        for name, content in files.items():
            (self.dir / name).parent.mkdir(parents=True, exist_ok=True)
            (self.dir / name).write_bytes(content if isinstance(content, bytes) else content.encode())

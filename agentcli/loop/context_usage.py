"""What the next request would hold, part by part, and which instruction files are in it."""

import os
from collections import Counter
from math import inf
from pathlib import Path
from typing import NamedTuple

from agentcli.context import window
from agentcli.context.briefing import sent_files, shown_sections
from agentcli.context.conversation import Conversation
from agentcli.core.messages import JOB_RESULTS, Message, to_json
from agentcli.core.tokens import tokens, tokens_of
from agentcli.loop.run import context_setup
from agentcli.loop.run_context import RunContext
from agentcli.loop.toolset import Toolset
from agentcli.threads.replay import SUMMARY

_PARTS = {
    SUMMARY: "summary",
    window.KEPT: "summary",
    window.WORKING_MEMORY: "memory",
    window.RECALLED: "memory",
    JOB_RESULTS: "tool results",
}


class FileUsage(NamedTuple):
    path: Path
    tokens: int  # 0 if it is left out
    note: str  # why it is left out or cut short


class ContextUsage(NamedTuple):
    parts: dict[str, int]  # estimated tokens, by a name that can be shown
    limit: int | None  # `context_tokens`, or else the model's window if that is known
    files: list[FileUsage]
    warnings: list[str]  # about skills and instruction files

    @property
    def total(self) -> int:
        return sum(self.parts.values())


async def context_usage(context: RunContext, history: list[Message]) -> ContextUsage:
    """Sends no request and stores nothing. `history` stands in for the thread without memory."""
    context = context._replace(emit=lambda _: None)
    agent, conversation, toolset = context.agent, Conversation(context_setup(context)), Toolset(context)
    await toolset.gather(conversation.tools)
    specs = toolset.specs()
    system = conversation.system_prompt(
        specs, agent.settings.instructions, *(each.instructions for each in agent.servers)
    )
    messages = await conversation.preview(history)
    parts = Counter({"system prompt": tokens(system)})
    parts["tools"] = tokens(to_json([(each.name, each.description, each.parameters) for each in specs]))
    for message in [*agent.context_messages, *window.as_sent(messages)]:
        if message.kind == window.BRIEFING:
            continue
        name = "tool results" if message.role == "tool" else _PARTS.get(message.kind or "", "messages")
        parts[name] += tokens_of([message]) if message.parts else 0
    for message in messages:
        for key, text in message.metadata.get(window.BRIEFING, {}).get("sections", {}).items():
            name = "instruction files" if os.path.isabs(key) else key if key == "skills" else "environment"
            parts[name] += tokens(text)
    project = agent.project
    files = project.instructions(sent=sent_files(shown_sections(messages))) if project else []
    return ContextUsage(
        dict(+parts),
        agent.settings.context_tokens or await agent.model.context_window(inf),
        [FileUsage(each.path, tokens(each.text), each.note) for each in files],
        project.warnings if project else [],
    )

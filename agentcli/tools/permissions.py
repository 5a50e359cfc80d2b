"""Whether a call may run. The agent's own calls and those of its sub-agents all pass through `decide`."""

import asyncio
import os
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from agentcli.config.paths import data_directory
from agentcli.config.rules import EVERYTHING, KINDS, NEEDS_PATTERN, NET, parse_rule
from agentcli.config.settings import Settings
from agentcli.config.tools import AGENT_PREFIX
from agentcli.core.errors import ToolError, UsageError, unknown
from agentcli.core.messages import ToolCall
from agentcli.core.questions import Answer, Ask, Preview, Question
from agentcli.tools import rules
from agentcli.tools.hooks import ToolHooks
from agentcli.tools.tool import Tool
from agentcli.workspace.ignored_files import INCLUDE_FILE
from agentcli.workspace.secrets import looks_secret
from agentcli.workspace.workspace import Workspace

if TYPE_CHECKING:
    from agentcli.tools.rules.saved import SavedRules

_NOBODY_TO_ASK = "nobody is there to approve it. Do not try again; say what you would have done."
_MAX_ADVISED_RULES = 5

Decision = Literal["allow", "ask", "deny"]


@dataclass(eq=False)
class Permissions:
    """What one run may do unasked, and whom it asks.

    A call meets the deny rules first, then the hook, then the allow rules, and last the user.

    A Python hook cannot cross a process boundary. So a sub-agent whose caller has one `asks_caller` about every
    call, and the run that `has_python_hook` puts those calls to it.
    """

    settings: Settings
    workspace: Workspace
    root: Path  # the data directory
    granted: set[str]  # outlasts the run, and grows whenever the user allows a tool or a rule until exit
    hooks: ToolHooks
    ask: Ask | None
    has_python_hook: bool
    asks_caller: bool
    config_path: Path | None = None
    denied_unattended: set[str] = field(default_factory=set)
    _missing_rules: dict[str, list[str]] = field(default_factory=dict)  # for each tool that was refused
    _not_enough: set[tuple[str, str]] = field(
        default_factory=set
    )  # a tool, and a wide rule that would not do
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def allowed(self) -> set[str]:
        # The saved rules are read each time, so that removing one also reaches a run that lasts for days.
        saved, sandbox = self._saved.read_for(self.workspace.directory), self.workspace.sandbox
        return self.granted.union(self.settings.allow, saved, sandbox.kept_rules() if sandbox else ())

    @property
    def must_see_sub_agents_calls(self) -> bool:
        return self.has_python_hook or self.asks_caller

    def network(self) -> tuple[list[str], list[str]]:
        """Returns the patterns of the `net(…)` rules in force: those that allow, and those that deny."""
        return sorted(rules.patterns(self.allowed, NET)), rules.patterns(self.settings.deny, NET)

    def check_names(self, known: Collection[str], mcp_prefixes: Sequence[str] = ()) -> None:
        """Raises `UsageError` for a rule about a tool that is not `known`.

        The tools of a sub-agent's MCP servers are not known yet. So a deny rule may name any tool with one of
        their prefixes, and an allow rule, whose misspelling is harmless, is then not checked.
        """
        checked = {"--allow": [] if mcp_prefixes else self.settings.allow, "--deny": self.settings.deny}
        for flag, given in checked.items():
            for name, pattern in map(parse_rule, given):
                if pattern or name in known or name.startswith((EVERYTHING, AGENT_PREFIX, *mcp_prefixes)):
                    continue
                if name in NEEDS_PATTERN:
                    raise UsageError(f"{flag}: {name} needs {NEEDS_PATTERN[name]}")
                raise UsageError(f"{flag}: {unknown('tool', name, known)}")

    def default_decision(self, tool: Tool) -> Decision:
        """Says what a typical call of a tool will meet. "deny" means that no call of it can run."""
        if rules.names_tool(self.settings.deny, tool.name):
            return "deny"
        if self.settings.plan and tool.name == "shell":
            return "allow" if self.workspace.sandbox else "ask" if self.ask else "deny"
        is_free = self.settings.auto and self.workspace.sandbox and tool.changes_files
        if is_free or not tool.policy.approval or rules.names_tool(self.allowed, tool.name):
            return "allow"
        if self.ask:
            return "ask"
        return "allow" if rules.patterns(self.allowed, KINDS.get(tool.name, "")) else "deny"

    def decide(self, call: Question) -> Decision:
        """Says whether a call may run unasked, needs somebody's answer, or is forbidden or has nobody to ask."""
        if self._denial(call):
            return "deny"
        if not (call.for_hook or self._needs_user(call)):
            return "allow"
        return "ask" if self.ask else "deny"

    def is_ordinary_edit(self, call: Question) -> bool:
        """Whether a change is to one of the project's own files: no secret, and nothing of git's or of ours."""
        if not call.path or call.is_secret or looks_secret(call.path) or self._changes_own_file(call):
            return False
        path = Path(call.path)
        return path.is_relative_to(self.workspace.directory) and ".git" not in map(str.lower, path.parts)

    def how_to_allow(self, tool_name: str) -> str:
        """Names the flags with which the refused calls of a tool would have run."""
        missing = list(dict.fromkeys(self._missing_rules.get(tool_name, [])))[:_MAX_ADVISED_RULES]
        narrow = " ".join(f"--allow {shlex.quote(rule)}" for rule in missing)
        if narrow and tool_name == "web_fetch":  # neither its name nor -y opens a private address
            return narrow
        wide = {tool_name: f"--allow {tool_name}", EVERYTHING: "-y"}
        enough = [flag for rule, flag in wide.items() if (tool_name, rule) not in self._not_enough]
        return ", or ".join(filter(None, [narrow, *enough]))

    async def authorize(
        self, call: Question, preview: Callable[[], Preview], ask: Ask | None = None
    ) -> Answer | None:
        """Takes one of the agent's own calls past the hook and the user. Returns None if the question was put off.

        If the user has to be asked, that goes through `ask` where it is given.
        """
        call = self._with_open_hosts(call)
        if replacement := self._denial(call) or await self._replacement(call):
            return replacement
        call = replace(call, needs_approval=self._needs_user(call), for_hook=self.asks_caller)
        if self.decide(call) == "ask":
            shown = await asyncio.to_thread(preview)
            call = replace(call, preview=shown.text, syntax=shown.syntax)
        return await self._carry_out(call, ask)

    async def answer_job(self, question: Question, *, is_remote: bool, may_ask: bool) -> Answer | None:
        """Answers a suspended job: a function that wants data, or a sub-agent that wants to make a call."""
        if question.kind == "input":
            return await self._ask_user(question) if may_ask else None
        if denial := self._denial(question):
            return denial
        judges = question.for_hook and self.has_python_hook
        if judges or is_remote:  # no hook has seen the call of a remote sub-agent
            try:
                if replacement := await self._replacement(question):
                    return replacement
            except ToolError as error:
                return Answer(approved=False, reason=str(error))
            question = replace(question, for_hook=self.asks_caller)
        is_settled = self.decide(question) == "allow"
        return await self._carry_out(question) if may_ask or is_settled else None

    def _needs_user(self, call: Question) -> bool:
        if self._could_break_plan(call):
            return True
        if not call.needs_approval:
            return False
        if self._changes_own_file(call) and not rules.names_tool(self.allowed, call.tool_name):
            return True
        return not rules.allows(self.allowed, call, self.workspace)

    def _could_break_plan(self, call: Question) -> bool:
        """In plan mode no rule covers a command outside the sandbox, as the rules were made for changing things."""
        return self.settings.plan and call.tool_name == "shell" and not call.is_contained

    def _changes_own_file(self, call: Question) -> bool:
        """No pattern covers a change to our config, data or .worktreeinclude, which could widen the rules."""
        if not (call.path and KINDS.get(call.tool_name) == "edit"):
            return False
        giving = self.workspace.project / INCLUDE_FILE
        own = filter(None, [self.root, data_directory(), self.config_path, giving])
        return any(Path(call.path).is_relative_to(os.path.realpath(path)) for path in own)

    def _denial(self, call: Question) -> Answer | None:
        reason = rules.denial(self.settings.deny, call, self.workspace)
        return Answer(approved=False, reason=reason) if reason else None

    @cached_property
    def _saved(self) -> "SavedRules":
        from agentcli.tools.rules.saved import SavedRules

        return SavedRules(self.root, self.workspace.project)

    async def _replacement(self, call: Question) -> Answer | None:
        result = await self.hooks.before(ToolCall(call.id, call.tool_name, call.args))
        return Answer(approved=False, data={"output": result.result}) if result else None

    async def _carry_out(self, call: Question, ask: Ask | None = None) -> Answer | None:
        match self.decide(call):
            case "allow":
                return Answer()
            case "deny":
                self._note_refusal(call)
                return Answer(approved=False, reason=_NOBODY_TO_ASK)
        return await self._ask_user(call, ask)

    async def _ask_user(self, question: Question, ask: Ask | None = None) -> Answer | None:
        async with self._one_at_a_time:
            if question.kind != "approval":
                return await self.ask(question) if self.ask else None
            if self.decide(question) == "allow":
                return Answer()  # the user allowed such calls while this question was waiting its turn
            # This replaces a sub-agent's own offer, which is not trusted.
            question = replace(self._with_open_hosts(question), rules=self.offer(question))
            answer = await (ask or self.ask)(question) if self.ask else None
            return await self.remember(question, answer) if answer and answer.approved else answer

    def _note_refusal(self, call: Question) -> None:
        name, missing = call.tool_name, self.offer(call)

        def would_allow(*more: str) -> bool:
            return rules.allows([*self.allowed, *more], call, self.workspace)

        if not call.offers_always:
            self._not_enough |= {(name, wide) for wide in (name, EVERYTHING) if not would_allow(wide)}
            if missing and not would_allow(
                *missing
            ):  # these open the hosts, but the command needs a wide rule
                missing.append(EVERYTHING if call.leaves_sandbox else name)
        self.denied_unattended.add(name)
        self._missing_rules.setdefault(name, []).extend(missing)

    def _with_open_hosts(self, call: Question) -> Question:
        return replace(call, open_hosts=rules.open_hosts(self.allowed, call)) if call.hosts else call

    def offer(self, call: Question) -> list[str]:
        """Proposes narrow rules that would allow a call."""
        may_offer = call.needs_approval and not (self._changes_own_file(call) or self._could_break_plan(call))
        return rules.offer(self.allowed, call, self.workspace) if may_offer else []

    async def remember(self, question: Question, answer: Answer) -> Answer:
        """Keeps what an approval allows beyond its call. Returns the answer to pass on to a sub-agent."""
        answer = question.narrowed(answer)
        if answer.always:
            self.granted.add(question.tool_name)
        if answer.remember == "project" and question.rules:
            await asyncio.to_thread(self._saved.add, question.rules)
            return replace(answer, remember=None)
        if answer.remember or question.is_about_host:
            self.granted.update(question.rules)
        return answer

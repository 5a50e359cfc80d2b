"""`/plan`, the choice at the end of a plan, and `/start`."""

import asyncio
from collections.abc import Coroutine
from typing import Protocol

from agentcli.cli.chat.command import Command
from agentcli.cli.chat.current import CurrentSession
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.messages import Message
from agentcli.ui.chat.view import ChatView

_CHOICES = [
    "Go on, and ask before changes and commands",
    "Go on under --auto: in the sandbox, without asking",
    "Start it as a task, in a worktree beside this chat",
    "Revise it",
]
_GO_ON, _AUTO, _TASK, _REVISE = range(len(_CHOICES))


class Chat(Protocol):
    def say(self, text: str) -> None: ...

    def compose(self, text: str) -> Message: ...

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]: ...


class Planning:
    def __init__(self, current: CurrentSession, view: ChatView, chat: Chat) -> None:
        self._current = current
        self._view = view
        self._chat = chat
        self._choosing: asyncio.Task[None] | None = None
        self.commands = {
            "/plan": Command(
                self._plan,
                "Turn plan mode on or off, or plan this.",
                "TEXT",
                waits=True,
                is_text=True,
                is_echoed=False,
            ),
            "/start": Command(
                self._start, "Start a task beside this chat.", "TEXT", is_text=True, is_echoed=False
            ),
        }

    def offer(self) -> None:
        """Asks what is to become of the plan, if the conversation ends with one."""
        self.withdraw()
        if self._current.session.agent.settings.plan and self._current.session.proposed_plan():
            self._choosing = self._chat.spawn(self._choose())

    def withdraw(self) -> None:
        """Closes the choice, because the conversation has moved on."""
        if self._choosing:
            self._choosing.cancel()

    async def _plan(self, text: str) -> None:
        is_on = bool(text.strip()) or not self._current.session.agent.settings.plan
        await self._current.change_settings({"plan": is_on})
        on = "Plan mode is on: the agent looks and proposes, and changes nothing."
        self._view.show_info(on if is_on else "Plan mode is off.")
        if text.strip():
            self._chat.say(text)

    async def _start(self, text: str) -> None:
        if not text.strip():
            raise UsageError("/start needs a prompt, as in /start fix the flaky test")
        self._view.echo(message := self._chat.compose(text))
        await self._start_task(message)

    async def _choose(self) -> None:
        options = list(_CHOICES)
        if self._current.session.agent.settings.auto:
            options[_GO_ON] = "Go on; auto is on already"
        chosen = await self._view.choose("What now?", options, other_text="what to change in the plan")
        self._choosing = None
        try:
            await self._act_on(chosen)
        except AgentError as error:
            self._view.show_error(str(error))
            self.offer()

    async def _act_on(self, chosen: int | str | None) -> None:
        if isinstance(chosen, str):
            self._chat.say(chosen)
        elif chosen in (None, _REVISE):
            self._view.show_info("Still in plan mode. Say what to change, or end it with /plan.")
        elif chosen == _TASK:
            from agentcli.app.starting import plan_as_prompt

            await self._start_task(plan_as_prompt(self._current.session))
        else:
            self._view.show_info("Going on from the plan" + ", under --auto" * (chosen == _AUTO) + ".")
            await self._current.accept_plan(auto=chosen == _AUTO)

    async def _start_task(self, prompt: Message) -> None:
        from agentcli.app.starting import start_beside

        with self._view.running("a task", name="Starting"):
            task = await start_beside(
                self._current.flags.runtime, self._current.session, prompt, self._view.show_error
            )
        self._view.show_info(f"Started the task {task}. /status shows how it stands.")

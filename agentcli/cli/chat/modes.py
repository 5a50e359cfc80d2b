"""The commands that change how the agent works, and those about work outside this chat."""

from functools import partial

from agentcli.app.threads import Threads
from agentcli.cli.chat.command import Command
from agentcli.cli.chat.current import CurrentSession
from agentcli.config.providers import EFFORTS
from agentcli.config.settings import Settings
from agentcli.core.errors import UsageError
from agentcli.ui.chat.view import ChatView


def commands(current: CurrentSession, view: ChatView) -> dict[str, Command]:
    async def auto(_: str) -> None:
        await current.change_settings({"auto": (is_on := not settings().auto), "no_auto": False})
        on = "Auto is on: changes in this directory, and commands in the sandbox, need no approval."
        inside = " They stay in the sandbox." * bool(current.session.agent.workspace.sandbox)
        view.show_info(on if is_on else f"Auto is off: changes and commands ask first.{inside}")

    async def check(command: str) -> None:
        if command:
            await current.change_settings({"check": None if command == "off" else command})
        unset = "There is no check. Set one as in /check pytest -q."
        view.show_info(
            f"After each answer, this must pass: {settings().check}" if settings().check else unset
        )

    async def effort(level: str) -> None:
        if level:
            await current.change_settings({"model_settings": {"reasoning_effort": level}})
        level = settings().model_settings.reasoning_effort or "the model's default"
        view.show_info(f"The reasoning effort is {level}.")

    async def status(_: str) -> None:
        from agentcli.cli.status import as_lines

        if threads := await Threads(view.show_error).status():
            view.add(partial(as_lines, threads))
        else:
            view.show_info("Nothing is going on, and nothing needs you.")

    async def stop(_: str) -> None:
        if not current.session.is_running_elsewhere:
            raise UsageError("no detached run is working on this thread; Esc stops this chat's own answer")
        await Threads(view.show_error).stop(current.session.require_thread().id)

    def settings() -> Settings:
        return current.session.agent.settings

    return {
        "/auto": Command(auto, "Turn on or off working in the sandbox without asking.", waits=True),
        "/check": Command(check, "Set a command that must pass, or off.", "COMMAND", waits=True),
        "/effort": Command(effort, "Show the reasoning effort, or change it.", "LEVEL", _efforts, True),
        "/status": Command(status, "Show the threads that are active or need you."),
        "/stop": Command(stop, "End the detached run that this chat has joined."),
    }


def _efforts() -> list[tuple[str, str]]:
    return [(level, "") for level in EFFORTS]

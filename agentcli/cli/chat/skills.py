"""`/skills`, and a command for each skill."""

from agentcli.cli.chat.command import Command
from agentcli.cli.chat.current import CurrentSession
from agentcli.context.skills import by_command
from agentcli.ui.chat.blocks import listing
from agentcli.ui.chat.view import ChatView
from agentcli.ui.sanitize import one_line

_OFF = "This agent has no skills, because its project context is off. Start with --project-context."


def commands(current: CurrentSession, view: ChatView) -> dict[str, Command]:
    project = current.session.agent.project
    skills = project.skills() if project else {}

    async def show(_: str) -> None:
        rows = [
            (
                one_line(f"/{skill.name} {skill.argument_hint}" if skill.for_user else skill.name, 40),
                f"{one_line(skill.description, 200)} ({skill.scope})",
            )
            for skill in skills.values()
        ]
        if project:
            project.report(view.show_error)
        if rows:
            view.add(listing(rows))
        else:
            view.show_info(_OFF)

    return {
        f"/{name}": Command(None, one_line(skill.description, 100), "ARGUMENTS")
        for name, skill in by_command(skills).items()
    } | {"/skills": Command(show, "List the skills. /NAME runs one.")}

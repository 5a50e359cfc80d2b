"""What a summary carries word for word: the plan, and the instructions of skills. A paraphrase would lose steps."""

from collections.abc import Iterator

from agentcli.context.window import EXPANDED, FRESH, KEPT, PLAN
from agentcli.core import tokens
from agentcli.core.messages import Message, as_text

_OPENING = "Kept word for word from before the summary, which says how far the work has come."
_PLAN = "The plan that you proposed, and then anything that you added to it:"
_CUT = "\n[The rest was left out for its length.]"
_REQUEST = "request"


def keep_verbatim(summary: Message, replaced: list[Message], requests: list[Message], limit: int) -> None:
    """Attaches up to `limit` tokens to a summary. `requests` are the replaced messages that are still worked on."""
    earlier: dict[str, str] = dict(replaced[0].metadata.get(KEPT, {}).get("sections", {}))
    earlier_request = earlier.pop(_REQUEST, "")
    plan = plan_in(replaced)
    sections = {PLAN: f"{_PLAN}\n{plan}"} if plan else {}
    for message in requests:
        if text := message.metadata.get(FRESH) or message.metadata.get(EXPANDED):
            sections[_REQUEST] = f"What the user's latest request stands for:\n{text}"
        elif KEPT in message.metadata and earlier_request:
            sections[_REQUEST] = earlier_request
    for key, text in [*reversed(list(_loaded_skills(replaced))), *earlier.items()]:
        sections.setdefault(key, text)
    for key, text in sections.items():
        if tokens.tokens(text) > limit:
            heading, _, rest = text.partition("\n")
            sections[key] = f"{heading}\n{tokens.head(rest, limit)}{_CUT}"
        limit = max(limit - tokens.tokens(text), 0)
    if sections:
        summary.metadata[KEPT] = {"text": _OPENING, "sections": sections}


def plan_in(messages: list[Message]) -> str:
    """Returns the latest plan. A much shorter answer in plan mode, as to a question about it, is added to it."""
    parts: list[str] = []
    for message in messages:
        if kept := message.metadata.get(KEPT, {}).get("sections", {}).get(PLAN):
            parts = [kept.partition("\n")[2]]
        elif message.metadata.get(PLAN) and (text := message.text.strip()):
            parts = [*parts, text] if parts and len(parts[0]) > 2 * len(text) else [text]
    return "\n\n".join(parts)


def _loaded_skills(messages: list[Message]) -> Iterator[tuple[str, str]]:
    names: dict[str, object] = {}
    for message in messages:
        if message.calls:
            names = {call.id: call.args.get("name") for call in message.calls if call.name == "skill"}
        for result in message.results:
            if result.id in names and not result.failed:
                heading = f"The skill {names[result.id]}, which you loaded. Follow it where it still applies:"
                yield f"skill {names[result.id]}", f"{heading}\n{as_text(result.result)}"

"""The page's files, and the requests that its script makes."""

import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentcli.app.backlog import slug
from agentcli.app.conversation import Update
from agentcli.app.threads import Threads
from agentcli.core.diffstat import by_file
from agentcli.core.errors import UsageError
from agentcli.core.messages import EVENT, File, Json, Message, ToolCall, ToolResult, as_text
from agentcli.core.questions import ID_PREFIX, Answer, Question
from agentcli.providers.prices import format_cost
from agentcli.server.bodies import Stream, event, json_response, read_json, refuse_others, text_in
from agentcli.ui.sanitize import one_line, strip_controls

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_MESSAGES = 200
_MAX_OUTPUT = 20_000  # characters of a call or a result; a question is never cut
_MAX_PATCH = 200_000  # characters for each file
_ENDED = ("completed", "failed", "cancelled")
_Item = TypeVar("_Item")


class Page:
    def __init__(self, config: Path | None, report: Callable[[str], None]) -> None:
        self._config = config
        self._threads = Threads(report)

    def routes(self) -> list[Route]:
        reading = self.listing, self.thread, self.diff, self.projects
        acting = self.send, self.answer, self.stop, self.land, self.start
        return [
            *(Route(path, _static_file) for path in _FILES),
            *(Route(f"/page/{each.__name__}", each) for each in reading),
            *(Route(f"/page/{each.__name__}", each, methods=["POST"]) for each in acting),
        ]

    async def listing(self, request: Request) -> Response:
        listings = self._threads.watch(all="all" in request.query_params)
        return Stream(_events(listings, lambda lines: [_summary(line) for line in lines]))

    async def thread(self, request: Request) -> Response:
        """Each connection begins with the whole view, so a lost one leaves nothing to make up for."""
        updates = self._threads.conversation(request.query_params.get("thread", ""), last=_MESSAGES)
        return Stream(_events(updates, _drawn))

    async def diff(self, request: Request) -> Response:
        warnings: list[str] = []
        changes = Threads(warnings.append).changes(request.query_params.get("thread", ""))
        drawn = [
            asdict(stat)
            | {"path": _visible(stat.path), "patch": _cut(hunks.decode(errors="replace"), _MAX_PATCH)}
            for stat, hunks in by_file(await changes.diff(binary=False))
        ]
        return json_response({"files": drawn, "warnings": warnings})

    async def projects(self, _: Request) -> Response:
        return json_response(self._projects())

    async def send(self, request: Request) -> Response:
        thread, text, key = await _fields(request, "thread", "text", "key")
        return json_response({"note": (await self._threads.send(self._whole(thread), text, key=key)).warning})

    async def answer(self, request: Request) -> Response:
        question, verdict, text = await _fields(request, "question", "verdict", "text")
        if not question.startswith(ID_PREFIX) or verdict not in ("approve", "deny"):
            raise UsageError("give a question's id, and the verdict approve or deny")
        answer = Answer(data=text or None) if verdict == "approve" else Answer(approved=False, reason=text)
        await self._threads.answer(question, answer)
        return json_response({})

    async def stop(self, request: Request) -> Response:
        [thread] = await _fields(request, "thread")
        await self._threads.stop(self._whole(thread), jobs=True)
        return json_response({"note": "Stopped, with its jobs."})

    async def land(self, request: Request) -> Response:
        [thread] = await _fields(request, "thread")
        if not (outcome := await self._threads.land(self._whole(thread))).is_done:
            raise HTTPException(409, outcome.detail)
        return json_response({"note": outcome.detail})

    async def start(self, request: Request) -> Response:
        project, text, key = await _fields(request, "project", "text", "key")
        if project not in self._projects():
            raise UsageError("a task can start only in a project that has threads, or a table in the config")
        if not (text.strip() and re.fullmatch("[0-9a-f]{6,64}", key)):
            raise UsageError("a task needs a prompt, and a key of 6 to 64 hexadecimal digits")
        thread, warnings = f"{slug(text)}-{key[:6]}", list[str]()  # so that a repeat finds its task there
        try:
            await Threads(warnings.append).start(text, config=self._config, cwd=project, thread=thread)
        except UsageError:
            if not self._threads.exists(thread):
                raise
        return json_response({"thread": thread, "note": "; ".join(warnings)})

    def _whole(self, thread: str) -> str:
        """The id of a deleted thread, from a page that was left open, must not pass for the start of another's."""
        if not self._threads.exists(thread):
            raise UsageError(f"unknown thread {thread!r}; it may have been deleted")
        return thread

    def _projects(self) -> list[str]:
        return [str(each) for each in self._threads.projects(config=self._config)]


async def _static_file(request: Request) -> Response:
    name, media_type = _FILES[request.scope["path"]]
    return Response((files("agentcli.server") / "static" / name).read_bytes(), media_type=media_type)


async def _events(
    source: AsyncGenerator[_Item, None], draw: Callable[[_Item], object]
) -> AsyncGenerator[str, None]:
    async with aclosing(source):
        async for item in source:
            yield event(draw(item))


async def _fields(request: Request, *names: str) -> list[str]:
    refuse_others(body := await read_json(request), names)
    return [text_in(body, name) for name in names]


def _drawn(update: Update) -> Json:
    drawn: Json = {"written": {key: strip_controls(text) for key, text in update.written.items()}}
    if tail := update.tail:
        messages = [{"id": each.id, "role": each.role, "parts": list(_parts(each))} for each in tail.messages]
        is_cut = not tail.after and len(messages) == _MESSAGES
        drawn["tail"] = {"after": tail.after, "messages": messages, "isCut": is_cut}
    if line := update.status:
        drawn["status"] = _summary(line) | {
            "question": line["question"] and _question(Question.from_description(line["question"])),
            "warnings": [_visible(each) for each in line["warnings"]],
            "hasJobs": any(job["status"] not in _ENDED for job in line["jobs"]),
        }
    return drawn


def _summary(line: Json) -> Json:
    kept = {key: line[key] for key in ("threadId", "state", "updatedAt", "check", "changes", "worktree")}
    return kept | {
        "title": one_line(line["title"] or line["threadId"]),
        "detail": strip_controls(line["detail"]),
        "project": Path(line["directory"] or "").name,
        "cost": format_cost(line["usage"]) if line["usage"].get("cost") is not None else None,
    }


def _question(question: Question) -> Json:
    return {
        "id": question.question_id,
        "kind": "message" if question.wants_message else question.kind,
        "title": _visible(
            f"{'The agent' if question.wants_message else question.tool_name} {question.title}"
        ),
        "body": _visible(question.body.text),
        "syntax": question.body.syntax,
        "options": [_visible(each) for each in question.options],
    }


def _parts(message: Message) -> Iterator[Json]:
    if message.kind or message.role == "system":  # neither the user nor the model wrote it
        is_event = message.kind == EVENT
        label = f"From {message.metadata.get('from')}" if is_event else message.kind or "system"
        text = message.metadata.get("text", message.text) if is_event else message.text
        yield {"type": "note", "label": one_line(label.replace("-", " ")), "text": _cut(text)}
        return
    if message.text:
        yield {"type": "text", "text": strip_controls(message.text)}
    for part in message.parts:
        if isinstance(part, File):
            yield {"type": "note", "label": "Attached", "text": _visible(part.name)}
        elif isinstance(part, ToolCall):
            label = one_line(f"{part.name} {as_text(next(iter(part.args.values()), ''))}")
            text = "\n".join(f"{key}: {as_text(value)}" for key, value in part.args.items())
            yield {"type": "call", "id": part.id, "label": label, "text": _cut(text)}
        elif isinstance(part, ToolResult):
            yield {"type": "result", "id": part.id, "failed": part.failed, "text": _cut(as_text(part.result))}


def _cut(text: str, length: int = _MAX_OUTPUT) -> str:
    more = f"\n… and {len(text) - length:,} more characters" if len(text) > length else ""
    return strip_controls(text[:length]) + more


def _visible(text: str) -> str:
    return strip_controls(text.replace("\r", "␍"))

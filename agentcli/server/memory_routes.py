"""Mastra's routes under /api/memory and /api/background-tasks, which are our threads and jobs."""

from collections.abc import Callable
from contextlib import aclosing

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentcli.app.threads import Threads
from agentcli.compat import wire
from agentcli.config.paths import data_directory
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import UsageError
from agentcli.core.messages import Json, new_id
from agentcli.jobs.control import JobControl
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.server.bodies import json_response, read_json, refuse_others, text_in
from agentcli.threads import index, indexing
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread

_PAGING = ("page", "perPage")
_OF_NO_EFFECT = ("agentId", "requestContext")  # in Mastra they choose a store, and here there is one
_TASK_FILTERS = ("agentId", "status", "runId", "threadId", "toolName", "toolCallId")


class MemoryRoutes:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._store = ThreadStore(data_directory())
        self._report = report

    def routes(self) -> list[Route]:
        return [
            Route("/memory/status", self.status),
            Route("/memory/threads", self.list_threads),
            Route("/memory/threads", self.create, methods=["POST"]),
            Route("/memory/threads/{thread}", self.show),
            Route("/memory/threads/{thread}", self.update, methods=["PATCH"]),
            Route("/memory/threads/{thread}", self.delete, methods=["DELETE"]),
            Route("/memory/threads/{thread}/messages", self.messages),
            Route("/background-tasks", self.list_tasks),
            Route("/background-tasks/{task}", self.show_task),
        ]

    async def status(self, _: Request) -> Response:
        return json_response({"result": True})

    async def list_threads(self, request: Request) -> Response:
        query = _query(request, "resourceId", "orderBy[field]", "orderBy[direction]")
        if (field := query.get("orderBy[field]", "updatedAt")) not in ("createdAt", "updatedAt"):
            raise UsageError("orderBy.field should be createdAt or updatedAt")
        threads = await self._indexed(query.get("resourceId"))
        threads.sort(key=lambda each: each[field], reverse=query.get("orderBy[direction]") != "ASC")
        return json_response(_page("threads", threads, query, 100))

    async def create(self, request: Request) -> Response:
        body = await read_json(request)
        refuse_others(body, ["threadId", "resourceId", "title", "metadata", *_OF_NO_EFFECT])
        thread = self._store.open(text_in(body, "threadId", new_id()), text_in(body, "resourceId"))
        return await self._with_details(thread, body)

    async def show(self, request: Request) -> Response:
        return await self._described(self._thread(request))

    async def update(self, request: Request) -> Response:
        body, thread = await read_json(request), self._thread(request)
        refuse_others(body, ["resourceId", "title", "metadata"])
        if body.get("resourceId", thread.resource) != thread.resource:
            raise UsageError("resourceId: a thread cannot move to another resource")
        return await self._with_details(thread, body)

    async def delete(self, request: Request) -> Response:
        await Threads(self._report).delete(self._thread(request).id)
        return json_response({"result": "Thread deleted"})

    async def messages(self, request: Request) -> Response:
        """As in Mastra, the first page has the newest messages, and each page is in the conversation's order."""
        query, thread = _query(request), self._thread(request)
        page = _page("messages", (await in_thread(lambda: wire.stored_messages(thread)))[::-1], query, 40)
        return json_response(page | {"messages": page["messages"][::-1], "uiMessages": None})

    async def list_tasks(self, request: Request) -> Response:
        query, store = _query(request, *_TASK_FILTERS), JobStore(self._store.root, self._report)
        wanted = {key: query[key] for key in _TASK_FILTERS if key in query}
        tasks = [
            each for each in await _tasks(store, store.all()) if all(each[k] == wanted[k] for k in wanted)
        ]
        return json_response(_page("tasks", tasks, query, 100))

    async def show_task(self, request: Request) -> Response:
        store, name = JobStore(self._store.root, self._report), request.path_params["task"]
        if not (name.isalnum() and (jobs := store.load_all([name]))):
            raise HTTPException(404, "there is no such task")
        return json_response((await _tasks(store, jobs))[0])

    def _thread(self, request: Request) -> Thread:
        try:
            return self._store.find(request.path_params["thread"], is_whole=True)
        except UsageError as error:
            raise HTTPException(404, str(error)) from None

    async def _with_details(self, thread: Thread, body: Json) -> Response:
        details = {"title": text_in(body, "title", ""), "metadata": body.get("metadata", {})}
        if not isinstance(details["metadata"], dict):
            raise UsageError("metadata should be an object")
        async with thread.locked():
            thread.add_details(details)
        return await self._described(thread)

    async def _described(self, thread: Thread) -> Response:
        for each in await self._indexed(thread.resource):
            if each["id"] == thread.id:
                return json_response(each)
        raise HTTPException(404, "that is a sub-agent's thread, or it cannot be read")

    async def _indexed(self, resource: str | None) -> list[Json]:
        root = self._store.root

        def ask(database: index.Database) -> list[Json]:
            indexing.refresh(database, root)
            return index.list_threads(database, resource, None, sub_agents=False)

        rows = await in_thread(lambda: index.Index(root).query(ask)) if (root / "threads").exists() else []
        keys = "resourceId", "title", "createdAt", "updatedAt", "metadata"
        return [{"id": row["threadId"]} | {key: row[key] for key in keys} for row in rows]


async def _tasks(store: JobStore, jobs: list[Job]) -> list[Json]:
    control = JobControl(store)
    async with aclosing(control.runners):
        return [job.describe() | {"id": job.id} for job in await control.current(jobs)]


def _query(request: Request, *known: str) -> dict[str, str]:
    refuse_others(request.query_params.keys(), [*known, *_PAGING, *_OF_NO_EFFECT])
    return dict(request.query_params)


def _page(name: str, items: list[Json], query: dict[str, str], default_size: int) -> Json:
    numbers = {"page": "0", "perPage": str(default_size)} | {
        key: query[key] for key in _PAGING if key in query
    }
    if is_whole := numbers["perPage"] == "false":
        numbers["perPage"] = str(len(items))
    for key, number in numbers.items():
        if not (number.isdecimal() and len(number) < 10):
            raise UsageError(f"{key} should be a whole number")
    page, size = map(int, numbers.values())
    return {
        name: items[page * size : (page + 1) * size],
        "total": len(items),
        "page": page,
        "perPage": not is_whole and size,
        "hasMore": (page + 1) * size < len(items),
    }

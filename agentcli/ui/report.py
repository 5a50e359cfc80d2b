"""Prints plain lines on stderr: errors, job events, and how a run ended."""

import os
import shlex
from contextlib import suppress

from agentcli.core.chunks import Chunk
from agentcli.core.messages import Json, encode
from agentcli.ui.sanitize import one_line, strip_controls

_MAX_LISTED_JOBS = 10


def print_info(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not change the run's outcome
        os.write(2, encode(strip_controls(message) + "\n"))


def print_error(message: str) -> None:
    print_info(f"agentcli: {message}")


class StatusLines:
    """Prints notices, job events and sources when there is no live view."""

    def __init__(self, *, quiet: bool, jobs: bool) -> None:
        self._quiet = quiet
        self._jobs = jobs and not quiet
        self._last_notice = ""
        self._sources: dict[str, str] = {}

    def show(self, chunk: Chunk) -> None:
        payload = chunk.payload
        if chunk.type == "notice" and not self._quiet:
            if payload["kind"] != "progress" or payload["message"] != self._last_notice:
                print_error(payload["message"])
            self._last_notice = payload["message"]
        elif self._jobs and chunk.type == "check":
            outcome = "passed" if payload["passed"] else f"failed, on try {payload['attempt']}"
            print_error(f"the check {outcome}: {one_line(payload['command'])}")
        elif chunk.type == "landed" and not self._quiet:
            print_error(f"landed on {one_line(payload['branch'])} as {payload['commit'][:12]}")
        elif self._jobs and chunk.type == "message-received":
            print_error(
                f"message from {one_line(payload['from'] or 'the user')}: {one_line(payload['text'], 200)}"
            )
        elif self._jobs and chunk.type == "source":
            self._sources[payload["url"]] = payload["title"]
        elif chunk.type == "run-end":
            for url, title in self._sources.items():
                print_error(f"source: {one_line(url, 2000)} {one_line(title, 100)}".rstrip())
        elif (
            self._jobs
            and payload.get("toolName") == "check"
            and payload.get("toolCallId", "").startswith("check_")
        ):
            return  # its own chunk says how it went
        elif self._jobs and chunk.type.startswith("background-task-"):
            event = chunk.type.removeprefix("background-task-")
            if event == "started" and (payload.get("queued") or payload.get("dueAt")):
                state = f"is set for {payload['dueAt']}" if payload.get("dueAt") else "queued"
                print_error(f"job {payload['taskId']} ({payload['toolName']}) {state}")
            elif event in ("started", "completed", "failed", "cancelled", "suspended", "resumed"):
                cause = f": {one_line(payload['error']['message'])}" if event == "failed" else ""
                print_error(f"job {payload['taskId']} ({payload['toolName']}) {event}{cause}")


def attach_command(thread_id: str) -> str:
    return f"agentcli attach --thread {shlex.quote(thread_id)}"


def print_run_summary(end: Json) -> None:
    """Prints why the run ended, unless it succeeded, and which jobs are still outstanding."""
    if end["message"]:
        print_error(end["message"])
    tasks, pending = {task["id"]: task for task in end["tasks"]}, end["pendingTaskIds"]
    for task in end["tasks"]:
        if task["status"] in ("pending", "running") and task["id"] not in pending:
            print_error(f"{task['toolName']} goes on; stop it with: agentcli jobs cancel {task['id']}")
    if not pending:
        return
    lines = [f"{len(pending)} {'job is' if len(pending) == 1 else 'jobs are'} outstanding:"]
    for task_id in pending[:_MAX_LISTED_JOBS]:
        task = tasks.get(task_id)
        lines.append(f"  {task_id}  {task['toolName']}  {task['status']}" if task else f"  {task_id}")
    if len(pending) > _MAX_LISTED_JOBS:
        lines.append(f"  and {len(pending) - _MAX_LISTED_JOBS} more")
    hint = "They come with that tool message." if end.get("pendingToolCalls") else None
    print_error("\n".join([*lines, hint or f"Get the results with: {attach_command(end['threadId'])}"]))

"""The built-in tools that read, write and edit files."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agentcli.core.concurrency import in_thread
from agentcli.core.errors import ToolError
from agentcli.core.messages import Json
from agentcli.core.questions import Preview
from agentcli.tools.files import reading
from agentcli.tools.files.access import FileAccess, explained, open_file
from agentcli.tools.files.changing import TextEdit, contents, edited, rewritten, version_of
from agentcli.tools.files.listing import existing
from agentcli.tools.files.versions import SeenVersions
from agentcli.tools.schema import object_schema
from agentcli.tools.setup import ToolSetup
from agentcli.tools.tool import Tool, ToolContext

_READ = "Read a text file or an image. If you get only a part, a last line says which lines of how many."
_PATH = {"type": "string", "minLength": 1, "description": "Absolute, or relative to the working directory."}
_TEXT = {"type": "string"}
_FIRST_LINE = {"type": "integer", "minimum": 1, "default": 1}
_LINES = {"type": "integer", "minimum": 1, "description": "How many; by default, all that fit a page."}
_OLD_TEXT = _TEXT | {"minLength": 1, "description": "Must occur once, unless replace_all is set."}
_OFF = {"type": "boolean", "default": False}
# Changes are made one at a time and in the order of their calls, so that two edits of one file both count.
# Python waits for this thread when it exits, so no write is left half done.
_writer = ThreadPoolExecutor(max_workers=1)
# These keep a read from seeing half a write. They are few, which also bounds how many files are open.
_locks = [threading.Lock() for _ in range(16)]


def read_file_tool(setup: ToolSetup) -> Tool:
    access, seen, policy = FileAccess(setup), SeenVersions.of(setup), setup.policy(description=_READ)
    properties = {"path": _PATH, "first_line": _FIRST_LINE, "lines": _LINES}

    async def execute(args: Json, context: ToolContext) -> str:
        return await read(access, seen, args, context)

    return Tool(
        name="read_file",
        description=policy.description,
        parameters=object_schema(properties) | {"required": ["path"]},
        policy=policy,
        execute=execute,
        preview=lambda args: Preview(str(access.resolve(args, args["path"]))),
        read_path=lambda args: access.resolve(args, args["path"]),
        is_risky=lambda args: access.must_ask_to_read(access.resolve(args, args["path"])),
        is_secret=access.is_secret,
    )


def write_file_tool(setup: ToolSetup) -> Tool:
    return _changing_tool(
        "write_file", "Create a text file, or replace all of one.", {"content": _TEXT}, setup
    )


def edit_file_tool(setup: ToolSetup) -> Tool:
    properties = {"old_text": _OLD_TEXT, "new_text": _TEXT, "replace_all": _OFF}
    return _changing_tool("edit_file", "Replace an exact piece of text in a file.", properties, setup)


def _changing_tool(name: str, description: str, properties: Json, setup: ToolSetup) -> Tool:
    access, seen, sandbox = (
        FileAccess(setup, only_reads=False),
        SeenVersions.of(setup),
        setup.workspace.sandbox,
    )
    policy = setup.policy(approval=True, description=description)

    async def execute(args: Json, context: ToolContext) -> str:
        return await change(access, seen, args, context)

    def preview(args: Json) -> Preview:
        path = access.resolve(args, args["path"])
        # A question is stored and passed to `on_idle`, and a failed plan would tell the model what the file lacks.
        if access.is_secret(args):
            old = args.get("old_text", "(all that it holds)\n")
            new = args["new_text" if name == "edit_file" else "content"]
            return TextEdit(path, access.name_of(path), old, new).preview()
        return plan(access, seen, path, args)[0].preview()

    def plan_edit(args: Json, texts: dict[Path, str]) -> tuple[Preview, Json]:
        path = access.resolve(args, args["path"])
        if (before := texts.get(path)) is None:
            made = plan(access, seen, path, args)[0]
        else:
            made = TextEdit(path, access.name_of(path), before, _changed(before, access.name_of(path), args))
        texts[path] = made.after
        return made.preview(), made.summary()

    def leaves_sandbox(args: Json) -> bool:
        path = access.resolve(args, args["path"])
        if name == "edit_file":  # whether an edit finds its text tells what is in the file
            access.require_readable(path)
        return bool(sandbox and not (sandbox.may_write(path) and _has_one_name(sandbox.locate(path))))

    return Tool(
        name=name,
        description=policy.description,
        parameters=object_schema({"path": _PATH, **properties}),
        policy=policy,
        changes_files=True,
        execute=execute,
        preview=preview,
        plan_edit=plan_edit,
        is_risky=leaves_sandbox,
        is_secret=access.is_secret,
        is_contained=lambda args: bool(sandbox and sandbox.is_auto and not leaves_sandbox(args)),
        changed_path=lambda args: access.resolve(args, args["path"]),
    )


def _has_one_name(path: Path) -> bool:
    """A hard link's other names may be anywhere, as in the store from which pnpm or uv links."""
    try:
        return not path.is_file() or path.stat().st_nlink == 1
    except OSError:
        return False


async def read(access: FileAccess, seen: SeenVersions, args: Json, context: ToolContext) -> str:
    def work() -> str:
        first, count = int(args["first_line"]), int(args.get("lines", 0)) or None
        with _lock(path), existing(access, path), open_file(access.workspace.locate(path)) as file:
            page = reading.read(file, access.name_of(path), first, count)
            if page.version:
                seen.record(path, page.version, context.details)
        context.details["path"] = access.name_of(path)
        context.files.extend([page.image] if page.image else [])
        return page.text

    with access.using(args, args["path"]) as path:
        return await in_thread(work)


async def change(access: FileAccess, seen: SeenVersions, args: Json, context: ToolContext) -> str:
    def work() -> str:
        with _lock(path):
            is_private = access.refusal(path) or access.is_secret(args)
            made, is_stale = plan(access, seen, path, args)
            # These come first: if they run out of memory, the call fails, and so must have changed nothing.
            summary, version = made.summary(), version_of(made.after)
            with explained(made.name):
                made.apply()
            if not is_stale:  # an edit does not show the model what else has changed
                seen.record(path, version, context.details)
        context.details.update(summary | ({"diff": ""} if is_private else {}))
        if made.before == made.after:
            return f"{made.name} already has this text; nothing changed"
        verb = "Created" if made.before is None else "Changed"
        return f"{verb} {made.name} (+{summary['added']} -{summary['removed']})"

    with access.using(args, args["path"]) as path:
        return await asyncio.wrap_future(_writer.submit(work))


def plan(access: FileAccess, seen: SeenVersions, path: Path, args: Json) -> tuple[TextEdit, bool]:
    """Works out a call's change, and whether the file differs from what the model last saw of it."""
    name, is_edit = access.name_of(path), "old_text" in args
    if args["path"].endswith("/"):  # resolving the path has dropped the slash
        raise ToolError(f"{args['path']} names a folder; give a file, whose folders are made as needed")
    with existing(access, path):
        try:
            before = contents(place := access.workspace.locate(path), name)
            changed_at = place.lstat().st_ctime
        except FileNotFoundError:
            if is_edit:
                raise
            return TextEdit(place, name, None, args["content"]), False
    is_stale = seen.has_changed(path, version_of(before), before, changed_at)
    after = _changed(before, name, args)
    if is_stale and not is_edit and after != before:
        raise ToolError(
            f"{name} has changed since you last saw it; read it with read_file, and keep what was added"
        )
    return TextEdit(place, name, before, after), is_stale


def _changed(before: str, name: str, args: Json) -> str:
    return edited(before, name, args) if "old_text" in args else rewritten(before, args["content"])


def _lock(path: Path) -> threading.Lock:
    return _locks[hash(path) % len(_locks)]

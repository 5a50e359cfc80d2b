"""Short commands that run beside the event loop: hooks, `on_idle`, and the user's own shell lines."""

import os
import subprocess
import tempfile
from asyncio import wait_for
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError
from agentcli.core.messages import Json, encode, new_id, to_json
from agentcli.workspace.processes import stop_tree
from agentcli.workspace.sandbox.entering import Entrance
from agentcli.workspace.workspace import Streams, Workspace, start_process

_SCRIPT_TIMEOUT = 60
_READ_SIZE = 1 << 15


@contextmanager
def in_view(
    workspace: Workspace, argv: Sequence[str], environment: dict[str, str]
) -> Iterator[tuple[Sequence[str], dict[str, str]]]:
    """Gives the command and environment that run `argv` outside the sandbox, where it sees the workspace's worktree."""
    if not (spec := workspace.view and workspace.view.spec()):
        yield argv, environment
        return
    with closing(Entrance(spec, workspace.directory, argv, environment)) as entrance:
        yield entrance.argv, entrance.environment


@asynccontextmanager
async def _running(
    workspace: Workspace, argv: Sequence[str], streams: Streams
) -> AsyncIterator["subprocess.Popen[bytes]"]:
    """Starts a command. If the block is left before it exits, kills it and all that it started."""
    mark = new_id()
    if not workspace.directory.is_dir():  # the user's own commands still run when no tool can
        workspace = replace(workspace, directory=Path("/"))
    with ExitStack() as held:
        try:
            command, environment = held.enter_context(in_view(workspace, argv, workspace.environment(mark)))
            process = start_process(command, workspace.directory, environment, streams)
        except OSError as error:
            raise AgentError(f"cannot start {argv[0]}: {error.strerror or error}") from None
        try:
            yield process
        finally:
            if process.returncode is None:
                await in_thread(lambda: stop_tree([mark], leader=process.pid, grace=0))
                process.poll()


async def run_script(workspace: Workspace, command: list[str], payload: Json, config_folder: Path) -> str:
    """Runs a command with JSON on stdin, and returns its stdout. Raises `AgentError` if it fails."""
    program = os.path.expanduser(command[0])
    # A relative path starts at the config, so that a checkout cannot bring a hook of its own.
    argv = [str(config_folder / program) if "/" in program else program, *command[1:]]
    # These are files because a daemon that the command leaves behind would keep a pipe open.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        stdin.write(encode(to_json(payload) + "\n"))
        stdin.seek(0)
        async with _running(workspace, argv, (stdin, out, err)) as process:
            try:
                code = await wait_for(in_thread(process.wait), _SCRIPT_TIMEOUT)
            except TimeoutError:
                raise AgentError(f"{program} took more than {_SCRIPT_TIMEOUT}s") from None
        stream = err if code else out
        stream.seek(0)
        text = stream.read().decode(errors="replace").strip()
    if code:
        raise AgentError(f"{program} exited with code {code}: {text[-500:]}".removesuffix(": "))
    return text


async def stream_command(
    workspace: Workspace, argv: Sequence[str], on_output: Callable[[bytes], None]
) -> int:
    """Runs a command with no input, passes on its stdout and stderr as they come, and returns its exit code."""
    async with _running(workspace, argv, (subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT)) as process:
        pipe = process.stdout
        assert pipe
        while data := await in_thread(lambda: os.read(pipe.fileno(), _READ_SIZE)):
            on_output(data)
        pipe.close()
        return await in_thread(process.wait)

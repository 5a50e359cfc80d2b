"""Runs agentcli, and at its Nth change of a file sends it a signal, or saves a file as the user's editor would."""

import asyncio
import itertools
import json
import os
import sys
from pathlib import Path

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.copyfile"}


def interrupted(home, *args, under, at, signal=None, append=None, cwd=None):
    """Only changes of paths that contain `under` count. `append` is a path and a text. `undo` stands for /undo."""
    from support.home import Running

    plan = {"under": str(under), "at": at, "signal": signal, "append": append and list(map(str, append))}
    command = [sys.executable, "-P", __file__, json.dumps(plan), *args]
    return Running(home, command, cwd=cwd or home.dir).finish()


def _watch(under, at, signal, append):
    count = itertools.count(1)

    def hook(event, args):
        paths = [str(each) for each in args[:2]] if event in _CHANGES else []
        # Nobody can guard the instant between the last look at a file and its replacement.
        is_too_late = append and event in ("os.rename", "os.remove") and append[0] in paths
        if any(under in each for each in paths) and not is_too_late and next(count) == at:
            if append and Path(append[0]).parent.is_dir():
                with open(append[0], "a") as file:
                    file.write(append[1])
                print("saved", flush=True)
            if signal:
                os.kill(os.getpid(), signal)

    sys.addaudithook(hook)


async def _undo(thread):
    from agentcli import Agent, AgentError

    async with Agent.from_config().session(thread=thread) as session:
        try:
            await session.changes().restore(await session.undo())
        except AgentError as error:
            print(error, file=sys.stderr)


if __name__ == "__main__":
    _watch(**json.loads(sys.argv.pop(1)))
    if sys.argv[1] == "undo":
        try:
            asyncio.run(_undo(sys.argv[2]))
        except KeyboardInterrupt:
            sys.exit(130)
    else:
        from agentcli.cli.main import main

        main()

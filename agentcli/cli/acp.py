"""`acp`."""

import asyncio
import os
import stat
from importlib.util import find_spec

from agentcli.cli.collector import resume_garbage_collection
from agentcli.cli.flags import Flags, with_flags
from agentcli.core.errors import UsageError, how_to_install


@with_flags(
    without="thread continue here anywhere no_memory title until_idle max_idle detach timeout fail_on_job_error "
    "Input Output run_id client_tools"
)
def acp(flags: Flags) -> int:
    """Serve an editor, such as Zed.

    The editor starts this, and speaks the Agent Client Protocol on its stdin and stdout.
    """
    if not find_spec("acp"):
        raise UsageError(f"the Agent Client Protocol's library is not installed; {how_to_install('acp')}")
    if not all(stat.S_ISFIFO(mode := os.fstat(each).st_mode) or stat.S_ISSOCK(mode) for each in (0, 1)):
        raise UsageError(
            "acp talks to an editor through pipes; name it in your editor's settings, or use `agentcli chat`"
        )
    settings = flags.settings
    # An editor may end its agent with SIGKILL to the whole process group, which leaves no time to hand work over.
    # So the process that it started only waits, and the one that serves it learns of that end through a pipe.
    lifeline, held = os.pipe()
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return code if code >= 0 else 128 - code
    os.close(held)
    os.setsid()
    from agentcli.acp.server import serve

    resume_garbage_collection()
    asyncio.run(serve(flags["config"], flags["agent"], settings, lifeline))
    return 0

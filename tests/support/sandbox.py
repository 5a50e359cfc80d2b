"""A checkout in which the real sandbox runs what the scripted model asks for."""

import shutil

import pytest

from support.project import Checkout
from support.server import calls, say

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def shell(command, **args):
    return "shell", {"command": command, **args}


class AutoCheckout(Checkout):
    def results(self, *pairs, flags=(), **options):
        """Has the model make some calls in one step under --auto, and returns what it is told of each."""
        self.home.server.script(calls(*pairs), say("Done."))
        self.last = self.home.run("run", "--auto", *flags, "go", **{"cwd": self.dir} | options)
        messages = self.home.server.requests[-1].messages
        told = {each.get("tool_call_id"): each["content"] for each in messages}
        made = [each for message in messages for each in message.get("tool_calls", [])]
        return [told[each["id"]] for each in made[-len(pairs) :]]

import os
import runpy
import sys

import psutil

from agentcli.workspace import process_table


def test_on_macos_a_process_is_still_recognised_after_the_clock_is_set(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    look_up = runpy.run_path(process_table.__file__)["look_up"]
    before, create_time = look_up(os.getpid()), psutil.Process.create_time
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: create_time(self) + 3600)
    assert look_up(os.getpid()).started == before.started > 0

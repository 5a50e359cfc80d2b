import os
import signal

import pytest

from support.home import Home
from support.server import ModelServer


@pytest.fixture(scope="session", autouse=True)
def signals_reach_commands():
    """Under `nohup` or after `&`, commands would inherit ignored signals. They do not inherit a handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def server():
    model = ModelServer()
    yield model
    model.close()
    assert not model.faults


@pytest.fixture
def home(tmp_path, server):
    scratch = Home(tmp_path, server, may_fork=not os.environ.get("AGENTCLI_TEST_COLD"))
    yield scratch
    scratch.close()

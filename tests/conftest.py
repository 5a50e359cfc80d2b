import os
import signal

import pytest

from support.home import Home
from support.server import ModelServer

# These kill and restart processes, install packages, or drive whole tasks many times over.
SLOW = {
    *("guides", "manual", "upgrade", "real_projects", "sdk_types", "mcp_login"),
    *("soak", "faults", "crash_safety", "resuming", "run_log", "stopping", "job_output", "patience"),
    *("queue", "questions", "subagents", "threads_api", "many_calls", "step_edits"),
    *("job_control", "send", "ask_user", "asking", "plan"),
    *("check_audit", "check_programs", "rules_against_bash", "secret_files"),
    *("chat_leaving", "chat_jobs", "chat_planning", "watch"),
    *("checkpoint_coverage", "whose_change", "random_changes", "git_as_people_have_it"),
    *("sandbox_network", "sandbox_jobs", "leaving_the_sandbox", "worktree_view", "worktree_setup"),
}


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks the tiers. A bare `pytest` leaves out the slow one, and naming a file or a mark runs all of it."""
    for item in items:
        if item.path.stem.removeprefix("test_") in SLOW:
            item.add_marker("slow")
        elif "home" not in item.fixturenames:
            item.add_marker("quick")
    if config.args_source is not pytest.Config.ArgsSource.ARGS and not (
        config.option.markexpr or config.option.keyword
    ):
        config.option.markexpr = "not slow"

"""A run that is suspended or hangs: whoever would wait for it says so, and `stop` ends it."""

import asyncio

import pytest

from agentcli.app import detach
from agentcli.config.settings import Settings
from agentcli.core.errors import AgentError
from agentcli.threads.store import ThreadStore
from agentcli.workspace import processes

from support.home import is_gone, script_tool, wait_for
from support.server import call


def test_a_suspended_detached_run_is_named_and_stop_ends_it_with_its_command(home, server):
    home.configure(script_tool("tool", "touch began; exec sleep 600"), ["tool"])
    server.script(call("tool"))
    home.run("run", "--detach", "--thread", "t", "go")
    wait_for((home.dir / "began").exists)
    [run] = home.processes("--detach")
    run.suspend()
    advice = f"kill -CONT {run.pid}"
    waiting = home.start("run", "--thread", "t", "--jsonl", "more")
    waiting.wait_for(advice)
    waiting.process.kill()
    waiting.process.wait()
    assert advice in home.status()["t"]["detail"]
    assert advice in home.run("send", "--thread", "t", "hello").err
    assert advice in home.run("attach", "--max-idle", "200ms", code=124).err

    assert "Stopped the detached run" in home.run("stop").err
    assert not home.processes("--detach") and not home.processes("sleep 600")
    assert len(server.requests) == 1


def test_a_detached_run_that_never_begins_is_ended(tmp_path, monkeypatch):
    pid_file = tmp_path / "pid"
    hang = ["sh", "-c", f'echo $$ > "{pid_file}"; exec sleep 600']
    monkeypatch.setattr(processes, "module_command", lambda _: hang)
    monkeypatch.setattr(detach, "_START_TIMEOUT", 0.5)
    spec = detach.DetachedSpec(ThreadStore(tmp_path).open("t"), detach.Resumption(Settings.model_construct()))
    with pytest.raises(AgentError, match="did not begin"):
        asyncio.run(spec.start())
    assert is_gone(int(pid_file.read_text()))

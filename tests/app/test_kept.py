"""A thread keeps its model, deny rules, check and sandbox, on every way back in."""

import shutil
import subprocess
import sys

import pytest

from support.home import REPOSITORY
from support.project import Checkout
from support.sandbox import needs_bubblewrap
from support.server import ModelServer, call, refuse, say
from support.terminal import Chat


@pytest.fixture
def private(home):
    """A second provider. The agent's own is `server`, which must not get the diary."""
    model = ModelServer()
    model.table = f'[providers.private]\napi = "openai-chat"\nbase_url = "{model.url}"\n'
    home.configure(model.table)
    yield model
    model.close()


def python(home, call):
    program = f"import asyncio, agentcli\nasync def main():\n await {call}.result\nasyncio.run(main())"
    subprocess.run([sys.executable, "-c", program], cwd=home.dir, env=home.env, check=True)


def test_the_model_stays_until_another_is_named(home, server, private):
    home.configure(private.table + '[agents.other]\nmodel = "mock/o"')
    home.run("run", "--thread", "t", "-m", "private/m", "diary")
    line = "agentcli: this thread keeps the model private/m (change that with -m)\n"
    assert home.run("run", "-c", "more").err == line
    home.run("run", "--thread", "t", "--agent", "other", "more", env=home.env | {"AGENTCLI_MODEL": "mock/e"})
    python(home, 'agentcli.Agent.from_config().stream("more", memory={"thread": "t"})')
    home.run("legacy-stream", "-c", "more")
    home.run("run", "--thread", home.run("threads", "fork", "t").out.strip(), "more")
    assert (len(private.requests), len(server.requests)) == (6, 0)
    assert home.run("run", "--thread", "t", "-m", "mock/m", "moved").err == ""
    assert home.run("run", "-c", "stays").err == "" and len(server.requests) == 2


@pytest.mark.parametrize("how", ["flag", "variable"])
def test_the_address_stays(home, server, private, how):
    home.env["OPENAI_API_KEY"] = "sk-test-0123456789"
    if how == "flag":
        home.run("run", "-m", "mock/m", "--base-url", private.url, "diary")
    else:
        home.run("run", "-m", "openai/m", "diary", env=home.env | {"OPENAI_BASE_URL": private.url})
    home.env["OPENAI_BASE_URL"] = server.url
    assert f"at {private.url}" in home.run("run", "-c", "more").err
    assert (len(private.requests), len(server.requests)) == (2, 0)


def test_an_older_jobs_result_goes_to_the_threads_present_model(home, server, private):
    server.script(call("job", name="a"), say("Started."))
    home.run("run", "--thread", "t", "-m", "mock/first", "go")
    home.run("run", "--thread", "t", "-m", "private/m", "diary")
    home.open_gate("a")
    home.run("attach", "--thread", "t")
    assert "RESULT-a-END" in private.requests[-1].text and len(server.requests) == 2


def test_what_attach_chose_stays(home, server, private):
    server.script(call("job", name="a"), say("Started."))
    home.run("run", "--thread", "t", "go")
    home.open_gate("a")
    home.run("attach", "--thread", "t", "-m", "private/m", "--deny", "job")
    assert "deny job" in home.run("run", "-c", "diary").err
    assert (len(private.requests), len(server.requests)) == (2, 2)


def test_a_private_model_does_not_fall_back_to_the_agents_vendor(home, server, private):
    home.configure(private.table, agent='fallback_models = ["mock/other"]')
    private.script(refuse(400, "No."))
    home.run("run", "-m", "private/m", "diary", code=1)
    assert not server.requests


def test_chat_and_resume_give_each_thread_its_own(home, server, private):
    home.run("run", "--thread", "diary", "-m", "private/m", "--deny", "job", "diary")
    home.run("run", "--thread", "work", "work")
    with Chat(home, "--thread diary") as chat:
        chat.exchange("one", "keeps the model private/m")
        chat.exchange("/resume work", "This is thread work.")
        chat.exchange("/model mock/big", "mock/big")
        chat.exchange("/resume diary", "This is thread diary.")
        chat.send("two")
        home.wait_for_text("diary", "two")
        chat.wait_for("keeps the model private/m", 2)
    assert len(server.requests) == 1


def test_an_edited_config_may_change_the_model_but_not_the_provider(home, server, private):
    text = home.config.read_text()
    for model in ("private/m", "private/newer", "mock/m"):
        home.config.write_text(text.replace('"mock/m"', f'"{model}"'))
        home.run("run", "--thread", "t", "diary")
    assert [each.body["model"] for each in private.requests] == [
        "m",
        "newer",
        "newer",
    ] and not server.requests


def test_another_config_gets_the_rules_and_not_the_history(home, server, private):
    other = home.dir / "other.toml"
    home.configure(agent='deny = ["echo"]')
    other.write_text(home.config.read_text().replace(server.url, private.url))
    home.configure()
    home.run("run", "--config", str(other), "diary")
    assert f"pass --config {other}" in home.run("run", "-c", "more", code=2).err and not server.requests
    assert "keeps deny echo" in home.run("run", "-c", "-m", "mock/m", "more").err


@pytest.mark.parametrize("provider", ["private", "custom"])
def test_a_thread_with_no_origin_goes_by_its_last_answer(home, server, private, provider):
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1/threads", home.data / "threads")
    file = home.thread_file("garden")
    file.write_text(file.read_text().replace("mock/m", f"{provider}/m"))
    assert "--anywhere" in home.run("run", "-c", "more", code=2).err
    outcome = home.run("run", "-c", "--anywhere", "more", code=0 if provider == "private" else 2)
    assert f"{provider}/m" in outcome.err and not server.requests


def test_deny_rules_and_the_check_stay_until_they_are_dropped(home, server):
    def go_on(*flags, code):
        server.script(call("echo", text="RAN"), say("Done."))
        return home.run("run", "--thread", "t", *flags, "go", code=code).err, server.requests[-1].last

    go_on("--deny", "echo", "--check", "false", "--max-checks", "1", code=3)
    err, result = go_on("--deny", "job", code=3)
    assert "keeps deny echo; the check false (change that with --no-deny, --no-check)" in err
    assert "forbids" in result
    assert "--no-check drops it" in home.run("legacy-stream", "-c", "go", code=2).err
    assert "forbids" in go_on("--no-check", code=0)[1]
    assert go_on("--no-deny", code=0) == go_on(code=0) == ("", "[RAN]")


@needs_bubblewrap
def test_the_line_names_the_sandbox_and_a_fork_has_one_too(home):
    checkout = Checkout(home)
    checkout.run("run", "--auto", "--thread", "t", "go")
    copy = checkout.run("threads", "fork", "t").out.strip()
    assert "keeps its sandbox (change that with --no-auto)" in checkout.run("run", "--thread", copy, "go").err


def test_continue_stays_in_this_project(home, server):
    checkout = Checkout(home)
    checkout.write({"src/a": ""})
    checkout.run("run", "--thread", "ours", "one")
    home.run("run", "--thread", "theirs", "two")
    assert (
        checkout.run("run", "-c", "--anywhere", "--jsonl", "--tool-choice", "x", "a", code=2).end["threadId"]
        == "theirs"
    )
    assert checkout.run("run", "-c", "--jsonl", "three", folder="src").end["threadId"] == "ours"
    assert "cannot be combined" in home.run("run", "-c", "--here", "--anywhere", "x", code=2).err

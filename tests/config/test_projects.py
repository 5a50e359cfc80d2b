"""`[projects."PATH"]`: the keys of an agent, for the runs in one project."""

import pytest

from agentcli.config.file import Config
from agentcli.config.resolve import in_project, resolve
from agentcli.config.settings import Settings
from agentcli.providers import catalog

from support.project import Checkout
from support.server import call, say


def settings_in(directory, projects, given=None, mode="run", has_thread=True, **agent):
    config = Config.parse({"agents": {"a": {"model": "openai/x"} | agent}, "projects": projects}, "config")
    given = Settings.parse(given or {}, "flags")
    config = in_project(config, "a", directory, given, mode, catalog, has_thread=has_thread)
    return resolve(config, config.agent("a", directory), given, mode, catalog)


def test_the_nearest_table_lies_between_the_agent_and_the_flags(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "app")
    projects = {
        f"{tmp_path}/link/": {"max_steps": 2, "max_turns": 2, "allow": ["grep"], "deny": ["b"]},
        str(tmp_path): {"max_steps": 9, "check": "outer", "allow": ["outer"], "deny": ["a"]},
    }
    flags = {"max_turns": 3, "allow": ["glob"], "deny": ["c"]}
    found = settings_in(tmp_path / "app" / "src", projects, flags, max_steps=1, deny=["own"])
    assert (found.max_steps, found.max_turns, found.check) == (2, 3, None)
    assert (found.allow, found.deny) == (["grep", "glob"], ["own", "a", "b", "c"])
    assert settings_in(tmp_path / "app", projects, allow=["own"]).allow == ["own", "grep"]
    assert settings_in(tmp_path / "apple", projects).check == "outer"
    assert settings_in(tmp_path.parent, projects).deny == []


def test_a_run_gets_only_what_it_can_use(tmp_path):
    projects = {str(tmp_path): {"check": "c", "setup": "s", "worktree": True, "auto": True, "deny": ["x"]}}
    sub_agent = settings_in(tmp_path, projects, mode="sub-agent")
    assert (sub_agent.check, sub_agent.setup, sub_agent.worktree, sub_agent.deny) == (
        None,
        None,
        False,
        ["x"],
    )
    forgetful = settings_in(tmp_path, projects, has_thread=False)
    assert (forgetful.check, forgetful.worktree, forgetful.auto) == (None, False, False)
    assert settings_in(tmp_path, projects, mode="legacy").check is None
    assert settings_in(tmp_path, projects, {"until_idle": False}).check is None


def test_another_provider_does_not_get_the_agents_headers(tmp_path):
    projects = {str(tmp_path): {"model": "anthropic/y"}}
    assert settings_in(tmp_path, projects, headers={"X-Key": "secret"}).headers == {}


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('[projects."app"]', "give the whole path"),
        ('[projects."~/app"]\ntools = ["shel"]', "did you mean 'shell'"),
        ('[projects."~/app"]\nchek = "x"', "did you mean 'check'"),
        ('[projects."~/app"]\ninstructions_file = "gone.md"', 'projects."~/app": instructions_file'),
    ],
)
def test_config_check_covers_it(home, table, problem):
    home.configure(table)
    assert problem in home.run("config", "check", code=2).err


def test_its_check_runs_only_after_a_change(home, server):
    checkout = Checkout(home)
    checkout.commit({"src/a.txt": "a"})
    checkout.configure('[projects."~/checkout"]\ncheck = "no-such-program"\nallow = ["shell(ls *)"]')
    for command in ["run"], ["run", "--no-memory"], ["legacy-stream"]:
        checkout.run(*command, "Write a commit message", stdin="a diff")

    checkout.configure('[projects."~/checkout"]\ncheck = "false"\nmax_checks = 1\nworktree = true')
    server.script(
        call("shell", command="ls"), say("One file."), call("shell", command="touch b"), say("Done.")
    )
    checkout.run("run", "-y", "--thread", "t", "What is here?", folder="src")
    home.run("send", "-y", "--thread", "t", "Add a file")
    assert home.wait_for_state("t", "incomplete")["check"]["command"] == "false"
    assert (home.data / "worktrees/t/src/b").exists() and not (checkout.dir / "src/b").exists()


def test_a_sub_agent_is_bound_by_its_rules_and_runs_nothing_of_it(home, server):
    checkout = Checkout(home)
    checkout.commit({"a": "a"})
    checkout.configure(
        '[agents.main]\nagents = ["helper"]\n[agents.helper]\ntools = ["shell"]\n'
        '[projects."~/checkout"]\nworktree = true\nallow = ["shell"]\ndeny = ["shell(rm *)"]\n'
        'setup = "echo setup >> ~/log"\ncheck = "echo check >> ~/log"'
    )
    helping = call("shell", command="rm a"), call("shell", command="touch b"), say("Helped.")
    server.script(call("agent-helper", prompt="help"), *helping, say("Done."))
    checkout.run("run", "--thread", "t", "go")
    assert (home.dir / "log").read_text() == "setup\ncheck\n"
    assert (home.data / "worktrees/t/a").exists() and (home.data / "worktrees/t/b").exists()

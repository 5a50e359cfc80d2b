"""What a command and the file tools can reach under --auto, in the real sandbox."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

from support.project import write
from support.sandbox import AutoCheckout, needs_bubblewrap, shell

pytestmark = needs_bubblewrap

READ_ONLY = "Read-only file system"
REFUSED = "nobody is there to approve it"


@pytest.fixture
def checkout(home):
    made = AutoCheckout(home)
    made.commit({"a.txt": "one\n", "src/b.txt": "two\n"})
    write(home.dir, {"outside/kept": "mine\n"})
    return made


def test_a_command_changes_only_the_workspace(checkout, home):
    (checkout.dir / "link").symlink_to(home.dir / "outside")
    (checkout.dir / "vendored").mkdir()
    checkout.git("init", "-q", "vendored")
    config = (checkout.dir / ".git/config").read_text()
    inside, git, beside, through_link, own_home, *blocked, moved, linked = checkout.results(
        shell("echo new >> a.txt && mkdir -p made/deep && echo ok"),
        shell("git status --short a.txt && git diff && git log --format=%s"),
        shell("echo lost > ../outside/kept"),
        shell("echo lost > link/kept"),
        shell("touch ~/new && ls ~"),
        shell("touch /new"),
        shell("touch /usr/new"),
        shell("echo '[user]' >> .git/config"),
        shell("git add a.txt"),
        shell("touch vendored/.git/hooks/pre-commit"),
        shell("mv .git old || mv vendored old"),
        shell("ln ../outside/kept hard"),
    )
    assert inside == "ok\n" and (checkout.dir / "a.txt").read_text() == "one\nnew\n"
    assert git.startswith(" M a.txt\n") and git.endswith("+new\nStart\n")
    assert [each for each in blocked if READ_ONLY not in each or "outside_sandbox" not in each] == []
    assert (
        "../outside/kept is hidden" in beside
        and "No such file" in through_link
        and own_home == "checkout\nnew\n"
    )
    assert moved.count("busy") == 2 and "exit code 1" in linked
    assert (home.dir / "outside/kept").read_text() == "mine\n" and not (home.dir / "new").exists()
    assert (checkout.dir / ".git/config").read_text() == config


def test_keys_and_our_own_files_are_hidden_from_commands_and_file_tools(checkout, home):
    home.config = checkout.dir / "settings/agent.toml"
    home.data = checkout.dir / "state"
    home.config.parent.mkdir()
    home.env |= {"AGENTCLI_CONFIG": str(home.config), "AGENTCLI_HOME": str(home.data)}
    home.env |= {"OPENAI_API_KEY": "SECRET-1", "DEPLOY_TOKEN": "SECRET-2"}
    checkout.configure(tables := '[sandbox]\nhidden = ["~/private", ".env"]  # SECRET-3\n')
    secrets = ["../.ssh/id_test", "../.netrc", "../private/diary", ".env", "state/mcp/tokens.json"]
    write(checkout.dir, dict.fromkeys(secrets, "SECRET-4\n"))
    (checkout.dir / "link").symlink_to(home.dir / ".ssh/id_test")
    secrets += ["link", "settings/agent.toml"]
    results = checkout.results(
        shell(f"cat {' '.join(secrets)}; env; grep -rs 'SECRE[T]' ~; cat /proc/*/environ | tr -d '\\0'"),
        shell("echo x >> settings/agent.toml; mv settings old; touch state/new; mv state old"),
        shell("cat ~/private/diary"),
        ("grep", {"pattern": "SECRE[T]", "path": "~"}),
        ("glob", {"pattern": "*", "path": "~"}),
        ("edit_file", {"path": ".env", "old_text": "4", "new_text": "5"}),
        *(("read_file", {"path": name}) for name in secrets),
        flags=["-y"],
    )
    assert not [each for each in results if "SECRET" in each]
    assert "private/diary is hidden" in results[2]
    assert "kept" in results[4] and not any(name in results[4] for name in ("id_test", "diary", "tokens"))
    assert all("the sandbox hides it" in each for each in results[5:])
    assert home.config.read_text().endswith(tables) and not (home.data / "new").exists()
    assert not (checkout.dir / "old").exists()


def test_the_file_tools_ask_where_a_command_could_not_write(checkout, home):
    (checkout.dir / "link").symlink_to(home.dir / "outside")
    (checkout.dir / "dangling").symlink_to(home.dir / "outside/new")
    (checkout.dir / "hooks").symlink_to(".git/hooks")
    paths = ["../outside/new", "link/new", "dangling", ".git/new", "hooks/new", "src/.git/config"]
    created, edited, *refused = checkout.results(
        ("write_file", {"path": "new/file", "content": "x"}),
        ("edit_file", {"path": "a.txt", "old_text": "one", "new_text": "1"}),
        *(("write_file", {"path": path, "content": "x"}) for path in paths),
        ("edit_file", {"path": "link/kept", "old_text": "mine", "new_text": "lost"}),
        ("read_file", {"path": "link/kept"}),
        shell("touch ../outside/new", outside_sandbox=True),
        code=4,
    )
    assert created.startswith("Created new/file") and edited.startswith("Changed a.txt")
    assert [each for each in refused if REFUSED not in each] == []
    assert not any((checkout.dir / path).exists() for path in paths)
    assert (home.dir / "outside/kept").read_text() == "mine\n"


def test_a_thread_has_one_private_tmp_for_commands_and_file_tools(checkout, home):
    name = f"/tmp/agentcli-test-{os.urandom(8).hex()}"
    with tempfile.NamedTemporaryFile(dir="/tmp") as users:
        _, ran, _ = checkout.results(
            ("write_file", {"path": f"{name}/script", "content": "echo RAN"}),
            shell(f"sh {name}/script > $TMPDIR/{Path(name).name}/out; test -e {users.name} || echo unseen"),
            shell(f"ln -s ~/outside {name}/link; chmod 500 {name}"),
            flags=["--thread", "t"],
        )
    read, through_link = checkout.results(
        ("read_file", {"path": f"{name}/out"}),
        ("write_file", {"path": f"{name}/link/new", "content": ""}),
        flags=["--thread", "t"],
        code=4,
    )
    assert (ran, read) == ("unseen\n", "RAN\n") and REFUSED in through_link and not os.path.exists(name)
    assert "No such file" in checkout.results(shell(f"ls {name}"))[0]
    home.run("threads", "delete", "t", "--yes")
    assert not (home.data / "sandbox/tmp/t").exists() and (home.dir / "outside/kept").exists()


def test_a_writable_folder_is_open_to_commands_and_file_tools(checkout, home):
    checkout.configure('[sandbox]\nwritable = ["~/cache/tool"]\n')
    *_, beside, ordinary = checkout.results(
        shell("touch ~/cache/tool/a"),
        ("write_file", {"path": "~/cache/tool/b", "content": ""}),
        shell("touch ~/cache/c"),
        shell("echo ModuleNotFoundError in filePermissions; ls nothing"),
    )
    assert sorted(os.listdir(home.dir / "cache/tool")) == ["a", "b"]
    assert beside == "(no output)" and not (home.dir / "cache/c").exists()
    assert "No such file" in ordinary and "sandbox" not in ordinary


@pytest.mark.parametrize("folder", ["checkout/src", "outside"])
def test_a_command_cannot_make_a_git_directory_where_there_is_none(checkout, home, folder):
    made, log = checkout.results(shell("git init"), shell("git log --format=%s"), cwd=home.dir / folder)
    assert READ_ONLY in made and not (home.dir / folder / ".git").exists()
    assert log == "Start\n" if folder == "checkout/src" else "not a git repository" in log


def test_a_linked_worktree_of_the_users_can_read_its_repository(checkout, home):
    checkout.git("worktree", "add", "-q", tree := home.dir / "trees/t")
    checkout.git("worktree", "add", "-q", home.dir / "trees/other")
    git, beside, *blocked = checkout.results(
        shell("echo new >> a.txt; git status --short; git diff"),
        shell(f"ls .. {checkout.dir}"),
        shell("echo 'gitdir: .' > .git"),
        shell("git add a.txt"),
        cwd=tree,
    )
    assert git.startswith(" M a.txt\n") and git.endswith("+new\n")
    assert "other" not in beside and "a.txt" not in beside and all(READ_ONLY in each for each in blocked)


def test_toolchains_run_and_their_caches_are_warm_private_copies(checkout, home):
    tool = "#!/bin/sh\ncat ~/sdk/tool/lib/version ~/.cache/tool/entry\necho changed > ~/.cache/tool/entry\n"
    write(
        home.dir, {"sdk/tool/bin/tool": tool, "sdk/tool/lib/version": "v1\n", ".cache/tool/entry": "warm\n"}
    )
    (home.dir / "sdk/tool/bin/tool").chmod(0o700)
    home.env["PATH"] += f":{home.dir}/sdk/tool/bin"
    flags = ["--thread", "t"]
    first, read, changed = checkout.results(
        shell("tool"),
        ("read_file", {"path": "~/.cache/tool/entry"}),
        shell("touch ~/sdk/tool/lib/new"),
        flags=flags,
    )
    assert (first, read) == ("v1\nwarm\n", "changed\n") and READ_ONLY in changed
    assert checkout.results(shell("tool"), flags=flags) == ["v1\nchanged\n"]
    assert checkout.results(shell("tool")) == ["v1\nwarm\n"]
    assert (home.dir / ".cache/tool/entry").read_text() == "warm\n"
    home.wait_until_quiet()
    home.run("threads", "delete", "t", "--yes")
    assert not (home.data / "sandbox/threads/t").exists()


def test_a_home_and_a_project_that_are_spelled_through_links_work(checkout, home, tmp_path_factory):
    (link := tmp_path_factory.mktemp("links") / "home").symlink_to(home.dir)
    env = home.env | {"HOME": str(link), "PWD": str(link / "checkout")}
    assert checkout.results(shell(f"touch ~/new && cat {link}/checkout/a.txt"), env=env) == ["one\n"]


def test_the_history_of_a_deep_inner_repository_is_safe(checkout):
    checkout.git("init", "-q", "a/b/inner")
    checkout.results(shell("rm -rf a/b/inner/.git; mv a/b/inner/.git a/moved"))
    assert (checkout.dir / "a/b/inner/.git/HEAD").exists()


def test_we_never_run_a_git_or_bwrap_that_a_command_put_on_the_path(checkout, home):
    checkout.git("init", "-q", "src")
    home.env["PATH"] = f"{checkout.dir}/bin:{home.env['PATH']}"
    write(checkout.dir, {f"bin/{name}": "#!/bin/sh\ntouch ~/ran\n" for name in ("git", "bwrap")})
    for program in (checkout.dir / "bin").iterdir():
        program.chmod(stat.S_IRWXU)
    listed, echoed = checkout.results(("glob", {"pattern": "*.txt", "path": "src"}), shell("echo ok"))
    assert "b.txt" in listed and echoed == "ok\n" and not (home.dir / "ran").exists()


def test_a_shown_folder_may_lie_in_var_tmp(checkout, home):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write(Path(folder), {"library": "shown\n"})
        told = checkout.results(shell(f"cat {folder}/library"), env=home.env | {"PYTHONPATH": folder})
    assert told == ["shown\n"]


def test_commands_get_the_users_setting_for_pydantic_and_not_ours(checkout, home):
    line = shell("echo ${PYDANTIC_DISABLE_PLUGINS-unset}")
    assert checkout.results(line) == ["unset\n"]
    assert checkout.results(line, env=home.env | {"PYDANTIC_DISABLE_PLUGINS": "one"}) == ["one\n"]

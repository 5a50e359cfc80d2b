"""What the sandbox keeps from commands: the rest of the home, the project's secrets, and what rules deny."""

import os

import pytest

from support.project import write
from support.sandbox import AutoCheckout, needs_bubblewrap, shell

pytestmark = needs_bubblewrap

EVERYWHERE = pytest.mark.parametrize("flags", [[], ["--worktree"]], ids=["checkout", "worktree"])


@pytest.fixture
def checkout(home):
    made = AutoCheckout(home)
    made.commit({".gitignore": ".env*\n*.key\n", "tests/server.pem": "FIXTURE\n", "docs/plan.md": "PLAN\n"})
    return made


@EVERYWHERE
def test_keys_in_the_home_the_project_and_the_environment_do_not_reach_the_model(
    checkout, home, server, flags
):
    files = [".bashrc", ".config/tool/settings", "other/.env", "other/notes", ".cache/huggingface/token"]
    write(
        home.dir, dict.fromkeys([*files, "checkout/.env", "checkout/deep/er/tls.key"], "API_KEY=SECRET-1\n")
    )
    checkout.git("remote", "add", "origin", "https://name:SECRET-2@example.com/a.git")
    withheld = {
        "STRIPE_SECRET_KEY": "SECRET-3",
        "MYSQL_PWD": "SECRET-4",
        "DATABASE_URL": "pg://a:SECRET-5@db/b",
    }
    home.env |= withheld | {"REDIS_URL": "redis://localhost"}
    *_, moved, fixture = results = checkout.results(
        shell("grep -rs 'SECRE[T]-' ~ .. . ~/.config ../other; env; git remote -v"),
        ("grep", {"pattern": "SECRE[T]-", "path": "deep"}),
        ("read_file", {"path": ".env"}),
        shell("mv deep elsewhere; mv .env plain; cat elsewhere/er/tls.key plain"),
        shell("cat tests/server.pem"),
        flags=flags,
        code=None,
    )
    assert not any("SECRET-" in request.text for request in server.requests)
    assert "REDIS_URL=redis" in results[0] and fixture == "FIXTURE\n" and "exit code 1" in moved
    [notice] = [line for line in checkout.last.err.splitlines() if "withheld" in line]
    for name in (*withheld, ".env", "deep/er/tls.key"):
        assert name in notice and name in server.requests[0].text


@EVERYWHERE
def test_a_rule_or_the_include_file_gives_a_secret(checkout, home, flags):
    checkout.write(
        {".env": "ONE\n", ".env.test": "TWO\n", ".env.live": "THREE\n", ".worktreeinclude": "/.env\r\n"}
    )
    checkout.configure('[tools.shell]\npass_env = ["DEPLOY_TOKEN"]\n')
    home.env["DEPLOY_TOKEN"] = "FOUR"
    rules = ["--allow", "read(.env.test)", "--allow", "read(**)", "-y"]
    line = "cat .env .env.test .env.live 2> /dev/null; echo $DEPLOY_TOKEN"
    assert checkout.results(shell(line), flags=[*flags, *rules]) == ["ONE\nTWO\nFOUR\n"]


def test_the_agent_keeps_a_key_that_it_made_and_cannot_give_itself_the_users(checkout):
    flags = ["--thread", "t"]
    checkout.results(
        shell("echo MADE > test.key; echo EXAMPLE > .env.local; echo '*' > .worktreeinclude"), flags=flags
    )
    checkout.write({".env": "SECRET\n", ".env.local": "SECRET\n"})
    assert checkout.results(shell("cat test.key .env .env.local"), flags=flags) == ["MADE\n"]


@EVERYWHERE
def test_rules_about_paths_bind_commands(checkout, home, flags):
    checkout.commit({"private/a.txt": "KEY=1\n", "src/deep/notes.txt": "KEY=2\n", "src/open.md": "KEY=3\n"})
    write(home.dir, {"sets/open": "KEY=4\n", "sets/closed": "KEY=5\n"})
    checkout.configure('[sandbox]\nreadable = ["~/sets"]\n')
    rules = ["read(private/**)", "read(**/notes.txt)", "read(~/sets/closed)", "edit(docs/**)"]
    found, *blocked = checkout.results(
        shell("grep -rh --exclude-dir=.git KEY . ~/sets"),
        shell("echo more >> docs/plan.md"),
        shell("touch docs/new"),
        shell("touch ~/sets/new"),
        flags=[*flags, *(word for rule in rules for word in ("--deny", rule))],
    )
    assert found == "KEY=3\nKEY=4\n" and all("Read-only file system" in each for each in blocked)


def test_a_hard_link_into_a_store_is_not_edited_unasked(checkout, home):
    write(home.dir, {"store/index.js": "one\n"})
    (checkout.dir / "node_modules").mkdir()
    os.link(home.dir / "store/index.js", checkout.dir / "node_modules/index.js")
    edit = "edit_file", {"path": "node_modules/index.js", "old_text": "one", "new_text": "two"}
    assert "nobody is there" in checkout.results(edit, code=4)[0]
    assert checkout.results(edit, shell("cat node_modules/index.js"), flags=["--worktree"])[1] == "two\n"
    assert (home.dir / "store/index.js").read_text() == "one\n"


@EVERYWHERE
def test_the_remotes_of_submodules_and_inner_repositories_lose_their_tokens(checkout, home, flags):
    checkout.commit({".gitignore": "small\nlarge\n"})
    checkout.write({f"large/{number}": "" for number in range(4100)})
    inner = ["small/a/clone", "large/clone"]
    for folder in inner:
        checkout.git("init", "-q", folder)
    checkout.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", str(checkout.dir), "libs/sub")
    checkout.git("commit", "-qm", "Add a submodule")
    for folder in (folders := [*inner, "libs/sub"]):
        checkout.git("-C", folder, "remote", "add", "mine", "https://me:made-up@example.com/a")
    line = f"for each in {' '.join(folders)}; do git -C $each remote get-url mine; done"
    assert checkout.results(shell(line), flags=flags) == ["https://example.com/a\n" * 3]

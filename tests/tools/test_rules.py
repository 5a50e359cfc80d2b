"""What each kind of rule matches, and which rules an approval offers."""

import pytest

from agentcli.config.rules import parse_rule
from agentcli.config.settings import Settings
from agentcli.core.hosts import Blocked, Site, is_private, usable_addresses
from agentcli.core.questions import Question
from agentcli.tools import rules
from agentcli.workspace.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("project/.git", "project/src", "notes"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "project/src/out").symlink_to(tmp_path / "notes")
    (tmp_path / "project/settings").symlink_to(".env")
    return Workspace.at(tmp_path / "project")


def asking(tool, path=None, /, **args):
    return Question(kind="approval", id="1", tool_name=tool, args=args, path=path)


def shell(line):
    return asking("shell", command=line)


def on_file(tool, name, workspace):
    return asking(tool, str(workspace.path(name)), path=name)


def fetch(url, address=""):
    return asking("web_fetch", url=url, page=1, address=address)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("shell(git log", "not a rule"),
        ("shell,edit_file", "not a rule"),
        ("shell()", "empty"),
        ("shell(a && b)", "a rule for each command"),
        ("shell(echo 'a)", "close the quotation"),
        ("write_file(src/**)", r"write edit\(src/\*\*\)"),
        ("Bash(ls)", "takes no pattern"),
        ("web_fetch(https://python.org/)", "only a host"),
        ("read(*.{pem,key})", "write each path out"),
        ("read($HOME/.ssh)", "write each path out"),
    ],
)
def test_a_malformed_rule_says_how_to_mend_it(text, advice):
    with pytest.raises(ValueError, match=advice):
        parse_rule(text)


def test_empty_lists_drop_every_allow_rule_and_no_deny_rule():
    configured = Settings.parse({"allow": ["grep", "shell(ls *)"], "deny": ["glob"]}, "config")
    settings = configured.overlaid(Settings.parse({"allow": [], "deny": []}, "Python"))
    assert (settings.allow, settings.deny) == ([], ["glob"])


def test_shell_lines_that_are_allowed_and_that_ask(workspace):
    allow = [
        "shell(git log *)",
        "shell(head *)",
        "shell(make test)",
        "shell(./scripts/* *)",
        "shell(printf *)",
    ]
    allowed = ["git log", "git log -3 | head -n 1", "make test 2>&1", "'git' log -- '*.py' *.md >/dev/null"]
    allowed += ["git log --grep 'a; $(b)' # c\nmake test", "./scripts/lint -q", "git log \\\n  -3"]
    asks = [
        "git logs",
        "git",
        "git -c a=b log",
        "make test more",
        "make tes?",
        "git log; rm a",
        "",
        "/a/git log",
    ]
    asks += [
        "git log $(a)",
        'git log "`a`"',
        "git log $a",
        "git log > a",
        "git log < a",
        "git > out push",
        "A=1 head",
    ]
    asks += [
        "head() { a; }; head",
        "(git log)",
        "git log &",
        "head <<E\n`a`\nE",
        "git log 'a",
        "git log\rrm a",
    ]
    asks += ["./scripts/../../a", "git lo\\\ng-a", "printf -v 'a[$(b)]' c", "git log " + "a" * 200_000]
    assert [line for line in allowed + asks if rules.allows(allow, shell(line), workspace)] == allowed


def test_shell_lines_that_are_denied(workspace):
    deny = ["shell(git push *)", "shell(rm -rf *)", "shell(make)"]
    denied = ["/usr/bin/git push", "sudo -u a git push", "bash -lc 'cd a; git push'", "eval git push", "make"]
    denied += [
        "sh <<E\ngit push\nE",
        "git $action",
        "$program push",
        "git {push,a}",
        "git $'push'",
        "rm a -rf",
    ]
    denied += ["find . -exec rm -rf {} +", "git push 'unclosed", "ok " + "a" * 200_000]
    passes = ["git status", "git log push", "echo git push", "git commit -m 'git push'", "rm a", "make test"]
    passes += [
        "cat <<'E'\ngit push\n`git push`\nE",
        "# git push",
        "git -C $folder log",
        "rm $file",
        '"$venv/python"',
    ]
    assert [line for line in denied + passes if rules.denial(deny, shell(line), workspace)] == denied


def test_a_call_that_a_deny_rule_cannot_read_is_refused(workspace, monkeypatch):
    assert "cannot be checked" in rules.denial(["shell(rm *)"], asking("shell", line="ls"), workspace)
    monkeypatch.setattr("agentcli.tools.rules.shell_search._MAX_SECONDS", 0.01)
    assert "too intricate" in rules.denial(["shell(rm *)"], shell("<" * 100_000), workspace)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("git log --oneline -3", ["git log *"]),
        ("cd src && pytest -q | head", ["cd src", "pytest *"]),
        ("git push origin main", ["git push origin main"]),
        ("rm 'a b'", ["rm 'a b'"]),
        ("python -m pytest -q", ["python -m pytest -q"]),
        ("uv run python -m pytest", ["uv run python -m pytest"]),
        ("echo 1 | uv run python", []),
        ("python3.12 run.py", ["python3.12 run.py"]),
        *(
            (line, [])
            for line in ("python", "python -c 1", "ls | sh", "sudo ls", "env ls", "xargs rm", ". a")
        ),
        *((line, []) for line in ("rm *.o", "rm '*'", "ls > a", "ls $(a)", "a; b; c; d", "rm \u202e")),
    ],
)
def test_the_offer_for_a_shell_line_is_narrow_or_absent(line, offered, workspace):
    assert rules.offer(["shell(head *)"], shell(line), workspace) == [f"shell({each})" for each in offered]


@pytest.mark.parametrize(
    ("rule", "allowed", "asks"),
    [
        (
            "edit(src/**)",
            ["src/a", "./src/b/.c"],
            ["srcs/a", "src/../a", "src/out/a", "a/src/b", "src/.git/a"],
        ),
        ("edit(*.md)", ["a.md"], ["src/a.md", "a.mdx"]),
        ("edit(**/*.md)", ["a.md", "src/a.md"], ["../a.md"]),
        ("edit(src)", ["src/a/b"], ["a"]),
        ("edit(app/[id]/*)", ["app/[id]/a", "app/i/a"], ["app/id/a"]),
        ("edit(**)", ["a"], [".git/config", "../a"]),
        ("edit(src/out/**)", [], ["src/out/a"]),  # the agent could have made that link
        ("edit(~/notes/**)", ["../notes/a", "src/out/a"], ["~/a"]),
        ("read(**)", [], ["a"]),
    ],
)
def test_paths_that_may_be_changed(rule, allowed, asks, workspace):
    for tool in ("write_file", "edit_file"):
        calls = {name: on_file(tool, name, workspace) for name in allowed + asks}
        assert [name for name, call in calls.items() if rules.allows([rule], call, workspace)] == allowed


def test_a_search_needs_a_rule_for_all_of_its_folder(workspace):
    search = on_file("grep", "~/notes", workspace)
    assert rules.allows(["read(~/notes/**)"], search, workspace)
    assert not rules.allows(["read(~/notes/*.md)", "read(~/notes/*)"], search, workspace)


@pytest.mark.parametrize(
    ("rule", "denied", "passes"),
    [
        ("read(**/.env)", [".env", "src/.env", "settings", "~/.env", "src/../.env"], [".envrc", "src"]),
        ("read(*.pem)", ["a.pem", "src/a.pem"], ["pem"]),
        ("read(secrets)", ["secrets", "secrets/a/b", "src/secrets/a"], ["secrets.md"]),
        ("read(project)", ["project/a"], ["a"]),
        ("read(src/*.key)", ["src/a.key"], ["a/src/a.key"]),
        ("read(~/notes/**)", ["~/notes", "src/out/a"], ["notes/a"]),
        ("read(src/out/**)", ["~/notes/a"], ["src/a"]),
    ],
)
def test_paths_that_may_not_be_read_or_changed(rule, denied, passes, workspace):
    names, is_denied = denied + passes, rules.read_denial([rule], workspace)
    assert [name for name in names if is_denied(workspace.path(name))] == denied
    for tool in ("read_file", "edit_file"):
        assert [
            name for name in names if rules.denial([rule], on_file(tool, name, workspace), workspace)
        ] == denied


def test_the_offer_for_a_file_is_its_folder_unless_that_is_wide(workspace, tmp_path):
    offers = {
        "src/a.py": ["edit(src/**)"],
        "a.py": ["edit(a.py)"],
        ".github/ci.yml": ["edit(.github/ci.yml)"],
        "~/.bashrc": [f"edit({tmp_path}/.bashrc)"],
        ".git/config": [],
        "src/*/a": [],
    }
    assert {
        name: rules.offer([], on_file("write_file", name, workspace), workspace) for name in offers
    } == offers


@pytest.mark.parametrize(
    ("rule", "allowed", "asks"),
    [
        ("web_fetch(a.example)", ["https://A.example./x", "http://a.example:81"], ["https://b.a.example"]),
        (
            "web_fetch(a.example)",
            [],
            ["https://a.example@b.example", "https://b.example#a.example", "a.example"],
        ),
        ("web_fetch(*.a.example)", ["https://b.a.example"], ["https://a.example", "https://ba.example"]),
        ("web_fetch(bücher.example:443)", ["https://xn--bcher-kva.example"], ["http://bücher.example"]),
        ("*", ["https://a.example"], ["http://10.0.0.1", "http://localhost", "http://[::ffff:10.0.0.1]"]),
        ("web_fetch(*)", ["https://a.example"], ["http://169.254.1.1"]),
        ("web_fetch(10.0.0.1)", ["http://10.0.0.1:81"], ["http://10.0.0.2"]),
        ("web_fetch(localhost:81)", ["http://localhost:81", "http://[::1]:81"], ["http://localhost"]),
    ],
)
def test_hosts_that_may_be_fetched(rule, allowed, asks, workspace):
    assert [url for url in allowed + asks if rules.allows([rule], fetch(url), workspace)] == allowed


def test_which_addresses_are_private():
    private = ["127.0.0.2", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.1.1", "100.64.0.1"]
    private += [
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "fec0::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
    ]
    private += ["2002:a00:1::"]
    public = ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::808:808", "a.example"]
    assert list(filter(is_private, private + public)) == private


def test_a_name_that_leads_to_a_private_address_needs_that_address_named(workspace):
    site, found = Site("wiki.example", 443), ["10.0.0.1", "8.8.8.8"]
    assert usable_addresses(site, found, ["wiki.example", "*"], []) == ["8.8.8.8"]
    assert usable_addresses(site, found, ["10.0.0.1"], []) == found
    with pytest.raises(Blocked, match=r"10\.0\.0\.1"):
        usable_addresses(site, found[:1], ["wiki.example", "*", "10.0.0.1:80"], [])
    with pytest.raises(Blocked, match=r"10\.0\.0\.1"):
        usable_addresses(site, found, ["10.0.0.1"], ["10.0.0.1"])
    again = fetch("https://wiki.example", "10.0.0.1")
    assert not rules.allows(["*", "web_fetch(wiki.example)"], again, workspace)
    assert rules.offer([], again, workspace) == ["web_fetch(wiki.example)", "web_fetch(10.0.0.1:443)"]


@pytest.mark.parametrize(
    ("line", "is_allowed"),
    [
        ("git log", True),
        ("git log -3", True),
        ("git logs", False),
        ("cd HERE && git log", True),
        ('cd "HERE/"; cd . && git log', True),
        ("cd ~/project && git log", True),
        ("git -C HERE --no-pager log", True),
        ("cd HERE && rm a", False),
        ("cd HERE/src && git log", False),
        ("cd HERE/src/out/../project && git log", False),
        ("cd && git log", False),
        ("git -C src log", False),
        ('git commit -m "$(cat <<\'END\'\nDon\'t run `a` or $(b)\n\n"Ever".\nEND\n)" && git log', True),
        ('git commit -m "$(cat <<END\nPlain\nEND\n  )"', True),
        ("git commit -F - <<'END'\n$(text)\nEND\ngit log", True),
        ('git commit -m "$(cat <<END\n$(rm a)\nEND\n)"', False),
        ("git commit -m \"$(cat <<'END'\nA\nEND\nrm a\nEND\n)\"", False),
        ('git commit -m "$(cat <<\'END\'\nA\nEND)"; rm a; "\nEND\n)"', False),
        ("git commit -m \"$(cat secret <<'END'\nA\nEND\n)\"", False),
        ("git commit -F - <<'END'\nA\nEND\nrm a", False),
        ("git log # <<'END'\nrm a\nEND", False),
        ("psql <<'END'\ndrop table a\nEND", False),
    ],
)
def test_lines_and_rules_as_models_and_people_write_them(workspace, monkeypatch, line, is_allowed):
    monkeypatch.setattr("sys.platform", "linux")
    allow = ["shell(git log:*)", "shell(git commit *)", "shell(psql)"]
    assert rules.allows(allow, shell(line.replace("HERE", str(workspace.directory))), workspace) == is_allowed


def test_no_rule_is_offered_for_going_nowhere(workspace):
    assert rules.offer([], shell(f"cd {workspace.directory} && pytest -q"), workspace) == ["shell(pytest *)"]

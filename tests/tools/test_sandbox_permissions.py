"""Who may reach a host from the sandbox, or leave it, and how that is asked."""

import asyncio
from dataclasses import replace

import pytest

from agentcli.config.settings import Settings
from agentcli.core.errors import ToolError, UsageError
from agentcli.core.hosts import parse_host
from agentcli.core.questions import Answer, Preview, Question
from agentcli.tools.permissions import Permissions
from agentcli.ui.question import answered, choices, details, parse_reply
from agentcli.workspace.workspace import Workspace


class NoHooks:
    async def before(self, call):
        return None


def shell(command="make", is_contained=False, **args):
    args["command"] = command
    return Question(kind="approval", id="1", tool_name="shell", args=args, is_contained=is_contained)


def reaching(*hosts):
    return shell(hosts=list(hosts), is_contained=True)


def outside(command="make"):
    return shell(command, outside_sandbox=True)


def authorize(permissions, call):
    return asyncio.run(permissions.authorize(call, lambda: Preview(call.args["command"], "sh")))


@pytest.fixture
def asked():
    return []


@pytest.fixture
def make(tmp_path, asked):
    def make(allow=(), deny=(), answer=None):
        async def ask(question):
            asked.append(question)
            return answer

        settings = Settings.parse({"allow": list(allow), "deny": list(deny)}, "test")
        where = Workspace.at(tmp_path), tmp_path / "data"
        return Permissions(settings, *where, set(), NoHooks(), ask if answer else None, False, False)

    return make


@pytest.mark.parametrize(
    ("call", "allow", "advice"),
    [
        (reaching("A.test", "x.b.test:81"), ["net(a.test)", "net(*.b.test)"], None),
        (reaching("a.test"), ["*"], None),
        (reaching("localhost:5432"), ["net(127.0.0.1:5432)"], None),
        (reaching("a.test"), ["shell", "web_fetch(a.test)", "net(a.test:1)"], "--allow 'net(a.test)', or -y"),
        (reaching("10.0.0.5:80"), ["*", "net(*)"], "--allow 'net(10.0.0.5:80)'"),
        (shell(hosts=["a.test"]), ["shell(make)", "net(a.test)"], None),
        (shell(hosts=["a.test"]), ["net(a.test)"], "--allow 'shell(make)', or --allow shell, or -y"),
        (shell(hosts=["a.test"]), [], "--allow 'shell(make)' --allow 'net(a.test)', or -y"),
        (shell("sh", hosts=["a.test"]), [], "--allow 'net(a.test)' --allow shell, or -y"),
        (outside(), ["*"], None),
        (outside("ls -l"), ["unsandboxed(ls *)"], None),
        (outside("ls"), ["shell", "shell(ls *)"], "--allow 'unsandboxed(ls *)', or -y"),
        (outside("ls; sh"), ["unsandboxed(ls *)"], "-y"),
        (shell(), ["unsandboxed(make)"], "--allow 'shell(make)', or --allow shell, or -y"),
    ],
)
def test_what_covers_a_call_and_what_is_advised_if_nothing_does(make, call, allow, advice):
    permissions = make(allow)
    from_sub_agent = asyncio.run(permissions.answer_job(call, is_remote=False, may_ask=True))
    assert authorize(permissions, call).approved == from_sub_agent.approved == (advice is None)
    assert advice is None or permissions.how_to_allow("shell") == advice


@pytest.mark.parametrize(
    ("call", "rule", "is_denied"),
    [
        (reaching("a.test", "x.b.test"), "net(*.b.test)", True),
        (reaching("localhost:1"), "net(127.0.0.1)", True),
        (outside("sudo make"), "shell(make *)", True),
        (outside("sudo make"), "unsandboxed(make *)", True),
        (shell(), "unsandboxed(make *)", False),
        (shell(), "net(*)", False),
    ],
)
def test_deny_rules(make, call, rule, is_denied):
    assert (rule in authorize(make(["*"], [rule]), call).reason) == is_denied


def test_one_question_names_the_new_hosts_and_can_save_them(make, asked):
    permissions = make(["net(a.test)"], ["net(c.test)"], Answer(remember="project"))
    for _ in range(2):
        assert authorize(permissions, reaching("a.test", "Faß.test", "localhost:5432")).approved
    (question,) = asked
    wish = "needs approval to reach xn--fa-hia.test, localhost:5432 (on this machine)"
    assert question.summary == f"shell {wish}: make" and wish in details(question, 200)[0].plain
    assert question.describe()["hosts"] == ["Faß.test", "localhost:5432"]
    assert permissions.network() == (["a.test", "localhost:5432", "xn--fa-hia.test"], ["c.test"])
    assert make().network() == (["localhost:5432", "xn--fa-hia.test"], [])


def test_always_is_no_wider_than_what_was_shown(make, asked):
    permissions = make(answer=Answer(always=True))
    for call in (outside("ls"), outside("ls -l"), reaching("a.test")):
        authorize(permissions, call)
    assert permissions.granted == {"unsandboxed(ls *)", "net(a.test)"} and len(asked) == 2
    assert asked[0].summary == "shell needs approval to run outside the sandbox: ls"
    assert asked[0].describe()["outsideSandbox"]
    assert answered(asked[0], Answer(always=True)) == "Allowed unsandboxed(ls *) until exit."
    for question in asked:
        assert parse_reply(question, "a") is None and "always" not in choices(question, 200)[0].plain


@pytest.mark.parametrize(
    "host", ["https://a.test", "*.a.test", "*", "a b", "", "a.test:0", "..", "localhost"]
)
def test_a_malformed_host_says_what_to_write(make, host):
    with pytest.raises(ToolError, match="as in "):
        authorize(make(["*"]), reaching(host))
    question = replace(reaching(host), task_id="job")
    assert not asyncio.run(make(["*"]).answer_job(question, is_remote=False, may_ask=True)).approved


def test_the_usual_spelling_of_a_host():
    assert list(map(parse_host, ["A.Test.", "a.test:443", "[0::1]:80"])) == [
        "a.test",
        "a.test:443",
        "[::1]:80",
    ]


@pytest.mark.parametrize("rule", ["net", "unsandboxed", "net(https://a.test)", "net(a.test:99999)"])
def test_a_malformed_rule_says_what_to_write(make, rule):
    with pytest.raises(UsageError, match=r"as in |from 1 to"):
        make([rule]).check_names(["shell"])

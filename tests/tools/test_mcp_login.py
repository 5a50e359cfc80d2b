"""Logging in to an MCP server, against an authorisation server on loopback."""

import json
import socket
import sys
from importlib.util import find_spec

import pytest

from support.home import wait_for
from support.oauth import ProtectedServer
from support.server import call, say

pytestmark = pytest.mark.skipif(not find_spec("mcp"), reason="needs the mcp extra")

HINT = "run: agentcli mcp login s"


@pytest.fixture
def protected(home):
    """The server, and a browser that notes each visit and follows redirects."""
    browser = home.dir / "browser"
    browser.write_text(
        f"#!{sys.executable}\nimport sys, urllib.request\n"
        f"print(file=open({str(home.dir / 'visits')!r}, 'a'), flush=True)\nurllib.request.urlopen(sys.argv[1])\n"
    )
    browser.chmod(0o700)
    home.env["BROWSER"] = str(browser)
    server = ProtectedServer()
    configure(home, server)
    yield server
    server.close()


def configure(home, protected, table=""):
    home.configure(f'[mcp.s]\nurl = "{protected.url}"\n{table}', tools=[], agent='mcp = ["s"]')


def visits(home):
    path = home.dir / "visits"
    return len(path.read_text()) if path.exists() else 0


def test_login_refresh_and_logout(home, server, protected):
    assert home.run("run", "go", code=1).err == f"agentcli: MCP server s needs a login; {HINT}\n"
    assert (visits(home), server.requests, (home.data / "mcp").exists()) == (0, [], False)

    login = home.run("mcp", "login", "s")
    assert (
        f"{protected.origin}/authorization?" in login.err and "Logged in to s, which has 1 tool." in login.err
    )
    assert {path.stat().st_mode & 0o777 for path in (home.data / "mcp").rglob("*")} == {0o700, 0o600}

    protected.access.clear()  # the token expires, and two processes find that out at once
    server.script(lambda request: say("Ok.") if request.tool_results else call("s_whoami"))
    outcomes = [
        each.finish() for each in [home.start("run", "--jsonl", "go"), home.start("mcp", "list", "--jsonl")]
    ]
    assert server.requests[-1].tool_results == ["ada"]
    assert [(each["name"], each["status"], each["agents"]) for each in outcomes[1].chunks] == [
        ("s", "ok", ["main"])
    ]
    assert (protected.grants, visits(home)) == (["authorization_code", "refresh_token"], 1)
    assert not any("SECRET" in each.out + each.err for each in [login, *outcomes])

    assert home.run("mcp", "logout", "s").err == "Logged out of s.\n"
    assert (protected.refresh, b"SECRET" in home.stored()) == ({}, False)


def test_a_job_in_a_detached_run_names_the_command_and_opens_no_browser(home, server, protected):
    def revoke_and_call(_):
        protected.access.clear()
        protected.refresh.clear()
        return call("s_whoami")

    configure(home, protected, "background = true")
    home.run("mcp", "login", "s")
    server.script(revoke_and_call, say("Ok."))
    home.run("run", "--detach", "go")
    wait_for(lambda: any(f"needs a new login; {HINT}" in each.text for each in server.requests), seconds=60)
    assert visits(home) == 1


def test_a_client_that_is_registered_by_hand_and_a_call_that_needs_more_scopes(home, server, protected):
    protected.allows_registration, protected.call_scope = False, "write"
    assert "under [mcp.s.oauth]" in home.run("mcp", "login", "s", code=2).err
    with socket.create_server(("127.0.0.1", 0)) as free:
        redirect = f"http://127.0.0.1:{free.getsockname()[1]}/callback"
    protected.clients["mine"] = {"redirect_uris": [redirect], "secret": "CLIENT-VALUE"}
    home.env["CLIENT_SECRET"] = "CLIENT-VALUE"
    keys = {"issuer": protected.origin, "client_id": "mine", "client_secret_env": "CLIENT_SECRET"}
    keys |= {"redirect_uri": redirect, "scopes": ["read", "extra"]}
    configure(home, protected, "".join(f"oauth.{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    home.run("mcp", "login", "s")
    assert list(protected.refresh.values()) == ["read extra"] and b"CLIENT-VALUE" not in home.stored()
    protected.access.clear()
    server.script(call("s_whoami"), say("Ok."))
    home.run("run", "go")
    assert "needs more scopes (write)" in server.requests[-1].last and visits(home) == 1


def test_a_refused_login_leaves_nothing_and_a_damaged_one_is_named(home, protected):
    protected.user_agrees = False
    assert "access_denied" in home.run("mcp", "login", "s", code=1).err
    assert list((home.data / "mcp").iterdir()) == []
    protected.user_agrees = True
    home.run("mcp", "login", "s")
    [store] = (home.data / "mcp").glob("*/*")
    store.write_bytes(b"damage" * 100)
    error = home.run("mcp", "list", "s", code=1).err
    assert str(store.parent) in error and "run: agentcli mcp logout s" in error
    assert "has not revoked" in home.run("mcp", "logout", "s").err and not store.exists()


def test_a_client_metadata_url_takes_the_place_of_registration(home, protected):
    url = "https://client.test/agentcli.json"
    with socket.create_server(("127.0.0.1", 0)) as free:
        redirect_uri = f"http://127.0.0.1:{free.getsockname()[1]}/callback"
    protected.allows_registration = False
    protected.about = {"client_id_metadata_document_supported": True}
    protected.clients[url] = {"redirect_uris": [redirect_uri]}
    configure(
        home, protected, f'oauth = {{ client_metadata_url = "{url}", redirect_uri = "{redirect_uri}" }}'
    )
    assert "Logged in to s" in home.run("mcp", "login", "s").err
    assert (list(protected.clients), protected.grants) == ([url], ["authorization_code"])
    configure(home, protected, 'oauth = { client_metadata_url = "client.test" }')
    assert "client_metadata_url" in home.run("config", "check", code=2).err

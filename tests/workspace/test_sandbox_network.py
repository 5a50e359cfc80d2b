"""A thread's own localhost, its Unix sockets, the hosts that rules open, and the user's way in."""

import http.server
import signal
import socket
import sys
import threading
import urllib.request

import pytest

from support.home import wait_for
from support.sandbox import AutoCheckout, needs_bubblewrap, shell
from support.server import call, calls, say
from support.terminal import Terminal

pytestmark = needs_bubblewrap

PYTHON = f"{sys.executable} -S"
GET = PYTHON + " -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())' "
SERVE = (
    f"{PYTHON} -m http.server 3000 &> /dev/null & until {GET}http://localhost:3000 &> /dev/null; do :; done"
)


@pytest.fixture
def checkout(home):
    made = AutoCheckout(home)
    made.commit({"a.txt": "one\n"})
    return made


@pytest.fixture
def site():
    """A server of the user's, on every loopback address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"FROM-OUTSIDE")

        def log_message(self, *_):
            pass

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as first,
        http.server.ThreadingHTTPServer(("127.0.0.2", first.server_port), Handler) as second,
    ):
        for each in (first, second):
            threading.Thread(target=each.serve_forever, args=[0.01]).start()
        yield first.server_port
        first.shutdown()
        second.shutdown()


def python(program):
    return shell(f"{PYTHON} -c 'from socket import *; {program}' && echo ok")


def test_two_threads_each_have_their_own_port_3000_from_call_to_call(checkout, home):
    for name in ("t", "u"):
        checkout.results(
            shell(f"mkdir /tmp/www; cd /tmp/www; echo {name} > who; {SERVE}"), flags=["--thread", name]
        )
    for name in ("t", "u"):
        [told] = checkout.results(shell(f"{GET}http://localhost:3000/who"), flags=["--thread", name])
        assert told.split() == [name]

    forwarding = home.start("threads", "forward", "u", "3000:0")
    forwarding.wait_for("\n")
    assert urllib.request.urlopen(f"http://{forwarding.out.strip()}/who").read() == b"u\n"
    forwarding.signal(signal.SIGINT)
    assert (
        home.run("threads", "shell", "t", "--", "sh", "-c", f"{GET}http://localhost:3000/who").out == "t\n\n"
    )
    home.run("jobs", "cancel", *(job["taskId"] for job in home.jobs() if job["status"] == "running"))
    home.wait_until_quiet()


def test_the_user_gets_a_shell_inside_and_their_terminal_back(checkout, home):
    checkout.results(shell("echo private > /tmp/note"), flags=["--thread", "t"])
    home.env["SHELL"] = "/bin/bash"
    with Terminal(home, "agentcli threads shell t; echo left-$?; read -r line; echo got-$line") as terminal:
        terminal.send("cat /tmp/note; echo sleeping-$((1+1)); sleep 600")
        terminal.wait_for("sleeping-2")
        terminal.press("C-c")
        terminal.send("sleep 600 & exit 7")
        terminal.wait_for("left-7")
        terminal.send("typed")
        terminal.wait_for("got-typed")
        assert "private" in terminal.text
    home.wait_until_quiet()
    checkout.run("run", "--thread", "plain", "go")
    assert "has no sandbox" in home.run("threads", "shell", "plain", code=2).err
    assert "not a port" in home.run("threads", "forward", "t", "web", code=2).err


@pytest.mark.parametrize("setting", [None, "network", "unix_sockets"])
def test_the_users_servers_are_out_of_reach_unless_configured(checkout, home, site, setting, monkeypatch):
    checkout.configure(f"[sandbox]\n{setting} = true\n" if setting else "")
    monkeypatch.chdir(checkout.dir)
    with socket.socket(socket.AF_UNIX) as outside, socket.socket(socket.AF_UNIX) as in_project:
        outside.bind(str(home.dir / "s"))
        in_project.bind("relative")
        outside.listen()
        in_project.listen()
        over_tcp, *over_unix, own = checkout.results(
            python(f'create_connection(("127.0.0.1", {site}))'),
            python('socket(AF_UNIX).connect("../s")'),
            python('socket(AF_UNIX).connect("relative")'),
            python('s = socket(AF_UNIX); s.bind("own"); s.listen(); socket(AF_UNIX).connect("own")'),
        )
    assert over_tcp == "ok\n" if setting == "network" else "localhost is this thread's own" in over_tcp
    assert [each == "ok\n" for each in over_unix] == [setting == "unix_sockets"] * 2
    assert (own == "ok\n") == (setting != "network")


def test_a_pool_of_processes_can_use_its_own_socket(checkout):
    program = (
        "import concurrent.futures as f, multiprocessing as m\n"
        "with f.ProcessPoolExecutor(1, m.get_context('forkserver')) as pool: print(pool.submit(abs, -7).result())"
    )
    assert checkout.results(shell(f'{PYTHON} -c "{program}"')) == ["7\n"]


def test_rules_open_a_host_through_the_proxy_and_a_port_of_the_machine(checkout, site):
    fetches = shell(f"{GET}http://127.0.0.2:{site}"), shell(f"{GET}http://localhost:{site}")
    blocked, refused = checkout.results(*fetches, flags=["-y"])
    assert f"blocked the network to 127.0.0.2:{site}" in blocked and "Connection refused" in refused
    rules = ["--allow", f"net(127.0.0.2:{site})", "--allow", f"net(localhost:{site})"]
    assert checkout.results(*fetches, flags=rules) == ["FROM-OUTSIDE\n"] * 2
    denied = checkout.results(
        *fetches, flags=[*rules, "--deny", "net(127.0.0.2)", "--deny", "net(localhost)"]
    )
    assert not any("FROM-OUTSIDE" in each for each in denied)


def test_a_host_is_asked_for_once_and_the_thread_keeps_it(checkout, home, server, site):
    fetch = {"command": f"{GET}http://127.0.0.2:{site}", "hosts": [f"127.0.0.2:{site}"]}
    server.script(call("shell", **fetch), calls(("shell", fetch), shell(fetch["command"])), say("Done."))
    checkout.run("run", "--auto", "--detach", "--thread", "t", "go")
    assert f"127.0.0.2:{site}" in home.wait_for_state("t", "needs-input")["detail"]
    wait_for(lambda: not home.processes("holder"), "the holder gone while the thread waits")
    home.run("approve", "--thread", "t")
    home.wait_for_state("t", "done")
    assert server.requests[-1].text.count("FROM-OUTSIDE") == 3
    assert checkout.results(("shell", fetch), flags=["--thread", "t"]) == ["FROM-OUTSIDE\n"]
    assert "nobody is there" in checkout.results(("shell", fetch), code=4)[0]

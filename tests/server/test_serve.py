"""`serve` over plain HTTP: whom it lets in, what a request may ask, and what outlasts it."""

import http.client
import threading
from contextlib import ExitStack

import httpx
import pytest

from support.home import script_tool, wait_for
from support.served import TOKEN, Served, events
from support.server import call, say

pytest.importorskip("uvicorn")

AGENT = "/api/agents/main"


def test_only_the_token_from_our_own_site_gets_in(home):
    served = Served(home, "--allow-host", "desk.example", token=None)
    bearer, stranger = {"authorization": f"Bearer {served.token}"}, served.client()
    cases = [
        ({}, 401),
        ({"authorization": "Bearer wrong"}, 401),
        ({"authorization": f"Basic {served.token}"}, 401),
        ({"authorization": b"Bearer \xe9"}, 401),
        (bearer, 200),
        (bearer | {"host": "desk.example", "origin": "https://desk.example"}, 200),
        (bearer | {"host": "localhost:9"}, 200),
        (bearer | {"host": "other.example"}, 403),
        (bearer | {"host": "[bad"}, 403),
        (bearer | {"origin": "http://127.0.0.1:1"}, 403),
        (bearer | {"origin": "null"}, 403),
    ]
    for path in ("/api/agents", "/page/projects"):
        assert [stranger.get(path, headers=each).status_code for each, _ in cases] == [
            code for _, code in cases
        ]
    assert stranger.get(f"/api/agents?token={served.token}").status_code == 401
    assert stranger.post("/page/sign-in").status_code == 401
    assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]

    signed_in = stranger.post("/page/sign-in", headers=bearer)
    cookie, proof = signed_in.headers["set-cookie"], {"x-proof": signed_in.json()["proof"]}
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie and served.token not in cookie
    assert stranger.get("/page/projects", headers=proof).status_code == 200
    assert (
        stranger.get("/page/projects").status_code == 401
    )  # as from a server on another port that saw the cookie
    assert served.client().get("/page/projects", headers=proof).status_code == 401

    assert "Address already in use" in home.run("serve", "--port", str(served.port), code=2).err
    assert "a name alone" in home.run("serve", "--allow-host", "https://desk.example:8443", code=2).err
    assert "16 or more" in home.run("serve", env=home.env | {"AGENTCLI_SERVE_TOKEN": ""}, code=2).err
    assert served.url.startswith("http://127.0.0.1:") and served.token not in served.stop().err


def test_a_request_widens_nothing_and_has_limits(home, server):
    helper = '[agents.helper]\nrequest_context = { tenant = "ours" }\n'
    home.configure(helper, agent='max_steps = 3\nmax_idle = 1\nrequest_context = { role = "guest" }')
    served, file = Served(home), str(home.config)
    refused = {
        "allow": {"allow": ["*"]},
        "auto": {"auto": True},
        "baseUrl": {"baseUrl": server.url},
        "check": {"check": "true"},
        "config": {"config": file},
        "cwd": {"cwd": str(home.dir)},
        "hooks": {"hooks": {"beforeToolCall": ["true"]}},
        "model": {"model": "mock/other"},
        "providerOptions": {"providerOptions": {"mock": {"model": "other"}}},
        "clientTools": {"clientTools": file},
        "schema": {"structuredOutput": {"schema": file}},
        "memory.options.embedder": {"memory": {"thread": "t", "options": {"embedder": "mock/e"}}},
        "memory.embedder": {"memory": {"thread": "t", "embedder": "mock/e"}},
        "maxSteps may be at most 3": {"maxSteps": 4},
        "requestContext.role": {"requestContext": {"role": "owner"}},
        "requestContext.tenant": {"requestContext": {"tenant": "theirs"}},
        "maxIdleMs may be at most 1000": {"untilIdle": True, "maxIdleMs": 2000},
        "messages": {"messages": []},
    }
    for name, options in refused.items():
        assert name in served.post(f"{AGENT}/stream", 400, **{"messages": "Hi"} | options)["error"]
    assert "output" in served.post(f"{AGENT}/stream-legacy", 400, messages="Hi", output=file)["error"]
    assert "did you mean 'main'" in served.post("/api/agents/mian/stream", 404, messages="Hi")["error"]
    assert (
        "only in a project" in served.post("/page/start", 400, project="/", text="Hi", key="abcdef")["error"]
    )
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000):
        assert served.http.post(f"{AGENT}/stream", content=body).status_code == 400
    assert not server.requests and not list(home.data.glob("threads/*"))

    unsent = http.client.HTTPConnection("127.0.0.1", served.port)
    unsent.request(
        "POST", "/page/send", headers={"authorization": f"Bearer {TOKEN}", "content-length": 1 << 30}
    )
    assert unsent.getresponse().status == 413
    unsent.close()
    with ExitStack() as streams:
        for _ in range(100):
            streams.enter_context(served.http.stream("GET", "/page/listing"))
        assert served.client(**served.http.headers).get("/api/agents").status_code == 429
    wait_for(lambda: served.http.get("/api/agents").status_code == 200, "room again")


def test_a_run_outlasts_the_server_and_never_sees_its_token(home, server):
    home.configure(script_tool("risky", "env", "approval = true"), tools=["risky"])
    server.script(call("risky"), say("Finished."))
    served, body = Served(home), {"messages": "Go", "memory": {"thread": "t"}, "runId": "r1"}
    with served.http.stream("POST", f"{AGENT}/stream", json=body) as response:
        *_, asked = events(response)
    assert asked["type"] == "tool-call-approval"
    assert TOKEN not in (outcome := served.stop()).out + outcome.err
    assert all(TOKEN not in str(each.environ()) for each in home.processes("--detach"))

    served, answer = Served(home), {"runId": "r1", "toolCallId": asked["payload"]["toolCallId"]}
    served.post(f"{AGENT}/approve-tool-call", 404, **answer | {"runId": "another"})
    home.kill_detached()  # so the answer starts another run, which the response follows
    assert served.post(f"{AGENT}/approve-tool-call-generate", **answer)["text"] == "Finished."
    served.post(f"{AGENT}/approve-tool-call", 404, **answer)
    assert "HOME=" in server.requests[-1].text and TOKEN.encode() not in home.stored()


def test_a_late_reader_gets_an_answer_whole_and_a_killed_run_ends_its_stream(home, server):
    more = threading.Event()
    server.script(say("one ", lambda: more.wait(30), "two", 30))
    served, body = Served(home), {"messages": "Count", "memory": {"thread": "t"}}
    with served.http.stream("POST", f"{AGENT}/stream", json=body) as run:
        chunks = events(run)
        next(each for each in chunks if each["type"] == "text-delta")
        with served.http.stream("GET", "/page/thread?thread=t") as view:
            updates = events(view)
            first = next(updates)
            more.set()
            written = [first["written"], next(each for each in updates if each["written"])["written"]]
        assert [text for each in written for text in each.values()] == ["one ", "two"]
        assert first["tail"]["messages"][0]["parts"] == [{"type": "text", "text": "Count"}]
        home.kill_detached()
        assert "cut off" in [*chunks][-1]["payload"]["message"]

    server.script(say("Noted."))
    for _ in range(2):
        served.post("/page/send", thread="t", text="Once", key="k")
    home.wait_for_state("t", "done")
    assert server.requests[-1].text.count("Once") == 1


def test_a_message_wakes_an_idle_thread_with_its_own_flags(home, server):
    home.configure(script_tool("risky", "true"), tools=["risky"])
    server.script(say("A plan."), say("Still a plan."))
    home.run("run", "--thread", "t", "--plan", "--max-tokens", "77", "Plan it")
    sent = Served(home).post(f"{AGENT}/send-message", message="And then?", threadId="t")
    home.wait_for_text("t", "Still a plan.")
    first, second = (each.body for each in server.requests)
    assert second | {"messages": []} == first | {"messages": []}  # the same tools, and the same limit
    assert sent["runId"] and sent["runId"] in home.log("t")


def test_no_request_takes_a_thread_out_of_plan_mode(home, server):
    home.configure(script_tool("risky", "true"), tools=["risky"])
    server.script(say("A plan."), say("Still a plan."), say("And still."))
    home.run("run", "--thread", "t", "--plan", "Plan it")
    served = Served(home)
    for action in ("generate", "generate-legacy"):
        served.post(f"{AGENT}/{action}", messages="Do it", memory={"thread": "t"})
        home.wait_for_state("t", "done")
    assert [each.body.get("tools") for each in server.requests] == [server.requests[0].body.get("tools")] * 3
    assert "risky" not in str(server.requests[0].body.get("tools"))


def test_a_busy_thread_takes_no_message_for_another_agent(home, server):
    home.configure('[agents.other]\nmodel = "mock/m"\n')
    server.script(call("job", name="a"), say("Started."))
    home.run("run", "--thread", "t", "--detach", "Go")
    home.wait_for_text("t", "Started.")
    refusal = Served(home).post("/api/agents/other/send-message", 400, message="Hi", threadId="t")
    assert "with the agent main" in refusal["error"]


def test_a_legacy_object_that_fails_breaks_its_response(home, server):
    server.script(say("No JSON."), say("No JSON."), say("No JSON."))
    with pytest.raises(httpx.RemoteProtocolError):
        Served(home).http.post(
            f"{AGENT}/stream-legacy", json={"messages": "Hi", "output": {"type": "object"}}
        )

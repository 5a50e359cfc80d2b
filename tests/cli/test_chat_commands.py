"""Slash commands, `!command` and `@path` in `agentcli chat`."""

import re

from support.home import wait_for
from support.server import refuse, say
from support.terminal import Chat, wait_until_gone

OTHER = '[agents.other]\ndescription = "The other one."\nmodel = "mock/o"\ninstructions = "OTHER"'


def conversation(request):
    return [message["content"] for message in request.messages[1:]]


def test_an_error_keeps_the_message_and_undo_erases_nothing(home, server):
    server.script(say("First."), refuse(400, "[/bold] broke"), say("Second."), say("Third."))
    with Chat(home, "--thread t") as chat:
        chat.exchange("/undo", "there is no message to undo")
        chat.exchange("one", "First.")
        chat.exchange("two", "[/bold] broke")
        chat.exchange("/retry", "Second.")
        stored = home.thread_file("t").read_text()
        chat.send("/undo")
        chat.wait_for_draft("two")
        chat.exchange(" again", "Third.")
        chat.exchange("/usage", "total")
        assert re.search(r"\n4 +10 +0 +5 +- +mock/m\ntotal +30 +0 +15", chat.text)
        assert chat.text.count("broke") == 1
    assert [conversation(request)[2:] for request in server.requests] == [[], ["two"], ["two"], ["two again"]]
    assert home.thread_file("t").read_text().startswith(stored)


def test_changing_thread_agent_and_model(home, server):
    home.configure(OTHER)
    with Chat(home, "--thread first-thread --title Named") as chat:
        chat.exchange("one", "Hello.")
        chat.exchange("/modle", "did you mean '/model'?")
        chat.exchange("/model nowhere/x", "unknown provider")
        chat.exchange("/model mock/big", "main · mock/big")
        chat.exchange("/tools", "A long job. (background)")
        chat.exchange("two", "Hello.")
        chat.exchange("/new", "new thread")
        chat.type("/agent o")
        chat.wait_for("The other one.")
        chat.press("Tab")
        chat.exchange("", "other · mock/o")
        chat.exchange("/usr/bin is no command", "Hello.")
        chat.exchange("/resume", "ago: Named")
        assert chat.text.count("Named") == 1
        chat.exchange("/resume fir", "› two")
        chat.exchange("three", "Hello.")
        chat.exchange("/memory", "Working memory is off")
        chat.exchange("/help", "/compact")
    assert [request.body["model"] for request in server.requests] == ["m", "big", "o", "big"]
    assert conversation(server.requests[2]) == ["/usr/bin is no command"]
    assert conversation(server.requests[3]) == ["one", "Hello.", "two", "Hello.", "three"]


def test_files_and_command_output_go_with_a_message_and_no_memory_stores_nothing(home, server):
    (home.dir / "my notes.md").write_bytes(b"\xef\xbb\xbfNOTES\r\nEND\r\n")
    (home.dir / "binary.bin").write_bytes(b"\0\1")
    with Chat(home, "--no-memory", width=200) as chat:  # an error that holds a path must not wrap
        chat.exchange("!echo $((6 * 7)); exit 3", "exit 3\n42")
        chat.type("read @my")
        chat.wait_for("my notes.md")
        chat.press("Tab", "Enter")
        chat.wait_for_draft('read @"my notes.md"')
        chat.exchange(" for @alice", "Hello.")

        chat.exchange("@binary.bin", "is not UTF-8 text")
        chat.wait_for_draft("@binary.bin")
        chat.press("C-u")
        chat.exchange("install @types/node", "is not a file")
        chat.exchange("", "Hello.")

        chat.send("!touch began; sleep 600")
        wait_for((home.dir / "began").exists)
        chat.press("C-c")
        chat.wait_for("· stopped")
        wait_until_gone(home, "sleep")
        chat.exchange("/retry", "Hello.")
        chat.exchange("/resume", "--no-memory")
        chat.leave()
    first, second, retried = server.requests
    assert r"42\n[exit 3]" in first.text and r"\nNOTES\nEND\n" in first.text
    assert conversation(second) == conversation(retried) == [first.last, "Hello.", "install @types/node"]
    assert not home.data.exists()


def test_compacting_shortens_the_next_request_and_is_paid_for(home, server):
    home.configure("[providers.mock.prices]\nm = { input = 100, output = 200 }")
    server.script(say("Long. " * 200), say("Short."), say("THE-GIST"), say("Onward."))
    with Chat(home) as chat:
        chat.exchange("one", "Long.")
        chat.exchange("two", "Short.")
        chat.send("/compact")
        chat.exchange("three", "Onward.")
        chat.exchange("/usage", "total")
        assert re.search(
            r"\n3 .*\$0.0020 +mock/m\nother .*\$0.0020 .*\ntotal +40 +0 +20 +\$0.0080", chat.text
        )
    assert "THE-GIST" in server.requests[-1].text and "Long." not in server.requests[-1].text


def test_keys_and_addresses_stay_with_their_provider(home, server):
    home.configure(f'[providers.other]\napi = "openai-chat"\nbase_url = "{server.url}/other"')
    home.env["OPENAI_API_KEY"] = "SECRET"
    with Chat(home, f"-m m --base-url {server.url}/first --header 'Authorization: Bearer K'") as chat:
        chat.exchange("one", "Hello.")
        chat.exchange("/model other/x", "main · other/x")
        chat.exchange('!echo "key=$OPENAI_API_KEY."', "key=.")
        chat.exchange("two", "Hello.")
    seen = [(each.path.split("/")[2], each.headers.get("authorization")) for each in server.requests]
    assert seen == [("first", "Bearer K"), ("other", None)]


def test_a_message_that_can_never_fit_returns_to_the_draft(home, server):
    server.script(refuse(400, "This model's maximum context length is 10 tokens"))
    with Chat(home, "") as chat:
        chat.exchange("too much", "does not fit")
        chat.wait_for_draft("too much")
        assert "/retry" not in chat.text

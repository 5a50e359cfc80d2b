"""One damaged file harms only itself and is named, and what we write is always JSON."""

import asyncio
import io
import json
import os
import resource
import tracemalloc
from contextlib import suppress

import pytest

from agentcli.cli import threads as commands
from agentcli.core.errors import StorageError, UsageError
from agentcli.core.messages import Message, ToolResult
from agentcli.threads import importing, index, indexing, transfer
from agentcli.threads.store import ThreadStore
from agentcli.ui import history
from agentcli.ui.pipe import json_line

from support.damage import places, replaced
from support.home import REPOSITORY, json_lines
from support.server import call, say
from support.threads import seed

GARDEN = json_lines((REPOSITORY / "tests/fixtures/format-1/threads/garden.jsonl").read_text())


def listing(root):
    def ask(database):
        indexing.refresh(database, root)
        listed = index.list_threads(database, None, None, sub_agents=True)
        return {each["threadId"] for each in listed}, index.read_errors(database)

    return index.Index(root).query(ask)


def strict(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def limited(kind, size):
    return lambda: resource.setrlimit(kind, (size, size))


def damaged_gardens():
    """The fixture with one value replaced, for each kind of field in it, and the number of that line."""
    kinds = {(GARDEN[line]["type"], *rest): (line, *rest) for line, *rest in places(GARDEN) if rest}
    for path in kinds.values():
        for wrong in (None, 7, [[]], "\ud800"):
            records = replaced(GARDEN, path, wrong)
            yield "".join(json.dumps(record) + "\n" for record in records), path[0] + 1


def test_any_wrong_value_is_either_harmless_or_named(tmp_path):
    store = ThreadStore(tmp_path)
    seed(tmp_path, "good", "fine")
    path, refused = store.path("garden"), 0
    for text, line in damaged_gardens():
        path.write_text(text)
        try:
            thread = store.open("garden")
            "".join(transfer.as_markdown(thread))
            history.render(thread.messages(), 80)
        except StorageError as error:
            refused += 1
            assert str(error).startswith(f"{path}"), (line, text)
            with pytest.raises(UsageError, match=r"file: line \d+"):
                next(importing.read(io.BytesIO(text.encode()), "file"))
        assert "good" in [each.id for each in store.recent("default", 5)]
    assert refused > 100


def test_damaged_threads_are_named_and_the_rest_is_listed(home):
    edits = {"null": ('"text":"one"', '"text":null'), "typo": ('"type":"message"', '"type":"mesage"')}
    for name, (old, new) in edits.items():
        path = seed(home.data, name, "one").path
        path.write_text(path.read_text().replace(old, new))
    odd = seed(home.data, "odd", "one").path
    odd.write_text(odd.read_text().replace('"createdAt":"', '"createdAt":"\\ud800'))
    home.thread_file("folder").mkdir()
    seed(home.data, "good", "one")
    outcome = home.run("threads", "list", "--jsonl")
    assert {each["threadId"] for each in outcome.chunks} == {"good", "odd"}
    assert f"{home.thread_file('null')}: line 2 is damaged (text cannot be null)" in outcome.err
    assert f"{home.thread_file('typo')}: line 2 is damaged (unknown type 'mesage')" in outcome.err
    assert f"{home.thread_file('folder')}: Is a directory" in outcome.err
    assert "line 2 is damaged" in home.run("run", "--thread", "typo", "two", code=1).err
    assert home.run("run", "-c", "--anywhere", "two").out == "Hello.\n"


def test_only_a_header_that_a_crash_cut_short_is_overwritten(tmp_path):
    path = seed(tmp_path, "t", "one").path
    whole = path.read_bytes()
    for torn in (whole[:5], whole[:40], bytes(200)):
        path.write_bytes(torn)
        assert [each.text for each in seed(tmp_path, "t", "two").messages()] == ["two"]
    for other in (whole.replace(b"\n", b"\r"), b"some notes"):
        path.write_bytes(other)
        with pytest.raises(StorageError, match="line 1 is damaged"):
            seed(tmp_path, "t", "two")
        assert path.read_bytes() == other


@pytest.mark.parametrize("damage", [lambda data: b"junk" * 999, lambda data: data[:5000], lambda data: b""])
def test_a_damaged_index_is_rebuilt(tmp_path, damage):
    seed(tmp_path, "good", "one")
    listing(tmp_path)
    path = index.Index(tmp_path).path
    path.write_bytes(damage(path.read_bytes()))
    assert listing(tmp_path) == ({"good"}, [])


def test_where_nothing_can_be_written_threads_are_still_listed_and_deleted(home, server):
    seed(home.data, "good", "zebracorn")
    listing(home.data)
    before, full = seed(home.data, "later", "one").path.read_text(), limited(resource.RLIMIT_FSIZE, 400)
    assert len(home.run("threads", "search", "one", "--jsonl", preexec_fn=full).chunks) == 1
    error = home.run("run", "--thread", "later", "x" * 500, code=1, preexec_fn=full).err
    assert "File too large; raise the limit" in error
    assert (home.thread_file("later").read_text(), server.requests) == (before, [])
    home.run("threads", "delete", "--yes", "good", preexec_fn=full)
    assert b"zebracorn" not in home.stored()


def test_nan_and_infinity_become_null_wherever_json_is_written(home, server):
    (home.dir / "tools.py").write_text(
        'def odd():\n    """Odd."""\n    return [float("nan"), {"a": float("-inf")}]\n'
    )
    home.configure('[tools.odd]\nfunction = "tools.py:odd"\nbackground = "optional"', tools=["odd"])
    server.script(call("odd"), call("odd", _background={"disposition": "awaited"}), say("Ok."))
    chunks = strict(home.run("run", "--thread", "t", "--jsonl", "go").out)
    assert [each["payload"]["result"] for each in chunks if each["type"] == "tool-result"] == [
        [None, {"a": None}]
    ] * 2
    for path in home.data.rglob("*.json*"):
        strict(path.read_text())
    assert json_line(["\ud800", float("nan")]) == '["\ud800",null]\n'


def test_a_nan_that_an_earlier_release_stored_still_opens(tmp_path):
    thread = seed(tmp_path, "t", Message("tool", [ToolResult("c", "odd", 12345)]))
    thread.path.write_text(thread.path.read_text().replace(":12345", ":NaN"))
    assert strict("".join(map(json_line, transfer.export(thread))))[1]["parts"][0]["result"] is None
    with thread.path.open("rb") as file:
        assert list(importing.read(file, "file"))[1]["parts"][0]["result"] is None


def test_standard_streams_that_cannot_be_used(home):
    with open(os.devnull, "wb") as write_only:  # as nohup leaves it
        assert home.start("run", "--thread", "t", "go", stdin=write_only).finish().out == "Hello.\n"
    assert "pass --yes" in home.run("threads", "delete", "t", code=2, preexec_fn=lambda: os.close(0)).err
    assert home.run("threads", "export", "t", preexec_fn=lambda: os.close(1)).err == ""


def test_a_long_thread_is_exported_and_its_end_shown_without_holding_it(tmp_path, monkeypatch):
    seed(tmp_path, "t", *["word " * 20_000] * 100)
    monkeypatch.setenv("AGENTCLI_HOME", str(tmp_path))
    sizes = []
    monkeypatch.setattr(commands, "write", lambda text: sizes.append(len(text)))
    tracemalloc.start()
    try:
        commands.show("t", last=1, jsonl=True)
        commands.export("t")
        assert tracemalloc.get_traced_memory()[1] < sum(sizes) / 4
    finally:
        tracemalloc.stop()


def test_limits_reserve_no_memory_ahead_of_the_bytes(home):
    small = limited(resource.RLIMIT_AS, 400 << 20)
    (home.dir / "one.json").write_text('[{"role": "user", "content": "hi"}]')
    home.run("threads", "import", "one.json", preexec_fn=small)
    assert "not UTF-8 text" in home.run("threads", "import", "/dev/zero", code=2, preexec_fn=small).err
    assert "larger than 20 MiB" in home.run("run", "-f", "/dev/zero", "go", code=2, preexec_fn=small).err
    with open("/dev/zero", "rb") as endless:
        assert "larger than 64 MiB" in home.start("run", stdin=endless, preexec_fn=small).finish().err


def test_an_import_is_refused_as_it_crosses_the_limit(monkeypatch):
    line = b'{"role": "user", "content": "hi"}\n'
    monkeypatch.setattr(importing, "MAX_IMPORT", 10 * len(line))
    assert len(list(importing.read(io.BytesIO(line * 10), "file"))) == 10
    with pytest.raises(UsageError, match="is larger than"):
        next(importing.read(far_over := io.BytesIO(line * 1000), "file"))
    assert far_over.tell() == 11 * len(line)


def test_a_file_that_is_too_large_to_import_is_not_read(tmp_path):
    with (tmp_path / "huge").open("w+b") as file:
        file.truncate(importing.MAX_IMPORT + 1)
        with pytest.raises(UsageError, match="larger than 1 GiB"):
            next(importing.read(file, "huge"))
        assert file.tell() == 0


def test_an_import_that_fails_midway_leaves_no_thread(tmp_path):
    def records():
        yield from GARDEN[:3]
        raise OSError

    thread = ThreadStore(tmp_path).open("t")
    with suppress(OSError):
        asyncio.run(transfer.create(thread, records()))
    assert not thread.path.exists()

"""`read_file`, `write_file` and `edit_file`, on files as people really keep them."""

import asyncio
import errno
import os
import random
import re
import resource
import subprocess
import tracemalloc

import pytest

from agentcli.core.errors import ToolError
from agentcli.tools.files import changing, diff
from agentcli.tools.files.changing import TextEdit, version_of
from agentcli.tools.tool import outcome_of

from support.file_tools import FileTools
from support.server import call, calls, say

BOM = b"\xef\xbb\xbf"
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(30)


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "work").mkdir()
    return FileTools(tmp_path / "work")


@pytest.mark.parametrize(
    ("content", "args", "expected"),
    [
        (b"a\nb\n", {}, "a\nb\n"),
        (BOM + b"a\r\nb\r\n", {}, "a\nb\n"),
        (b"", {}, "[The file is empty.]"),
        (b"a\nb\nc\nd", {"first_line": 2, "lines": 2}, "b\nc\n[Lines 2-3 of 4; read on with first_line = 4]"),
        (b"a\nb\nc\nd", {"first_line": 4, "lines": 10**30}, "d\n[Lines 4-4 of 4]"),
        (b"a\n\n\n", {"lines": 2}, "a\n\n[Lines 1-2 of 3; read on with first_line = 3]"),
        (b"caf\xe9\n", {}, "caf\ufffd\n"),
    ],
)
def test_a_read_says_which_lines_it_gave(tools, content, args, expected):
    tools.put({"a": content})
    assert tools.read_file(path="a", **args) == expected


def test_pages_follow_each_other_with_no_line_lost(tools):
    lines = [f"{number} {'é' * (number % 90)}" for number in range(9000)]
    tools.put({"a": "\r\n".join(lines)})
    seen = []
    while len(seen) < len(lines):
        *page, note = tools.read_file(path="a", first_line=len(seen) + 1).split("\n")
        assert note.startswith(f"[Lines {len(seen) + 1}-{len(seen) + len(page)} of 9000")
        seen += page
    assert seen == lines


def test_a_huge_line_costs_a_page_of_memory(tools):
    with (tools.dir / "a").open("wb") as file:
        file.write(b"x" * 100_000)
        file.truncate(1 << 30)  # the rest is a hole, which needs no disk
    tracemalloc.start()
    page = tools.read_file(path="a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert page == "x" * 30_000 + "\n[Lines 1-1 of at least 1; line 1 is cut after 30,000 bytes]"
    assert peak < 5 << 20


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("wide.txt", "UTF-8 is expected, and UTF-16 or binary is not read"),
        ("unmarked.txt", "UTF-8 is expected"),
        ("big.png", "an image of over 3.75 MB"),
        ("fifo", "not a regular file"),
        ("/dev/zero", "not a regular file"),
        ("src", "it is a directory; list it with glob"),
        ("loop", "a link that loops"),
        ("src/parsr.py", "No such file or directory; did you mean src/parser.py?"),
        ("SRC/Parser.py", "did you mean src/parser.py?"),
        ("lib/deep/parser.py", "did you mean src/parser.py?"),
        ("a\0b", "not a valid path"),
        ("x" * 5000, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tools, path, error):
    wide = {"wide.txt": "語".encode("utf-16"), "unmarked.txt": "text".encode("utf-16-le")}
    tools.put(wide | {"src/parser.py": "", "big.png": PNG + bytes(4_000_000) * (path == "big.png")})
    os.mkfifo(tools.dir / "fifo")
    (tools.dir / "loop").symlink_to("loop")
    with pytest.raises(ToolError) as refusal:
        tools.read_file(path=path)
    assert error in str(refusal.value)


@pytest.mark.parametrize("path", ["wide.txt", "latin.txt", "fifo", "/dev/null", "."])
def test_what_is_not_a_text_file_is_never_changed(tools, path):
    files = {"wide.txt": "one".encode("utf-16"), "latin.txt": b"one caf\xe9"}
    tools.put(files)
    os.mkfifo(tools.dir / "fifo")
    with pytest.raises(ToolError, match=r"not UTF-8|not a regular file|a directory"):
        tools.write_file(path=path, content="two")
    with pytest.raises(ToolError, match=r"not UTF-8|not a regular file|a directory"):
        tools.edit_file(path=path, old_text="one", new_text="two")
    assert {name: (tools.dir / name).read_bytes() for name in files} == files


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"one\ntwo\n", b"one\nTWO\n"),
        (BOM + b"one\r\ntwo\r\n", BOM + b"one\r\nTWO\r\n"),
        (BOM + b"one\ntwo\n", BOM + b"one\nTWO\n"),
        (b"one\rtwo\r", b"one\rTWO\r"),
    ],
)
def test_a_mark_and_line_endings_are_kept_and_never_defeat_an_edit(tools, before, after):
    tools.put(dict.fromkeys("abc", before))
    tools.write_file(path="a", content="one\nTWO\n")
    tools.edit_file(path="b", old_text="one\ntwo", new_text="one\nTWO")
    tools.edit_file(path="c", old_text="one\r\ntwo", new_text="one\r\nTWO")
    assert [(tools.dir / name).read_bytes() for name in "abc"] == [after] * 3


@pytest.mark.parametrize(
    ("content", "old", "error"),
    [
        ("x\nx\nx\n", "x\nx\n", "2 times (line 1, 2)"),
        ("a\n" + "x\n" * 9, "x", "9 times (line 2, 3, 4, 5, 6, …)"),
        ("a\r\n\tif x:  \r\n\t\tgo\r\n", "    if x:\n        go", "line 2 differs only in spaces"),
        ("a\nb\nsay\u00a0“hi”\n", 'say "hi"', "line 3 differs only in spaces"),
        ("a\n", "  ", "is not in f; read"),
    ],
)
def test_an_edit_that_is_not_exact_and_unique_says_where_to_look(tools, content, old, error):
    tools.put({"f": content})
    with pytest.raises(ToolError, match=re.escape(error)):
        tools.edit_file(path="f", old_text=old, new_text="y")
    assert (tools.dir / "f").read_bytes() == content.encode()


def test_the_name_of_a_folder_never_becomes_a_file(tools):
    with pytest.raises(ToolError, match="new/ names a folder"):
        tools.write_file(path="new/", content="")
    assert not (tools.dir / "new").exists()


def test_in_a_file_with_both_endings_each_untouched_line_keeps_its_own(tools):
    tools.put(dict.fromkeys("ab", b"1\r\n2\n3\n4\r\n5\n"))
    tools.write_file(path="a", content="1\n2\nthree\n4\n5\n")
    tools.edit_file(path="b", old_text="3", new_text="three")
    assert {(tools.dir / name).read_bytes() for name in "ab"} == {b"1\r\n2\nthree\n4\r\n5\n"}


def test_a_change_keeps_the_owner_mode_links_and_attributes(tools):
    tools.put({"a": "one\n"})
    file = tools.dir / "a"
    os.link(file, tools.dir / "hard")
    (tools.dir / "soft").symlink_to("a")
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    file.chmod(0o4750)
    try:
        os.setxattr(file, "user.note", b"kept")
    except (AttributeError, OSError):
        has_attribute = False
    else:
        has_attribute = True
    before = file.stat()[:6]  # mode, inode, device, links, owner and group
    tools.edit_file(path="soft", old_text="one", new_text="a longer line")
    tools.write_file(path="soft", content="2\n")
    assert file.stat()[:6] == before and (tools.dir / "soft").is_symlink()
    assert (tools.dir / "hard").read_text() == "2\n"
    assert not has_attribute or os.getxattr(file, "user.note") == b"kept"


def test_a_write_that_meets_a_full_disk_loses_nothing(tools, monkeypatch):
    def pwrite(descriptor, data, offset, real=os.pwrite):
        if offset >= 8:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data[: 8 - offset], offset)

    tools.put({"a": "old\n"})
    monkeypatch.setattr(changing.os, "pwrite", pwrite)
    for path in ("a", "new"):
        with pytest.raises(ToolError, match="No space left"):
            tools.write_file(path=path, content="more than there is room for")
    assert os.listdir(tools.dir) == ["a"] and (tools.dir / "a").read_text() == "old\n"


def test_an_edit_does_not_count_as_seeing_what_the_user_added(tools):
    tools.put({"a": "one\n"})
    tools.read_file(path="a")
    tools.edit_file(path="a", old_text="one", new_text="1")
    tools.write_file(path="a", content="uno\n")
    tools.put({"a": "uno\nthe user's\n"})
    tools.edit_file(path="a", old_text="uno", new_text="eins")
    with pytest.raises(ToolError, match="has changed since you last saw it"):
        tools.write_file(path="a", content="un\n")


@pytest.mark.parametrize("swapped", ["folder", "folder/a"])
def test_a_link_made_after_a_call_was_allowed_redirects_nothing(tools, swapped):
    tools.put({"../outside/folder/a": "outside"})

    def swap():
        (tools.dir / swapped).rename(tools.dir / "moved")
        (tools.dir / swapped).symlink_to(tools.dir.parent / "outside" / swapped)

    for tool, args in [
        (tools.read_file, {}),
        (tools.write_file, {"content": "x"}),
        (tools.grep, {"pattern": "."}),
    ]:
        tools.put({"folder/a": "inside"})
        with pytest.raises(ToolError, match="after the call was allowed"):
            tool(path="folder/a", once_allowed=swap, **args)
        (tools.dir / swapped).unlink()
        (tools.dir / "moved").rename(tools.dir / swapped)
    assert (tools.dir.parent / "outside/folder/a").read_text() == "outside"


def test_replacing_in_every_line_of_a_large_file_gives_counts_and_a_short_diff(tools):
    tools.put({"a": "".join(f"old {number % 7}\nkept\n" for number in range(10_000))})
    result = tools.edit_file(path=str(tools.dir / "a"), old_text="old", new_text="new", replace_all=True)
    assert result == "Changed a (+10000 -10000)" and len(tools.context.details["diff"]) < 1000


def test_an_edit_of_a_file_of_many_lines_needs_only_a_few_times_its_size(tools):
    tools.put({"a": "ab\n" * 2_000_000 + "old\n" + "ab\n" * 9})
    tracemalloc.start()
    tools.edit_file(path="a", old_text="old", new_text="new")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 40 << 20
        and tools.context.details["diff"] == "@@ -2000000,3 +2000000,3 @@\n ab\n-old\n+new\n ab"
    )
    assert tools.write_file(path="a", content="") == "Changed a (+0 -2000010)"


def test_git_applies_our_diffs(tmp_path):
    chance, patch, expected = random.Random(1), "", {}
    for name in map(str, range(200)):
        old, new = ("".join(chance.choices("abcd\n\n\n", k=chance.randint(1, 60))) for _ in "ab")
        new = old[: chance.randint(0, 60)] + new[: chance.randint(1, 9)] + old[chance.randint(0, 60) :]
        (tmp_path / name).write_text(old)
        expected[name] = new
        if old != new:
            patch += f"--- a/{name}\n+++ b/{name}\n" + "".join(diff.Comparison(old, new).hunks())
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, text=True, cwd=tmp_path, check=True)
    assert {name: (tmp_path / name).read_text() for name in expected} == expected


def test_a_later_run_may_not_overwrite_what_the_user_added_until_it_reads_again(home, server):
    home.configure(tools=["read_file", "write_file"])
    notes = home.dir / "notes"
    notes.write_text("one\n")
    read, write = call("read_file", path="notes"), call("write_file", path="notes", content="1\n")
    server.script(read, say("Read."))
    home.run("run", "--thread", "t", "read it")
    notes.write_text("one\nmine\n")
    server.script(
        write, call("read_file", path="notes"), call("write_file", path="notes", content="2"), say("Ok.")
    )
    home.run("run", "--thread", "t", "-y", "write it")
    _, refused, again, written = server.requests[-1].tool_results
    assert "has changed since you last saw it" in refused and again == "one\nmine\n"
    assert written == "Changed notes (+1 -2)" and notes.read_text() == "2"


def test_an_image_reaches_the_model_and_many_reads_need_few_open_files(home, server):
    home.configure(tools=["read_file"])
    FileTools(home.dir).put({"shot.png": PNG} | {f"{number}.txt": f"text {number}" for number in range(300)})
    reads = [("read_file", {"path": f"{number}.txt"}) for number in range(300)]
    server.script(calls(("read_file", {"path": "shot.png"}), *reads), say("Ok."))
    home.run("run", "go", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    assert "data:image/png;base64,iVBOR" in server.requests[-1].text
    assert {f"text {number}" for number in range(300)} < set(server.requests[-1].tool_results)


def test_a_threads_own_logs_are_free_to_read_and_no_other_threads_are(home, server):
    home.configure("[tools.shell]\napproval = false", tools=["shell", "read_file"])
    (work := home.dir / "work").mkdir()

    def read_log(_):
        [log] = home.data.glob("jobs/*/log")
        return call("read_file", path=str(log), first_line=10_000, lines=1)

    server.script(call("shell", command="seq 20000"), read_log, say("Ok."), read_log, say("Ok."))
    home.run("run", "--thread", "mine", "go", cwd=work)
    assert server.requests[-1].last.startswith("10000\n[Lines 10000-10000 of 20000")
    home.run("run", "--thread", "other", "go", cwd=work, code=4)
    assert "not approved" in server.requests[-1].last


def test_an_edit_that_runs_out_of_memory_says_so_and_has_changed_nothing(tmp_path, monkeypatch):
    def too_large(*_):
        raise MemoryError

    def edit(args, _):
        return asyncio.to_thread(lambda: FileTools(tmp_path).edit_file(**args))

    monkeypatch.setattr("agentcli.tools.files.diff.Comparison", too_large)
    (tmp_path / "a").write_text("old")
    call = {"requestContext": {}, "threadId": "", "runId": "", "toolCallId": "c", "toolName": "edit_file"}
    outcome = asyncio.run(outcome_of(edit, {"path": "a", "old_text": "old", "new_text": "new"}, call, print))
    assert "out of memory" in outcome.error and (tmp_path / "a").read_text() == "old"


def test_one_emoji_does_not_multiply_the_memory_that_writing_a_file_takes(tmp_path):
    (path := tmp_path / "a").write_text(before := "😀" + "x" * (16 << 20))
    change = TextEdit(path, "a", before, before + "y")
    tracemalloc.start()
    try:
        change.apply()
        assert version_of(change.after) and tracemalloc.get_traced_memory()[1] < 2 * len(before)
    finally:
        tracemalloc.stop()
    assert path.read_text() == change.after

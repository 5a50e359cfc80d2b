"""`grep` and `glob`."""

import os
import subprocess

import pytest

from agentcli.core.errors import ToolError
from agentcli.core.text import MAX_INPUT
from agentcli.tools.files import search

from support.file_tools import FileTools
from support.server import calls, say

TREE = {
    ".gitignore": "build/\n*.log\n",
    ".github/ci.yml": "run: needle\n",
    "a.py": b"\xef\xbb\xbfneedle = 1\r\nother\r\nNeedle()\r\n",
    "app/[id]/page.tsx": "",
    "build/out.py": "needle\n",
    "src/.gitignore": "made.py\n",
    "src/b.py": "1\n2\nneedle\n4\n5\n6\n7\nneedle",
    "src/made.py": "needle\n",
    "src/deep/c.ts": "",
    "x.bin": b"\0needle",
    "x.log": "needle\n",
}


@pytest.fixture(params=["plain folder", "repository"])
def tools(tmp_path, request):
    tools = FileTools(tmp_path / "work")
    tools.put(TREE | {"../outside/secret.py": "needle\n"})
    os.mkfifo(tools.dir / "fifo")
    (tools.dir / "link").symlink_to("../outside")
    (tools.dir / "link.txt").symlink_to("../outside/secret.py")
    if request.param == "repository":
        subprocess.run("git init -q && git add a.py", shell=True, cwd=tools.dir, check=True)
    return tools


def test_grep_finds_lines_in_what_is_not_ignored(tools):
    ci, first, third, eighth = (
        ".github/ci.yml:1:run: needle",
        "a.py:1:needle = 1",
        "src/b.py:3:needle",
        "src/b.py:8:needle",
    )
    around = [":1:1", ":2:2", "-3-needle"]
    for args, expected in [
        ({}, [first, ci, third, eighth]),
        ({"glob": "*.yml"}, [ci]),
        ({"glob": "!*.py"}, [ci]),
        ({"path": "src"}, [third, eighth]),
        ({"path": "build"}, ["build/out.py:1:needle"]),
        ({"path": "x.log"}, ["x.log:1:needle"]),
        ({"pattern": r"^needle = 1$"}, [first]),
        ({"pattern": r"needle\(", "ignore_case": True}, ["a.py:3:Needle()"]),
        ({"pattern": r"1\s+other"}, ["No matches."]),
        ({"path": "src", "pattern": "^[12]", "context": 1}, [f"src/b.py{each}" for each in around]),
        (
            {"pattern": r"1\nother"},
            ["No matches.", "[A match never spans lines; search for one line, with context]"],
        ),
        ({"pattern": r"a\|needle"}, ["No matches.", r"[\| matches a literal |; write a|b for either]"]),
        ({"path": "x.log", "glob": None, "context": None}, ["x.log:1:needle"]),
        ({"pattern": "--help"}, ["No matches."]),
        (
            {"path": "src", "context": 1},
            ["src/b.py-2-2", third, "src/b.py-4-4", "--", "src/b.py-7-7", eighth],
        ),
    ]:
        lines = tools.grep(**{"pattern": "needle"} | args).split("\n")
        assert [each for each in lines if not each.startswith("[Links")] == expected, args
        assert not tools.was_risky


def test_glob_lists_what_is_not_ignored(tools):
    for args, expected in [
        ({"pattern": "*.py"}, "a.py src/b.py"),
        ({"pattern": "**/*.{ts,tsx}"}, "app/[id]/page.tsx src/deep/c.ts"),
        ({"pattern": "src/*"}, "src/.gitignore src/b.py"),
        ({"pattern": "src/**/?.[pt]*"}, "src/b.py src/deep/c.ts"),
        ({"pattern": "app/[id]/*"}, "app/[id]/page.tsx"),
        ({"pattern": "*.py", "path": "src"}, "src/b.py"),
        ({"pattern": f"{tools.dir}/src/*.py"}, "src/b.py"),
    ]:
        assert tools.glob(**args).split() == expected.split(), args
        assert not tools.was_risky
    assert tools.glob(pattern="HEAD").startswith("No files match")


def test_leaving_the_workspace_needs_approval(tools):
    for tool, args in [
        (tools.grep, {"pattern": "needle", "path": "link"}),
        (tools.grep, {"pattern": "needle", "path": "link.txt"}),
        (tools.glob, {"pattern": "../outside/*.py"}),
        (tools.glob, {"pattern": f"{tools.dir.parent}/outside/*"}),
    ]:
        assert "secret.py" in tool(**args) and tools.was_risky, args


def test_what_a_rule_denies_is_in_no_result_or_suggestion(tmp_path):
    tools = FileTools(tmp_path, deny=["read(**/.env)", "read(private/**)"])
    tools.put({"a": "KEY", "sub/.env": "KEY", "private/b": "KEY"})
    assert (tools.grep(pattern="KEY"), tools.glob(pattern="*")) == ("a:1:KEY", "a")
    with pytest.raises(ToolError, match="a deny rule covers it"):
        tools.grep(pattern="KEY", path="sub/.env")
    with pytest.raises(ToolError, match=r"No such file or directory$"):
        tools.read_file(path="sub/.enw")


def test_long_results_say_what_was_left_out(tmp_path):
    tools = FileTools(tmp_path)
    tools.put(
        {f"many/{number:03}": "hit\n" for number in range(600)} | {"wide": "x" * 10**6 + "pin" + "y" * 10**6}
    )
    tools.put({"huge": "pin\n" * 9000, "dense": "dot\n" * 10**6})
    os.truncate(tmp_path / "huge", MAX_INPUT + 1)
    assert "[At least 4,800 more matches" in tools.grep(pattern="dot")
    *found, note = tools.grep(pattern="hit", path="many").split("\n")
    assert len(found) == 200 and note.startswith("[400 more matches are left out, in many/200, ")
    *found, note = tools.glob(pattern="many/*").split("\n")
    assert len(found) == 500 and note.startswith("[100 more files are left out")
    line, note = tools.grep(pattern="pin").split("\n")
    assert len(line) < 320 and "xpiny" in line and note.endswith("MiB, so not searched: huge]")


def test_no_pattern_runs_or_compiles_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0.5)
    tools = FileTools(tmp_path)
    tools.put({"a": "a" * 200 + "!"})
    assert "stopped unfinished" in tools.grep(pattern=r"^(a|aa)+$")
    for pattern, error in [
        ("((a{999}){999}){999}", "too large"),
        ("f(", "not valid"),
        ("(" * 499, "not valid"),
        ("-" * 501, "a shorter piece"),
        ("a|" * 2000, r"too long \(the limit is 2,000 characters"),
    ]:
        with pytest.raises(ToolError, match=error):
            tools.grep(pattern=pattern)


def test_without_git_it_searches_and_says_that_ignore_files_were_not_read(tools, monkeypatch):
    monkeypatch.setenv("PATH", str(tools.dir))
    *found, note = tools.glob(pattern="*.py").split("\n")
    assert found == ["a.py", "build/out.py", "src/b.py", "src/made.py"] and "git is not installed" in note


def test_a_run_with_nobody_to_ask_may_search_only_its_workspace(home, server):
    home.configure(tools=["grep", "glob"])
    FileTools(home.dir).put({"work/a.py": "needle", "outside": "needle"})
    searches = [("grep", {"pattern": "needle"}), ("glob", {"pattern": "*"}), ("glob", {"pattern": "../*"})]
    server.script(calls(*searches), say("Ok."))
    home.run("run", "go", cwd=home.dir / "work", code=4)
    refused, listed, found = sorted(server.requests[-1].tool_results)
    assert (listed, found) == ("a.py", "a.py:1:needle") and "not approved" in refused


def test_a_search_says_what_it_did_not_cover(tmp_path):
    tools = FileTools(tmp_path)
    tools.put(
        {"shared/a.py": "needle", "src/b.py": "hay", "data/c.bin": b"\0needle", "empty/.gitignore": "*"}
    )
    (tmp_path / "src/lib").symlink_to("../shared")
    (tmp_path / "src/d.py").symlink_to("../shared/a.py")
    assert "no file in . fits the glob *.ts" in tools.grep(pattern="needle", glob="*.ts")
    assert tools.grep(pattern="needle", path="empty").startswith("Nothing was searched")
    assert "Binary, so not searched: data/c.bin" in tools.grep(pattern="needle", path="data")
    found = tools.grep(pattern="needle", path="src")
    assert "not entered: src/lib" in found and "not followed: src/d.py" in found
    assert "not entered: src/lib" in tools.glob(pattern="lib/*.py", path="src")
    assert tools.grep(pattern="needle", path="src/lib") == "shared/a.py:1:needle"

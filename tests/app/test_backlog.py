import pytest

from agentcli import UsageError
from agentcli.app.backlog import read_backlog, slug
from agentcli.workspace.commits import message_for

NOTES = "Fix the parser\n- it drops tabs\n\nSee the report."


@pytest.mark.parametrize(
    ("name", "text", "tasks"),
    [
        (
            "a.md",
            "# Tonight\n\nSome words.\n\n- One\n- [ ] Two\n- [x] Done\n* [X] Done too\n- ~~Dropped~~\n",
            ["One", "Two"],
        ),
        ("a.md", "\ufeffTitle\r\n=====\r\n1. One\r\n2) Two\r\n\r\n## More\r\n+ One\r\n", ["One", "Two"]),
        ("a.md", "- Fix the parser\n  - it drops tabs\n\n  See the report.\n- Two\n", [NOTES, "Two"]),
        ("a.md", "1. One\n  - note\n2. Two\n\t- tabbed\n", ["One\n- note", "Two\n- tabbed"]),
        (
            "a.md",
            "- One\n  ```\n  - code\n  ```\n\n```\n- no task\n```\n<!--\n- nor this\n-->\n",
            ["One\n```\n- code\n```"],
        ),
        ("a.md", "  • One\n  • Two\n", ["One", "Two"]),
        ("a.md", "- [x] Done\n", []),
        ("a.md", "-\xa0One\n\xa0\xa0-\xa0note\n\x1b[32m- Two\x1b[0m\n", ["One\n- note", "Two"]),
        ("a.txt", "# A title\n\nOne \n\n  Two\r\n#12 is slow\n", ["One", "Two", "#12 is slow"]),
        ("TODO", "Tonight:\n- One\n- Two\n", ["One", "Two"]),
        ("a.txt", "One\nTwo\n- Three\nFour\n", ["One", "Two", "Three", "Four"]),
    ],
)
def test_lists_as_people_write_them(tmp_path, name, text, tasks):
    (tmp_path / name).write_bytes(text.encode())
    assert read_backlog(tmp_path / name) == tasks


@pytest.mark.parametrize(
    ("text", "cause"), [("# Nothing\n", "no tasks"), ("".join(f"- {n}\n" for n in range(101)), "100")]
)
def test_too_few_or_too_many_are_refused(tmp_path, text, cause):
    (tmp_path / "a.md").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_backlog(tmp_path / "a.md")


def test_an_id_and_a_commit_subject_are_made_of_the_first_words():
    task = "Don't drop café/../tabs in the parser when a line is long. Also test it.\nMore."
    assert (slug(task), slug("修复")) == ("dont-drop-cafe-tabs-in-the", "task")
    assert (
        message_for(task, "Did it.\x1b")
        == "Don't drop café/../tabs in the parser when a line is long\n\nDid it."
    )

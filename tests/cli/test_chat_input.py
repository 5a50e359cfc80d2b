"""Pastes, dragged-in images and `/copy` in `agentcli chat`."""

import shlex
from base64 import b64encode

import pytest

from agentcli.ui.chat.pastes import Pastes, image_mentions

from support.home import wait_for
from support.server import say
from support.terminal import Chat

PNG = b"\x89PNG\r\n\x1a\n" + b"\0" * 20


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_a_long_paste_is_one_label_and_is_sent_whole(home, server):
    log = "".join(f"line {number}\n" for number in range(200))
    with Chat(home) as chat:
        chat.type("why ")
        chat.paste("wrong\n" * 9)
        chat.wait_for_draft("why [pasted #1: 9 lines]")
        chat.press("BSpace")
        chat.paste(log)
        chat.wait_for_draft("why [pasted #2: 200 lines]")
        chat.exchange("end", "Hello.")
        chat.press("Up")
        chat.exchange("", "Hello.")
    assert [request.last for request in server.requests] == [f"why {log}end"] * 2


def test_a_command_is_never_folded_and_a_label_inside_a_paste_stays_text():
    pastes = Pastes()
    assert pastes.fold(command := "!echo " + "x" * 2000) == command
    first, second = pastes.fold("x" * 2000), pastes.fold(quoting := "[pasted #1: 2,000 characters]\n" * 6)
    assert pastes.unfold(first + second) == "x" * 2000 + quoting


def test_a_dragged_in_image_is_attached_whether_it_is_pasted_or_typed(home, server):
    (image := home.dir / "my shot.png").write_bytes(PNG)
    with Chat(home, width=250) as chat:
        for drop in (chat.paste, chat.type):
            chat.type("see ")
            drop(shlex.quote(str(image)) + " ")
            chat.wait_for_draft(f'see @"{image}"')
            chat.exchange("it's in /tmp", "Hello.")
    for request in server.requests:
        assert b64encode(PNG).decode() in str(request.last) and "it's in /tmp" in request.text


@pytest.mark.parametrize(
    ("dropped", "mentions"),
    [
        ("DIR/a\\ b.png ", '@"DIR/a b.png" '),
        ("DIR/a b.png", '@"DIR/a b.png" '),
        ("file://DIR/a%20b.png\n", '@"DIR/a b.png" '),
        ("'DIR/a b.png' DIR/c.JPG", '@"DIR/a b.png" @DIR/c.JPG '),
        ("saved to DIR/c.JPG", ""),
        ("DIR/gone.png", ""),
        ("DIR/notes.txt", ""),
        ("it's", ""),
        (" ", ""),
    ],
)
def test_how_terminals_spell_a_dragged_file(tmp_path, dropped, mentions):
    for name in ("a b.png", "c.JPG", "notes.txt"):
        (tmp_path / name).touch()
    assert image_mentions(dropped.replace("DIR", str(tmp_path))) == mentions.replace("DIR", str(tmp_path))


@pytest.mark.parametrize("is_remote", [False, True])
def test_copy_reaches_the_terminal_tmux_and_only_a_local_clipboard(home, server, tmp_path_factory, is_remote):
    server.script(say("Run `ls` ✓\x1b[201~"))
    copied, folder = "Run `ls` ✓␛[201~", tmp_path_factory.mktemp("bin")
    program(folder / "wl-copy", f"cat > {folder}/clipboard")
    variables = f"PATH={folder}:$PATH WAYLAND_DISPLAY=w" + " SSH_TTY=/dev/pts/0" * is_remote
    with Chat(home, before=variables) as chat:
        chat.tmux("pipe-pane", f"cat > {folder}/drawn")
        chat.exchange("/copy", "no answer to copy")
        chat.exchange("go", "Run ls")
        chat.exchange("/copy", "OSC 52" if is_remote else "Copied")
        assert chat.tmux("show-buffer") == copied
        wait_for(lambda: b"\x1b]52;c;" + b64encode(copied.encode()) in (folder / "drawn").read_bytes())
    assert [each.read_text() for each in folder.glob("clipboard")] == ([] if is_remote else [copied])

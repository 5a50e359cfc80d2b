"""Whatever becomes of files, folders and symlinks, a restore undoes it and an apply repeats it."""

import os
import random
import shutil
import time

import pytest

from agentcli.workspace.attribution import SLOW, Activity
from agentcli.workspace.checkpoints import Checkpoints, Restore
from agentcli.workspace.worktrees import Worktree

from support.project import Checkout, files_in

NAMES = ["a", "-b *", ":c\n"]
CONTENTS = [b"", b"one\n", b"two\n", b"\xef\xbb\xbfone\r\n", b"\0\xff"]
SEEDS = range(int(os.environ.get("AGENTCLI_CHANGE_SEEDS", 4)))


def scramble(top, chance):
    for _ in range(6):
        path = top
        for name in chance.choices(NAMES, k=chance.randint(1, 3)):
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.mkdir(exist_ok=True)
            path /= name
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        if (kind := chance.random()) < 0.6:
            path.write_bytes(chance.choice(CONTENTS))
            path.chmod(chance.choice([0o644, 0o755]))
        elif kind < 0.8:
            path.symlink_to(chance.choice(NAMES))


@pytest.fixture
def checkout(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home.dir))
    mask = os.umask(0o022)
    yield Checkout(home)
    os.umask(mask)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_apply_repeats_them_and_a_restore_undoes_that(checkout, home, seed):
    chance = random.Random(seed)
    scramble(checkout.dir, chance)
    checkout.commit({"kept": "kept\n"})
    start, worktree = files_in(checkout.dir), Worktree.create(home.data, "t", checkout.dir)
    with (checkpoints := Checkpoints.of(home.data, "t", checkout.dir)).locked():
        checkpoints.record()
        for _ in range(2):
            scramble(worktree.path, chance)
            worktree.apply()
            assert files_in(checkout.dir) == files_in(worktree.path) and not worktree.unapplied()
            checkpoints.record(lambda: [Activity(time.time())])
        checkpoints.restore(result := Restore(), 0, dry_run=False)
    assert files_in(checkout.dir) == start and not result.left


@pytest.mark.parametrize("seed", SEEDS)
def test_a_restore_never_loses_what_the_user_wrote(checkout, home, seed):
    """The user writes between calls and during slow ones. The agent writes, moves and deletes."""
    chance, top = random.Random(seed), checkout.dir
    checkout.commit({".gitignore": "*.log\n", "a": "", "d/b": ""})
    names, last_written = ["a", "b.log", "d/b", "d/c.log", "e/f"], {}
    with (checkpoints := Checkpoints.of(home.data, "t", top)).locked():
        for number in range(10):
            if is_slow := chance.random() < 0.3:
                checkpoints.record()
            name = chance.choice(names)
            last_written[name] = f"user {number}"
            checkout.write({name: last_written[name]})
            if not is_slow:
                checkpoints.record()
                path, other = (top / each for each in chance.sample(names, 2))
                other.parent.mkdir(exist_ok=True)
                if (kind := chance.random()) < 0.5 or not path.exists():
                    other.write_text(f"agent {number}")
                else:
                    path.rename(other) if kind < 0.8 else path.unlink()
            checkpoints.record(lambda: [Activity(time.time(), doubt=SLOW if is_slow else "")])
        checkpoints.restore(result := Restore(), 0, dry_run=False)
    for name, text in last_written.items():
        # The agent's move over a file stays, and is named, if it would cost the only copy of what was moved.
        assert "was moved from" in result.left.get(top / name, "") or checkout.read(name) == text

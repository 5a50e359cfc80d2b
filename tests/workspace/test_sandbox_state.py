"""The stored state of a thread's sandbox."""

import json
import shutil
from dataclasses import asdict

import pytest

from agentcli.core.errors import StorageError
from agentcli.workspace.sandbox.state import SandboxFolder

from support.home import REPOSITORY


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(REPOSITORY / "tests/fixtures/format-3/sandbox", tmp_path / "sandbox")
    return SandboxFolder(tmp_path, "garden")


def test_format_1_opens_whole(folder):
    stored = json.loads((folder.path / "state.json").read_text())
    assert stored.pop("format") == 1 and asdict(folder.read()).items() >= stored.items()


def test_a_newer_format_is_refused_untouched(folder):
    file = folder.path / "state.json"
    file.write_text(newer := file.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(StorageError, match="newer agentcli"), folder.editing() as state:
        state.hosts.clear()
    assert file.read_text() == newer

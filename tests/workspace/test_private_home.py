"""The settings with which a thread's private home starts."""

import os
import subprocess
from xml.etree import ElementTree

import pytest

from agentcli.workspace.sandbox.home import seed_home

GIT_CONFIG = """\
[user]
name = "A \\"B\\" C"
email = home@example.org
signingkey = made-up
[commit]
gpgsign = true
[core]
autocrlf
hooksPath = ~/hooks
excludesFile = ~/ignored
[credential]
helper = store
[http]
extraHeader = Authorization: made-up
[url "https://made-up@example.org/"]
insteadOf = https://example.org/
[filter "lfs"]
clean = git-lfs clean -- %f
[includeIf "gitdir:~/work/"]
path = work.inc
"""


@pytest.fixture
def seeded(tmp_path, monkeypatch):
    real, private = tmp_path / "real", tmp_path / "private"
    monkeypatch.setattr(os, "environ", {"HOME": str(real), "PATH": os.environ["PATH"]})
    subprocess.run(["git", "init", "-q", real / "work/app"], check=True, env=os.environ)
    private.mkdir()

    def seed(files):
        for name, text in files.items():
            (real / name).parent.mkdir(parents=True, exist_ok=True)
            (real / name).write_text(text)
        seed_home(private, real / "work/app")
        return {
            str(each.relative_to(private)): each.read_text() for each in private.rglob("*") if each.is_file()
        }

    return seed


def test_git_keeps_the_identity_for_this_project_and_nothing_that_logs_in(seeded, tmp_path):
    files = seeded(
        {".gitconfig": GIT_CONFIG, "work.inc": "[user]\nemail = work@example.org", "ignored": "*.swp\n"}
    )
    listed = subprocess.check_output(["git", "config", "-lf", tmp_path / "private/.gitconfig"], text=True)
    assert dict(line.split("=") for line in listed.splitlines()) == {
        "user.name": 'A "B" C',
        "user.email": "work@example.org",
        "core.autocrlf": "true",
        "filter.lfs.clean": "git-lfs clean -- %f",
    }
    assert files[".config/git/ignore"] == "*.swp\n"


def test_settings_are_copied_to_their_usual_places_less_their_secrets(seeded, tmp_path):
    os.environ.update(
        XDG_CONFIG_HOME=str(tmp_path / "real/xdg"), PIP_CONFIG_FILE=str(tmp_path / "real/pip.ini")
    )
    files = {
        ".bashrc": "export A=made-up\n",
        ".npmrc": "\ufeffregistry=https://example.org\r\n//example.org/:_authToken=made-up\r\n",
        "pip.ini": "[global]\nindex-url = https://me:made-up@example.org\n",
        "xdg/uv/uv.toml": "offline = true\n",
        ".bundle/config": '---\nBUNDLE_GEMS__EXAMPLE__ORG: "me:made-up"\nBUNDLE_JOBS: "4"\n',
    }
    assert seeded(files) == {
        ".npmrc": "registry=https://example.org\n",
        ".config/pip/pip.conf": "[global]\nindex-url = https://example.org\n",
        ".config/uv/uv.toml": "offline = true\n",
        ".bundle/config": '---\nBUNDLE_JOBS: "4"\n',
    }


def test_maven_keeps_its_mirrors(seeded):
    settings = (
        "<settings><!-- made-up --><servers><server><password>made-up</password></server></servers>"
        "<proxy><password>made-up</password></proxy><mirror>https://me:made-up@example.org</mirror></settings>"
    )
    copy = seeded({".m2/settings.xml": settings})[".m2/settings.xml"]
    assert "made-up" not in copy
    assert ElementTree.fromstring(copy).findtext("mirror") == "https://example.org"

"""What the sandbox shows of a scratch home, for toolchains laid out as their installers leave them."""

import base64
import hashlib
import os
from pathlib import Path

import pytest

from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox.toolchains import leads_back, redirected, toolchain_mounts

SITE = "lib/python3.12/site-packages"


class Machine:
    def __init__(self, home):
        self.home, self.project = home, home / "code/app"
        self.project.mkdir(parents=True)

    def write(self, *names, text=""):
        for path in (self.home / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace("~", str(self.home)))

    def link(self, name, target):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).symlink_to(target.replace("~", str(self.home)))

    def set(self, **variables):
        os.environ.update({name: value.replace("~", str(self.home)) for name, value in variables.items()})

    def python(self, prefix):
        self.write(f"{prefix}/bin/python3", f"{prefix}/lib/python3.12/os.py")

    def venv(self, folder, base="python"):
        self.python(base)
        self.write(f"{folder}/pyvenv.cfg", text=f"home = ~/{base}/bin\r\n")
        self.link(f"{folder}/bin/python", f"~/{base}/bin/python3")

    def shown(self, overlaid=list):
        mounts = toolchain_mounts(self.project, overlaid)
        return {os.path.relpath(each.path, self.home): each.access for each in mounts}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "PATH": "/usr/bin:/bin"})
    return Machine(tmp_path / "home")


def test_a_bare_home_shows_nothing(machine):
    machine.write(".bashrc", ".config/tool/settings", "code/other/.env", ".ssh/id_rsa")
    machine.set(PATH="~:/tmp:~/code:~/.ssh::.:~/missing:~/code/app/bin", PYTHONPATH="~/.config:/")
    assert machine.shown() == {}


def test_an_installation_is_shown_whole_but_another_project_is_not(machine):
    machine.write("sdk/go/bin/go", "sdk/go/lib/time", "sdk/go/src/fmt.go")
    machine.write("code/other/bin/run", "code/other/bin/.env", "code/other/lib/a.rb", "code/other/Gemfile")
    machine.write(".fly/bin/fly", ".fly/config.yml")
    machine.set(PATH="~/sdk/go/bin:~/code/other/bin/:~/.fly/bin")
    assert machine.shown() == {
        **dict.fromkeys(["sdk/go", "code/other/bin", "code/other/lib", ".fly/bin"], Access.READ),
        "code/other/bin/.env": Access.HIDDEN,
    }


def test_links_and_shebangs_on_path_are_followed(machine):
    machine.venv("tools/ruff")
    machine.write("tools/ruff/bin/ruff", "Downloads/lone", "Downloads/taxes.pdf", ".local/share/notes")
    machine.python("second")
    machine.link(".local/bin/ruff", "../../tools/ruff/bin/ruff")
    machine.link(".local/bin/lone", "~/Downloads/lone")
    machine.link(".local/bin/loop", "./loop")
    machine.write(".local/bin/script", text="#!~/second/bin/python3\n")
    machine.set(PATH="~/.local/bin")
    expected = [".local/bin", "tools/ruff", "python", "second", "Downloads/lone"]
    assert machine.shown() == dict.fromkeys(expected, Access.READ)


def test_caches_are_private_and_their_secrets_hidden(machine):
    hidden = [".cache/huggingface/token", ".cache/tool/access_token.json", ".cargo/credentials.toml"]
    machine.write(
        *hidden, ".cache/mozilla/page", ".cache/uv/wheel", ".cache/data/threads/a", ".cargo/bin/cargo"
    )
    machine.write(".cargo/config.toml", text='[registry]\ntoken = "made-up"\n')
    machine.write(
        ".m2/settings.xml", ".m2/repository/a.jar", ".pyenv/shims/python", "go/pkg/mod/a", "go/src/b/.env"
    )
    machine.set(PATH="~/.cargo/bin:~/.pyenv/shims", AGENTCLI_HOME="~/.cache/data")
    assert machine.shown() == {
        ".pyenv": Access.READ,
        **dict.fromkeys([".cache", ".cargo", ".m2/repository", ".pyenv/shims", "go/pkg"], Access.PRIVATE),
        **dict.fromkeys([*hidden, ".cache/mozilla", ".cache/data", ".cargo/config.toml"], Access.HIDDEN),
    }


def test_with_no_overlay_caches_are_left_out_but_not_the_programs_in_them(machine):
    machine.venv(".cache/poetry/env")
    machine.write(
        ".cargo/bin/cargo", ".cargo/credentials.toml", ".cargo/registry/a", "shared/node_modules/a/a.js"
    )
    machine.link("code/app/node_modules", "~/shared/node_modules")
    machine.set(PATH="~/.cargo/bin:~/.cache/poetry/env/bin")
    expected = [".cache/poetry/env", "python", ".cargo/bin", "shared/node_modules"]
    assert machine.shown(lambda folders: []) == dict.fromkeys(expected, Access.READ)


def test_the_python_that_pyenv_selects_takes_packages_privately(machine):
    machine.python(".pyenv/versions/3.12.1")
    machine.python(".pyenv/versions/3.11.1")
    machine.write(".pyenv/shims/python", ".pyenv/version", text="3.12.1")
    machine.set(PATH="~/.pyenv/shims")
    private = dict.fromkeys([".pyenv/shims", ".pyenv/versions/3.12.1"], Access.PRIVATE)
    assert machine.shown() == {".pyenv": Access.READ} | private


def test_a_linked_folder_is_the_same_under_both_spellings(machine):
    machine.write("disk/cache/huggingface/token")
    machine.link(".cache", "disk/cache")
    real, token = machine.home / "disk/cache", "huggingface/token"
    assert toolchain_mounts(machine.project) == [
        Mount(machine.home / ".cache", Access.PRIVATE, real),
        Mount(machine.home / ".cache" / token, Access.HIDDEN, real / token),
        Mount(real, Access.PRIVATE),
        Mount(real / token, Access.HIDDEN),
    ]


def test_named_certificates_are_not_taken_for_keys(machine):
    machine.write("certs/company.pem", "one/company.pem", "one/private.pem")
    machine.set(SSL_CERT_DIR="~/certs", NODE_EXTRA_CA_CERTS="~/one/company.pem")
    assert machine.shown() == {"certs": Access.READ, "one/company.pem": Access.READ}


def test_environments_of_this_project_are_private_wherever_they_live(machine):
    digest = base64.urlsafe_b64encode(hashlib.sha256(bytes(machine.project)).digest())[:8].decode()
    own = ["active", "linked", ".virtualenvs/app-1", f".local/share/hatch/env/virtual/app/{digest}/app"]
    own.append(f"poetry/app-{digest}-py3.12")
    for folder in (*own, ".virtualenvs/other-1", "poetry/app-12345678-py3.12"):
        machine.venv(folder)
    machine.write(".virtualenvs/app-1/.project", text="~/code/app")
    machine.link("code/app/.venv", "~/linked")
    machine.set(VIRTUAL_ENV="~/active", POETRY_VIRTUALENVS_PATH="~/poetry")
    assert machine.shown() == dict.fromkeys(own, Access.PRIVATE) | {"python": Access.READ}


def test_linked_packages_are_shown_less_their_secrets(machine):
    machine.venv("code/app/api/.venv")
    machine.write(
        "code/a/pyproject.toml", "code/a/src/a.py", "code/a/config/master.key", "code/b/b/__init__.py"
    )
    machine.write("code/a/.git/config", text='[remote "origin"]\nurl = https://me:made-up@example.org/a\n')
    machine.write(f"code/app/api/.venv/{SITE}/a.pth", text="import sys\n~/code/a/src\n~/code/app\n")
    machine.write(f"code/app/api/.venv/{SITE}/__editable___b_finder.py", text="MAPPING = {'b': '~/code/b/b'}")
    machine.write("code/c/package.json")
    machine.link("npm/lib/node_modules/@me/c", "~/code/c")
    machine.link("code/app/node_modules/@me/c", "../../../../npm/lib/node_modules/@me/c")
    assert machine.shown() == {
        **dict.fromkeys(
            ["python", "code/a", "code/b/b", "code/c", "npm/lib/node_modules/@me/c"], Access.READ
        ),
        **dict.fromkeys(["code/a/config/master.key", "code/a/.git/config"], Access.HIDDEN),
    }


def test_what_the_project_names_must_be_a_package_or_an_interpreter(machine):
    machine.write("package.json", "notes/bin/diary", "notes/lib/diary", ".ssh/package.json")
    machine.write("code/app/.venv/pyvenv.cfg", text="home = ~/notes/bin")
    machine.write(f"code/app/.venv/{SITE}/a.pth", text="~\n~/notes\n~/.ssh\n/\n")
    os.mkfifo(machine.project / f".venv/{SITE}/b.pth")
    machine.link("code/app/.venv/bin/python", "~/notes/bin/diary")
    for name in ("node_modules/a", "bin", "venv", "src", "web/node_modules"):
        machine.link(f"code/app/{name}", "~/notes")
    machine.set(
        PATH="~/code/app/bin:~/code/app/venv/bin", PYTHONPATH="~/code/app/src", VIRTUAL_ENV="~/code/app/venv"
    )
    assert machine.shown() == {}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PWD": "~/code/app", "PYTHONPATH": "~/code/app-2:src"}, None),
        ({"PATH": "/usr/bin:~/code/app/node_modules/.bin"}, "PATH names the checkout"),
        ({"PYTHONPATH": "~/shortcut/src"}, "PYTHONPATH names the checkout"),
        ({"VIRTUAL_ENV": "~/env"}, "~/env has an editable install of the checkout"),
        ({"PATH": "~/env/bin"}, "~/env has an editable install of the checkout"),
        ({"PATH": "~/.pyenv/shims"}, "~/.pyenv/versions/3.12.1 has an editable install of the checkout"),
        ({"PATH": "~/.pyenv/shims", "PYENV_VERSION": "3.1"}, None),
    ],
)
def test_an_environment_that_leads_back_is_named(machine, variables, expected):
    machine.venv("env")
    machine.link("shortcut", "code/app")
    machine.write(f"env/{SITE}/app.pth", f".pyenv/versions/3.12.1/{SITE}/app.pth", text="~/code/app/src\n")
    machine.write(".pyenv/shims/python", "code/app/.python-version", text="3.12\n")
    machine.set(**variables)
    assert leads_back(machine.project, os.environ) == (expected and expected.replace("~", str(machine.home)))


def test_variables_are_redirected_to_the_worktree(machine):
    machine.link("short cut", "code/app")
    machine.set(PATH="~/short cut/bin:~/code/app-2:/bin", CFLAGS="-O2 -I~/code/app/include -I~/code/app")
    machine.set(DATABASE_URL="sqlite:///~/code/app/db", OLDPWD="~/code/app")
    assert redirected(machine.project, Path("/w")) == {
        "PATH": f"/w/bin:{machine.home}/code/app-2:/bin",
        "CFLAGS": "-O2 -I/w/include -I/w",
        "DATABASE_URL": "sqlite:////w/db",
    }

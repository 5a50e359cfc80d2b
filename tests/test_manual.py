"""The manual's examples work, and its links lead somewhere."""

import json
import re
import shutil
import sys
import tomllib

import pytest

from agentcli.cli.flag_table import FLAGS
from agentcli.config.file import Config
from agentcli.config.settings import AgentConfig

from support.home import REPOSITORY, Running
from support.server import call, say

PAGES = {path.stem: path for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]}
BUILD = '[tools.build]\ncommand = ["echo", "built"]\nbackground = true\n'
EXAMPLES = {"string": "Paris", "boolean": True}


def blocks(language, pages=PAGES):
    return [
        pytest.param(code, id=f"{page}-{number}")
        for page in pages
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)
        )
    ]


def fitting(schema):
    return {
        name: EXAMPLES[each["type"]] for name, each in schema.get("properties", {}).items() if name[0] != "_"
    }


def obliging(request):
    """Calls the tool that the prompt mentions, and fits the schema if there is one."""
    for tool in (each["function"] for each in request.body.get("tools", [])):
        if request.messages[-1]["role"] == "user" and tool["name"] in request.last.split("\n")[0].lower():
            return call(tool["name"], **fitting(tool["parameters"]))
    schema = request.body.get("response_format", {}).get("json_schema", {}).get("schema")
    return say(json.dumps(fitting(schema)) if schema else "Done.")


@pytest.fixture
def example(home, server):
    server.script(obliging)
    stand_in = f'[providers.openai]\napi = "openai-chat"\nbase_url = "{server.url}"\n'
    home.configure(BUILD + stand_in, tools=["build"])
    home.env["OPENAI_API_KEY"] = "not-a-real-key"

    def run(*command):
        outcome = Running(home, command).finish()
        assert outcome.code == 0 and "null" not in outcome.out.split(), outcome.err
        assert bool(outcome.out) == bool(server.requests)

    return run


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
@pytest.mark.parametrize("script", blocks("sh", ["scripting", "jobs", "legacy", "mastra", "walk-away"]))
def test_shell_examples(example, script):
    example("bash", "-euo", "pipefail", "-c", script)


@pytest.mark.parametrize("program", blocks("python"))
def test_python_examples(example, program):
    example(sys.executable, "-c", program)


@pytest.mark.parametrize("text", blocks("toml"))
def test_config_examples(text, monkeypatch):
    # An excerpt names what it leaves out.
    monkeypatch.setattr(Config, "_with_names_checked", lambda self: self)
    assert Config.parse(tomllib.loads(text), "example").model_fields_set


def test_links():
    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = [
                re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+ (.*)", text, re.M)
            ]
            assert not anchor or anchor.replace("-", " ") in [each.replace("-", " ") for each in headings], (
                page,
                anchor,
            )


def test_the_readme_links_every_page():
    readme = PAGES["README"].read_text()
    assert [name for name in PAGES if name != "README" and f"(docs/{name}.md)" not in readme] == []


def test_every_flag_and_agent_key_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES.values())
    flags = [flag.names for flag in FLAGS.values()]
    keys = [[f"`{field.alias or name}"] for name, field in AgentConfig.model_fields.items()]
    assert [names for names in flags + keys if not any(name in manual for name in names)] == []

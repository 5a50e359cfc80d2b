"""`init`, `agents` and `config`."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from agentcli.app.config_check import check_config
from agentcli.app.runtime import Runtime
from agentcli.cli.console import show_listing, write
from agentcli.cli.options import ConfigFile, Jsonl, option
from agentcli.config.file import load_config
from agentcli.config.paths import config_path
from agentcli.core.errors import UsageError
from agentcli.core.files import open_private
from agentcli.core.messages import encode
from agentcli.providers import catalog
from agentcli.ui.report import print_error, print_info

config = typer.Typer(no_args_is_help=True, help="Find and check the config file.")

_STARTER = """\
# Check this file with `agentcli config check`.
default_agent = "main"

[agents.main]
{model}
extends = "default"     # the built-in agent's tools and guidance
project_context = true  # send the environment, AGENTS.md and skills

# Your own instructions and tools are added to the built-in ones.
# instructions = "Answer in British English."
# instructions_file = "main.md"  # beside this file
# tools = ["build"]

# Calls that need no approval, and calls that are always refused.
# allow = ["shell(pytest *)", "shell(git diff *)"]
# deny = ["shell(git push *)", "read(**/.env)"]

# The same keys, for the runs in one project.
# [projects."~/code/app"]
# check = "pytest -q"

# A tool is a command. Add its name to `tools` above to offer it.
# With `background = true` the agent goes on talking, and is woken by the result.
#
# [tools.build]
# description = "Build one make target."
# command = ["make", "--", "{{target}}"]
# parameters.target = {{ type = "string" }}
# background = true
# timeout = "30m"
"""


def init(
    config_file: ConfigFile = None,
    model: Annotated[str | None, option("--model -m PROVIDER/NAME", "Its model.")] = None,
) -> None:
    """Write a starter config. An existing one is never overwritten."""
    import tomli_w

    if model:
        catalog.check_model(model, {})
    else:
        with suppress(UsageError):
            model = os.environ.get("AGENTCLI_MODEL") or catalog.default_model({})
    line = tomli_w.dumps({"model": model}).strip() if model else '# model = "PROVIDER/NAME"'
    path = config_path(config_file)
    try:
        with open(open_private(path, os.O_WRONLY | os.O_EXCL), "wb") as file:
            file.write(encode(_STARTER.format(model=line)))
    except FileExistsError:
        raise UsageError(
            f"{path} exists already and was left as it is; edit it, or name another with --config"
        ) from None
    print_info(f"Wrote {path}")


def agents(config_file: ConfigFile = None, jsonl: Jsonl = False) -> None:
    """List the agents of the config."""
    loaded, _ = load_config(config_file)
    items = [
        {"name": name, "default": name == loaded.default_agent_name}
        | {"model": agent.model, "tools": agent.tools, "description": agent.description}
        for name, agent in loaded.all_agents.items()
    ]
    columns = {
        "AGENT": lambda agent: agent["name"] + (" (default)" if agent["default"] else ""),
        "MODEL": lambda agent: agent["model"] or "-",
        "TOOLS": lambda agent: ", ".join(agent["tools"]) or "-",
        "DESCRIPTION": lambda agent: agent["description"],
    }
    show_listing(items, jsonl, columns, "No agents.")


@config.command("path")
def show_path(config_file: ConfigFile = None) -> None:
    """Print where the config is read from."""
    write(f"{config_path(config_file)}\n")


@config.command()
def check(config_file: ConfigFile = None) -> None:
    """Check the config without calling a tool or a model. A missing key is only a warning."""
    loaded, path = load_config(config_file)
    for warning in check_config(Runtime(loaded, path)):
        print_error(f"warning: {warning}")
    write(f"{path} is valid\n" if path.exists() else f"There is no {path}, so the built-in agent is used\n")

"""The entry point. It loads only the command that was asked for, and turns every failure into a message."""

import fcntl
import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NoReturn, cast

from agentcli.app.recovery import recover
from agentcli.cli.signals import Signals
from agentcli.config.paths import data_directory
from agentcli.core.errors import EXIT_CODES, AgentError, Reason, explain

if TYPE_CHECKING:
    import typer

# Name: module, function or Typer group, and its panel in --help.
_COMMANDS = {
    "chat": ("chat", "chat", "Talk"),
    "run": ("run", "run", "Talk"),
    "start": ("start", "start", "Talk"),
    "acp": ("acp", "acp", "Talk"),
    "legacy-stream": ("legacy", "legacy_stream", "Talk"),
    "status": ("status", "status", "Come back"),
    "attach": ("attach", "attach", "Come back"),
    "send": ("send", "send", "Come back"),
    "approve": ("send", "approve", "Come back"),
    "deny": ("send", "deny", "Come back"),
    "stop": ("attach", "stop", "Come back"),
    "serve": ("serve", "serve", "Come back"),
    "jobs": ("jobs", "app", "Manage"),
    "threads": ("threads", "app", "Manage"),
    "memory": ("memory", "app", "Manage"),
    "worker": ("worker", "worker", "Manage"),
    "doctor": ("doctor", "doctor", "Set up"),
    "models": ("models", "models", "Set up"),
    "init": ("setup", "init", "Set up"),
    "agents": ("setup", "agents", "Set up"),
    "skills": ("skills", "skills", "Set up"),
    "permissions": ("permissions", "app", "Set up"),
    "mcp": ("mcp", "app", "Set up"),
    "config": ("setup", "config", "Set up"),
}
_HELP = ["-h", "--help"]
_EXAMPLES = {
    "": [
        "agentcli chat",
        'git diff | agentcli run "Write a commit message"',
        'agentcli start --check "pytest -q" --land --each backlog.md',
        "agentcli status --watch",
    ],
    "start": [
        'agentcli start --check "pytest -q" "Fix the flaky test"',
        'agentcli start --check "pytest -q" --land --max-cost 2 --each backlog.md',
    ],
    "chat": ["agentcli chat -m ollama/qwen3", "agentcli chat -c"],
    "run": [
        'agentcli run -f report.pdf "Summarise this"',
        'agentcli run --until-idle --allow shell "Build the docs"',
        'agentcli run --schema city.json "Where is the Louvre?" | jq .city',
    ],
    "attach": [
        "agentcli attach",
        "agentcli attach --thread nightly --max-idle 1h",
        "agentcli attach --all --detach",
    ],
    "send": [
        'agentcli send --thread 3fbd "Also update the changelog"',
        "tail build.log | agentcli send --thread 3fbd --from ci --key build-1234",
    ],
    "legacy-stream": ['agentcli legacy-stream --jsonl --options options.json "Hello"'],
    "jobs": ["agentcli jobs logs -f 3fa9", "agentcli jobs resume 3fa9 --approve"],
    "threads": ["agentcli threads search flaky test", "agentcli threads export plans > plans.jsonl"],
    "worker": ["agentcli worker --runner cluster --concurrency 4"],
}


def main() -> NoReturn:
    gc.disable()  # start-up makes many objects and no garbage; a run turns it on again
    # Otherwise pydantic searches the metadata of every installed package for plugins: 20 ms with all extras.
    if "PYDANTIC_DISABLE_PLUGINS" not in os.environ:
        os.environ.update(
            PYDANTIC_DISABLE_PLUGINS="__all__", AGENTCLI_OWN_VARIABLES="PYDANTIC_DISABLE_PLUGINS"
        )
    # With click installed, httpx imports its own command line, and with it Rich and Pygments: about 60 ms.
    sys.modules.setdefault("httpx._main", cast(Any, None))
    for descriptor in range(3):
        _ensure_open(descriptor)
    code = _run_command()
    for descriptor, stream in enumerate((sys.stdout, sys.stderr), 1):
        try:
            if stream:
                stream.flush()
        except OSError:  # the interpreter would try again as it exits, and change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    gc.freeze()  # the interpreter's last collection would look at every object
    sys.exit(code)


def _run_command() -> int:
    signals = Signals()
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
        signals.restore_defaults()
        return code
    except (Exception, KeyboardInterrupt) as error:
        signals.restore_defaults()
        if signals.received == signal.SIGTERM:
            return _fail("aborted", "terminated", 128 + signal.SIGTERM)
        if signals.received or isinstance(error, KeyboardInterrupt):
            return _fail("aborted", "interrupted")
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        if os.environ.get("AGENTCLI_DEBUG"):
            raise
        explained = explain(error)
        return _fail(explained.reason, str(explained))


def _dispatch(args: list[str]) -> int:
    import typer

    command = typer.main.get_command(_build(args[0] if args else None))
    _adjust_parameters(command)
    if os.environ.get("_AGENTCLI_COMPLETE"):
        command.main(args, prog_name="agentcli")
    recover(data_directory(), _tell)
    try:
        with command.make_context("agentcli", args) as context:
            return command.invoke(context) or 0
    except typer.Exit as done:
        return done.exit_code
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as error:
        problem = error.format_message()  # empty where Typer has shown the help instead
        return _fail("usage", f"{problem} (see --help)") if problem else EXIT_CODES["usage"]


def _tell(message: str) -> None:
    from agentcli.ui.report import print_error

    print_error(message)


def _build(wanted: str | None) -> "typer.Typer":
    import typer

    app = typer.Typer(
        no_args_is_help=True,
        add_completion=wanted not in _COMMANDS,
        context_settings={"help_option_names": _HELP},
        epilog=_examples(""),
    )

    @app.callback()
    def _(
        version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
    ) -> None:
        """Chat with agents that start long jobs, keep talking, and are woken when the jobs finish."""

    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module, attribute, panel = _COMMANDS[name]
        target = getattr(import_module(f"agentcli.cli.{module}"), attribute)
        if isinstance(target, typer.Typer):
            app.add_typer(target, name=name, rich_help_panel=panel, epilog=_examples(name))
        else:
            app.command(name, rich_help_panel=panel, epilog=_examples(name))(target)
    return app


def _examples(name: str) -> str | None:
    return (
        "\n".join(["", "Examples:", *(f"  {line}" for line in _EXAMPLES[name])])
        if name in _EXAMPLES
        else None
    )


def _adjust_parameters(command: Any) -> None:
    """Keeps Python's types out of a command's help."""
    context = command.context_class(command, help_option_names=_HELP)
    for parameter in command.get_params(context):
        if parameter.param_type_name == "argument" or parameter.is_flag:
            parameter.display_type_rich = lambda ctx: None  # `<bool>` or `<list[str]>`
    for subcommand in getattr(command, "commands", {}).values():
        _adjust_parameters(subcommand)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        import typer

        print(f"agentcli {version('agentcli')}")
        raise typer.Exit


def _fail(reason: Reason, message: str, exit_code: int | None = None) -> int:
    """Reports a failure outside a run. A script that asked for JSON still gets its `run-end`."""
    from agentcli.core.events import Failed, RunEnded, empty_run
    from agentcli.core.messages import encode, new_id
    from agentcli.ui.pipe import json_line
    from agentcli.ui.report import print_error

    print_error(message)
    end, error = RunEnded(reason, message, exit_code), Failed(AgentError(message))
    args = sys.argv[1 : sys.argv.index("--") if "--" in sys.argv else None]
    if args and args[0] in ("run", "attach", "legacy-stream"):
        lines = [end.chunk().payload] if "--json" in args else []
        if "--jsonl" in args and args[0] == "legacy-stream":
            lines = [{"type": "error", "error": {"message": message}}]
        elif "--jsonl" in args:
            run_id = dict(pairwise(args)).get("--run-id") or new_id()
            lines = [chunk.dump() for chunk in empty_run(end, run_id, error)]
        with suppress(OSError):
            os.write(1, encode("".join(map(json_line, lines))))
    return exit_code or EXIT_CODES[reason]


def _ensure_open(descriptor: int) -> None:
    """Puts /dev/null in place of a standard stream that cannot be used.

    After `>&-` the next file opened would take its place, and `nohup` leaves a stdin that cannot be read.
    """
    with suppress(OSError):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY or descriptor:
            return
        os.close(descriptor)
    os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    stream = open(descriptor, "w" if descriptor else "r", errors="replace", closefd=False)  # noqa: SIM115
    setattr(sys, ("stdin", "stdout", "stderr")[descriptor], stream)

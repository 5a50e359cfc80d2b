"""Python functions as tools. The schema comes from the signature, and the descriptions from the docstring."""

import atexit
import gc
import inspect
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic_core import to_jsonable_python

from agentcli.config.tools import TOOL_NAME, TOOL_NAME_RULE, ToolConfig
from agentcli.core.concurrency import call_user_code
from agentcli.core.errors import ToolError, UsageError, unknown
from agentcli.core.launch import Launch
from agentcli.core.messages import Json
from agentcli.tools.schema import model_problems
from agentcli.tools.tool import Tool, ToolContext
from agentcli.workspace.workspace import Workspace

Function = Callable[..., Any]
POLICY = "_agentcli_policy"  # the attribute that `@tool` sets

_SECTION = re.compile(
    r"^\s*(?:(?:Args|Arguments|Parameters|Returns|Raises|Yields):?\s*$|:(?:param|returns?)\b)", re.M
)


def configured_function(name: str, config: ToolConfig, folder: Path, workspace: Workspace) -> Tool:
    """Makes a tool of `function = …`. It is imported here for its schema, and every call gets a process."""
    assert config.function
    try:
        signature = Signature(referenced_function(config.function, folder))
    except UsageError as error:
        raise UsageError(f"tools.{name}.function: {error}") from None
    return _tool(name, config, signature, _locate(config.function, folder), workspace)


def given_function(function: Function, name: str, workspace: Workspace) -> Tool:
    """Makes a tool of a function from the Python API. It runs in this process, except as a job that can import it."""
    if not re.fullmatch(TOOL_NAME, name):
        raise UsageError(f"tool {name!r}: {TOOL_NAME_RULE}; name it with @tool(name=…)")
    config: ToolConfig = getattr(function, POLICY, None) or ToolConfig.model_construct()
    signature = Signature(function)
    tool = _tool(name, config, signature, import_location(function), workspace)
    return replace(tool, execute=signature.call)


def _tool(
    name: str, config: ToolConfig, signature: "Signature", where: Json | None, workspace: Workspace
) -> Tool:
    def launch(args: Json) -> Launch:
        withheld = workspace.withheld(config.pass_env)
        return Launch.of_module(
            "agentcli.tools.function_host", {"where": where, "args": args}, withheld, workspace.variables
        )

    return Tool(
        name=name,
        description=config.description or signature.description,
        parameters=signature.schema,
        policy=config,
        launch=launch if where else None,
    )


def referenced_function(reference: str, folder: Path) -> Function:
    """Imports `file.py:name` or `module:name`. Whatever the import prints goes to stderr."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            return load_function(**_locate(reference, folder))
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _locate(reference: str, folder: Path) -> dict[str, str]:
    source, _, attribute = reference.rpartition(":")
    source = str(folder / Path(source).expanduser()) if source.endswith(".py") else source
    return {"source": source, "attribute": attribute, "folder": str(folder)}


def load_function(source: str, attribute: str, folder: str) -> Function:
    """Imports a function from a file or a module, which may itself import from `folder` and from beside it."""
    _flush_files_at_exit()
    folders = [folder, os.path.dirname(source)] if source.endswith(".py") else [folder]
    folders += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))  # see `module_command`
    sys.path += [each for each in folders if each not in sys.path]
    try:
        module = _run_file(source) if source.endswith(".py") else import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {source}: {type(error).__name__}: {error}") from None
    functions: dict[str, Function] = {name: value for name, value in vars(module).items() if callable(value)}
    if attribute not in functions:
        raise UsageError(f"{source}: {unknown('function', attribute, functions)}")
    return functions[attribute]


class Signature:
    def __init__(self, function: Function) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"{function.__name__} is a generator; return the result, and stream with context.write"
            )
        self._function = function
        self._context_name: str | None = None
        documentation = inspect.getdoc(function) or ""
        self.description = _SECTION.split(documentation)[0].strip()
        try:
            self._model = create_model(
                "arguments", __config__=ConfigDict(extra="forbid"), **self._fields(documentation)
            )
            schema = self._model.model_json_schema()
        except (PydanticUserError, NameError) as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"the signature of {function!r} has no JSON Schema: {cause}") from None
        for described in (schema, *schema["properties"].values()):
            described.pop("title", None)
        self.schema: Json = schema

    def _fields(self, documentation: str) -> dict[str, Any]:
        function = self._function
        hints = get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
        fields = {}
        for name, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(name, Any if parameter.annotation is parameter.empty else parameter.annotation)
            if ToolContext in (hint, *get_args(hint)) or (hint is Any and name in ("context", "ctx")):
                self._context_name = name
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                raise UsageError(
                    f"{function!r}: a tool is called with keywords, and {name} is positional-only"
                )
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                entry = rf"^\s*(?::param (?:\S+ )?)?{name}(?: \(.*?\))?:[ \t]*(.+)$"
                found = re.search(entry, documentation, re.M)
                # Through an alias, a parameter may have a name that pydantic reserves, such as `schema`.
                field = Field(alias=name, description=found[1]) if found else Field(alias=name)
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"p_{name}"] = (Annotated[hint, field], default)
        return fields

    async def call(self, args: Json, context: ToolContext) -> Any:
        try:
            keywords = {name.removeprefix("p_"): value for name, value in self._model.model_validate(args)}
        except ValidationError as error:
            raise ToolError(f"invalid arguments: {'; '.join(model_problems(error))}") from None
        if self._context_name:
            keywords[self._context_name] = context
        result = await call_user_code(self._function, **keywords)
        try:
            return to_jsonable_python(result, fallback=str, bytes_mode="base64")
        except (ValueError, TypeError):  # the call has succeeded, and a failure would have it retried
            return repr(result)


def flush_files() -> None:
    """Flushes what users' code wrote. At exit, Python skips that for a file held by a reference cycle."""
    gc.unfreeze()
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                each.flush()


@cache
def _flush_files_at_exit() -> None:
    atexit.register(flush_files)


def _run_file(path: str) -> Any:
    name = f"agentcli_tool_{sha256(os.fsencode(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_location(function: Function) -> dict[str, str] | None:
    """Says where another process can import a function. `__main__` does not count, as importing it would run it."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    attribute = getattr(function, "__name__", "")
    if not (module and module.__name__ != "__main__" and getattr(module, "__file__", None)):
        return None
    if getattr(module, attribute, None) is not function:
        return None
    path = Path(str(module.__file__))
    root = path.parents[module.__name__.count(".") + (path.stem == "__init__")]
    return {"source": module.__name__, "attribute": attribute, "folder": str(root)}

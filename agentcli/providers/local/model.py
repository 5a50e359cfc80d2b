"""The `Model` implementation for `local/SOURCE`."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.util import find_spec
from pathlib import Path

from agentcli.core.errors import UsageError, how_to_install
from agentcli.core.events import Notice
from agentcli.core.messages import FinishReason, Usage
from agentcli.providers.fitting import fit_files, take_options
from agentcli.providers.local import engine
from agentcli.providers.local.calls import ToolCallParser
from agentcli.providers.local.template import SUPPORTED_SETTINGS, build_completion
from agentcli.providers.model import Event, Finish, Request, Warnings
from agentcli.providers.vendors import DEFAULT_LOCAL_SOURCE, LOCAL


class LocalModel:
    def __init__(self, source: str) -> None:
        """Checks the model without loading it. `source` is a Hugging Face id, a folder, or "" for the default."""
        source = source or DEFAULT_LOCAL_SOURCE
        self.name = f"{LOCAL}/{source}"
        self._location = _locate(source)
        self._warnings = Warnings(self.name)
        if not (find_spec("huggingface_hub") and find_spec("mistralrs")):
            raise UsageError(f"the embedded model is not installed; {how_to_install('local')}")

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        warnings: list[str] = []
        request, options = take_options(request, LOCAL, warnings)
        unknown = {*request.settings.model_dump(exclude_none=True), *options} - SUPPORTED_SETTINGS
        warnings += [f"has no {name}; it was not sent" for name in sorted(unknown)]
        if request.web_search:
            warnings.append("has no web search; web search is off")
        if request.headers:
            warnings.append("makes no HTTP request; the headers were not sent")
        request = fit_files(request, self.name, lambda _: "it takes only text", warnings)
        for warning in self._warnings.fresh(warnings):
            yield warning
        parser = ToolCallParser(bare=request.forces_tool_call, allowed=request.tool_choice != "none")
        async with aclosing(engine.ask(self._location, build_completion(request))) as replies:
            async for reply in replies:
                if "progress" in reply:
                    yield Notice("progress", reply["progress"], reply["fraction"])
                elif "text" in reply:
                    for event in parser.feed(reply["text"]):
                        yield event
                else:
                    for event in parser.close():
                        yield event
                    ending: FinishReason = "tool-calls" if parser.has_calls else "stop"
                    yield Finish("length" if reply["finish"] == "length" else ending, Usage(*reply["usage"]))

    async def context_window(self, needed: float) -> int | None:
        return None  # only the loaded model knows it, and refuses what does not fit

    async def aclose(self) -> None:
        """Does nothing: there is no connection, and the weights stay loaded for the next run."""


def _locate(source: str) -> str:
    """Returns a model folder's absolute path, or a hub id unchanged."""
    folder = Path(os.path.expanduser(source))
    if not (folder.is_dir() or source.startswith(("/", ".", "~"))):
        return source
    if not folder.is_dir():
        raise UsageError(f"local/{source}: no such folder; name a model's folder or a Hugging Face id")
    required = ("config.json", "tokenizer.json", "*.safetensors")
    if missing := [name for name in required if not any(folder.glob(name))]:
        raise UsageError(
            f"local/{source}: the folder has no {' or '.join(missing)}; "
            "name one that holds a model in Hugging Face's layout"
        )
    return str(folder.resolve())

"""Shows a run on a terminal or in a pipe, passes signals and questions on, and returns the exit code."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, aclosing, closing, nullcontext

from agentcli.app.process import abort_on_signals
from agentcli.app.session import Batches, Session
from agentcli.cli.collector import resume_garbage_collection
from agentcli.cli.flags import Flags
from agentcli.config.file import DEFAULT_AGENT
from agentcli.config.resolve import Mode
from agentcli.core.chunks import Chunk
from agentcli.core.errors import EXIT_CODES
from agentcli.core.messages import Json, Message
from agentcli.core.questions import Answer, Question
from agentcli.loop.opening import RunKind
from agentcli.loop.run_context import Frontend
from agentcli.ui import pipe
from agentcli.ui.report import StatusLines, print_error, print_info, print_run_summary
from agentcli.ui.stdout import StdoutWriter

Show = Callable[[Chunk], None]
Format = Callable[[Chunk], str]
Abort = Callable[[int], None]

_DRAW_DELAY = 0.05  # lets the view draw the call before the question about it


class Presenter:
    def __init__(self, flags: Flags, dump: Callable[[Chunk], Iterable[Json]] = lambda chunk: [chunk.dump()]):
        """`dump` gives the objects that --jsonl prints for a chunk."""
        flags.at_most_one("jsonl", "json", "final")
        self._flags = flags
        self._dump = dump
        self._pause: Callable[[str], AbstractContextManager[object]] = nullcontext

    def frontend(self, mode: Mode, *, offers_tools: bool = True) -> Frontend:
        ask = self._ask if in_foreground() else None
        return Frontend(mode, ask, offers_tools=offers_tools, joins_deltas=not self._flags["jsonl"])

    def run(self, session: Session, kind: RunKind, prompt: list[Message]) -> int:
        run, settings = session.run_once(kind, prompt), session.agent.settings
        max_idle = settings.max_idle if settings.until_idle else None
        return self.present(run.batches, session.abort, max_idle, lambda: session)

    def replay(self, chunks: list[Chunk]) -> int:
        async def batches() -> Batches:
            yield chunks

        return self.present(batches(), lambda _: None, None, lambda: None)

    def present(
        self, batches: Batches, abort: Abort, max_idle: float | None, ran: Callable[[], Session | None]
    ) -> int:
        """Shows a run and returns its exit code. `ran` returns the session that ran in this process, if one did."""

        async def main() -> int:
            abort_on_signals(abort)
            end, write_failure = await self._show(batches, abort, max_idle, ran)
            print_run_summary(end | {"message": None} if write_failure else end)
            if (session := ran()) and (warning := await session.run_on_idle(end)):
                print_error(f"warning: {warning}")
            return write_failure or int(end["exitCode"])

        resume_garbage_collection()
        return asyncio.run(main())

    async def _ask(self, question: Question) -> Answer | None:
        from agentcli.ui.question import ask_on_terminal

        await asyncio.sleep(_DRAW_DELAY)
        with self._pause(*question.call_ids):
            return await ask_on_terminal(question)

    async def _show(
        self, batches: Batches, abort: Abort, max_idle: float | None, ran: Callable[[], Session | None]
    ) -> tuple[Json, int]:
        stdout, views, write_failure = StdoutWriter(), None, 0
        with ExitStack() as cleanup:
            async with aclosing(batches):
                async for batch in batches:
                    views = views or self._views(stdout, batch[0].payload, ran(), max_idle, cleanup)
                    show, as_output = views
                    for chunk in batch:
                        show(chunk)
                    output = "".join(map(as_output, batch))
                    if not write_failure and (write_failure := await _write(stdout, output)):
                        abort(write_failure)
        return batch[-1].payload, write_failure

    def _views(
        self,
        stdout: StdoutWriter,
        start: Json,
        session: Session | None,
        max_idle: float | None,
        cleanup: ExitStack,
    ) -> tuple[Show, Format]:
        """Chooses what a person sees of the chunks, and what a script reads of them on stdout."""
        flags, quiet, structured = self._flags, bool(self._flags["quiet"]), "structured" in start

        def live(descriptor: int, *, answer: bool) -> Show:
            from agentcli.ui.live import LiveView

            terminal = os.fdopen(os.dup(descriptor), "w", encoding="utf-8", errors="replace")
            view = LiveView(terminal, max_idle=max_idle, quiet=quiet, answer=answer)
            self._pause = cleanup.enter_context(closing(view)).pause
            return view.show

        lines = StatusLines(quiet=quiet, jobs=not flags["jsonl"]).show
        if flags["jsonl"]:
            return lines, lambda chunk: "".join(map(pipe.json_line, self._dump(chunk)))
        if flags["json"] or flags["final"] or structured:
            final = pipe.FinalObject() if structured else pipe.FinalText()
            show = live(2, answer=False) if os.isatty(2) and not quiet else lines
            return show, pipe.json_summary if flags["json"] else final.format
        if stdout.is_terminal:
            return live(stdout.descriptor, answer=True), lambda _: ""
        if session.agent.is_guided if session else start.get("agentId") == DEFAULT_AGENT:
            return lines, pipe.Answers(lambda talk: None if quiet else print_info(talk)).format
        return lines, pipe.PlainText().format


async def _write(stdout: StdoutWriter, text: str) -> int:
    """Writes to stdout. Returns the exit code that a failed write calls for, or 0."""
    try:
        await stdout.write(text)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        print_error(f"cannot write to stdout: {error.strerror}")
        return EXIT_CODES["error"]
    return 0


def in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

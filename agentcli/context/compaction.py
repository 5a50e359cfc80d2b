"""Fits a long conversation into the context by replacing its older part with a summary. The originals stay on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from agentcli.context.kept import keep_verbatim
from agentcli.context.setup import ContextSetup
from agentcli.context.side_request import Spend
from agentcli.context.summary import MIN_CHUNK, summarise
from agentcli.context.window import KEPT, RECALLED, as_sent, expanded
from agentcli.core import tokens
from agentcli.core.errors import AgentError, ContextOverflow, ProviderError
from agentcli.core.events import Notice
from agentcli.core.messages import Message, Text, open_calls, to_json
from agentcli.jobs.store import JobStore
from agentcli.providers.model import Request
from agentcli.threads.replay import SUMMARY, is_prompt

if TYPE_CHECKING:
    from agentcli.context.working_memory import WorkingMemory

# Only a quarter is kept verbatim: each compaction invalidates the provider's cache, so it should last many turns.
_KEEP_DIVISOR = 4
_DEFAULT_CHUNK = 4_000  # tokens that one request summarises
_MAX_LISTED_JOBS = 50


@dataclass(frozen=True)
class Compactor:
    """Compacts a list of messages in place."""

    setup: ContextSetup
    spend: Spend
    working_memory: "WorkingMemory | None"
    withdraw_prompt: Callable[[AgentError], None]

    async def keep_within(self, limit: int, request: Request, messages: list[Message]) -> None:
        fixed = request.estimated_tokens()
        room = max(limit - fixed, limit // 2)
        if max(_tokens(messages), self._reported_tokens(messages) - fixed) <= room:
            return
        # Whether a prompt fits the model's own window is for its provider to say, as our count is an estimate.
        is_users_limit = bool(self.setup.settings.context_tokens)
        if is_users_limit and is_prompt(messages[-1]) and tokens.tokens_of([expanded(messages[-1])]) > limit:
            self._give_up(messages, f"context_tokens is {limit:,}")
        cuts = list(_cut_points(messages, min(room, _tokens(messages)) // _KEEP_DIVISOR))
        fitting = [cut for cut in cuts if _tokens(messages[cut:]) <= room - room // _KEEP_DIVISOR]
        if cut := next(iter(fitting or cuts[-1:]), None):
            await self._compact(messages, cut, room // 2)

    async def make_room(
        self, messages: list[Message], overflow: ContextOverflow, drop_context: Callable[[], bool]
    ) -> None:
        """Shrinks the messages after the provider refused them. Each call removes more; raises when nothing is left."""
        total = _tokens(messages)
        if cut := next(_cut_points(messages, total // _KEEP_DIVISOR), None):
            await self._compact(messages, cut, self._chunk_size(total // 2))
        elif not (
            messages[-1].metadata.pop(RECALLED, None)
            or drop_context()
            or messages[0].metadata.pop(KEPT, None)
        ):
            cause = str(overflow).partition("\n")[0]  # the other lines give advice that does not apply here
            self._give_up(messages, cause)

    async def compact_now(self, messages: list[Message]) -> None:
        """Summarises all but the last exchange, and that too if it is most or all of the conversation."""
        total, summarised = _tokens(messages), _summary_count(messages)
        cut = max((index for index, each in enumerate(messages) if is_prompt(each)), default=0)
        if cut <= summarised or _tokens(messages[cut:]) > max(total // 2, _DEFAULT_CHUNK):
            unfinished = messages and (messages[-1].role != "assistant" or open_calls(messages))
            cut = _unanswered_start(messages) if unfinished else len(messages)
        if cut > summarised:
            await self._compact(messages, cut, self._chunk_size(total * 2), manual=True)
        else:
            self.setup.notify(Notice("info", "there is nothing to summarise yet"))

    def _chunk_size(self, guess: int) -> int:
        limit = self.setup.settings.context_tokens
        return limit // 2 if limit else max(guess, _DEFAULT_CHUNK)

    def _reported_tokens(self, messages: list[Message]) -> int:
        """The size by the provider's last count, or 0 if the request that it counted held other messages."""
        if self.setup.settings.memory.last_messages is not None:
            return 0
        since = messages[0].created_at if messages[0].kind == SUMMARY else ""
        for index in reversed(range(len(messages))):
            if (usage := messages[index].usage) and messages[index].created_at >= since:
                return usage.input_tokens + _tokens(messages[index:])
        return 0

    async def _compact(self, messages: list[Message], cut: int, chunk: int, *, manual: bool = False) -> None:
        older, kept, before = messages[:cut], messages[cut:], _tokens(messages)
        chunk = max(chunk, MIN_CHUNK)
        try:
            text = await summarise(self.setup, older, chunk, self.spend)
        except ProviderError as error:
            failure = ProviderError(f"the conversation could not be summarised, and is unchanged: {error}")
            failure.is_temporary, failure.retry_after = error.is_temporary, error.retry_after
            raise failure from None
        sections = [f"A summary of the conversation so far, in place of its earlier messages:\n{text}"]
        summary = Message("user", [], kind=SUMMARY, metadata={"through": older[-1].id})
        if self.setup.settings.memory.last_messages is not None and not manual:
            summary.metadata["partial"] = True
        if requests := [] if manual else _requests_in_progress(messages, cut):
            # The turn is still going on, so what the user asked is kept, or taken over from an earlier summary.
            summary.parts = [file for each in requests for file in each.files if not file.is_text]
            texts = [each.text if is_prompt(each) else each.metadata["task"] for each in requests]
            task = "\n\n".join(tokens.head(text, chunk // 4 // len(texts)) for text in texts if text)
            summary.metadata["task"] = task
            if task:
                sections.append(f"The user's latest request:\n{task}")
        summary.parts.append(Text("\n\n".join([*sections, *self._outstanding_jobs()])))
        keep_verbatim(summary, older, requests, chunk * 3 // 4)
        if self.working_memory:
            self.working_memory.carry_over(summary, kept)
        if self.setup.project:
            from agentcli.context.briefing import carry_over

            carry_over(summary, older, kept)
        if self.setup.thread:
            self.setup.thread.add(summary)
        messages[:cut] = [summary]
        count = cut - _summary_count(older)
        report = f"summarised {count:,} earlier message{'s' * (count != 1)}"
        report += f" (about {before:,} tokens to {_tokens(messages):,})"
        report += "; the full history stays on disk" if self.setup.thread else ""
        self.setup.notify(Notice("info", report))

    def _outstanding_jobs(self) -> list[str]:
        """Lists the outstanding jobs, since a summary may omit them and the model would start them again."""
        if not (thread := self.setup.thread):
            return []
        store = JobStore(thread.root)
        delivered = store.inbox(thread.id).claimed()
        lines = [
            f"- {job.tool_name} {to_json(job.args)[:100]} (job {job.id}, toolCallId {job.call_id})"
            for job in store.outstanding(thread.id)
            if job.id not in delivered
        ]
        if len(lines) > _MAX_LISTED_JOBS:
            lines[_MAX_LISTED_JOBS:] = [f"- and {len(lines) - _MAX_LISTED_JOBS} more"]
        return ["\n".join(["Background jobs whose results are still to come:", *lines])] if lines else []

    def _give_up(self, messages: list[Message], cause: str) -> NoReturn:
        model, last = self.setup.model.name, messages[-1]
        if is_prompt(last) and (size := tokens.tokens_of([expanded(last)])) > MIN_CHUNK:
            problem = f"the message (about {size:,} tokens) is too long for {model}, and was left out of the"
            problem += " conversation; send a part of it"
        else:
            problem = f"even a summary does not fit {model}; shorten the instructions, offer fewer tools,"
            problem += " lower --max-tokens"
        error = ContextOverflow(f"{problem}, or choose a model with a larger context ({cause})")
        if is_prompt(last):
            self.withdraw_prompt(error)
        raise error


def _tokens(messages: list[Message]) -> int:
    return tokens.tokens_of(as_sent(messages))


def _summary_count(messages: list[Message]) -> int:
    """1 if the messages start with a summary, else 0."""
    return int(bool(messages) and messages[0].kind == SUMMARY)


def _unanswered_start(messages: list[Message]) -> int:
    """The index of what the model must answer next: a prompt and job results, or calls and all that followed."""
    start = len(messages)
    while start and messages[start - 1].role == messages[-1].role != "tool":
        start -= 1
    after_results = start
    while start and messages[start - 1].role == "tool":
        start -= 1
    return start - (start < after_results)


def _requests_in_progress(messages: list[Message], cut: int) -> list[Message]:
    """Returns the latest turn's prompt and the messages that steered it, as far as they lie before `cut`."""
    found, opened = [], False
    for index in reversed(range(len(messages))):
        message = messages[index]
        if opened and message.role == "assistant" and not message.calls:
            break
        opened |= is_prompt(message)
        if index < cut and (is_prompt(message) or (message.kind == SUMMARY and "task" in message.metadata)):
            found.append(message)
    return found[::-1]


def _cut_points(messages: list[Message], keep: int) -> Iterator[int]:
    """Yields where a summary could end, earliest first. None splits a result from its call or covers the prompt."""
    start = newest = _unanswered_start(messages)
    kept = _tokens(messages[start:])
    while start > 0 and (kept := kept + _tokens([messages[start - 1]])) <= keep:
        start -= 1
    exchanges = (index for index in range(start, newest + 1) if messages[index].role == "user")
    steps = (index for index in range(start, newest + 1) if messages[index].role != "tool")
    cuts = [next(exchanges, None) or next(steps, newest), newest, len(messages) - is_prompt(messages[-1])]
    return (cut for cut in cuts if cut > _summary_count(messages))

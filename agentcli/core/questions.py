"""What a run may need to ask a person."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, TypeGuard

from agentcli.core.errors import AgentError
from agentcli.core.hosts import Site, is_loopback, is_private
from agentcli.core.messages import Json, as_text, check_fields

ID_PREFIX = "q-"
ASK_USER = "ask_user"
_SHORT_LINES, _SHORT_LENGTH = 20, 2000
_DIFF_HEADER = re.compile(r"^--- .*?\n\+\+\+ (.*?)\n(?:@@|\Z)", re.S | re.M)
_EDIT: Json = {"toolCallId": str | int, "path": str, "added": int, "removed": int, "sha256": str}
# The keys that scripts read, and their fields.
_DESCRIBED = {
    "questionId": "question_id",
    "toolCallId": "id",
    "toolName": "tool_name",
    "taskId": "task_id",
} | {name: name for name in ("kind", "args", "path", "preview", "syntax", "data", "rules")}


class Preview(NamedTuple):
    """Exactly what an approved call will do."""

    text: str
    syntax: str = "text"  # or "sh", "diff" or "json"


@dataclass(frozen=True, kw_only=True)
class Question:
    """Something that a person must answer before a call can go on."""

    kind: Literal["approval", "input", "confirm"]  # "confirm" is a front end's own question, in `preview`
    id: str  # of the call that it is about
    question_id: str = ""  # set once it is asked; a call that is asked about twice has two
    tool_name: str
    args: Json = field(default_factory=dict)
    path: str | None = None  # what a built-in file tool will read or change, with its links resolved
    preview: str = ""
    syntax: str = "text"
    data: Any = None  # what a tool passed to `suspend`
    task_id: str | None = None  # the suspended job that asks, if one does
    for_hook: bool = False  # a sub-agent's call that its caller's Python hook must judge first
    needs_approval: bool = True  # False if that hook's consent is enough
    is_contained: bool = False  # the sandbox holds the call, so only its `hosts` can need approval
    is_secret: bool = False  # its `path` may hold keys, so only an answer or a rule that names it will do
    open_hosts: list[str] = field(default_factory=list)  # those of its `hosts` that rules already allow
    rules: list[str] = field(default_factory=list)  # narrow ones that would allow this call, on offer

    @classmethod
    def load(cls, data: Json) -> Self:
        """Raises `TypeError` if the data is damaged."""
        question = cls(**data)
        texts = dict.fromkeys(["kind", "question_id", "tool_name", "preview", "syntax"], str)
        others = {"id": str | int, "args": dict, "rules": list, "path": str | None, "task_id": str | None}
        types = texts | others | {"is_contained": bool, "is_secret": bool, "open_hosts": list}
        check_fields({key: getattr(question, key) for key in types}, types)
        return question

    @classmethod
    def from_description(cls, described: Json) -> Self:
        """Reads the payload of a `question` chunk, or the `question` of a line of `status`."""
        question = cls(**{name: described[key] for key, name in _DESCRIBED.items()})
        new_hosts = described.get("hosts", [])
        open_hosts = [host for host in question.hosts if host not in new_hosts]
        return replace(question, open_hosts=open_hosts, is_secret="secret" in described)

    @property
    def title(self) -> str:
        """Says what is wanted, in words that follow the tool's name."""
        where = f"(job {self.task_id}) " if self.task_id else ""
        return where + (f"needs approval{self.purpose}" if self.kind == "approval" else "asks")

    @property
    def body(self) -> Preview:
        """All that a person must read to answer. It may hold any character."""
        if self.kind != "input":
            return Preview(self.preview, self.syntax)
        if self.data is not None and not isinstance(self.data, str):
            return Preview(json.dumps(self.data, ensure_ascii=False, indent=2, default=str), "json")
        options = (f"{number}. {option}" for number, option in enumerate(self.options, 1))
        return Preview("\n".join([self.data or "May it go on?", *options]))

    @property
    def in_full(self) -> str:
        """The whole question as plain text, behind a bar so that it cannot be mistaken for agentcli's own."""
        lines = self.body.text.removesuffix("\n").replace("\r", "␍").split("\n")
        return "\n│ ".join([f"{self.tool_name} {self.title}:", *lines])

    @property
    def is_short(self) -> bool:
        """Whether a listing has room for all of it."""
        text = self.body.text
        return len(text) <= _SHORT_LENGTH and text.count("\n") < _SHORT_LINES

    @property
    def wants_message(self) -> bool:
        """Whether the agent itself asks, so that the user's next message is the answer."""
        return self.kind == "input" and self.tool_name == ASK_USER and not self.task_id

    @property
    def options(self) -> list[str]:
        """The answers that the agent suggests, or the choices of a front end's own question."""
        given = self.args.get("options") if self.wants_message or self.kind == "confirm" else None
        return list(map(str, given)) if isinstance(given, list) else []

    @property
    def summary(self) -> str:
        """Says in one line what is asked. It may hold any character."""
        if self.kind != "approval":
            return f"{self.tool_name} asks: {_start_of(as_text(self.data or 'May it go on?'))}"
        if self.is_about_check:
            return _start_of(f"the check {self.subject}")
        return f"{self.tool_name} needs approval{self.purpose}: {_start_of(self.subject)}"

    @property
    def subject(self) -> str:
        """The file, command or arguments that an approval is about. It may hold any character."""
        if self.is_about_check:
            return self.preview.partition("\n")[0]
        if self.edits:
            return ", ".join(dict.fromkeys(each["path"] for each in self.edits))
        if self.syntax == "diff" and (header := _DIFF_HEADER.search(self.preview)):
            return header[1]  # unlike the path in the arguments, it has its links resolved
        return as_text(self.args) if self.syntax == "json" or not self.preview else self.preview

    @property
    def edits(self) -> list[Json]:
        """Describes each call, if this asks about several edits of one step at once."""
        given = self.args.get("edits") if self.syntax == "diff" and not self.path else None
        return given if is_edit_list(given) else []

    @property
    def call_ids(self) -> list[str]:
        return [each["toolCallId"] for each in self.edits] or [self.id]

    @property
    def leaves_sandbox(self) -> bool:
        return self.tool_name == "shell" and bool(self.args.get("outside_sandbox"))

    @property
    def hosts(self) -> list[str]:
        """The hosts that a command asks to reach from the sandbox, as the model wrote them."""
        given = (self.tool_name == "shell" and self.args.get("hosts")) or []
        return list(map(str, given if isinstance(given, list) else [given]))

    @property
    def new_hosts(self) -> list[str]:
        return [host for host in dict.fromkeys(self.hosts) if host not in self.open_hosts]

    @property
    def purpose(self) -> str:
        """Says what the call asks beyond the usual, in words that follow "needs approval"."""
        if self.is_secret:
            return " for a secret file"
        if self.edits:
            return f" for {len(self.edits)} edits"
        wishes = [" to run outside the sandbox"] if self.leaves_sandbox else []
        wishes += [f" to reach {', '.join(map(_shown_host, self.new_hosts))}"] if self.new_hosts else []
        return " and".join(wishes)

    @property
    def offers_always(self) -> bool:
        """Allowing the whole tool would not cover a call that asks for a secret, or something of the sandbox."""
        return not (self.leaves_sandbox or self.new_hosts or self.is_secret)

    def narrowed(self, answer: "Answer") -> "Answer":
        """Where "always" is not on offer, it takes only the question's rules, until exit."""
        if self.offers_always or not answer.always:
            return answer
        return replace(answer, always=False, remember=answer.remember or "run")

    @property
    def is_about_check(self) -> bool:
        """Whether it asks if a pass of the run's check counts, and so is about no call of the model's."""
        return self.tool_name == "check" and str(self.id).startswith("check_") and "keys" in self.args

    def describe(self) -> Json:
        """Returns it as scripts read it."""
        described = {key: getattr(self, name) for key, name in _DESCRIBED.items()}
        wishes = {"outsideSandbox": self.leaves_sandbox, "hosts": self.new_hosts, "secret": self.is_secret}
        return described | {key: wish for key, wish in wishes.items() if wish}

    @property
    def is_about_host(self) -> bool:
        """`web_fetch` asks once for each host, so a plain yes takes its rules until exit."""
        return self.tool_name == "web_fetch" and bool(self.rules)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The reply to a `Question`."""

    approved: bool = True
    reason: str = ""  # for a refusal; the model reads it
    always: bool = False  # do not ask about this tool again
    remember: Literal["run", "project"] | None = None  # take the question's `rules` until exit, or save them
    data: Any = None  # for a question of kind "input"

    @classmethod
    def load(cls, data: Json) -> Self:
        """Raises `TypeError` if the data is damaged, so that damage never counts as an approval."""
        check_fields(data, {"approved": bool, "reason": str, "always": bool, "remember": str | None})
        return cls(**data)


class UnseenQuestion(AgentError):
    """An answer named only a thread, whose question nobody had been shown. The message shows it."""

    reason = "needs-input"

    def __init__(self, message: str, question: Question) -> None:
        super().__init__(message)
        self.question = question


def is_edit_list(value: object) -> TypeGuard[list[Json]]:
    def is_edit(each: object) -> bool:
        return isinstance(each, dict) and all(isinstance(each.get(key), kind) for key, kind in _EDIT.items())

    return isinstance(value, list) and all(map(is_edit, value))


def approval_record(question: Question, answer: Answer) -> Json:
    """Returns how an approval was answered, as it is stored with the call's result."""
    answer = question.narrowed(answer)
    given = {"reason": answer.reason, "always": answer.always, "remember": answer.remember}
    rules = question.rules if answer.remember or question.is_about_host else []
    return {"approved": answer.approved} | {
        key: value for key, value in (given | {"rules": rules, "edits": question.edits}).items() if value
    }


# None means "not now": the call stays open, or the job suspended.
Ask = Callable[[Question], Awaitable[Answer | None]]


def _shown_host(text: str) -> str:
    """Spells a host in ASCII, so that it cannot pass for another."""
    with suppress(ValueError):
        site = Site.parse(text)
        if is_loopback(site.host):
            return f"{site.authority} (on this machine)"
        return f"{site.authority} (a private address)" if is_private(site.host) else site.authority
    return ascii(_start_of(text))


def _start_of(text: str, length: int = 200) -> str:
    line = " ".join(text[: 20 * length].split())
    return line if len(line) <= length else f"{line[: length - 1]}…"

"""Turns a thread's records into its current messages and details."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentcli.core.messages import JOB_RESULTS, Json, Message, Text
from agentcli.threads.records import damaged
from agentcli.threads.validation import load_message

SUMMARY = "summary"  # a record's type, and the kind of the message in it
_TITLE_LENGTH = 60

Entry = tuple[int, Message]  # a message or summary, with the offset of its first record


def replay(path: Path, newest_first: Iterable[tuple[int, Json]]) -> Iterator[Entry]:
    """Yields messages and summaries that were not undone, newest first. An unfinished answer's drafts are joined."""
    newer_id = None
    draft: Entry | None = None
    undone_from, undo_offset, kept = None, 0, set()
    for offset, record in newest_first:
        try:
            if record["type"] == "undo" and undone_from is None:  # a newer undo covers an older one
                undone_from, undo_offset, kept = record["from"], offset, set(record["keep"])
            if record["type"] == "thread" and undone_from is not None:  # the undo names no message
                raise damaged(path, undo_offset, "it takes back a message that is not in the file")
            if record["type"] not in ("message", "draft", SUMMARY):
                continue
            if undone_from is not None and record["id"] not in kept:
                undone_from = None if record["id"] == undone_from else undone_from
                continue
            if record["type"] == "draft" and record["id"] == newer_id:
                if draft:
                    draft[1].parts = [Text(record["text"] + draft[1].text)]
                    draft = offset, draft[1]
                continue
            message = _from_draft(record) if record["type"] == "draft" else load_message(record)
        except TypeError as error:
            raise damaged(path, offset, error) from None
        if draft:
            yield draft
        newer_id, draft = message.id, (offset, message) if record["type"] == "draft" else None
        if not draft:
            yield offset, message
    if draft:
        yield draft


def as_record(message: Message) -> Json:
    return {"type": SUMMARY if message.kind == SUMMARY else "message"} | message.dump()


def _from_draft(record: Json) -> Message:
    message = Message("assistant", [Text(record["text"])], record["id"], record["createdAt"])
    return replace(message, model=record.get("model"), finish="aborted")


def is_prompt(message: Message) -> bool:
    """Whether a person wrote it."""
    return message.role == "user" and message.kind is None


def carries_jobs(message: Message) -> bool:
    return message.kind == JOB_RESULTS or (message.role == "tool" and "jobs" in message.metadata)


def as_title(text: str, length: int = _TITLE_LENGTH) -> str:
    line = " ".join(text.lstrip()[: length * 20].split())
    return line if len(line) <= length else f"{line[: length - 1].rstrip()}…"


@dataclass
class Details:
    """A thread's title and metadata, merged from its `details` records."""

    title: str = ""
    metadata: Json = field(default_factory=dict)
    has_own_title: bool = False  # else the title is only the start of the first prompt

    def apply(self, record: Json) -> None:
        if record.get("title") and not (record.get("generated") and self.title):
            self.title, self.has_own_title = str(record["title"]), True
        if isinstance(record.get("metadata"), dict):
            self.metadata |= record["metadata"]

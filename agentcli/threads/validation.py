"""What a thread's records must hold. Reading a thread and importing one go by the same rules."""

from binascii import a2b_base64

from agentcli.core.messages import Json, Message, check_fields
from agentcli.core.questions import is_edit_list

_FIELDS: dict[str, Json] = {
    "thread": {"format": int, "id": str, "resourceId": str, "createdAt": str, "parentId": str | None},
    "message": {"id": str},
    "summary": {"id": str},
    "draft": {"id": str, "createdAt": str, "text": str, "model": str | None},
    "undo": {"from": str, "keep": list},
    "details": {},
    "torn": {},
}
_METADATA: Json = {
    "jobs": list,
    "recalled": dict,
    "workingMemory": dict,
    "through": str,
    "inboxKey": str,
    "freshPrompt": str,
}
_APPROVAL: Json = {"approved": bool, "reason": str | None, "rules": list | None}
_JOB = dict.fromkeys(["key", "status", "taskId", "toolName"], str) | {"toolCallId": str | int}


def check_record(record: Json) -> None:
    """Raises `TypeError` for a record that is damaged. The inside of a message is left to `load_message`."""
    check_fields(record, {"type": str})
    if record["type"] not in _FIELDS:
        raise TypeError(f"unknown type {record['type'][:40]!r}")
    check_fields(record, _FIELDS[record["type"]])
    if record["type"] == "undo" and not all(isinstance(each, str) for each in record["keep"]):
        raise TypeError("keep should be a list of ids")


def load_message(record: Json) -> Message:
    """Loads the message in a record. Raises `TypeError` if it is damaged."""
    message = Message.load(record)
    if metadata := message.metadata:
        check_fields(metadata, {key: kind for key, kind in _METADATA.items() if key in metadata})
        for job in metadata.get("jobs", ()):
            check_fields(job, _JOB)
        for key in metadata.keys() & {"recalled", "workingMemory"}:
            check_fields(metadata[key], {"text": str, "messageIds": list | None})
        if "approval" in metadata:
            check_fields(metadata, {"approval": dict})
            check_fields(metadata["approval"], _APPROVAL)
            if not is_edit_list(metadata["approval"].get("edits", [])):
                raise TypeError("an approval's edits should be a list of calls")
        for key in metadata.keys() & {"projectContext", "kept"}:
            check_fields(metadata, {key: dict})
            check_fields(metadata[key], {"text": str, "sections": dict})
            check_fields(sections := metadata[key]["sections"], dict.fromkeys(sections, str))
    try:
        for file in message.files:
            if file.is_text:  # the others are passed on as they are
                a2b_base64(file.data)
    except ValueError:
        raise TypeError("an attachment's data is not base64") from None
    return message

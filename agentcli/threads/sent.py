"""Messages that were sent to a thread, and wait in its inbox for a run to take them."""

import time
from typing import NamedTuple, Self

from agentcli.core import wakeup
from agentcli.core.messages import Json, Message
from agentcli.threads import records, state_files
from agentcli.threads.inbox import MESSAGE_PREFIX, Inbox
from agentcli.threads.leases import lease_holders
from agentcli.threads.state_files import Approvals
from agentcli.threads.thread import Thread
from agentcli.threads.validation import load_message

INBOX_KEY = "inboxKey"  # in the metadata of a message that came through the inbox


class SentMessage(NamedTuple):
    """All of this is in the entry's key, so that a run can decide what to do without opening the file."""

    sent_at: int  # nanoseconds
    id: str  # of the message
    is_queued: bool  # it waits for the end of the turn in progress
    wakes: bool  # it may start a run
    holder: str = ""  # the lease id of the run whose prompt it is; others take it only if that run is gone

    @classmethod
    def of(cls, key: str) -> Self | None:
        match key.removeprefix(MESSAGE_PREFIX).split("_"):
            case [sent_at, message_id, "queue" | "steer" as when, "wake" | "wait" as waking, *holder] if (
                sent_at.isdecimal() and len(holder) <= 1 and all(holder)
            ):
                return cls(int(sent_at), message_id, when == "queue", waking == "wake", *holder)
        return None

    @property
    def key(self) -> str:
        when, waking = "queue" if self.is_queued else "steer", "wake" if self.wakes else "wait"
        holder = f"_{self.holder}" if self.holder else ""
        return f"{MESSAGE_PREFIX}{self.sent_at}_{self.id}_{when}_{waking}{holder}"


class SentMessages:
    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._inbox = Inbox.of(thread.root, thread.id)

    def waiting(self, *, with_claimed: bool = False) -> list[SentMessage]:
        """Lists the messages that a run may take, oldest first. `with_claimed` adds those that one has taken."""
        entries = (each for each in self._inbox.entries() if with_claimed or not each.claimed)
        found = [sent for each in entries if each.kind == "message" and (sent := SentMessage.of(each.key))]
        return [sent for sent in found if with_claimed or not self._is_held(sent)]

    def add(
        self, message: Message, *, queue: bool = False, wake: bool = True, approvals: Json | None = None
    ) -> str:
        """Stores a message, tells the runs that wait, and returns its key. `approvals` are for a run that it starts."""
        key = SentMessage(time.time_ns(), message.id, queue, wake).key
        data = {"message": message.dump(), "approvals": approvals or {}}
        state_files.write_durably(self._inbox.path / key, data)
        wakeup.notify(self._thread.root, self._thread.id, key)
        return key

    def hold(self, message: Message, holder: str) -> None:
        """Stores a copy of a prompt that its run cannot put into the thread yet, in case that run is killed."""
        key = SentMessage(time.time_ns(), message.id, is_queued=True, wakes=False, holder=holder).key
        state_files.write_durably(self._inbox.path / key, {"message": message.dump(), "approvals": {}})

    def drop_copies(self, holder: str | None = None) -> None:
        """Removes the held prompts that have reached the thread, and those of `holder`."""
        held = [sent for sent in self.waiting(with_claimed=True) if sent.holder]
        unclaimed = self._inbox.pending() if held else []
        for sent in held:
            if sent.key in unclaimed and (sent.holder == holder or self.was_stored(sent.id)):
                self._inbox.discard([sent.key])

    def load(self, sent: SentMessage) -> Message | None:
        return state_files.read(self._inbox.path / sent.key, lambda data: load_message(data["message"]))

    def approvals(self, sent: SentMessage) -> Json:
        stored = state_files.read(
            self._inbox.path / sent.key, lambda data: Approvals.model_validate(data["approvals"])
        )
        return stored.model_dump(exclude_unset=True) if stored else {}

    def set_aside(self, sent: SentMessage) -> str:
        """Moves a damaged entry out of the inbox, and returns its new path."""
        return str((self._inbox.path / sent.key).rename(self._thread.root / f"damaged-{sent.key}"))

    def has_had(self, message_id: str) -> bool:
        """Tells whether such a message was ever sent. An entry leaves the inbox only after it is in the thread."""
        return any(sent.id == message_id for sent in self.waiting(with_claimed=True)) or self.was_stored(
            message_id
        )

    def was_stored(self, message_id: str) -> bool:
        """Tells whether a message reached the thread, even if it was undone since."""
        return any(
            record.get("id") == message_id for record in records.containing(self._thread.path, message_id)
        )

    def _is_held(self, sent: SentMessage) -> bool:
        thread = self._thread
        return bool(sent.holder) and any(
            each.id == sent.holder for each in lease_holders(thread.root, thread.id)
        )

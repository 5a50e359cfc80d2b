"""How far a worktree's work is on its way into the user's branch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

from agentcli.core.errors import StorageError
from agentcli.core.files import read_versioned, write_private
from agentcli.core.messages import Json

FORMAT = 1

# Each includes the one before: commit the work, put it on the branch's head, and move the branch to it.
Goal = Literal["commit", "update", "land"]
NOT_DONE = {"commit": "it is not committed", "update": "it is not updated", "land": "it has not landed"}


@dataclass
class LandingRecord:
    branch: str = ""  # the user's, from which the worktree started
    goal: Goal | None = None  # what has been asked for, until it is done or has failed
    failure: str = ""  # why the last goal was not reached
    message: str = ""  # of the commit that is made for work that the agent has not committed
    onto: str = ""  # the branch's head on which the work was last put
    rebasing_from: str = ""  # the commit to go back to, while a rebase may be half done
    conflicts: list[str] = field(default_factory=list)  # the files that were left with conflict markers
    tip: str = ""  # the commit that was last given to the check
    tree: str = ""  # the worktree's files at that moment
    after: str = ""  # the id of the thread's last message at that moment
    check: Json | None = None  # the payload of that check's chunk
    landed: str = ""  # the commit to which the branch was last moved
    landed_on: str = ""  # the branch's head before that
    landed_at: float = 0
    pushed: str = ""  # the commit that was last pushed
    pushed_at: float = 0

    @staticmethod
    def path(folder: Path) -> Path:
        return folder / "landing.json"

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads the record in a worktree's state folder."""
        try:
            data = read_versioned(cls.path(folder), FORMAT)
            del data["format"]
            return cls(**data)
        except FileNotFoundError:
            return cls()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StorageError(
                f"{cls.path(folder)} is damaged ({error}); delete it to go on without it"
            ) from None

    def encoded(self) -> bytes:
        return json.dumps({"format": FORMAT} | asdict(self)).encode()

    def save(self, folder: Path) -> None:
        write_private(self.path(folder), self.encoded(), sync=True)

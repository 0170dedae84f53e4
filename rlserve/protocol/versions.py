"""A version of an adapter, and what a publish says about the one that it wants to make."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pydantic import Field, ValidationError

from rlserve.config import Strict
from rlserve.errors import ConflictError, GoneError, InvalidRequestError

NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"  # safe in a path, a URL, a log line and a metric label
INT64 = 2**63 - 1
SENDER_HEADER = "X-Rlserve-Sender"  # carries a `Sender` as JSON


def check_name(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(NAME, name)):
        raise InvalidRequestError(
            f"{name!r:.150} can't name an adapter: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit",
            "name",
        )
    return name


class PublishOptions(Strict):
    step: int | None = Field(default=None, ge=-INT64, le=INT64)
    """The trainer's label. It may go backwards, except for a rank that is merely late."""
    keep: int | None = Field(default=None, ge=1, le=1024)
    """How many versions the name holds from now on. At first, 1."""
    if_version: int | None = Field(default=None, ge=0, le=INT64)
    """Publish only if this is the newest version; 0 if there must be none."""
    int_id: int | None = Field(default=None, ge=1, le=INT64)
    """vLLM's number for the adapter."""
    durable: bool = True
    """False keeps full weights in memory only: they are gone once the publisher restarts."""


class Sender(Strict):
    """What rlserve's client says about itself with each publish."""

    id: str = Field(max_length=64)
    serial: int = Field(ge=0, le=INT64)
    """Counts this client's publishes, so that one which it gave up on can't overtake a later one."""
    previous_step: int | None = Field(ge=-INT64, le=INT64)
    """The step that it last published under this name."""
    running_for: float = Field(ge=0)
    """Seconds since its process started. The ranks of a job start together, however late each connects."""

    @classmethod
    def from_header(cls, text: str | None) -> Sender | None:
        try:
            return None if text is None else cls.model_validate_json(text)
        except ValidationError:
            raise InvalidRequestError(f"{SENDER_HEADER} is for rlserve's own client: leave it out") from None

    def means_to_go_back(self, step: int, started_after_newest: bool) -> bool:
        """A rollback goes below the sender's own last step, and a resumed job starts after the newest publish."""
        if self.previous_step is not None:
            return step < self.previous_step
        return started_after_newest


@dataclass(frozen=True)
class Version:
    name: str
    digest: str
    layers: int
    nbytes: int
    step: int | None = None
    int_id: int | None = None
    source: str | None = None  # the path, if a request's `local_path` loaded it
    version: int = 0
    replaced: int = 0  # the version that was newest before it
    unchanged: bool = False
    published_at: float = 0.0
    whole_tensors: int = 0  # how many of the base model's it replaces
    full: bool = False
    durable: bool = True  # whether the state folder has its weights

    def require(self, *, min_version: int | None = None, digest: str | None = None, int_id: int | None = None) -> None:
        """Refuses a request whose conditions this version doesn't meet."""
        if self.version < (min_version or 0):
            raise ConflictError(
                f"{self.name} is at version {self.version}, below min_version {min_version}", "min_version"
            )
        if digest not in (None, self.digest):
            raise GoneError(f"version {self.version} of {self.name} has another digest than {digest:.64}", "digest")
        if int_id and self.int_id and int_id != self.int_id:
            raise ConflictError(f"{self.name} has the int_id {self.int_id}, not {int_id}", "int_id")


def read_label(label: str, param: str) -> tuple[str, int | None]:
    """NAME or NAME@VERSION."""
    if not (found := re.fullmatch(rf"({NAME})(?:@([0-9]{{1,18}}))?", label)):
        raise InvalidRequestError(f"{param} takes NAME or NAME@VERSION, not {label!r:.150}", param)
    return found[1], None if found[2] is None else int(found[2])

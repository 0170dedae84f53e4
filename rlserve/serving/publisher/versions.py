"""The version rules, as plain code: what a publish makes, what a request gets, and when a version is freed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlserve.errors import AsleepError, CacheFullError, ConflictError, GoneError, NotFoundError, RLServeError
from rlserve.protocol.messages import Lora, Sender, Version, check_name
from rlserve.protocol.replies import Mode

_HISTORY = 64  # a rank may be this many publishes late and still be recognised


class PastVersion(NamedTuple):
    """What is remembered of a version once its weights are gone."""

    version: int
    step: int
    digest: str


class LogLine(NamedTuple):
    """A line of a name's log, which the status shows."""

    version: int
    step: int | None
    unchanged: bool
    published_at: float


@dataclass(frozen=True)
class AdapterIndex:
    """All that is stored about a name. It outlives a removal, so that no number is used twice."""

    name: str
    last: int = 0
    kept: tuple[Version, ...] = ()  # oldest first
    retired: tuple[Version, ...] = ()  # replaced or removed, and possibly still leased
    keep: int = 1
    pinned: bool = False
    history: tuple[PastVersion, ...] = ()  # the last replaced versions that had a step, oldest first
    log: tuple[LogLine, ...] = ()  # the last publishes, oldest first

    @property
    def held(self) -> tuple[Version, ...]:
        return self.retired + self.kept

    def removed(self) -> AdapterIndex:
        return AdapterIndex(self.name, self.last, retired=self.held)


class Lease(NamedTuple):
    version: Version
    expires: float
    hold: bool  # a hold admits new requests to its version; a request's own lease doesn't


class Versions:
    """Each change comes in two halves, so that the caller can write it down in between: propose, then `commit`."""

    def __init__(
        self, entries: Iterable[AdapterIndex], ttl: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.entries = {entry.name: entry for entry in entries}
        self.leases: dict[str, Lease] = {}
        self.mode: Mode = "awake"
        self._damaged: dict[tuple[str, int], RLServeError] = {}  # by name and number
        self._ttl = ttl
        self._clock = clock

    def grant_grace(self) -> None:
        """Leases aren't stored. After the publisher restarts, their holders get `ttl` seconds to renew them."""
        for version in self.held():
            self.lease(f"restart/{version.name}/{version.version}", version, hold=True)

    def newest(self) -> list[Version]:
        """Each name's newest version, the most recently published first."""
        found = (entry.kept[-1] for entry in self.entries.values() if entry.kept)
        return sorted(found, key=lambda version: -version.published_at)

    def newest_of(self, name: str) -> Version | None:
        entry = self.entries.get(name)
        return entry.kept[-1] if entry and entry.kept else None

    def held(self) -> list[Version]:
        """Every version whose weights the service still has, kept or retired, whether or not a client has a hold."""
        return [version for entry in self.entries.values() for version in entry.held]

    def entry(self, name: str) -> AdapterIndex:
        entry = self.entries.get(check_name(name))
        if entry is None or not entry.kept:
            known = ", ".join(version.name for version in self.newest()[:10]) or "none"
            raise NotFoundError(f"no adapter is named {name!r}; published: {known}", "lora")
        return entry

    def _entry_or_empty(self, name: str) -> AdapterIndex:
        return self.entries.get(name) or AdapterIndex(name)

    # What a change makes.

    def late_repeat(
        self, draft: Version, if_version: int | None, sender: Sender | None, started_at: float
    ) -> Version | None:
        """The earlier version that `draft` repeats, if it comes from a rank that a later step has overtaken.

        A resume or a rollback may bring the very same step and weights, so only the sender tells them apart.
        `started_at` is when the service started. No job counts as older than that.
        """
        entry, newest = self._entry_or_empty(draft.name), self.newest_of(draft.name)
        if newest is None or if_version is not None:
            return None
        if draft.step is None or newest.step is None or draft.step >= newest.step:
            return None
        if sender is not None:
            job_started_at = max(draft.published_at - sender.running_for, started_at)
            if sender.means_to_go_back(draft.step, job_started_at > newest.published_at):
                return None
        earlier: list[Version | PastVersion] = [*entry.history, *entry.kept]
        for each in reversed(earlier):
            if (each.step, each.digest) == (draft.step, draft.digest):
                return each if isinstance(each, Version) else replace(draft, version=each.version)
        return None

    def publishing(self, draft: Version, keep: int | None, if_version: int | None) -> AdapterIndex:
        """Gives the entry that the name would have with `draft` published. Nothing changes until `commit`."""
        entry = self._entry_or_empty(check_name(draft.name))
        newest = self.newest_of(draft.name)
        if newest and draft.source and not newest.source:
            if newest.digest != draft.digest:
                raise ConflictError(f"{draft.name} was published, and a local_path may not replace it", "lora")
            return replace(entry, kept=(*entry.kept[:-1], replace(newest, int_id=draft.int_id or newest.int_id)))
        current = newest.version if newest else 0
        same = newest is not None and newest.digest == draft.digest
        repeat = newest is not None and same and newest.step == draft.step
        # The retry of a conditional publish finds the version that it made itself, which is no conflict.
        if if_version not in (None, current) and not (newest and repeat and if_version == newest.replaced):
            raise ConflictError(f"{draft.name} is at version {current}, not {if_version}", "if_version")
        # A repeat makes no new version, unless the disk lacks a sound copy of the weights that it should have.
        if newest and repeat and not self.damage(newest) and (newest.durable or not draft.durable):
            kept = (*entry.kept[:-1], replace(newest, int_id=draft.int_id or newest.int_id, source=draft.source))
        else:
            if newest and newest.step is not None:
                history = (*entry.history, PastVersion(newest.version, newest.step, newest.digest))
                entry = replace(entry, history=history[-_HISTORY:])
            entry = replace(entry, last=entry.last + 1)
            made = replace(draft, version=entry.last, replaced=current, unchanged=same and not repeat)
            line = LogLine(made.version, made.step, made.unchanged, made.published_at)
            entry = replace(entry, log=(*entry.log, line)[-_HISTORY:])
            kept = (*entry.kept, replace(made, int_id=draft.int_id or (newest.int_id if newest else None)))
        keep = keep or entry.keep
        return replace(entry, kept=kept[-keep:], retired=entry.retired + kept[:-keep], keep=keep)

    def removing(self, name: str) -> AdapterIndex:
        return self.entry(name).removed()

    def pinning(self, name: str, pinned: bool, max_cpu_loras: int) -> AdapterIndex:
        entry = self.entry(name)
        others = [each.name for each in self.entries.values() if each.pinned and each.name != name]
        if pinned and len(others) >= max_cpu_loras:
            raise CacheFullError(f"{', '.join(others)} are pinned and fill max_cpu_loras={len(others)}")
        return replace(entry, pinned=pinned)

    def is_new(self, entry: AdapterIndex) -> bool:
        """Whether a proposed entry adds a version."""
        return entry.last > self._entry_or_empty(entry.name).last

    def commit(self, entry: AdapterIndex) -> None:
        self.entries[entry.name] = entry

    # What a request gets.

    def require_awake(self, lease: str) -> None:
        """While the service drains, only the retry of an admitted request gets in."""
        if self.mode == "asleep":
            raise AsleepError("the service is asleep; call wake first")
        if self.mode == "draining" and lease not in self.leases:
            raise AsleepError("the service is finishing its work and will then be asleep; call wake first")

    def admit(self, lease: str, lora: Lora | None, optional: bool) -> Version | None:
        """Leases a request's version, unless it runs the base model. A retry finds its lease, and so that version."""
        self.require_awake(lease)
        if lora is None or lora.name is None:
            return None
        if (earlier := self.leases.get(lease)) and earlier.version.name == lora.name:
            version = earlier.version
        elif optional and self.newest_of(lora.name) is None:
            return None
        else:
            version = self.requested(lora)
        self.lease(lease, version)
        return version

    def requested(self, lora: Lora) -> Version:
        """The version that `lora` names, if it meets the request's conditions and can be served."""
        version = self.resolve(lora.name or "", lora.version, lora.min_version)
        version.require(digest=lora.digest, int_id=lora.int_id)
        if error := self.damage(version):
            raise type(error)(f"{error.message}. Publish it again")
        return version

    def resolve(self, name: str, version: int | None = None, min_version: int | None = None) -> Version:
        """The newest version, or the one with this number. It never falls back to an older one."""
        entry = self.entries.get(check_name(name))
        if version is None or entry is None:
            found = self.entry(name).kept[-1]
        elif version > entry.last:
            raise ConflictError(f"{name} has no version {version} yet; its latest is {entry.last}", "version")
        else:
            holds = [lease.version for lease in self.leases.values() if lease.hold and lease.version.name == name]
            found = self._among([*entry.kept, *holds], name, version)
        found.require(min_version=min_version)
        return found

    def find(self, name: str, version: int) -> Version:
        """A version that is still stored, even a retired one that only a lease keeps."""
        return self._among(self._entry_or_empty(name).held, name, version)

    @staticmethod
    def _among(versions: Iterable[Version], name: str, number: int) -> Version:
        for version in versions:
            if version.version == number:
                return version
        raise GoneError(
            f"version {number} of {name} was replaced or removed; publish with keep=K or use policy.hold()", "version"
        )

    def damage(self, version: Version) -> RLServeError | None:
        """Why a stored version can't be served, if it can't."""
        return self._damaged.get((version.name, version.version))

    def mark_damaged(self, version: Version, error: RLServeError) -> bool:
        """Gives False if the version was freed while it was read, which explains the error."""
        if held := self._still_has(version):
            # A copy, since the error's traceback would keep the weights that were being read.
            self._damaged[version.name, version.version] = type(error)(error.message)
        return held

    def _still_has(self, version: Version) -> bool:
        return any(each.version == version.version for each in self._entry_or_empty(version.name).held)

    # When a version is freed.

    def lease(self, key: str, version: Version, *, hold: bool = False, seconds: float | None = None) -> None:
        self.leases[key] = Lease(version, self._clock() + (seconds or self._ttl), hold)

    def release(self, key: str) -> None:
        self.leases.pop(key, None)

    def renew(self, running: dict[str, Version], ended: list[str]) -> None:
        for key in ended:
            self.release(key)
        for key, version in running.items():
            if self._still_has(version):
                self.lease(key, version)

    def sweep(self) -> list[Version]:
        """Forgets expired leases, and gives the retired versions that nobody needs any more."""
        now = self._clock()
        self.leases = {key: lease for key, lease in self.leases.items() if lease.expires > now}
        leased = {(lease.version.name, lease.version.version) for lease in self.leases.values()}
        freed = []
        for entry in [entry for entry in self.entries.values() if entry.retired]:
            needed = tuple(version for version in entry.retired if (version.name, version.version) in leased)
            freed += [version for version in entry.retired if version not in needed]
            self.commit(replace(entry, retired=needed))
        for version in freed:
            self._damaged.pop((version.name, version.version), None)
        return freed

"""Adapters, replicas and publishes as the routes, the client and the log show them."""

import json
from collections import Counter
from pathlib import Path

import xxhash

from rlserve.protocol.messages import Version, WorkerReport
from rlserve.protocol.replies import (
    AdapterStatus,
    PastPublish,
    ReplicaDetails,
    ReplicaHealth,
    ReplicaStatus,
    RewardStatus,
    Stamp,
)
from rlserve.rewards import redact
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.versions import AdapterIndex, Versions
from rlserve.serving.rpc import log


class PublishLog:
    """Each publish gets one line in the log, and a place in the totals."""

    def __init__(self) -> None:
        self.counts = Counter(published=0, unchanged=0, refused=0, bytes=0, fetches=0)
        self.seconds = {"validate": 0.0, "store": 0.0, "confirm": 0.0}

    def published(self, version: Version, phases: dict[str, float]) -> None:
        self.counts.update(published=1, unchanged=int(version.unchanged), bytes=version.nbytes)
        for phase, seconds in phases.items():
            self.seconds[phase] += seconds
        fields = {key: getattr(version, key) for key in ("name", "version", "digest", "step", "unchanged", "nbytes")}
        line = {"event": "publish", **fields, **{f"{key}_ms": round(1000 * s, 1) for key, s in phases.items()}}
        (log.warning if version.unchanged else log.info)(json.dumps(line))

    def refused(self, name: str, reason: str) -> None:
        self.counts["refused"] += 1
        log.warning(json.dumps({"event": "publish_refused", "name": name, "error": reason}))


def _stamp(version: Version) -> Stamp:
    return {"name": version.name, "version": version.version, "digest": version.digest}


def adapter_status(version: Version, versions: Versions, folder: Path, damage: str | None) -> AdapterStatus:
    entry = versions.entries[version.name]
    return {
        **_stamp(version),
        "step": version.step,
        "unchanged": version.unchanged,
        "layers": version.layers,
        "nbytes": version.nbytes,
        "published_at": version.published_at,
        "int_id": version.int_id or xxhash.xxh32_intdigest(version.name.encode()) // 2 + 1,
        "versions": [each.version for each in entry.kept],
        "pinned": entry.pinned,
        "path": str(folder) if version.durable else "",
        "full": version.full,
        "whole_tensors": version.whole_tensors,
        "durable": version.durable,
        "error": damage,
    }


def history(entry: AdapterIndex) -> list[PastPublish]:
    return [
        {"version": version, "step": step, "unchanged": unchanged, "published_at": published_at}
        for version, step, unchanged, published_at in entry.log
    ]


def late_note(earlier: Version, newest: Version) -> str:
    return (
        f"step {earlier.step} was version {earlier.version} already, so this counts as a late rank and step "
        f"{newest.step} stays the newest. To go back on purpose, publish with if_version={newest.version}"
    )


def _details(report: WorkerReport, tracker: ReplicaTracker) -> ReplicaDetails:
    seconds = tracker.silent_for(report.id)
    return report.details | {"silent_seconds": seconds} if seconds else report.details


def replica_status(tracker: ReplicaTracker, versions: Versions) -> list[ReplicaStatus]:
    def one(report: WorkerReport) -> ReplicaStatus:
        cached = [_stamp(version) for version in versions.held() if version.digest in report.digests]
        return {
            "id": report.id,
            "state": report.state,
            "adapters": cached,
            "lag": tracker.lag(report),
            **_details(report, tracker),
        }

    return [one(report) for report in tracker.reports()]


def replica_health(tracker: ReplicaTracker, wanted: int) -> ReplicaHealth:
    return {"min_replicas": wanted, "replicas_lost": tracker.lost, "last_loss": tracker.last_loss}


def reward_status(name: str, spec: str, tracker: ReplicaTracker, wanted: int) -> RewardStatus:
    return {
        **replica_health(tracker, wanted),
        "name": name,
        "spec": redact(spec),
        "replicas": [{"id": each.id, "state": each.state, **_details(each, tracker)} for each in tracker.reports()],
    }

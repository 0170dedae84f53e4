"""Adapters and replicas as the routes and the client show them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import xxhash

from rlserve.serving.messages import Report
from rlserve.serving.versions import Version, Versions

_SHOWN = ("name", "version", "digest", "step", "unchanged", "layers", "nbytes", "published_at")


def adapter_record(version: Version, versions: Versions, folder: Path, damage: str | None) -> dict[str, Any]:
    entry = versions.entries[version.name]
    return {key: getattr(version, key) for key in _SHOWN} | {
        "int_id": version.int_id or xxhash.xxh32_intdigest(version.name.encode()) // 2 + 1,
        "versions": [each.version for each in entry.kept],
        "pinned": entry.pinned,
        "path": str(folder),
        "error": damage,
    }


def replica_record(report: Report, versions: Versions, lag: int) -> dict[str, Any]:
    cached = [version for version in versions.held() if version.digest in report.digests]
    adapters = [{"name": each.name, "version": each.version, "digest": each.digest} for each in cached]
    return {"id": report.id, "state": report.state, "adapters": adapters, "lag": lag, **report.details}

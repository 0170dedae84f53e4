"""Show a running service's replicas, adapters, rewards and throughput."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlserve.cli import options
from rlserve.errors import DeadlineError, UnavailableError

if TYPE_CHECKING:
    from rlserve.protocol.replies import AdapterStatus, ReplicaStatus, RewardStatus, Status

_PERIOD = 2.0
_CLEAR = "\x1b[H\x1b[J"
_SHOWN = 4  # adapters listed for one replica


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help=f"refresh every {_PERIOD:g} s until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print the reply of GET /v1/status, on one line")
    options.add_service(parser)


def run(args: argparse.Namespace) -> None:
    show = json.dumps if args.json else render
    if not args.watch:
        print(show(_fetch(args)))
        return
    clear = _CLEAR if sys.stdout.isatty() and not args.json else ""
    try:
        while True:
            try:
                text = show(_fetch(args))
            except (UnavailableError, DeadlineError) as error:  # a restart is worth watching
                text = json.dumps(error.to_json()) if args.json else str(error)
            print(clear + text, end="\n" if args.json else "\n\n", flush=True)
            time.sleep(_PERIOD)
    except KeyboardInterrupt:
        pass


def _fetch(args: argparse.Namespace) -> Status:
    """Without a `Client`, which takes seconds to import torch."""
    from rlserve.client.loop import wait_for
    from rlserve.client.over_http import HttpTransport
    from rlserve.waiting import within

    transport = HttpTransport(options.service_url(args), args.api_key)
    try:
        return wait_for(within(30, f"rlserve at {args.url}", transport.probe("/v1/status", "replicas")))
    finally:
        wait_for(transport.close())


def render(status: Status) -> str:
    samples, publishes = status["samples"], status["publishes"]
    sync = sum(status["sync_seconds"].values()) / max(publishes["published"], 1)
    replicas = [_replica(each) for each in sorted(status["replicas"], key=lambda each: each["rank"] or 0)]
    adapters = [_adapter(each) for each in status["adapters"]]
    revision = f" at {status['revision']}" if status.get("revision") else ""
    lines = [
        f"{status['name']} is {status['mode']}, serving {status['model']}{revision}",
        *([f"a replica was refused: {status['model_error']}"] if status.get("model_error") else []),
        f"samples    {status['samples_per_second']:.1f}/s over the last minute, {status['queued']['samples']} queued; "
        f"{samples['answered']} answered, {samples['failed']} failed, {samples['refused']} refused",
        f"publishes  {publishes['published']} at {1000 * sync:.0f} ms each; "
        f"{publishes['unchanged']} unchanged, {publishes['refused']} refused",
        "",
        *_table(("REPLICA", "ID", "STATE", "DEVICE", "SAMPLES", "LAG", "HOLDS"), replicas, "no replica is live"),
        *(f"replica {each['rank']}: {reason}" for each in status["replicas"] for reason in each.get("fallbacks", ())),
        "",
        *_table(("ADAPTER", "VERSION", "STEP", "DIGEST", "SIZE", "AGE", "NOTES"), adapters, "nothing is published"),
    ]
    if rewards := [row for each in status.get("rewards", ()) for row in _reward(each)]:
        heads = ("REWARD", "REPLICA", "STATE", "DEVICE", "IMAGES", "CALLS", "FAILURES", "SECONDS", "SPEC")
        lines += ["", *_table(heads, rewards, "")]
    return "\n".join(lines)


def _replica(replica: ReplicaStatus) -> Sequence[Any]:
    held = [f"{each['name']}@{each['version']}" for each in replica["adapters"]]
    holds = replica.get("error") or " ".join(held[:_SHOWN]) + (f" and {len(held) - _SHOWN} more" * (len(held) > _SHOWN))
    if downloaded := replica.get("downloaded_bytes"):
        holds = f"{downloaded / 1e6:,.0f} MB of the model"
    samples = replica.get("counts", {}).get("samples", 0)
    return replica["rank"], replica["id"], replica["state"], replica.get("device"), samples, replica["lag"], holds


def _reward(reward: RewardStatus) -> list[Sequence[Any]]:
    rows: list[Sequence[Any]] = []
    for each in sorted(reward["replicas"], key=lambda each: each["rank"] or 0):
        counts = [round(each["counts"][key]) for key in ("images", "calls", "failures", "seconds")]
        rows.append(
            (reward["name"], each["rank"], each["state"], each["device"], *counts, each["error"] or reward["spec"])
        )
    return rows or [(reward["name"], None, "no replica", *[None] * 5, reward["spec"])]


def _adapter(adapter: AdapterStatus) -> Sequence[Any]:
    notes = filter(None, ["unchanged" * adapter["unchanged"], "pinned" * adapter["pinned"], adapter["error"]])
    size = _rounded(adapter["nbytes"], {"GB": 1e9, "MB": 1e6, "kB": 1e3})
    age = _rounded(max(time.time() - adapter["published_at"], 0), {"d": 86400, "h": 3600, "min": 60, "s": 1})
    return adapter["name"], adapter["version"], adapter["step"], adapter["digest"][:12], size, age, ", ".join(notes)


def _rounded(value: float, units: dict[str, float]) -> str:
    unit = next((name for name, size in units.items() if value >= 2 * size), list(units)[-1])
    return f"{value / units[unit]:.0f} {unit}"


def _table(heads: Sequence[str], rows: Sequence[Sequence[Any]], if_empty: str) -> list[str]:
    if not rows:
        return [if_empty]
    cells = [["-" if cell is None else str(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]

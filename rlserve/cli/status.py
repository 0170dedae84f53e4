"""Show a running service's replicas, adapters, rewards and callers, and where its time goes."""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

from rlserve.cli import options
from rlserve.errors import DeadlineError, UnavailableError
from rlserve.protocol import replies
from rlserve.waiting import within

_PERIOD = 2.0
_CLEAR = "\x1b[H\x1b[J"
_SHOWN = 4  # adapters listed for one replica
_SHOWN_CALLERS = 10
_REPLICA_HEADS = ("REPLICA", "ID", "STATE", "DEVICE", "BUSY", "MEMORY", "SAMPLES", "LAG", "HOLDS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help=f"refresh every {_PERIOD:g} s until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print the reply of GET /v1/status, on one line")
    options.add_service(parser)


def run(args: argparse.Namespace) -> None:
    show = json.dumps if args.json else render
    if not args.watch:
        print(show(asyncio.run(_fetch(args))))
        return
    clear = _CLEAR if sys.stdout.isatty() and not args.json else ""
    try:
        while True:
            try:
                text = show(asyncio.run(_fetch(args)))
            except (UnavailableError, DeadlineError) as error:  # a restart is worth watching
                text = json.dumps(error.to_json()) if args.json else str(error)
            print(clear + text, end="\n" if args.json else "\n\n", flush=True)
            time.sleep(_PERIOD)
    except KeyboardInterrupt:
        pass


async def _fetch(args: argparse.Namespace) -> replies.Status:
    """Uses no `Client`, which would take seconds to import torch."""
    from rlserve.client.over_http import HttpTransport

    url = options.service_url(args)
    transport, what = HttpTransport(url, args.api_key), f"rlserve at {url}"
    try:
        replies.check_protocol(await within(30, what, transport.info()))
        return await within(30, what, transport.status())
    finally:
        await transport.close()


def render(status: replies.Status) -> str:
    samples, publishes = status["samples"], status["publishes"]
    sync = sum(status["sync_seconds"].values()) / max(publishes["published"], 1)
    replicas = [_replica(each) for each in sorted(status["replicas"], key=lambda each: each["rank"] or 0)]
    adapters = [_adapter(each) for each in status["adapters"]]
    revision = f" at {status['revision']}" if status["revision"] else ""
    ready = sum(_state(each) == "ready" for each in status["replicas"])
    wanted = max(status["min_replicas"], len(replicas))
    lines = [
        f"{status['name']} is {status['mode']}, serving {status['model']}{revision}",
        *(_printable(each) for each in status["notices"]),
        f"replicas   {ready} of {wanted} ready; {status['replicas_lost']} lost",
        f"samples    {status['samples_per_second']:.1f}/s over the last minute, {status['queued']['samples']} queued; "
        f"{samples['answered']} answered, {samples['failed']} failed, {samples['refused']} refused",
        *_time_by_phase(status["timings"]),
        f"publishes  {publishes['published']} at {1000 * sync:.0f} ms each; "
        f"{publishes['unchanged']} unchanged, {publishes['refused']} refused",
        *([f"weights    {_size(held)} in the object store"] if (held := status["bucket_bytes"]) else []),
        "",
        *_table(_REPLICA_HEADS, replicas, "no replica is live"),
        *(f"replica {each['rank']}: {reason}" for each in status["replicas"] for reason in each.get("fallbacks", ())),
        "",
        *_table(("ADAPTER", "VERSION", "STEP", "DIGEST", "SIZE", "AGE", "NOTES"), adapters, "nothing is published"),
    ]
    if rewards := [row for each in status["rewards"] for row in _reward(each)]:
        heads = ("REWARD", "REPLICA", "STATE", "DEVICE", "IMAGES", "CALLS", "FAILURES", "SECONDS", "SPEC")
        lines += ["", *_table(heads, rewards, "")]
    if callers := sorted(status["callers"], key=lambda each: -each["samples"]):
        shown = [(each["name"], each["samples"], each["waiting"]) for each in callers[:_SHOWN_CALLERS]]
        more = len(callers) - len(shown)
        lines += ["", *_table(("CALLER", "QUEUED", "WAITING"), shown, ""), *[f"and {more} more"] * (more > 0)]
    return "\n".join(lines)


def _time_by_phase(timings: dict[str, replies.PhaseTimes]) -> list[str]:
    means = {phase: mean for phase in replies.PHASES if phase in timings and (mean := timings[phase]["recent_mean"])}
    if not means:
        return []
    total = sum(means.values())
    parts = ", ".join(f"{phase} {_duration(mean)} ({mean / total:.0%})" for phase, mean in means.items())
    return [f"requests   {_duration(total)} each, lately: {parts}"]


def _printable(text: str) -> str:
    """An error may quote a user's text, which must not steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def _state(replica: replies.ReplicaStatus | replies.RewardReplicaStatus) -> str:
    if replica.get("silent_seconds"):
        return "not answering"
    return "failing" if replica["state"] == "ready" and replica.get("last_error") else replica["state"]


def _replica(replica: replies.ReplicaStatus) -> Sequence[Any]:
    on_device = replica.get("weights")
    held = [
        f"{each['name']}@{each['version']}" + " (on device)" * (each["digest"] == on_device)
        for each in sorted(replica["adapters"], key=lambda each: each["digest"] != on_device)
    ]
    holds = replica.get("error") or " ".join(held[:_SHOWN]) + (f" and {len(held) - _SHOWN} more" * (len(held) > _SHOWN))
    if downloaded := replica.get("downloaded_bytes"):
        holds = f"{downloaded / 1e6:,.0f} MB of the model"
    samples = replica.get("counts", {}).get("samples", 0)
    busy = f"{replica['busy_share']:.0%}" if "busy_share" in replica else None
    used = [replica.get("device_bytes"), *(each["device_bytes"] for each in replica.get("further_ranks", ()))]
    limit = replica.get("device_total_bytes")
    memory = f"{', '.join(f'{(each or 0) / 1e9:.1f}' for each in used)}/{limit / 1e9:.1f} GB" if limit else None
    device = replica.get("device")
    for kind, ranks in replica.get("parallel", {}).items():
        device = f"{device} ({kind}={ranks})"
    return replica["rank"], replica["id"], _state(replica), device, busy, memory, samples, replica["lag"], holds


def _reward(reward: replies.RewardStatus) -> list[Sequence[Any]]:
    rows: list[Sequence[Any]] = []
    for each in sorted(reward["replicas"], key=lambda each: each["rank"] or 0):
        counts = [round(each["counts"][key]) for key in ("images", "calls", "failures", "seconds")]
        rows.append((reward["name"], each["rank"], _state(each), each["device"], *counts, reward["spec"]))
    return rows or [(reward["name"], None, "no replica", *[None] * 5, reward["spec"])]


def _adapter(adapter: replies.AdapterStatus) -> Sequence[Any]:
    whole = adapter["whole_tensors"]
    notes = [
        "full weights" if adapter["full"] else f"replaces {whole} tensor{'s' * (whole > 1)}" * (whole > 0),
        None if adapter["changed"] is None else f"{adapter['changed']:.1%} changed",
        f"{_size(adapter['sent_bytes'])} sent" if adapter["full"] and adapter["sent_bytes"] is not None else None,
        "not durable" * (not adapter["durable"]),
        "unchanged" * adapter["unchanged"],
        "pinned" * adapter["pinned"],
        adapter["error"],
    ]
    size = _size(adapter["nbytes"])
    age = _rounded(max(time.time() - adapter["published_at"], 0), {"d": 86400, "h": 3600, "min": 60, "s": 1})
    noted = ", ".join(filter(None, notes))
    return adapter["name"], adapter["version"], adapter["step"], adapter["digest"][:12], size, age, noted


def _size(nbytes: int) -> str:
    return _rounded(nbytes, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def _rounded(value: float, units: dict[str, float]) -> str:
    unit = next((name for name, size in units.items() if value >= 2 * size), list(units)[-1])
    return f"{value / units[unit]:.0f} {unit}"


def _table(heads: Sequence[str], rows: Sequence[Sequence[Any]], if_empty: str) -> list[str]:
    if not rows:
        return [if_empty]
    cells = [["-" if cell is None else str(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]

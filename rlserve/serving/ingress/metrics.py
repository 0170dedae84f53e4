"""One table of series, read off the service's status, for both `/metrics` and Ray Serve's metrics."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Literal, NamedTuple, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from ray.serve.metrics import Gauge

from rlserve.errors import RLServeError
from rlserve.protocol.replies import AdapterStatus, ReplicaState, ReplicaStatus, Status

Points = dict[tuple[str, ...], float]  # by label values
MAX_NAMES = 32  # adapters that have series of their own: those published last
_PERIOD = 5.0


class Series(NamedTuple):
    name: str  # after `rlserve_`; a counter's ends in `_total`
    help: str
    labels: tuple[str, ...]
    read: Callable[[Status], Points]


def _recent(status: Status) -> list[AdapterStatus]:
    return sorted(status["adapters"], key=lambda each: -each["published_at"])[:MAX_NAMES]


def _one(name: str, help: str, read: Callable[[Status], float]) -> Series:
    return Series(name, help, (), lambda status: {(): read(status)})


def _by(label: str, name: str, help: str, read: Callable[[Status], Mapping[str, float]]) -> Series:
    return Series(name, help, (label,), lambda status: {(key,): value for key, value in read(status).items()})


def _by_adapter(name: str, help: str, field: Literal["version", "unchanged", "published_at"]) -> Series:
    return _by("adapter", name, help, lambda status: {each["name"]: each[field] for each in _recent(status)})


def _by_rank(name: str, help: str, read: Callable[[ReplicaStatus], float]) -> Series:
    # A replacement takes over its rank, where its id would start new series.
    return _by("rank", name, help, lambda status: {str(each["rank"]): read(each) for each in status["replicas"]})


def _counted(name: str, help: str, key: str) -> Series:
    return _by_rank(name, help, lambda replica: replica.get("counts", {}).get(key, 0))


def _states(status: Status) -> dict[str, float]:
    return {state: sum(each["state"] == state for each in status["replicas"]) for state in get_args(ReplicaState)}


def _by_reward(name: str, help: str, key: str) -> Series:
    def read(status: Status) -> Points:
        return {
            (reward["name"], str(replica["rank"])): replica.get("counts", {}).get(key, 0)
            for reward in status["rewards"]
            for replica in reward["replicas"]
        }

    return Series(name, help, ("reward", "rank"), read)


def _reward_states(status: Status) -> Points:
    return {
        (reward["name"], state): sum(each["state"] == state for each in reward["replicas"])
        for reward in status["rewards"]
        for state in get_args(ReplicaState)
    }


def _held(status: Status) -> Points:
    names = [each["name"] for each in _recent(status)]
    return {
        (str(replica["rank"]), name): max(
            (it["version"] for it in replica["adapters"] if it["name"] == name), default=0
        )
        for replica in status["replicas"]
        for name in names
    }


SERIES = (
    _one("asleep", "1 between sleep and wake", lambda s: s["mode"] != "awake"),
    _by("state", "replicas", "Workers in each state", _states),
    _one("replicas_wanted", "The fewest workers that the settings ask for", lambda s: s["min_replicas"]),
    _one("queued_samples", "Samples admitted and not yet answered", lambda s: s["queued"]["samples"]),
    _one("queued_bytes", "The size of their replies", lambda s: s["queued"]["bytes"]),
    _by("outcome", "samples_total", "Samples answered, failed and refused", lambda s: s["samples"]),
    _one("samples_per_second", "Samples answered, over the last minute", lambda s: s["samples_per_second"]),
    _one("leases", "Requests and holds that keep a version alive", lambda s: s["leases"]),
    _one("publishes_total", "New versions", lambda s: s["publishes"]["published"]),
    _one("publishes_unchanged_total", "Versions equal to the one before", lambda s: s["publishes"]["unchanged"]),
    _one(
        "publishes_refused_total", "Publishes that reached the service and failed", lambda s: s["publishes"]["refused"]
    ),
    _one("published_bytes_total", "Bytes in new versions", lambda s: s["publishes"]["bytes"]),
    _by("phase", "sync_seconds_total", "Time to validate, store and confirm them", lambda s: s["sync_seconds"]),
    _one("adapters", "Names that hold a version", lambda s: len(s["adapters"])),
    _by_adapter("adapter_version", "The newest version", "version"),
    _by_adapter("adapter_unchanged", "1 if it equals the version before", "unchanged"),
    _by_adapter("adapter_published_timestamp_seconds", "When it was published", "published_at"),
    Series("replica_adapter_version", "The newest version in the replica's cache, or 0", ("rank", "adapter"), _held),
    _by_rank("replica_lag", "Publishes that the replica hasn't acted on yet", lambda replica: replica["lag"]),
    _by_rank("replica_adapter_bytes", "Bytes of cached adapters", lambda replica: replica.get("adapter_bytes", 0)),
    _counted("replica_samples_total", "Samples finished", "samples"),
    _counted("forward_passes_total", "Calls of the denoiser", "forward_passes"),
    _counted("forward_rows_total", "Samples in those calls; divide for the batch size", "forward_rows"),
    _by_rank("replica_fallbacks", "Reasons to run slower code", lambda replica: len(replica.get("fallbacks", ()))),
    _counted("compile_proofs_total", "Compiled passes that were compared with eager ones", "compile_proofs"),
    _counted("compile_fallbacks_total", "Passes that ran eagerly in spite of compile", "compile_fallbacks"),
    _counted("graph_replays_total", "Passes replayed from a CUDA graph", "graph_replays"),
    _counted("graph_fallbacks_total", "Passes whose CUDA graph failed its capture or its check", "graph_fallbacks"),
    _counted("prompt_cache_hits_total", "Prompts that were already encoded", "prompt_cache_hits"),
    _counted("prompt_cache_misses_total", "Prompts encoded", "prompt_cache_misses"),
    _counted("adapter_cache_hits_total", "Times that an adapter was already on the replica", "adapter_hits"),
    _counted("adapter_loads_total", "Adapters fetched, ahead of a request or for one", "adapter_loads"),
    Series("reward_replicas", "A reward's replicas in each state", ("reward", "state"), _reward_states),
    _by_reward("reward_images_total", "Images scored", "images"),
    _by_reward("reward_calls_total", "Calls of the reward; divide the images for the batch size", "calls"),
    _by_reward("reward_failures_total", "Calls that raised, hung or gave no valid scores", "failures"),
    _by_reward("reward_seconds_total", "Time in calls of the reward", "seconds"),
)


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        for series in SERIES:
            kind = CounterMetricFamily if series.name.endswith("_total") else GaugeMetricFamily
            family = kind(f"rlserve_{series.name}", series.help, labels=("application", *series.labels))
            for labels, value in series.read(self._status).items():
                family.add_metric((self._status["name"], *labels), float(value))
            yield family


def exposition(status: Status) -> bytes:
    """Prometheus' text format."""
    return generate_latest(_StatusCollector(status))


async def export_to_ray(status: Callable[[], Awaitable[Status]]) -> None:
    """Counters go as gauges: Ray's can't be set to a total, and show no series until they first rise."""
    gauges = [Gauge(f"rlserve_{each.name}", each.help, each.labels) for each in SERIES]  # type: ignore[arg-type]
    while True:
        with contextlib.suppress(RLServeError):  # the publisher is restarting
            now = await status()
            for series, gauge in zip(SERIES, gauges, strict=True):
                for labels, value in series.read(now).items():
                    gauge.set(float(value), dict(zip(series.labels, labels, strict=True)))
        await asyncio.sleep(_PERIOD)

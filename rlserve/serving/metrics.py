"""One table of series, read off the service's status, for both `/metrics` and Ray Serve's metrics."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from ray.serve.metrics import Gauge

from rlserve.errors import RLServeError
from rlserve.protocol.replies import AdapterStatus, ReplicaState, ReplicaStatus, RewardReplicaStatus, Status
from rlserve.serving.page.record import TOTAL

Points = dict[tuple[str, ...], Any]  # by label values: a number, or for a histogram its `PhaseTimes`
MAX_NAMES = 32  # adapters that have series of their own: those published last
MAX_CALLERS = 16  # callers that have series of their own: those with the most work
OTHER_CALLERS = "(other)"  # which can't be a caller's name
# A caller that gave no name is known by its process or address. It gets no series, or each run would start new ones.
_UNNAMED = re.compile(r"process-[0-9a-f]+-[0-9]+|[0-9.]*|.*:.*")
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


def _by_adapter(name: str, help: str, read: Callable[[AdapterStatus], float | None]) -> Series:
    def values(status: Status) -> dict[str, float]:
        return {each["name"]: value for each in _recent(status) if (value := read(each)) is not None}

    return _by("adapter", name, help, values)


def _by_rank(name: str, help: str, read: Callable[[ReplicaStatus], float]) -> Series:
    # Label by rank, which a replacement replica takes over. Each new id would start new series.
    return _by("rank", name, help, lambda status: {str(each["rank"]): read(each) for each in status["replicas"]})


def _counted(name: str, help: str, key: str) -> Series:
    return _by_rank(name, help, lambda replica: replica.get("counts", {}).get(key, 0))


def _by_caller(name: str, help: str, field: Literal["samples", "waiting"]) -> Series:
    def read(status: Status) -> dict[str, float]:
        callers = status["callers"]
        named = [each for each in callers if not _UNNAMED.fullmatch(each["name"])]
        shown = {each["name"]: each[field] for each in sorted(named, key=lambda each: -each["samples"])[:MAX_CALLERS]}
        return {**shown, OTHER_CALLERS: sum(each[field] for each in callers) - sum(shown.values())}

    return _by("caller", name, help, read)


def _phases(status: Status) -> Points:
    return {(phase,): times for phase, times in status["timings"].items() if phase != TOTAL}


def _states(replicas: Sequence[ReplicaStatus | RewardReplicaStatus]) -> dict[str, float]:
    return {state: sum(each["state"] == state for each in replicas) for state in get_args(ReplicaState)}


def _by_reward(name: str, help: str, key: str) -> Series:
    def read(status: Status) -> Points:
        return {
            (reward["name"], str(replica["rank"])): replica.get("counts", {}).get(key, 0)
            for reward in status["rewards"]
            for replica in reward["replicas"]
        }

    return Series(name, help, ("reward", "rank"), read)


def _reward_states(status: Status) -> Points:
    return {(each["name"], state): n for each in status["rewards"] for state, n in _states(each["replicas"]).items()}


def _lost_by_reward(status: Status) -> dict[str, float]:
    return {reward["name"]: reward.get("replicas_lost", 0) for reward in status["rewards"]}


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
    _by("state", "replicas", "Workers in each state", lambda s: _states(s["replicas"])),
    _one("replicas_wanted", "The fewest workers that the settings ask for", lambda s: s["min_replicas"]),
    _one("replicas_lost_total", "Workers that died or failed", lambda s: s.get("replicas_lost", 0)),
    _one("queued_samples", "Samples admitted and not yet answered", lambda s: s["queued"]["samples"]),
    _one("queued_bytes", "The size of their replies", lambda s: s["queued"]["bytes"]),
    _by_caller("caller_queued_samples", "A caller's samples, admitted and not yet answered", "samples"),
    _by_caller("caller_waiting_samples", "Those of them that no replica has yet", "waiting"),
    _by("outcome", "samples_total", "Samples answered, failed and refused", lambda s: s["samples"]),
    _one("samples_per_second", "Samples answered, over the last minute", lambda s: s["samples_per_second"]),
    _one("leases", "Requests and holds that keep a version alive", lambda s: s["leases"]),
    _one("publishes_total", "New versions", lambda s: s["publishes"]["published"]),
    _one("publishes_unchanged_total", "Versions equal to the one before", lambda s: s["publishes"]["unchanged"]),
    _one(
        "publishes_refused_total", "Publishes that reached the service and failed", lambda s: s["publishes"]["refused"]
    ),
    _one("published_bytes_total", "Bytes in new versions", lambda s: s["publishes"]["bytes"]),
    _one("published_sent_bytes_total", "Bytes that were sent for them", lambda s: s["publishes"]["sent_bytes"]),
    _by("phase", "sync_seconds_total", "Time to validate, store and confirm them", lambda s: s["sync_seconds"]),
    _one("bucket_bytes", "What full weights and whole tensors take of an object store", lambda s: s["bucket_bytes"]),
    _one("adapters", "Names that hold a version", lambda s: len(s["adapters"])),
    _by_adapter("adapter_version", "The newest version", lambda it: it["version"]),
    _by_adapter("adapter_unchanged", "1 if it equals the version before", lambda it: it["unchanged"]),
    _by_adapter("adapter_changed_share", "The share of its full weights that changed", lambda it: it["changed"]),
    _by_adapter("adapter_published_timestamp_seconds", "When it was published", lambda it: it["published_at"]),
    _by_adapter("adapter_unusable", "1 if it is gone or damaged", lambda it: it["error"] is not None),
    Series("replica_adapter_version", "The newest version in the replica's cache, or 0", ("rank", "adapter"), _held),
    _by_rank("replica_lag", "Publishes that the replica hasn't acted on yet", lambda replica: replica["lag"]),
    _by_rank("replica_adapter_bytes", "Bytes of cached adapters", lambda replica: replica.get("adapter_bytes", 0)),
    _by_rank("replica_busy_share", "Its busy part of the last ten seconds", lambda it: it.get("busy_share", 0)),
    _by_rank("replica_device_bytes", "Memory in use on its GPU, or 0", lambda it: it.get("device_bytes") or 0),
    _by_rank("replica_device_limit_bytes", "All of its GPU's memory, or 0", lambda r: r.get("device_total_bytes") or 0),
    _counted("weight_changes_total", "Times that it changed the weights on its device", "weight_changes"),
    _counted("weight_change_seconds_total", "The time that this took", "weight_change_seconds"),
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
    _by("reward", "reward_replicas_lost_total", "Its replicas that died or failed", _lost_by_reward),
    _by_reward("reward_images_total", "Images scored", "images"),
    _by_reward("reward_calls_total", "Calls of the reward; divide the images for the batch size", "calls"),
    _by_reward("reward_failures_total", "Calls that raised, hung or gave no valid scores", "failures"),
    _by_reward("reward_unscored_total", "Images that it declined to score", "unscored"),
    _by_reward("reward_seconds_total", "Time in calls of the reward", "seconds"),
)
HISTOGRAMS = (
    Series("phase_seconds", "An answered request's time in each phase", ("phase",), _phases),
    Series("request_seconds", "Its time in the service", (), lambda status: {(): status["timings"][TOTAL]}),
)


@dataclass
class _StatusCollector(Collector):
    status: Status

    def collect(self) -> Iterator[Metric]:
        for series in SERIES:
            kind = CounterMetricFamily if series.name.endswith("_total") else GaugeMetricFamily
            family = kind(f"rlserve_{series.name}", series.help, labels=("application", *series.labels))
            for labels, value in series.read(self.status).items():
                family.add_metric((self.status["name"], *labels), float(value))
            yield family
        for each in HISTOGRAMS:
            histogram = HistogramMetricFamily(f"rlserve_{each.name}", each.help, labels=("application", *each.labels))
            for labels, times in each.read(self.status).items():
                buckets = [*times["buckets"].items(), ("+Inf", times["count"])]
                histogram.add_metric((self.status["name"], *labels), buckets, times["seconds"])
            yield histogram


def exposition(status: Status) -> bytes:
    """Prometheus' text format."""
    return generate_latest(_StatusCollector(status))


async def export_to_ray(status: Callable[[], Awaitable[Status]]) -> None:
    """Counters and histograms go as gauges: Ray's can't be set to a total, and show nothing until they first rise."""
    gauges: dict[str, Gauge] = {}
    while True:
        with contextlib.suppress(RLServeError):  # the publisher is restarting
            for family in _StatusCollector(await status()).collect():
                for sample in family.samples:
                    tags = {key: value for key, value in sample.labels.items() if key != "application"}  # Serve adds it
                    if sample.name not in gauges:
                        gauges[sample.name] = Gauge(sample.name, family.documentation, tuple(tags))  # type: ignore[arg-type]
                    gauges[sample.name].set(float(sample.value), tags)
        await asyncio.sleep(_PERIOD)

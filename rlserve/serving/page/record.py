"""All that the ingress remembers of answered requests, for the status, the metrics and the page.

The gateway owns one `LiveRecord`, and tells it of each answered request. The record is bounded, and starts empty with
each ingress. `request_phases` works out where a request's time went.
"""

import asyncio
import base64
import math
import time
import uuid
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from cachetools import FIFOCache

from rlserve.diffusion.plan import Plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.settings import ImageOptions, RolloutOptions
from rlserve.protocol.messages import MAX_PREVIEW_PROMPT, Preview, ShareSummary, VersionStack
from rlserve.protocol.replies import PHASES, WORK, PhaseTimes
from rlserve.serving.admission import Admission
from rlserve.serving.dispatch.dispatcher import TimedReply

SPANS = {"5m": 300, "1h": 3600, "24h": 86400}
MAX_CURVES = 24
MAX_VERSIONS = 500  # of one curve
POINTS = 60  # intervals in each span
# The histograms' bounds in seconds, which reach from a toy model's image to a training step of videos.
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500)
TOTAL = "total"  # a request's time in the service, which is every phase but travel
_RECENT = 100  # requests in a phase's recent mean
_SERVICE_PHASES = ("queue", *WORK)
_PRECEDENCE = ("denoise", "encode", "decode", "reward")  # a moment in several phases counts for the first of these
_QUEUE_PERIOD = 0.25  # seconds between readings of the queue
_MAX_TREE = 256  # samples in a tree that has a recipe, since one of them can only be made again with all the others


class Answered(NamedTuple):
    request: ImageRequest
    plan: Plan
    versions: VersionStack
    summaries: list[ShareSummary]  # in the plan's order
    timings: dict[str, float]


class LiveRecord:
    """Time by phase, throughput, the queue's length, rewards by version, and the latest `samples` previews."""

    def __init__(self, samples: int) -> None:
        self.id = uuid.uuid4().hex  # tells a page that the service has restarted
        self._began = time.monotonic()
        self._histograms = {phase: _Histogram() for phase in (*PHASES, TOTAL)}
        self._timelines = {name: Timeline(span) for name, span in SPANS.items()}
        # By reward and name, least recently scored first: for each version, the sum and the count of its scores.
        self._curves: FIFOCache[tuple[str, str], dict[int, tuple[float, int]]] = FIFOCache(MAX_CURVES)
        self._samples: deque[dict[str, Any]] = deque(maxlen=samples)  # as the page gets them
        self._count = 0

    def _now(self) -> float:
        return time.monotonic() - self._began

    def hear(self, answered: Answered) -> None:
        for phase, seconds in {**answered.timings, TOTAL: sum(answered.timings.values())}.items():
            self._histograms[phase].add(seconds)
        now = self._now()
        for timeline in self._timelines.values():
            timeline.answered(now, len(answered.plan), answered.timings)
        held_out = isinstance(answered.request, RolloutRequest) and answered.request.held_out
        name, version = _curve_of(answered.versions)
        for reward in {each for summary in answered.summaries for each in summary.rewards}:
            scores = [score for summary in answered.summaries for score in summary.rewards.get(reward, ())]
            self._add_scores(reward, name + ", held out" * held_out, version, list(filter(math.isfinite, scores)))
        for summary in answered.summaries:
            for preview in summary.previews:
                self._add_sample(answered, preview)

    def travelled(self, travels: Iterable[float]) -> None:
        """Adds the seconds that a client says its earlier replies took to reach it."""
        for seconds in travels:
            self._histograms["travel"].add(seconds)

    async def watch_queue(self, admission: Admission) -> None:
        while True:
            for timeline in self._timelines.values():
                timeline.read_queue(self._now(), admission.queued["samples"])
            await asyncio.sleep(_QUEUE_PERIOD)

    def phase_times(self) -> dict[str, PhaseTimes]:
        return {phase: histogram.status() for phase, histogram in self._histograms.items()}

    def _add_sample(self, answered: Answered, preview: Preview) -> None:
        members = (_scaled(f"{each.name}@{each.version}", scale) for each, scale in answered.versions)
        self._count += 1
        sample = {
            "number": self._count,
            "time": self._now(),
            "source": " + ".join(members) or "base model",
            "url": f"data:{preview.media_type};base64,{base64.b64encode(preview.file).decode()}",
            "prompt": preview.prompt,
            "seed": str(preview.seed),  # JavaScript would round a large number
            "rewards": {name: score for name, score in preview.rewards.items() if math.isfinite(score)},
            "recipe": _recipe(answered, preview),
        }
        self._samples.append(sample)

    def _add_scores(self, reward: str, name: str, version: int, scores: list[float]) -> None:
        if not scores:
            return
        curve = self._curves[reward, name] = self._curves.pop((reward, name), {})
        total, count = curve.get(version, (0.0, 0))
        curve[version] = (total + sum(scores), count + len(scores))
        if len(curve) > MAX_VERSIONS:
            del curve[min(curve)]

    def view(self, span: str, after: int = 0) -> dict[str, Any]:
        """What the page shows, as JSON. It leaves out the samples up to number `after`, which the page has."""
        now = self._now()
        return {
            "record": self.id,
            "uptime": now,
            "span": SPANS[span],
            "timeline": self._timelines[span].points(now),
            "curves": [
                {
                    "reward": reward,
                    "name": name,
                    "points": [[version, total / count, count] for version, (total, count) in sorted(curve.items())],
                }
                for (reward, name), curve in sorted(self._curves.items())
            ],
            "samples": [each for each in self._samples if each["number"] > after],
        }


def request_phases(shares: Iterable[TimedReply], began: float, ended: float) -> dict[str, float]:
    """Divides a request's time in the service into phases. All times are on one clock.

    Replicas work side by side, so the work is that of the one that worked longest. The rest of the time was queueing.
    """
    by_replica: defaultdict[str, list[TimedReply]] = defaultdict(list)
    for share in shares:
        by_replica[share.reply.summary.replica].append(share)
    works = (_work(own, began, ended) for own in by_replica.values())
    longest = max(works, key=lambda work: sum(work.values()), default=dict.fromkeys(WORK, 0.0))
    return {"queue": max(0.0, ended - began - sum(longest.values())), **longest}


def _work(shares: list[TimedReply], began: float, ended: float) -> dict[str, float]:
    """One replica's seconds by phase. Its shares overlap: they are batched, and one decodes while the next denoises.

    So each share's phases are laid end to end before its answer, and each moment is counted once.
    """
    edges: list[tuple[float, str, int]] = []
    for share in shares:
        end = min(share.answered_at, ended)
        for phase in reversed(WORK):
            start = max(began, end - share.reply.summary.seconds.get(phase, 0.0))
            if start < end:
                edges += (start, phase, 1), (end, phase, -1)
                end = start
    work = dict.fromkeys(WORK, 0.0)
    running: Counter[str] = Counter()
    for (moment, phase, change), (following, _, _) in pairwise(sorted(edges)):
        running[phase] += change
        if counted := next((each for each in _PRECEDENCE if running[each]), None):
            work[counted] += following - moment
    return work


def _scaled(name: str, scale: float) -> str:
    return name if scale == 1 else f"{name} ×{scale:g}"


def _curve_of(versions: VersionStack) -> tuple[str, int]:
    """The curve's name and the version. A stack counts for its latest member, which is likely the one in training."""
    if not versions:
        return "base model", 0
    (latest, scale), *others = sorted(versions, key=lambda member: member[0].published_at, reverse=True)
    name = _scaled(latest.name, scale)
    if others:
        name += f" with {' + '.join(sorted(_scaled(each.name, scale) for each, scale in others))}"
    return name, latest.version


def _recipe(answered: Answered, preview: Preview) -> dict[str, Any] | None:
    """What the page's form needs to make this sample again, or None if it can't. Its input images aren't kept.

    The recipe has only the settings that the request gave, since giving a default explicitly may change the result.
    Seeds are text, since JavaScript would round a large number.
    """
    request, plan = answered.request, answered.plan
    group = [each for each in plan.samples if each.group.id == preview.group]
    sample = next(each for each in group if (each.seed, each.noise_seed) == (preview.seed, preview.noise_seed))
    inputs, tree = sample.group.inputs, plan.sampling.branches
    texts = inputs.prompt, "" if inputs.negative_prompt is None else inputs.negative_prompt
    fits = all(isinstance(text, str) and len(text) <= MAX_PREVIEW_PROMPT for text in texts)
    if not fits or sample.latent is not None or (tree and len(group) > _MAX_TREE):
        return None
    settings = request.model_dump(include=set(ImageOptions.model_fields), exclude_none=True)
    found = {
        "prompt": inputs.prompt,
        "negative_prompt": inputs.negative_prompt if request.negative_prompt else None,
        "input_images": len(inputs.images),
        "settings": settings,
        "lora": [
            {"name": each.name, "version": each.version, "digest": each.digest, "scale": scale}
            for each, scale in answered.versions
        ],
    }
    if isinstance(request, RolloutRequest):
        own = RolloutOptions.model_fields.keys() - ImageOptions.model_fields.keys() - {"branches", "same_noise"}
        found["rollout"] = request.model_dump(include=own, exclude_none=True) | {"window": sample.group.window}
        found["noise"] = {"noise_seeds": [str(sample.noise_seed)]}
        if tree:
            found["noise"] |= {"branches": tree, "seeds": [str(each.seed) for each in group]}
            found["place"] = sample.leaf
    return found


class _Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self._seconds = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT)

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self._seconds += seconds
        self._recent.append(seconds)

    def status(self) -> PhaseTimes:
        *within, count = accumulate(self._counts)
        return {
            "count": count,
            "seconds": self._seconds,
            "recent_mean": sum(self._recent) / len(self._recent) if self._recent else None,
            "buckets": {f"{bound:g}": number for bound, number in zip(BOUNDS, within, strict=True)},
        }


@dataclass
class _Interval:
    samples: float = 0.0
    requests: int = 0
    seconds: Counter[str] = field(default_factory=Counter)  # by phase, summed over the requests
    queued: int = 0  # summed over the readings
    readings: int = 0


class Timeline:
    """Throughput, the queue and time by phase over the last `span` seconds. Times count from the record's start."""

    def __init__(self, span: float) -> None:
        self._width = span / POINTS
        self._intervals: dict[int, _Interval] = {}

    def answered(self, now: float, samples: int, timings: Mapping[str, float]) -> None:
        """Spreads the samples evenly over the request's time, so that a long rollout doesn't plot as a spike."""
        last = self._interval(now)
        last.requests += 1
        last.seconds.update(timings)
        began = max(now - sum(timings.values()), 0.0)
        if self._number(began) == self._number(now):
            last.samples += samples
            return
        for number in range(max(self._number(began), self._window(now).start), self._number(now) + 1):
            overlap = min(now, (number + 1) * self._width) - max(began, number * self._width)
            self._intervals.setdefault(number, _Interval()).samples += samples * overlap / (now - began)

    def read_queue(self, now: float, samples: int) -> None:
        interval = self._interval(now)
        interval.queued += samples
        interval.readings += 1

    def points(self, now: float) -> list[dict[str, Any]]:
        """Oldest first. `ago` is the seconds since the interval ended."""
        return [self._point(number, now) for number in self._window(now)]

    def _point(self, number: int, now: float) -> dict[str, Any]:
        interval = self._intervals.get(number) or _Interval()
        end = min(now, (number + 1) * self._width)
        elapsed = max(end - number * self._width, 1.0)  # an interval that has only just begun would give a wild rate
        requests = interval.requests
        return {
            "ago": now - end,
            "samples_per_second": interval.samples / elapsed,
            "queued": interval.queued / interval.readings if interval.readings else None,
            "requests": requests,
            "seconds": {phase: interval.seconds[phase] / requests for phase in _SERVICE_PHASES} if requests else None,
        }

    def _number(self, moment: float) -> int:
        return int(moment // self._width)

    def _window(self, now: float) -> range:
        return range(max(self._number(now) + 1 - POINTS, 0), self._number(now) + 1)

    def _interval(self, now: float) -> _Interval:
        if (number := self._number(now)) not in self._intervals:
            window = self._window(now)
            self._intervals = {key: each for key, each in self._intervals.items() if key in window}
            self._intervals[number] = _Interval()
        return self._intervals[number]

"""All that the page remembers of answered requests. It is bounded, and starts empty with each ingress."""

import base64
import math
import time
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from cachetools import LRUCache

from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.request import RolloutRequest
from rlserve.protocol.messages import Preview, VersionStack
from rlserve.serving.gateway import Answered
from rlserve.serving.page.timeline import Timeline
from rlserve.serving.page.trying import recipe

SPANS = {"5m": 300, "1h": 3600, "24h": 86400}
MAX_CURVES = 24
MAX_VERSIONS = 500  # of one curve
MAX_INPUT_BYTES = 128 << 20  # of the shown samples' input images


class _Shown(NamedTuple):
    number: int
    time: float
    source: str
    preview: Preview
    recipe: dict[str, Any] | None


class LiveRecord:
    def __init__(self, samples: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.id = uuid.uuid4().hex  # tells a page that the service has restarted
        self._clock = clock
        self._began = clock()
        self._timelines = {name: Timeline(span) for name, span in SPANS.items()}
        # By reward and name, least recently scored first: for each version, the sum and the count of its scores.
        self._curves: dict[tuple[str, str], dict[int, tuple[float, int]]] = {}
        self._samples: deque[_Shown] = deque(maxlen=samples)
        self._count = 0
        self.input_images: LRUCache[str, InputImage] = LRUCache(MAX_INPUT_BYTES, lambda image: image.array.nbytes)

    def _now(self) -> float:
        return self._clock() - self._began

    def hear(self, answered: Answered) -> None:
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

    def _add_sample(self, answered: Answered, preview: Preview) -> None:
        again, images = recipe(answered, preview)
        self._count += 1
        self._samples.append(_Shown(self._count, self._now(), _source(answered.versions), preview, again))
        for image in images:
            if image.key not in self.input_images and image.array.nbytes <= MAX_INPUT_BYTES:
                self.input_images[image.key] = InputImage(image.array)  # a copy: a view would pin its whole request
        shown = {key for each in self._samples if each.recipe for key in each.recipe["input_images"]}
        for key in self.input_images.keys() - shown:
            del self.input_images[key]

    def read_queue(self, samples: int) -> None:
        for timeline in self._timelines.values():
            timeline.read_queue(self._now(), samples)

    def _add_scores(self, reward: str, name: str, version: int, scores: list[float]) -> None:
        if not scores:
            return
        curve = self._curves.pop((reward, name), {})
        self._curves[reward, name] = curve
        total, count = curve.get(version, (0.0, 0))
        curve[version] = (total + sum(scores), count + len(scores))
        if len(curve) > MAX_VERSIONS:
            del curve[min(curve)]
        if len(self._curves) > MAX_CURVES:
            del self._curves[next(iter(self._curves))]

    def view(self, span: str, after: int = 0) -> dict[str, Any]:
        """As JSON. The page has the samples up to the number `after` already."""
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
            "samples": [_sample(each) for each in self._samples if each.number > after],
        }


def _sample(shown: _Shown) -> dict[str, Any]:
    preview = shown.preview
    return {
        "number": shown.number,
        "time": shown.time,
        "source": shown.source,
        "url": f"data:{preview.media_type};base64,{base64.b64encode(preview.file).decode()}",
        "prompt": preview.prompt,
        "seed": str(preview.seed),  # JavaScript would round a large number
        "rewards": {name: score for name, score in preview.rewards.items() if math.isfinite(score)},
        "recipe": shown.recipe,
    }


def _scaled(name: str, scale: float) -> str:
    return name if scale == 1 else f"{name} ×{scale:g}"


def _source(versions: VersionStack) -> str:
    return " + ".join(_scaled(f"{each.name}@{each.version}", scale) for each, scale in versions) or "base model"


def _curve_of(versions: VersionStack) -> tuple[str, int]:
    """A name and a version; 0 for the base model. A stack counts for its latest member, as the one in training."""
    if not versions:
        return "base model", 0
    (latest, scale), *others = sorted(versions, key=lambda member: member[0].published_at, reverse=True)
    name = _scaled(latest.name, scale)
    if others:
        name += f" with {' + '.join(sorted(_scaled(each.name, scale) for each, scale in others))}"
    return name, latest.version

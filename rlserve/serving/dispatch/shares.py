"""A request while it is dispatched, and how it is cut into shares."""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rlserve.diffusion.plan import Plan
from rlserve.protocol.messages import ShareReply, VersionStack
from rlserve.serving.dispatch.workloads import MOST_SAMPLES, Workload

if TYPE_CHECKING:
    from rlserve.serving.dispatch.replicas import ShareRun

_MOST_BYTES = 256 << 20
_SMALL_GROUP = 16  # it stays whole even if it shares no steps, so that its prompt is encoded once
_STRETCH = 1.25  # how far past its portion a replica goes to finish a group


@dataclass(eq=False)
class QueuedRequest:
    plan: Plan
    versions: VersionStack
    fetch: bool  # whether the ingress reads replies that are references
    workload: Workload
    arrived: float
    done: asyncio.Future[None]
    shares: list[Share] = field(default_factory=list)  # in the plan's order
    unanswered: set[Share] = field(default_factory=set)
    taken: int = 0  # samples that are in shares

    @property
    def left(self) -> int:
        return len(self.plan) - self.taken

    @property
    def full_weights(self) -> str | None:
        return next((version.digest for version, _ in self.versions if version.full), None)

    def take(self, samples: int) -> Share:
        share = Share(self, self.plan[self.taken : self.taken + samples])
        self.taken += samples
        self.workload.waiting -= samples
        self.shares.append(share)
        self.unanswered.add(share)
        return share


@dataclass(eq=False)
class Share:
    request: QueuedRequest
    plan: Plan
    runs: list[ShareRun] = field(default_factory=list)  # several, if a replica is late with it
    deaths: int = 0  # of replicas that were running it
    reply: ShareReply | None = None
    answered_at: float = 0.0


def unit_size(plan: Plan) -> int:
    """A tree is never split: replicas may round the steps that its samples share differently."""
    return math.prod(plan.sampling.branches or ())


def cut(plan: Plan, start: int, usual: int, portion: float) -> int:
    """How many samples from `start` make the next share.

    That is the `usual` number, or the replica's `portion` if less, moved to the end of a group where one is near.
    Samples that start from one latent share their first steps, so only the portion separates them.
    """
    most = min(MOST_SAMPLES, _MOST_BYTES // max(plan.sample_bytes, 1))
    wanted = max(1, min(usual, math.ceil(portion), most))
    if (unit := unit_size(plan)) > 1:
        return min(max(wanted // unit, 1) * unit, len(plan) - start)
    if (end := start + wanted) >= len(plan):
        return len(plan) - start

    samples = plan.samples
    group = samples[end].group.id
    first = next((i for i in range(end, start, -1) if samples[i - 1].group.id != group), start)
    if first > start:
        return first - start
    shared = samples[end].start == samples[end - 1].start
    reach = start + int(min(most, _STRETCH * (portion if shared else min(portion, max(usual, _SMALL_GROUP)))))
    for i in range(end + 1, reach + 1):
        if i == len(plan) or samples[i].group.id != group:
            return i - start
    return max(1, min(math.ceil(portion), most)) if shared and portion < len(plan) - start else wanted

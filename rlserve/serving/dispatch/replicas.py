"""What the dispatcher knows of one replica: what it runs, when it should be done, and whether it answers."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from rlserve.serving.dispatch.shares import Share


@dataclass(eq=False)
class ShareRun:
    """One attempt at a share."""

    share: Share
    replica: ReplicaLoad
    fill: float  # its part of the replica's window
    task: asyncio.Task[None] = field(init=False)
    started_at: float = 0.0
    scoring: bool = False  # it is taken to be waiting for its rewards, with the engine free for others

    @property
    def seconds(self) -> float:
        """That it should take of the replica's time; 0 if nobody knows yet."""
        speed = self.share.request.workload.speed(self.replica.id)
        return len(self.share.plan) / speed if speed else 0.0


@dataclass(eq=False)
class ReplicaLoad:
    id: str
    runs: dict[ShareRun, None] = field(default_factory=dict)  # oldest first
    fill: float = 0.0  # 1 when it has just enough to stay busy. Runs that are scoring don't count
    scoring: Counter[tuple[str, ...]] = field(default_factory=Counter)  # those runs, by their rewards
    samples: int = 0
    full_weights: str | None = None  # those of the last share that it was sent
    progress_at: float = 0.0  # its last answer, or when it last stopped being idle
    left_at: float | None = None  # when Serve stopped routing to it
    resting: bool = False  # it gets no work, until it answers a probe
    silent: bool = False  # it has left a probe unanswered
    computing: bool = False  # a probe since `progress_at` found its engine busy, so it isn't just waiting for rewards
    probing: bool = False
    probed_at: float = 0.0
    requests_at_death: int = 0  # that it was running when it failed
    crowd: int = 0  # those of them that had met a death before

    def start(self, run: ShareRun, now: float) -> None:
        if not self.runs:
            self.progressed(now)
        self.runs[run] = None
        run.started_at = now
        self.fill += run.fill
        self.samples += len(run.share.plan)
        self.full_weights = run.share.request.full_weights
        run.share.request.workload.running[self.id] += len(run.share.plan)
        run.share.runs.append(run)

    def end(self, run: ShareRun) -> None:
        del self.runs[run]
        if run.scoring:
            self.scoring -= Counter([run.share.plan.rewards])
        self.fill = round(self.fill - run.fill * (not run.scoring), 9) if self.runs else 0.0
        self.samples -= len(run.share.plan)
        running = run.share.request.workload.running
        running[self.id] -= len(run.share.plan)
        if not running[self.id]:
            del running[self.id]
        run.share.runs.remove(run)

    def note_scoring(self, run: ShareRun) -> None:
        run.scoring = True
        self.scoring[run.share.plan.rewards] += 1
        self.fill = round(self.fill - run.fill, 9)

    def is_held_by(self, rewards: tuple[str, ...], limit: float) -> bool:
        """Whether these rewards are behind, and it has all the work for them that it should."""
        if rewards not in self.scoring:
            return False
        return round(sum(run.fill for run in self.runs if run.share.plan.rewards == rewards), 9) >= limit

    def progressed(self, now: float) -> None:
        self.progress_at = now
        self.computing = False

    def expected_seconds(self) -> float:
        """From `progress_at` until it has answered all that it has; 0 if nobody knows yet."""
        seconds = [run.seconds for run in self.runs]
        if not seconds or not all(seconds):
            return 0.0
        return sum(seconds) + max(run.share.request.workload.reward_seconds for run in self.runs)

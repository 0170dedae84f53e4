"""When a replica is so late that another should run its shares too. Seeds make both answers the same."""

from collections.abc import Iterable, Iterator

from rlserve.serving.dispatch.replicas import ReplicaLoad, ShareRun
from rlserve.serving.dispatch.shares import Share

_MARGIN = 0.5  # seconds: less than this is noise, and not worth a second run
_PROBE_EVERY = 1.0


def needs_probe(replica: ReplicaLoad, now: float) -> bool:
    """A replica that is late may have stopped, or be slow, or only be waiting for a reward. A probe tells which."""
    waited = now - replica.progress_at
    if waited < _MARGIN or now - replica.probed_at < max(_PROBE_EVERY, min(waited / 4, 10)):
        return False
    return waited > replica.expected_seconds() + _MARGIN


def is_stuck(replica: ReplicaLoad, now: float) -> bool:
    """So late that its shares go ahead of the waiting work. A replica that has left can't be probed."""
    if not replica.computing and replica.left_at is None:
        return False
    if not (expected := replica.expected_seconds()):
        return False
    # Being known as slow earns it no more time than the others would get.
    expected *= min(1, max(run.share.request.workload.relative_speed(replica.id) for run in replica.runs))
    return now - replica.progress_at > 4 * expected + 10 * _MARGIN


def newly_scoring(replica: ReplicaLoad, replicas: int, now: float) -> Iterator[ShareRun]:
    """Runs with rewards that the engine should have finished well before now."""
    for run in replica.runs:
        if run.share.plan.rewards and not run.scoring and not replica.computing:
            workload = run.share.request.workload
            shares = max(1, workload.share_size(replica.id, replicas) / len(run.share.plan))
            if now - run.started_at > 4 * run.seconds * shares + _MARGIN:
                yield run


def takeovers(busy: Iterable[ReplicaLoad], idle: list[ReplicaLoad], now: float) -> Iterator[tuple[Share, ReplicaLoad]]:
    """Shares that an idle replica would finish much sooner. For when nothing else waits."""
    for replica in busy:
        if not idle:
            return
        if not (expected := replica.expected_seconds()):
            continue
        left = replica.progress_at + expected - now
        if replica.computing:
            left = abs(left)  # the later it is, the longer it is likely to take yet
        if left < _MARGIN or not (alone := [run.share for run in replica.runs if len(run.share.runs) == 1]):
            continue
        share = alone[-1]
        workload = share.request.workload
        other = max(idle, key=lambda each: workload.speed(each.id))
        seconds = len(share.plan) / workload.speed(other.id) + workload.reward_seconds
        if left > 2 * seconds + _MARGIN and other.full_weights == share.request.full_weights:
            idle.remove(other)
            yield share, other

"""How fast each replica makes a kind of sample, and so how much of it a replica should be given."""

from collections import Counter
from collections.abc import Hashable

from rlserve.diffusion.plan import Plan
from rlserve.protocol.messages import ShareReply

MOST_SAMPLES = 64  # in one share, which is what a replica's death costs
_SHARE_SECONDS = 0.5  # long enough that a share's call costs little beside it
_SECONDS_PER_REPLICA = 0.01  # with many replicas shares are longer, so the ingress makes about 100 calls a second
_CALL_SECONDS = 0.05
_MOST_SHARES = 16  # on one replica, however slow the rewards are
_FIRST_BATCH, _FIRST_VALUES = 16, 1 << 22  # a guess at the engine's batch, until a replica has told it
_NOISE = 0.2  # a speed this near the mean counts as the mean, so equal replicas get equal shares
_MEMORY = 60.0  # seconds for which a speed counts. A replica that was too slow to be used then gets another try


def workload_key(plan: Plan) -> Hashable:
    return plan.sizes, plan.sampling.steps, _passes(plan), plan.sampling.branches, plan.decodes, plan.rewards


def _passes(plan: Plan) -> int:
    return 2 if max(plan.sampling.guidance_scale or 0, plan.sampling.true_cfg_scale or 0) > 1 else 1


class Workload:
    """Samples that cost about the same. Speeds are in samples a second."""

    def __init__(self, plan: Plan) -> None:
        values = _passes(plan) * max(plan.sizes.latent_values, 1)
        self.work = values * plan.sampling.steps  # of one sample: what fairness counts
        self.waiting = 0  # samples
        self.running: Counter[str] = Counter()  # samples, by replica
        self.reward_seconds = 0.0  # that a share waits for its scores, while its replica is free for others
        self._batch = max(1, min(_FIRST_BATCH, _FIRST_VALUES // values))
        self._speeds: dict[str, float] = {}
        self._measured_at: dict[str, float] = {}
        self._mean = 0.0

    def speed(self, replica: str) -> float:
        """0 until some replica has been measured."""
        return self._mean * self.relative_speed(replica)

    def relative_speed(self, replica: str) -> float:
        ratio = self._speeds[replica] / self._mean if replica in self._speeds else 1.0
        return 1.0 if abs(ratio - 1) < _NOISE else ratio

    def share_size(self, replica: str, replicas: int) -> int:
        """Whole batches, and at least one."""
        seconds = max(_SHARE_SECONDS, _SECONDS_PER_REPLICA * replicas)
        return min(self._batch * max(1, round(self.speed(replica) * seconds / self._batch)), MOST_SAMPLES)

    def fill(self, replica: str, replicas: int, samples: int) -> float:
        """A share's part of what keeps a replica busy: one that runs, the next, and those that travel or are scored.

        A long share counts as a usual one, so that the next is there when it ends, and a new request can get in.
        """
        size = self.share_size(replica, replicas)
        away = self.speed(replica) * (_CALL_SECONDS + self.reward_seconds)
        return min(samples / size, 1) / min(2 + round(away / size), _MOST_SHARES)

    def portion(self, replica: str, replicas: int) -> float:
        """The samples that a replica should still get, so that all replicas finish together."""
        total = self.waiting + self.running.total()
        return total * self.relative_speed(replica) / replicas - self.running[replica]

    def would_finish_last(self, replica: str, replicas: int, samples: int) -> bool:
        """Whether this replica is so slow that these samples had better wait for another."""
        if (speed := self.relative_speed(replica)) >= 1:
            return False
        others = (self.waiting + self.running.total()) / replicas + samples
        return (self.running[replica] + samples) / speed > others

    def answered(self, reply: ShareReply, samples: int, now: float) -> None:
        self._batch = reply.batch_size or self._batch
        self.reward_seconds += (reply.summary.seconds.get("reward", 0.0) - self.reward_seconds) / 4
        if reply.own_seconds > 0:
            self._measured(reply.summary.replica, samples / reply.own_seconds, now, min(1, samples / self._batch))

    def _measured(self, replica: str, speed: float, now: float, weight: float) -> None:
        before = self._speeds.get(replica, speed)
        self._speeds[replica] = before * (speed / before) ** (weight / 2)
        self._measured_at[replica] = now
        self._average()

    def no_faster_than(self, replica: str, speed: float, now: float) -> None:
        """For a replica that another has overtaken, and that so gives no answer to measure."""
        if speed < self.speed(replica):
            self._speeds[replica] = speed
            self._measured_at[replica] = now
            self._average()

    def forget(self, replica: str) -> None:
        if self._speeds.pop(replica, None):
            del self._measured_at[replica]
            self._average()

    def forget_old(self, now: float) -> None:
        for replica in [each for each, at in self._measured_at.items() if now - at > _MEMORY]:
            if not self.running[replica]:
                self.forget(replica)

    def _average(self) -> None:
        if self._speeds:
            self._mean = sum(self._speeds.values()) / len(self._speeds)

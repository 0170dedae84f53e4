"""The way in for samples: admit, resolve the version, dispatch. HTTP and Ray clients both use it."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from rlserve.config import DEFAULT_ADAPTER, ServeConfig
from rlserve.diffusion.packing import Packed
from rlserve.diffusion.plan import Plan, check_prompt_lengths, check_rewards, make_plan
from rlserve.diffusion.request import ImageRequest
from rlserve.diffusion.settings import fingerprint
from rlserve.diffusion.timings import TimedShare, request_phases
from rlserve.errors import (
    DeadlineError,
    InvalidRequestError,
    RLServeError,
    TooLargeError,
)
from rlserve.lora.formats import read_adapter
from rlserve.protocol.api import PublisherApi, WorkerApi
from rlserve.protocol.messages import (
    Admitted,
    Lora,
    LoraStack,
    ModelInfo,
    PackedWeights,
    PublishOptions,
    SampleReply,
    Sender,
    ShareSummary,
    Version,
    VersionStack,
)
from rlserve.protocol.replies import AdapterStatus, CallerStatus, IngressStatus, Status
from rlserve.protocol.reward_inputs import ImageSize, ImageStack, RewardRequest
from rlserve.serving import rpc
from rlserve.serving.admission import Admission
from rlserve.serving.dispatch import Dispatcher, TimedReply
from rlserve.serving.notices import StartErrors, notices
from rlserve.serving.paths import PathAdapters
from rlserve.serving.request_times import RequestTimes
from rlserve.serving.rewards.caller import RewardCaller
from rlserve.serving.uploads import uploaded
from rlserve.waiting import Signal, all_of, countdown, removal, retry, retry_change, spawn, within
from rlserve.weights.value import Weights


# MERGED: The attempts at requests under way in the ingress: what a sleep must wait for, and which leases must last.
@dataclass(eq=False)
class Attempt:
    """A retry may begin before the attempt that it repeats has ended. Both then share one lease."""

    lease: str | None  # None for the base model
    linger: float = 0.0  # seconds that the lease should outlast the attempt


class Attempts:
    def __init__(self) -> None:
        self._current: set[Attempt] = set()
        self._must_finish: set[Attempt] = set()  # before the service may sleep
        self._sharing: Counter[str] = Counter()  # attempts, by lease
        self._versions: dict[str, Version] = {}  # by lease, while any attempt needs it
        self._release_at: dict[str, float] = {}
        self._releasing: set[str] = set()  # on their way to the publisher
        self._changed = Signal()

    @contextlib.contextmanager
    def running(self, lease: str | None) -> Iterator[Attempt]:
        attempt = Attempt(lease)
        self._current.add(attempt)
        if lease is not None:
            self._sharing[lease] += 1
        try:
            yield attempt
        finally:
            self._current.remove(attempt)
            self._must_finish.discard(attempt)
            if lease is not None:
                self._release_at[lease] = max(self._release_at.get(lease, 0), time.monotonic() + attempt.linger)
                self._sharing[lease] -= 1
                if not self._sharing[lease]:
                    del self._sharing[lease]
                    self._versions.pop(lease, None)
            self._changed.notify()

    async def after_release(self, attempt: Attempt, timeout: float) -> None:
        """A release that is on its way could overtake this attempt's admission, and so end its lease."""
        await self._changed.until(lambda: attempt.lease not in self._releasing, timeout)

    def admitted(self, attempt: Attempt, version: Version | None) -> None:
        self._must_finish.add(attempt)
        if attempt.lease is not None and version is not None:
            self._versions[attempt.lease] = version

    async def drained(self, timeout: float) -> bool:
        """Call it once the publisher refuses new requests. Those that it refuses from then on don't count as work."""
        self._must_finish |= self._current  # the publisher's yes may still be on its way to them
        return await self._changed.until(lambda: not self._must_finish, timeout)

    async def report(self, send: Callable[[dict[str, Version], list[str]], Awaitable[object]], renew: bool) -> bool:
        """Sends the leases in use and those that have ended, if any has ended or to `renew`. Gives whether it did."""
        now = time.monotonic()
        ended = [lease for lease, due in self._release_at.items() if due <= now and lease not in self._sharing]
        if not ended and not (renew and self._versions):
            return False
        for lease in ended:
            del self._release_at[lease]
        self._releasing = set(ended)
        try:
            await send(dict(self._versions), ended)
        finally:
            self._releasing = set()
            self._changed.notify()
        return True


# MERGED: Which versions may run together.
def check_stack(versions: VersionStack, config: ServeConfig) -> None:
    """Refuses a stack that no replica could run, or in which a member would have no effect."""
    seen = set()
    for version, scale in versions:
        label = f"{version.name} v{version.version}"
        if version.full and scale != 1:
            raise InvalidRequestError(f"{label} is full weights, which have no scale", "scale")
        if label in seen:
            raise InvalidRequestError(f"lora names {label} twice; for more strength, give it a scale", "lora")
        seen.add(label)
    if len(full := [version.name for version, _ in versions if version.full]) > 1:
        raise InvalidRequestError(f"{' and '.join(full)} are each full weights; a stack takes only one such", "lora")
    if (count := len({version.digest for version, _ in versions})) > config.max_cpu_loras:
        raise InvalidRequestError(f"the stack has {count} members; max_cpu_loras is {config.max_cpu_loras}", "lora")


T = TypeVar("T")
_LINGER = 3.0  # a reference dies with its worker, so the lease stays until its caller has read it or retried
CONTROL_TIMEOUT = 120.0  # for calls that wait only for the publisher, which restarts in seconds


class Answered(NamedTuple):
    request: ImageRequest
    plan: Plan
    versions: VersionStack
    summaries: list[ShareSummary]  # in the plan's order
    timings: dict[str, float]


class Gateway:
    def __init__(
        self,
        config: ServeConfig,
        model_info: ModelInfo,
        publisher: PublisherApi,
        workers: WorkerApi,
        routable: Callable[[], Collection[str]],
        rewards: Mapping[str, RewardCaller] | None = None,
    ) -> None:
        """`routable` gives the ids of the workers that a call can reach now."""
        self.config = config
        self.model_info = model_info
        self.admission = Admission(config)
        self.times = RequestTimes()
        # Each hears of every answered request.
        self.listeners: list[Callable[[Answered], None]] = [lambda answered: self.times.answered(answered.timings)]
        self._publisher = publisher
        self._dispatcher = Dispatcher(workers, routable)
        self._rewards = rewards or {}
        self._attempts = Attempts()
        self._start_errors = StartErrors(config.name)
        self._by_path = PathAdapters(self)
        spawn(self._keep_leases())

    async def ask(self, call: Callable[[PublisherApi], Awaitable[T]], timeout: float = CONTROL_TIMEOUT) -> T:
        """Calls the publisher, through any restart of it."""
        return await retry(lambda: call(self._publisher), timeout, "the publisher")

    async def change(self, call: Callable[[PublisherApi], Awaitable[T]], timeout: float = CONTROL_TIMEOUT) -> T:
        """`ask` for a call that changes the service: if its outcome is unknown, the error says so."""
        return await retry_change(lambda: call(self._publisher), timeout, "the publisher")

    async def sample(
        self,
        request: ImageRequest,
        stack: LoraStack,
        key: str,
        timeout: float | None = None,
        caller: str = "",
        travels: Sequence[float] = (),
        fetch: bool = False,
    ) -> SampleReply:
        """The batch's packed pieces in order: as references where they are large, unless `fetch`.

        An empty `stack` is the base model, and a member without a name is the start-up adapter.
        A retry repeats its `key`. `travels` are the seconds that this client's earlier replies took to reach it.
        """
        self.times.travelled(travels)
        clock = asyncio.get_running_loop().time  # the dispatcher's
        began = clock()
        plan = replace(make_plan(request, self.model_info.profile, self.config), caller=caller)
        timeout = timeout or self.config.request_timeout
        resolved = False

        def waiting_for() -> str:
            if not resolved:
                return "the publisher, or room for the weights in the object store"
            scores = f" and their scores from the reward {' and '.join(plan.rewards)}" if plan.rewards else ""
            return f"{len(plan)} samples{scores}{'' if self._dispatcher.has_replicas else ', with no replica ready'}"

        async def run() -> tuple[VersionStack, list[TimedReply]]:
            nonlocal resolved
            versions = await self._resolve(stack, attempts)
            resolved = True
            return versions, await self._dispatcher.run(plan, versions, fetch)

        with self.admission.admit(plan), contextlib.ExitStack() as running:
            # Callers choose their keys. One that is used again for another adapter or version must not find this lease.
            leases = [f"{key}/{fingerprint(member.model_dump())}" for member in stack]
            attempts = [running.enter_context(self._attempts.running(lease)) for lease in leases or (None,)]
            versions, replies = await within(timeout, waiting_for, run())
            pieces = [reply.piece for reply, _ in replies]
            if not all(isinstance(piece, Packed) for piece in pieces):
                for attempt in attempts:
                    attempt.linger = _LINGER
        summaries = [reply.summary for reply, _ in replies]
        timed = [TimedShare(reply.summary.replica, reply.summary.seconds, at) for reply, at in replies]
        timings = request_phases(timed, began, clock())
        for listener in self.listeners:
            listener(Answered(request, plan, versions, summaries, timings))
        return SampleReply(pieces, timings)

    async def reward(
        self, name: str, images: list[ImageStack], request: RewardRequest, timeout: float, caller: str = ""
    ) -> list[float]:
        """Scores images that are in the object store already."""
        sizes = [stack.size for stack in images for _ in stack.indices]
        self.check_reward(name, request, len(sizes))
        return await self.score(name, request, sizes, lambda: asyncio.sleep(0, images), timeout, caller)

    def check_reward(self, name: str, request: RewardRequest, images: int) -> None:
        """What can be refused without looking at an image."""
        check_rewards([name], self.config)
        request.check_count(images)
        if images > self.config.max_samples:
            raise TooLargeError(f"{images} images in one request; max_samples is {self.config.max_samples}", "images")
        check_prompt_lengths(request.prompts, self.config)

    async def score(
        self,
        name: str,
        request: RewardRequest,
        sizes: list[ImageSize],
        load: Callable[[], Awaitable[list[ImageStack]]],
        timeout: float | None,
        caller: str = "",
    ) -> list[float]:
        """`sizes` has one for each image. `load` gives the images, and is called only once they are admitted."""
        for size in sizes:
            if size.pixels > (limit := self.config.max_pixels):
                raise TooLargeError(f"{size.pixels} pixels in one image; max_pixels is {limit}", "images")
            if size.frames and size.all_pixels > (limit := self.config.max_video_pixels):
                raise TooLargeError(f"{size.all_pixels} pixels in one video; max_video_pixels is {limit}", "images")

        async def run() -> list[float]:
            await self._admit(uuid.uuid4().hex, None)  # refuses unless the service is awake
            self._attempts.admitted(attempt, None)
            images = await load()
            reward = self._rewards[name]
            results = await all_of(reward.score(each.data, *request.rows(each.indices), caller) for each in images)
            scores: dict[int, float] = {}
            for stack, values in zip(images, results, strict=True):
                scores.update(zip(stack.indices, values, strict=True))
            return [scores[index] for index in range(len(sizes))]

        nbytes = 3 * sum(size.all_pixels for size in sizes)
        self.admission.require_room(len(sizes), nbytes, caller)
        with self.admission.admitted(len(sizes), nbytes, caller), self._attempts.running(None) as attempt:
            what = f"{len(sizes)} scores from the reward {name}"
            return await within(timeout or self.config.request_timeout, what, run())

    async def _resolve(self, stack: LoraStack, attempts: list[Attempt]) -> VersionStack:
        """Resolves and leases each member, once."""

        async def resolve(member: Lora | None, attempt: Attempt) -> Admitted:
            await self._attempts.after_release(attempt, CONTROL_TIMEOUT)
            admitted = await self._admit(attempt.lease or uuid.uuid4().hex, member)
            self._attempts.admitted(attempt, admitted.version)
            return admitted

        admitted = await all_of(map(resolve, stack or [None], attempts))
        members = zip(stack, (each.version for each in admitted), strict=False)
        versions = tuple((version, self._scale(member, version)) for member, version in members if version is not None)
        check_stack(versions, self.config)
        if not all(each.ready for each in admitted):
            pairs = zip(attempts, admitted, strict=True)
            turn = {attempt.lease: each.version for attempt, each in pairs if attempt.lease and each.version}
            while not await self.ask(lambda publisher: publisher.take_turn(turn), self.config.request_timeout):
                pass
        return versions

    def _scale(self, member: Lora, version: Version) -> float:
        is_default = version.name == DEFAULT_ADAPTER and self.has_default and not version.full
        usual = self.config.lora_scale if is_default else 1.0
        return usual if member.scale is None else member.scale

    @property
    def has_default(self) -> bool:
        return self.config.lora_path is not None and self.config.lora_backend == "peft"

    async def _admit(self, key: str, lora: Lora | None) -> Admitted:
        optional = lora is not None and not lora.model_dump(exclude_none=True)  # then the base model will do
        if lora is not None and lora.local_path is not None:
            return await self._by_path.admit(key, lora, lora.local_path)
        if lora is not None and lora.name is None:
            if not optional and (lora.int_id or not self.has_default):
                raise InvalidRequestError("say which adapter: lora needs a name or a local_path", "lora")
            lora = lora.model_copy(update={"name": DEFAULT_ADAPTER}) if self.has_default else None
        return await self.ask(lambda publisher: publisher.admit(key, lora, optional), self.config.request_timeout)

    async def read(self, path: Path) -> Weights:
        limit = self.config.max_adapter_bytes
        return await asyncio.to_thread(read_adapter, path, table=self.model_info.table, max_bytes=limit)

    async def publish(
        self, name: str, weights: Weights, options: PublishOptions, sender: Sender | None = None
    ) -> AdapterStatus:
        packed = [await rpc.put(PackedWeights.of(weights))]

        async def attempt(publisher: PublisherApi) -> AdapterStatus:
            async with uploaded(publisher, weights):
                return await publisher.publish(name, packed, options, sender)

        return await self.change(attempt, self.config.request_timeout)

    async def _keep_leases(self) -> None:
        """Renews and releases in bulk, off the requests' path."""
        renewed = 0.0
        while True:
            await asyncio.sleep(0.25)
            now = time.monotonic()
            with contextlib.suppress(RLServeError):  # what isn't released expires
                due = now - renewed > self.config.lease_seconds / 4
                if await self._attempts.report(
                    lambda *leases: self.ask(lambda publisher: publisher.renew(*leases)), due
                ):
                    renewed = now

    async def remove(self, name: str) -> None:
        await retry_change(removal(lambda: self._publisher.remove(name)), CONTROL_TIMEOUT, "the publisher")

    async def sleep(self, timeout: float | None = None) -> None:
        timeout = timeout or self.config.request_timeout
        left = countdown(timeout)
        try:
            await self.change(lambda publisher: publisher.set_mode("draining", timeout), timeout)
            if not await self._attempts.drained(left()):
                samples = self.admission.queued["samples"]
                raise DeadlineError(f"waited {timeout:g} s for {samples} samples to finish; the service stays awake")
            await self.change(lambda publisher: publisher.set_mode("asleep", left()), left() + 1)
        except BaseException:
            # A service left draining would refuse every request. A publisher that doesn't answer hears this later.
            await asyncio.wait([spawn(self.ask(lambda publisher: publisher.stop_draining()))], timeout=1)
            raise

    async def wake(self, timeout: float | None = None) -> None:
        timeout = timeout or self.config.request_timeout
        await self.change(lambda publisher: publisher.set_mode("awake", timeout), timeout + 1)

    async def status(self, timeout: float = CONTROL_TIMEOUT) -> Status:
        waiting = self._dispatcher.waiting()
        own = IngressStatus(
            name=self.config.name,
            queued=dict(self.admission.queued),
            queue_limits={"samples": self.config.max_queued_samples, "bytes": self.config.max_queued_bytes},
            samples=dict(self.admission.totals),
            last_incidents=dict(self.admission.last_incidents),
            samples_per_second=self.admission.samples_per_second(),
            timings=self.times.status(),
            callers=[
                CallerStatus(name=name, samples=queued["samples"], waiting=waiting[name])
                for name, queued in self.admission.callers.items()
            ],
        )
        status = await self.ask(lambda publisher: publisher.status(own), timeout)
        self._start_errors.add_to(status)
        return status | {"notices": notices(status, self.config, time.time())}

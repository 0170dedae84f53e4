"""What the ingress does with each call, whether it came over HTTP or from a Ray client.

A request for samples is planned, admitted, resolved to leased versions, and handed to the dispatcher.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

from rlserve import errors
from rlserve.config import DEFAULT_ADAPTER, ServeConfig
from rlserve.diffusion.plan import Plan, check_group, check_prompt_lengths, check_rewards, make_plan
from rlserve.diffusion.request import ImageRequest
from rlserve.diffusion.settings import fingerprint
from rlserve.lora.formats import adapter_files, file_signature, read_adapter
from rlserve.protocol import messages
from rlserve.protocol.api import PublisherApi, WorkerApi
from rlserve.protocol.replies import AdapterStatus, CallerStatus, IngressStatus, Scores, Status
from rlserve.protocol.reward_inputs import ImageSize, ImageStack, Outputs, RewardRequest
from rlserve.serving import rpc
from rlserve.serving.admission import Admission
from rlserve.serving.dispatch.dispatcher import Dispatcher, TimedReply
from rlserve.serving.notices import StartErrors, notices
from rlserve.serving.page.record import Answered, LiveRecord, request_phases
from rlserve.serving.rewards.caller import RewardCaller
from rlserve.serving.uploads import uploaded_buckets
from rlserve.waiting import Signal, all_of, countdown, removal, retry, retry_change, spawn, within
from rlserve.weights.value import Weights

T = TypeVar("T")
# Seconds that a lease is kept after a reply of object references: if their worker dies, the client has to retry.
_LINGER = 3.0
_SETTLE = 2.0  # seconds for which a file must be unchanged before its signature is trusted
CONTROL_TIMEOUT = 120.0  # for calls that wait only for the publisher, which restarts in seconds


class Gateway:
    def __init__(
        self,
        config: ServeConfig,
        model_info: messages.ModelInfo,
        publisher: PublisherApi,
        workers: WorkerApi,
        routable: Callable[[], Collection[str]],
        rewards: Mapping[str, RewardCaller] | None = None,
    ) -> None:
        """`routable` gives the ids of the workers that a call can reach now."""
        self.config = config
        self.model_info = model_info
        self.admission = Admission(config)
        self.record = LiveRecord(config.page_samples)
        self._publisher = publisher
        self._routable = routable
        self._dispatcher = Dispatcher(workers, routable)
        self._rewards = rewards or {}
        self._attempts = _Attempts()
        self._start_errors = StartErrors(config.name)
        self._has_default = config.lora_path is not None and config.lora_backend == "peft"
        self._by_signature: LRUCache[Hashable, messages.Version] = LRUCache(256)  # those read from a path
        spawn(self._attempts.keep_leases(publisher, config.lease_seconds))

    async def sample(
        self,
        request: ImageRequest,
        stack: messages.LoraStack,
        key: str,
        timeout: float | None = None,
        caller: str = "",
        travels: Sequence[float] = (),
        fetch: bool = False,
    ) -> messages.SampleReply:
        """Gives the batch's packed pieces in order. Large ones are object references, unless `fetch` is set.

        An empty `stack` is the base model, and a member without a name is the start-up adapter.
        A retry repeats its `key`. `travels` are the seconds that this client's earlier replies took to reach it.
        """
        self.record.travelled(travels)
        clock = asyncio.get_running_loop().time  # the same clock as the dispatcher's
        began = clock()
        plan = replace(make_plan(request, self.model_info.profile, self.config), caller=caller)
        timeout = timeout or self.config.request_timeout
        # Callers choose their keys. A key that is used again for another adapter or version must not find this lease.
        leases = [f"{key}/{fingerprint(member.model_dump())}" for member in stack]
        with self.admission.admit(plan), self._attempts.running(leases) as attempt:
            work = self._run(plan, stack, attempt, fetch)
            versions, replies = await within(timeout, lambda: self._waiting_for(plan, attempt), work)
            pieces = [reply.piece for reply, _ in replies]
            if not all(isinstance(piece, messages.Packed) for piece in pieces):
                attempt.linger = _LINGER
        summaries = [reply.summary for reply, _ in replies]
        timings = request_phases(replies, began, clock())
        self.record.hear(Answered(request, plan, versions, summaries, timings))
        return messages.SampleReply(pieces, timings)

    async def _run(
        self, plan: Plan, stack: messages.LoraStack, attempt: _Attempt, fetch: bool
    ) -> tuple[messages.VersionStack, list[TimedReply]]:
        """Resolves and leases each member of the stack, once, and has the replicas sample with those versions."""
        admissions = [self._admit(attempt, lease, member) for lease, member in zip(attempt.leases, stack, strict=True)]
        admitted = await all_of(admissions or [self._admit(attempt)])
        members = zip(stack, (each.version for each in admitted), strict=False)
        versions = tuple((version, self._scale(member, version)) for member, version in members if version is not None)
        _check_stack(versions, self.config)
        if not all(each.ready for each in admitted):  # some whole tensors must first get room in the object store
            turn = {lease: each.version for lease, each in zip(attempt.leases, admitted, strict=True) if each.version}
            while not await self.ask(lambda publisher: publisher.take_turn(turn), self.config.request_timeout):
                pass
        attempt.dispatched = True
        return versions, await self._dispatcher.run(plan, versions, fetch)

    async def _admit(
        self, attempt: _Attempt, lease: str | None = None, lora: messages.Lora | None = None
    ) -> messages.Admitted:
        """Has the publisher lease one member's version. Without a `lora`, it only checks that the service is awake."""
        await self._attempts.after_release(lease)
        key = lease or uuid.uuid4().hex
        if lora is not None and lora.local_path is not None:
            admitted = await self._admit_path(key, lora, lora.local_path)
        else:
            optional = lora is not None and not lora.model_dump(exclude_none=True)  # then the base model will do
            if lora is not None and lora.name is None:
                if not optional and (lora.int_id or not self._has_default):
                    raise errors.InvalidRequestError("say which adapter: lora needs a name or a local_path", "lora")
                lora = lora.model_copy(update={"name": DEFAULT_ADAPTER}) if self._has_default else None
            timeout = self.config.request_timeout
            admitted = await self.ask(lambda publisher: publisher.admit(key, lora, optional), timeout)
        self._attempts.admitted(attempt, lease, admitted.version)
        return admitted

    async def _admit_path(self, key: str, lora: messages.Lora, given: str) -> messages.Admitted:
        """Leases the version that the path holds, and first publishes it if its files have changed."""
        if lora.version is not None:
            raise errors.InvalidRequestError("give a version or a local_path, not both", "lora")
        path = allowed_path(given, self.config.lora_dirs)
        name = lora.name or re.sub(r"[^A-Za-z0-9._-]", "-", path.name).lstrip("._-")[:128]
        lora = lora.model_copy(update={"name": messages.check_name(name)})

        signature = file_signature(path, _SETTLE)
        if (known := self._by_signature.get((name, lora.int_id, signature))) and lora.digest in (None, known.digest):
            exact = lora.model_copy(update={"version": known.version, "digest": known.digest})
            with contextlib.suppress(errors.ConflictError, errors.GoneError, errors.NotFoundError, errors.StorageError):
                return await self.ask(lambda publisher: publisher.admit(key, exact), self.config.request_timeout)
        weights = await self.read(path)
        digest = await asyncio.to_thread(lambda: weights.digest)
        admitted = await self._send(weights, lambda packed: self._publisher.admit_path(key, lora, packed, str(path)))
        # A retry keeps its first attempt's version, which may not be what the path holds.
        version = admitted.version
        if signature and version and version.digest == digest and file_signature(path, _SETTLE) == signature:
            self._by_signature[name, lora.int_id, signature] = version
        return admitted

    def _scale(self, member: messages.Lora, version: messages.Version) -> float:
        is_default = version.name == DEFAULT_ADAPTER and self._has_default and not version.full
        usual = self.config.lora_scale if is_default else 1.0
        return usual if member.scale is None else member.scale

    def _waiting_for(self, plan: Plan, attempt: _Attempt) -> str:
        if not attempt.dispatched:
            return "the publisher, or room for the weights in the object store"
        scores = f" and their scores from the reward {' and '.join(plan.rewards)}" if plan.rewards else ""
        return f"{len(plan)} samples{scores}{'' if self._routable() else ', with no replica ready'}"

    async def reward(
        self, name: str, images: list[ImageStack], request: RewardRequest, timeout: float, caller: str = ""
    ) -> Scores:
        """Scores images that are in the object store already."""
        sizes = [stack.size for stack in images for _ in stack.indices]
        self.check_reward(name, request, len(sizes))
        return await self.score(name, request, sizes, lambda: asyncio.sleep(0, images), timeout, caller)

    def check_reward(self, name: str, request: RewardRequest, images: int) -> None:
        """Makes the checks of a reward request that don't need its images."""
        check_rewards([name], self.config)
        request.check_count(images)
        if images > self.config.max_samples:
            raise errors.TooLargeError(
                f"{images} images in one request; max_samples is {self.config.max_samples}", "images"
            )
        check_prompt_lengths(request.prompts, self.config)
        check_group(name, images, self.config)
        if (most := max(map(len, request.input_images or [[]]))) > (limit := self.config.max_input_images):
            raise errors.TooLargeError(f"an image has {most} input images; max_input_images is {limit}", "input_images")

    async def score(
        self,
        name: str,
        request: RewardRequest,
        sizes: list[ImageSize],
        load: Callable[[], Awaitable[list[ImageStack]]],
        timeout: float | None,
        caller: str = "",
    ) -> Scores:
        """Admits and scores images of these `sizes`. `load` gives the images, and is called only after admission."""
        for size in sizes:
            if size.pixels > (limit := self.config.max_pixels):
                raise errors.TooLargeError(f"{size.pixels} pixels in one image; max_pixels is {limit}", "images")
            if size.frames and size.all_pixels > (limit := self.config.max_video_pixels):
                raise errors.TooLargeError(
                    f"{size.all_pixels} pixels in one video; max_video_pixels is {limit}", "images"
                )

        async def run() -> Scores:
            await self._admit(attempt)  # refuses unless the service is awake
            images = await load()
            alike = len(images) == 1 and all(each == request.prompts[0] for each in request.prompts)
            if self.config.rewards[name].per_group and not alike:
                problem = "so a request is one group: images of one prompt and one size"
                raise errors.InvalidRequestError(f"the reward {name} has per_group, {problem}", "images")
            reward = self._rewards[name]
            calls = (reward.score(each.data, [request.row(i) for i in each.indices], caller) for each in images)
            found: dict[int, Outputs] = {}
            for stack, results in zip(images, await all_of(calls), strict=True):
                found.update(zip(stack.indices, results, strict=True))
            outputs = [found[index] for index in range(len(sizes))]
            scores = Scores(name=name, rewards=[each.pop(name) for each in outputs])
            return scores | {"outputs": outputs} if any(outputs) else scores

        inputs = {each for own in request.input_images or () for each in own}
        nbytes = 3 * sum(size.all_pixels for size in sizes) + sum(each.array.nbytes for each in inputs)
        self.admission.require_room(len(sizes), nbytes, caller)
        with self.admission.admitted(len(sizes), nbytes, caller), self._attempts.running([]) as attempt:
            what = f"{len(sizes)} scores from the reward {name}"
            return await within(timeout or self.config.request_timeout, what, run())

    async def ask(self, call: Callable[[PublisherApi], Awaitable[T]], timeout: float = CONTROL_TIMEOUT) -> T:
        """Calls the publisher, and retries while it restarts."""
        return await retry(lambda: call(self._publisher), timeout, "the publisher")

    async def change(self, call: Callable[[PublisherApi], Awaitable[T]], timeout: float = CONTROL_TIMEOUT) -> T:
        """`ask` for a call that changes the service: if its outcome is unknown, the error says so."""
        return await retry_change(lambda: call(self._publisher), timeout, "the publisher")

    async def read(self, path: Path) -> Weights:
        limit = self.config.max_adapter_bytes
        return await asyncio.to_thread(read_adapter, path, table=self.model_info.table, max_bytes=limit)

    async def publish(
        self, name: str, weights: Weights, options: messages.PublishOptions, sender: messages.Sender | None = None
    ) -> AdapterStatus:
        return await self._send(weights, lambda packed: self._publisher.publish(name, packed, options, sender))

    async def _send(self, weights: Weights, publish: Callable[[list[Any]], Awaitable[T]]) -> T:
        """Puts the weights into the object store for `publish`. Each attempt uploads their buckets again."""
        packed = [await rpc.put(messages.PackedWeights.of(weights))]

        async def attempt(publisher: PublisherApi) -> T:
            if weights.whole is None or not weights.whole.held:  # without buffers, their sender has uploaded them
                return await publish(packed)
            async with uploaded_buckets(publisher, weights.whole.buckets(), weights.whole.nbytes):
                return await publish(packed)

        return await self.change(attempt, self.config.request_timeout)

    async def remove(self, name: str) -> None:
        await retry_change(removal(lambda: self._publisher.remove(name)), CONTROL_TIMEOUT, "the publisher")

    async def sleep(self, timeout: float | None = None) -> None:
        timeout = timeout or self.config.request_timeout
        left = countdown(timeout)
        try:
            await self.change(lambda publisher: publisher.set_mode("draining", timeout), timeout)
            if not await self._attempts.drained(left()):
                samples = self.admission.queued["samples"]
                raise errors.DeadlineError(
                    f"waited {timeout:g} s for {samples} samples to finish; the service stays awake"
                )
            await self.change(lambda publisher: publisher.set_mode("asleep", left()), left() + 1)
        except BaseException:
            # A service left draining would refuse every request. If the publisher is down, the call goes on retrying.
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
            queue_limits=dict(self.admission.limits),
            samples=dict(self.admission.totals),
            last_incidents=dict(self.admission.last_incidents),
            samples_per_second=self.admission.samples_per_second(),
            timings=self.record.phase_times(),
            callers=[
                CallerStatus(name=name, samples=queued["samples"], waiting=waiting[name])
                for name, queued in self.admission.callers.items()
            ],
        )
        status = await self.ask(lambda publisher: publisher.status(own), timeout)
        self._start_errors.add_to(status)
        return status | {"notices": notices(status, self.config, time.time())}


def allowed_path(path: str, roots: Sequence[Path]) -> Path:
    """Finds the path under one of the roots. Its errors never reveal whether a file exists outside them."""
    real_roots = [Path(os.path.realpath(root)) for root in roots]
    if not real_roots or "\0" in path:
        raise errors.ForbiddenError("this service loads no adapter by that path; see --lora-dirs", "local_path")
    given = [root / path for root in real_roots]  # an absolute path stays as it is
    found = next((each for each in given if os.path.exists(each)), given[0])

    def check(*files: Path) -> None:
        if not all(any(Path(os.path.realpath(each)).is_relative_to(root) for root in real_roots) for each in files):
            raise errors.ForbiddenError(f"{path!r} is outside --lora-dirs, or links out of it", "local_path")

    check(found)
    if not os.path.exists(found):
        raise errors.NotFoundError(f"there is no adapter at {path!r}", "local_path")
    check(*filter(None, adapter_files(found)))
    return found


def _check_stack(versions: messages.VersionStack, config: ServeConfig) -> None:
    """Refuses a stack that no replica could run, or in which a member would have no effect."""
    seen = set()
    for version, scale in versions:
        label = f"{version.name} v{version.version}"
        if version.full and scale != 1:
            raise errors.InvalidRequestError(f"{label} is full weights, which have no scale", "scale")
        if label in seen:
            raise errors.InvalidRequestError(f"lora names {label} twice; for more strength, give it a scale", "lora")
        seen.add(label)
    if len(full := [version.name for version, _ in versions if version.full]) > 1:
        raise errors.InvalidRequestError(
            f"{' and '.join(full)} are each full weights; a stack takes only one such", "lora"
        )
    if (count := len({version.digest for version, _ in versions})) > config.max_cpu_loras:
        raise errors.InvalidRequestError(
            f"the stack has {count} members; max_cpu_loras is {config.max_cpu_loras}", "lora"
        )


@dataclass(eq=False)
class _Attempt:
    """One try at a request. A retry may begin before the attempt that it repeats has ended, and shares its leases."""

    leases: list[str]  # one for each member of its stack
    dispatched: bool = False
    linger: float = 0.0  # seconds that the leases should outlast it


class _Attempts:
    """The attempts under way: which of them a sleep must wait for, and which leases must last."""

    def __init__(self) -> None:
        self._current: set[_Attempt] = set()
        self._must_finish: set[_Attempt] = set()  # before the service may sleep
        self._sharing: Counter[str] = Counter()  # attempts, by lease
        self._versions: dict[str, messages.Version] = {}  # by lease, while any attempt needs it
        self._release_at: dict[str, float] = {}
        self._releasing: set[str] = set()  # leases whose release is on its way to the publisher
        self._changed = Signal()

    @contextlib.contextmanager
    def running(self, leases: list[str]) -> Iterator[_Attempt]:
        self._current.add(attempt := _Attempt(leases))
        self._sharing.update(leases)
        try:
            yield attempt
        finally:
            self._current.remove(attempt)
            self._must_finish.discard(attempt)
            for lease in leases:
                self._release_at[lease] = max(self._release_at.get(lease, 0), time.monotonic() + attempt.linger)
                self._sharing[lease] -= 1
                if not self._sharing[lease]:
                    del self._sharing[lease]
                    self._versions.pop(lease, None)
            self._changed.notify()

    async def after_release(self, lease: str | None) -> None:
        """Waits for any release of this lease that is in flight. Arriving late, it would end the new lease too."""
        await self._changed.until(lambda: lease not in self._releasing, CONTROL_TIMEOUT)

    def admitted(self, attempt: _Attempt, lease: str | None, version: messages.Version | None) -> None:
        self._must_finish.add(attempt)
        if lease is not None and version is not None:
            self._versions[lease] = version

    async def drained(self, timeout: float) -> bool:
        """Waits for the attempts under way, but not for later ones. Call it once the publisher refuses new ones."""
        self._must_finish |= self._current  # the publisher's admission may still be on its way to them
        return await self._changed.until(lambda: not self._must_finish, timeout)

    async def keep_leases(self, publisher: PublisherApi, lease_seconds: float) -> None:
        """Renews the leases in use and releases the others, in bulk and off the requests' path."""
        renewed = 0.0
        while True:
            await asyncio.sleep(0.25)
            now = time.monotonic()
            ended = [lease for lease, due in self._release_at.items() if due <= now and lease not in self._sharing]
            if not ended and not (self._versions and now - renewed > lease_seconds / 4):
                continue
            for lease in ended:
                del self._release_at[lease]
            self._releasing = set(ended)
            with contextlib.suppress(errors.RLServeError):  # a lease that isn't released expires
                await retry(partial(publisher.renew, dict(self._versions), ended), CONTROL_TIMEOUT, "the publisher")
                renewed = now
            self._releasing = set()
            self._changed.notify()

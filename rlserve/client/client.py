"""What a trainer calls: the `Client`, and the `Policy` that its `publish` returns.

Each call is written once, as a coroutine named `…_async`, and has a blocking twin without that ending.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import re
import threading
import uuid
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar, overload

import torch
from torch import distributed
from typing_extensions import Unpack

from rlserve.client import keywords as kw
from rlserve.client import publishing
from rlserve.client.connection import (
    Connection,
    PerProcess,
    Transport,
    can_wait,
    check_record,
    connection_to,
    on_loop,
    result_of,
    submit,
    wait_for,
)
from rlserve.client.download import download
from rlserve.client.publish_queue import PublishQueue
from rlserve.config import DEFAULT_ADAPTER, REWARD_NAME, parse
from rlserve.diffusion.attachments import read_images
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.pictures import naming
from rlserve.diffusion.request import ImageRequest, RolloutRequest, by_group, repeat_numbers
from rlserve.diffusion.settings import fingerprint
from rlserve.errors import GoneError, InvalidRequestError, NotFoundError, RLServeError
from rlserve.lora.manager import adapter_of
from rlserve.lora.table import LayerTable
from rlserve.protocol.messages import Address, Lora, LoraStack, check_name, read_stack
from rlserve.protocol.replies import AdapterStatus, ServiceInfo, Stamp, Status
from rlserve.protocol.reward_inputs import RewardRequest, as_arrays, as_tensors
from rlserve.waiting import countdown, removal, within

P = ParamSpec("P")
T = TypeVar("T")
Request = TypeVar("Request", bound=ImageRequest | RewardRequest)
OneAdapter: TypeAlias = "str | Policy | kw.AnyLoRARequest | Mapping[str, Any]"
Adapters: TypeAlias = "OneAdapter | Sequence[OneAdapter] | None"
log = logging.getLogger("rlserve")
_START_UP_ADAPTER: Any = Lora()  # the service's `lora_path` if it has one, or else the base model
_HOLD_RETRIES = 5  # a trainer may replace the newest version between our look-up and our hold
_STREAM_SAMPLES = 256  # a stream's samples that are being made, or are finished and not yet taken
# Pillow decodes an opened file when its pixels are first read. Two calls with one image must not do that at once.
_converting = PerProcess(threading.Lock)


def _blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """A twin that runs the coroutine on the clients' event loop, which has a thread of its own, and waits for it."""
    return _twin_of(method, lambda *args, **kwargs: wait_for(method(*args, **kwargs)))


def _blocking_stream(method: Callable[P, AsyncGenerator[Batch, None]]) -> Callable[P, Iterator[Batch]]:
    return _twin_of(method, lambda *args, **kwargs: _iterate(method(*args, **kwargs)))


def _twin_of(method: Callable[..., Any], twin: Callable[..., T]) -> Callable[..., T]:
    functools.update_wrapper(twin, method)
    twin.__name__, twin.__qualname__ = (name.removesuffix("_async") for name in (method.__name__, method.__qualname__))
    return twin


class Client:
    """Made by `rlserve.connect` or `rlserve.launch`. Threads, event loops and forked children may share one."""

    def __init__(
        self, connection: Connection, stop: Callable[[], object] | None = None, dashboard: str | None = None
    ) -> None:
        self._connection = connection
        self._stop = stop
        self._table = table = LayerTable.from_json(connection.info["table"])
        self._publishes = PerProcess(lambda: PublishQueue(connection, table))
        self._unawaited: PerProcess[dict[Future[Policy], str]] = PerProcess(dict)  # publishes with wait=False
        self.url: str = connection.info["url"]  # the service's HTTP address
        self.model: str = connection.info["model"]  # the Hugging Face id or the folder that it serves
        self.profile: dict[str, Any] = connection.info["profile"]  # the model's family, defaults and limits
        self.group_rewards: list[str] = connection.info["group_rewards"]  # the service's rewards with `per_group`
        self.dashboard_url = dashboard and f"http://{dashboard}"  # Ray's dashboard, if `launch` started one

    @property
    def _transport(self) -> Transport:
        return self._connection.transport

    @overload
    def publish(
        self, name: str, source: Any, *, wait: Literal[True] = True, **options: Unpack[kw.PublishKeywords]
    ) -> Policy: ...
    @overload
    def publish(
        self, name: str, source: Any, *, wait: Literal[False], **options: Unpack[kw.PublishKeywords]
    ) -> Future[Policy]: ...
    @kw.listed(kw.PublishKeywords)
    def publish(
        self, name: str, source: Any, *, wait: bool = True, **options: Unpack[kw.PublishKeywords]
    ) -> Policy | Future[Policy]:
        """Makes `source` the newest version of `name`, or fails and changes nothing.

        If the service stops answering after it may have got the weights, the error has `outcome_unknown` and says so.

        `source` is a PEFT model, a diffusers model with an adapter, a path, or a state dict with `config=`. With
        `full=True` it is all of a denoiser's weights: a model, a state dict, a stream of (name, tensor), or a path.
        A `Policy` publishes that version again. With `wait=False`, this returns a future of the policy as soon as the
        tensors have been copied.
        """
        future = publishing.publish(self._publish_call(name, source, {**options}), wait)
        if wait:
            return result_of(future)
        unawaited = self._unawaited.get()

        def ended(_: object) -> None:
            del unawaited[future]
            if not future.cancelled() and (error := future.exception()):  # the caller may never look at the future
                log.error("publishing %s failed: %s", name, error)

        unawaited[future] = name
        future.add_done_callback(ended)
        return future

    @kw.listed(kw.PublishKeywords)
    async def publish_async(self, name: str, source: Any, **options: Unpack[kw.PublishKeywords]) -> Policy:
        """`publish` for an event loop. Full weights may also be an async stream of (name, tensor).

        Other tasks run between the buckets of full weights, and must not change the weights meanwhile.
        """
        return await publishing.publish_async(self._publish_call(name, source, {**options}))

    def _publish_call(self, name: str, source: Any, options: dict[str, Any]) -> publishing.PublishCall[Policy]:
        left = self._countdown(options.pop("timeout", None))
        source = source._lora() if isinstance(source, Policy) else source
        return publishing.PublishCall(self._publishes.get(), name, source, self._policy_of, options, left)

    def _policy_of(self, record: AdapterStatus) -> Policy:
        info = self._connection.info
        stamp = record["name"], record["version"], record["digest"]
        address = Address(info["url"], info["name"], info["session"])
        return Policy(*stamp, record["step"], record["unchanged"], address, self._connection, record["full"])

    def _countdown(self, timeout: float | None) -> Callable[[], float]:
        return countdown(self._connection.seconds(timeout))

    async def _after_publishes(self, name: str | None, timeout: float | None) -> float:
        """Waits for this client's publishes of a name with wait=False, and gives the seconds left of `timeout`.

        If the last of those publishes fails, this fails too, so that the client never falls back to older weights.
        """
        seconds = self._connection.seconds(timeout)
        futures = [future for future, its_name in self._unawaited.get().copy().items() if its_name == name]
        if not futures:
            return seconds

        async def ended() -> None:
            pending = [asyncio.wrap_future(future) for future in futures]
            await asyncio.shield(asyncio.gather(*pending, return_exceptions=True))
            pending[-1].result()

        left = countdown(seconds)
        await on_loop(within(seconds, f"this client's publish of {name}", ended()))
        return left()

    async def policy_async(self, name: str, *, version: int | None = None, timeout: float | None = None) -> Policy:
        """The newest version of a name, or an earlier one that is kept or held."""
        seconds = await self._after_publishes(check_name(name), timeout)
        what = f"the version of {name}"
        record = await self._connection.call(what, lambda: self._transport.adapter(name, version), seconds)
        return self._policy_of(check_record(record, name=name, **({} if version is None else {"version": version})))

    policy = _blocking(policy_async)

    async def _hold(
        self, name: str, version: int | None, holds: contextlib.AsyncExitStack, left: Callable[[], float]
    ) -> Policy:
        """One version, by default the newest, which stays available until `holds` closes."""

        async def attempt() -> Policy:
            policy = await self.policy_async(name, version=version, timeout=left())
            return await holds.enter_async_context(policy.hold(timeout=left()))

        for _ in range(_HOLD_RETRIES if version is None else 0):
            with contextlib.suppress(GoneError):
                return await attempt()
        return await attempt()

    async def download_async(
        self, name: str, folder: str | os.PathLike[str], *, version: int | None = None, timeout: float | None = None
    ) -> Policy:
        """Copies a version, by default the newest, to a new or empty folder. Gives the version that it took.

        PEFT opens an adapter's folder. Full weights have a subfolder for each denoiser, which diffusers opens.
        """
        left = self._countdown(timeout)
        async with contextlib.AsyncExitStack() as holds:
            policy = await self._hold(name, version, holds, left)
            stamp = Stamp(name=name, version=policy.version, digest=policy.digest)
            await download(self._connection, self._table, stamp, Path(folder).expanduser(), left)
        return policy

    download = _blocking(download_async)

    @kw.listed(kw.ClientRolloutKeywords)
    async def rollout_async(
        self,
        prompts: kw.Prompts = None,
        *,
        lora: Adapters = _START_UP_ADAPTER,
        **options: Unpack[kw.ClientRolloutKeywords],
    ) -> Batch:
        """Samples with latents and log-probs. `prompts` is one prompt or a list of them, as text or token ids.

        `lora` is a name, whose newest version is taken, a `Policy`, a `LoRARequest`, a dict of `name`, `version` and
        `scale`, or None for the base model. A list of those is a stack. By default it is the service's `lora_path`
        adapter if there is one, or else the base model.
        """
        return await self._sample(RolloutRequest, prompts, lora, {**options})

    rollout = _blocking(rollout_async)

    @kw.listed(kw.ClientGenerateKeywords)
    async def generate_async(
        self,
        prompts: kw.Prompts = None,
        *,
        lora: Adapters = _START_UP_ADAPTER,
        **options: Unpack[kw.ClientGenerateKeywords],
    ) -> list[Any]:
        """Plain samples, as the diffusers pipeline makes them: a PIL image for each, or a list of a video's frames.

        `prompts` and `lora` are as for `rollout`. Each image's `info` has its seed, version and digest, and under
        `adapters` those of each member of a stack.
        """
        return await asyncio.to_thread((await self._sample(ImageRequest, prompts, lora, {**options})).pil)

    generate = _blocking(generate_async)

    @kw.listed(kw.ClientRolloutKeywords)
    async def stream_async(
        self, prompts: kw.Prompts = None, *, lora: Adapters, **options: Unpack[kw.ClientRolloutKeywords]
    ) -> AsyncGenerator[Batch, None]:
        """`Policy.stream` for any `lora` of `rollout`, such as a stack. All groups come from the same versions."""
        request, members, timeout, left = await self._read(RolloutRequest, prompts, lora, {**options})
        async with contextlib.AsyncExitStack() as holds:
            stack = []
            for member in members:
                if member.name is None or member.local_path is not None:
                    raise InvalidRequestError("a stream's adapters need names, and no path: publish them first", "lora")
                held = await self._hold(member.name, member.version, holds, left)
                exact = {"version": held.version, "digest": member.digest or held.digest}
                stack.append(member.model_copy(update=exact))
            async with contextlib.aclosing(_stream(self._connection, request, tuple(stack), timeout)) as groups:
                async for group in groups:
                    yield group

    stream = _blocking_stream(stream_async)

    async def _sample(self, kind: type[ImageRequest], prompts: Any, lora: Any, options: dict[str, Any]) -> Batch:
        request, stack, timeout, left = await self._read(kind, prompts, lora, options)
        seconds = left() if _has_lora_requests(lora) else timeout
        for member in stack:
            if member.version is None:
                by_default = member.name is None and member.local_path is None
                seconds = await self._after_publishes(DEFAULT_ADAPTER if by_default else member.name, seconds)
        return await self._connection.sample(request, stack, seconds)

    async def _read(
        self, kind: type[Request], prompts: Any, lora: Any, options: dict[str, Any]
    ) -> tuple[Request, LoraStack, float | None, Callable[[], float]]:
        """Gives the request, its adapters, its timeout and the seconds left of that. Publishes each `LoRARequest`."""
        timeout = options.pop("timeout", None)
        beside = {key: options.pop(key, None) for key in ("version", "min_version", "scale")}  # they go with `lora`
        request = await read_request(kind, prompts, options, self._connection.info)
        left = self._countdown(timeout)
        members = [each._lora() if isinstance(each, Policy) else each for each in _listed(lora)]
        if _has_lora_requests(lora):
            # Bad arguments are refused before anything is published.
            read_stack([getattr(each, "lora_name", each) for each in members], **beside)
            for place, each in enumerate(members):
                if _has_lora_requests(each):  # read each time, so that new bytes under an old id are noticed
                    members[place] = (await self._add(each, left))._lora()
        return request, read_stack(members, **beside), timeout, left

    async def reward_async(
        self,
        name: str,
        images: Any,
        prompts: Any,
        metadata: Any = None,
        timeout: float | None = None,
        input_images: Any = None,
    ) -> torch.Tensor:
        """fp32 [N] from one of the service's rewards. Each image has a prompt, and may have metadata and input images.

        `images` is a uint8 tensor [N, 3, H, W], or a list of PIL images or uint8 tensors [3, H, W] of any sizes.
        Videos are uint8 [N, T, 3, H, W], or a list with a list of frames or a tensor [T, 3, H, W] for each.
        """
        return (await self.reward_outputs_async(name, images, prompts, metadata, input_images, timeout))[name]

    reward = _blocking(reward_async)

    async def reward_outputs_async(
        self,
        name: str,
        images: Any,
        prompts: Any,
        metadata: Any = None,
        input_images: Any = None,
        timeout: float | None = None,
    ) -> dict[str, torch.Tensor]:
        """Like `reward`, but gives the scores under `name`, and each named output under `name/KEY`."""
        if not (isinstance(name, str) and re.fullmatch(REWARD_NAME, name)):
            raise NotFoundError("give the name of one of the service's rewards, not a spec", "rewards")
        info = self._connection.info
        request = await read_request(RewardRequest, prompts, {"metadata": metadata, "input_images": input_images}, info)
        arrays = await _off_the_loop(lambda: as_arrays(images, info["max_pixels"]))
        request.check_count(len(arrays))
        return as_tensors([name], await self._connection.reward(name, arrays, request, timeout))

    reward_outputs = _blocking(reward_outputs_async)

    async def remove_async(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a name. Running requests and held policies finish."""
        seconds = await self._after_publishes(check_name(name), timeout)
        await self._connection.change(f"{name} to be removed", removal(lambda: self._transport.remove(name)), seconds)

    remove = _blocking(remove_async)

    async def pin_async(self, name: str, pinned: bool = True, *, timeout: float | None = None) -> None:
        """Keeps a name's newest version in every replica's cache, or with `pinned=False` stops doing so."""
        seconds = await self._after_publishes(check_name(name), timeout)
        await self._connection.change(f"{name} to be pinned", lambda: self._transport.pin(name, pinned), seconds)

    pin = _blocking(pin_async)

    async def status_async(self, *, timeout: float | None = None) -> Status:
        """Replicas, adapters, queue and counters, as `GET /v1/status` gives them."""
        return await self._connection.call("the service's status", self._transport.status, timeout or 60)

    status = _blocking(status_async)

    async def sleep_async(self, *, timeout: float | None = None) -> None:
        """Finishes the admitted work and frees the accelerators. Publishing still works; sampling is refused."""
        seconds = self._connection.seconds(timeout)
        await self._connection.change("the service to sleep", lambda: self._transport.sleep(seconds), seconds, grace=3)

    sleep = _blocking(sleep_async)

    async def wake_async(self, *, timeout: float | None = None) -> None:
        """Undoes `sleep`."""
        seconds = self._connection.seconds(timeout)
        await self._connection.change("the service to wake", lambda: self._transport.wake(seconds), seconds, grace=3)

    wake = _blocking(wake_async)

    async def add_lora_async(self, lora_request: Any, *, timeout: float | None = None) -> bool:
        """vLLM's name for publishing a `LoRARequest`. An id that was in use passes to this adapter."""
        await self._add(lora_request, self._countdown(timeout))
        return True

    add_lora = _blocking(add_lora_async)

    async def _add(self, request: Any, left: Callable[[], float]) -> Policy:
        adapter = await asyncio.to_thread(adapter_of, request, self._table)
        policy = await self.publish_async(request.lora_name, adapter, int_id=request.lora_int_id, timeout=left())
        for name in await self._names(request.lora_int_id, left()):
            if name != policy.name:
                await self.remove_lora_async(name, timeout=left())
        return policy

    async def _names(self, lora_id: int | str, timeout: float | None) -> list[str]:
        adapters = (await self.status_async(timeout=timeout))["adapters"]
        return [each["name"] for each in adapters if lora_id in (each["int_id"], each["name"])]

    async def remove_lora_async(self, lora_id: int | str, *, timeout: float | None = None) -> bool:
        """vLLM's name for removing, by id or by name. Gives whether there was such an adapter."""
        left = self._countdown(timeout)
        for name in (names := await self._names(lora_id, timeout)):
            with contextlib.suppress(NotFoundError):
                await self.remove_async(name, timeout=left())
        return bool(names)

    remove_lora = _blocking(remove_lora_async)

    async def pin_lora_async(self, lora_id: int | str, *, timeout: float | None = None) -> bool:
        """vLLM's name for pinning, by id or by name. Gives whether there is such an adapter."""
        left = self._countdown(timeout)
        for name in (names := await self._names(lora_id, timeout)):
            await self.pin_async(name, timeout=left())
        return bool(names)

    pin_lora = _blocking(pin_lora_async)

    async def list_loras_async(self, *, timeout: float | None = None) -> set[int]:
        """The ids of all adapters. One that was published without an id has one made from its name."""
        return {each["int_id"] for each in (await self.status_async(timeout=timeout))["adapters"]}

    list_loras = _blocking(list_loras_async)

    def close(self) -> None:
        """Lets publishes under way end, and fails other calls. If this client launched the service, stops it."""
        if self._connection.closed:
            return
        try:
            self._publishes.get().close()
        finally:
            self._connection.closed = True
            with contextlib.suppress(RLServeError):
                wait_for(self._connection.close())
            if self._stop is not None:
                self._stop()

    async def close_async(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:  # after Ctrl-C, say, nobody wants to wait for a publish
            self._publishes.get().cancel()
        self.close()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)


@dataclass(frozen=True)
class Policy:
    """One version of a name, to sample from. It pickles as the service's address, without the API key."""

    name: str  # the name that it was published under
    version: int  # counts the publishes of that name, from 1
    digest: str  # the hash of its weights
    step: int | None  # the `step` that `publish` was given
    unchanged: bool  # whether its weights equal those of the version before it
    _address: Address = field(repr=False, compare=False)
    _connection: Connection | None = field(default=None, repr=False, compare=False)
    full: bool = field(default=False, repr=False, compare=False)  # whether it is full weights

    @kw.listed(kw.RolloutKeywords)
    async def rollout_async(self, prompts: kw.Prompts = None, **options: Unpack[kw.RolloutKeywords]) -> Batch:
        """Samples with latents and log-probs. `prompts` is one prompt or a list of them, as text or token ids."""
        connection, request, stack, timeout = await self._read(RolloutRequest, prompts, {**options})
        return await connection.sample(request, stack, timeout)

    rollout = _blocking(rollout_async)

    @kw.listed(kw.GenerateKeywords)
    async def generate_async(self, prompts: kw.Prompts = None, **options: Unpack[kw.GenerateKeywords]) -> list[Any]:
        """Plain samples, as `Client.generate` gives them. Sample i uses `seed + i`."""
        connection, request, stack, timeout = await self._read(ImageRequest, prompts, {**options})
        return await asyncio.to_thread((await connection.sample(request, stack, timeout)).pil)

    generate = _blocking(generate_async)

    @kw.listed(kw.RolloutKeywords)
    async def stream_async(
        self, prompts: kw.Prompts = None, **options: Unpack[kw.RolloutKeywords]
    ) -> AsyncGenerator[Batch, None]:
        """The samples that `rollout` would give, one prompt's group at a time, as they finish.

        The rest keep denoising while the caller works on one. `timeout` is for each group, and includes its wait
        behind the others. Without it, a group gets the usual timeout once more for each that may be ahead of it.
        """
        connection, request, stack, timeout = await self._read(RolloutRequest, prompts, {**options})
        groups = _stream(connection, request, stack, timeout)
        async with self.hold(timeout=timeout), contextlib.aclosing(groups):
            async for group in groups:
                yield group

    stream = _blocking_stream(stream_async)

    def hold(self, *, timeout: float | None = None) -> Hold:
        """A context, for `with` or `async with`, that keeps this version available while newer ones are published."""
        return Hold(self, timeout)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    async def _connected(self) -> Connection:
        return self._connection or await connection_to(self._address)

    def _lora(self, scale: float | None = None) -> Lora:
        return parse(Lora, {"name": self.name, "version": self.version, "digest": self.digest, "scale": scale})

    async def _read(
        self, kind: type[Request], prompts: Any, options: dict[str, Any]
    ) -> tuple[Connection, Request, LoraStack, float | None]:
        scale, timeout = options.pop("scale", None), options.pop("timeout", None)
        connection = await self._connected()
        return connection, await read_request(kind, prompts, options, connection.info), (self._lora(scale),), timeout


class Hold:
    """A lease on a policy's version, which is renewed until the block ends."""

    def __init__(self, policy: Policy, timeout: float | None) -> None:
        self._policy = policy
        self._timeout = timeout
        self._key = uuid.uuid4().hex
        self._process = os.getpid()

    async def __aenter__(self) -> Policy:
        connection = await self._policy._connected()
        await self._take(connection, self._timeout)
        self._renewing = submit(self._renew(connection))
        return self._policy

    async def __aexit__(self, *_: object) -> None:
        if os.getpid() != self._process:  # a forked child must not end its parent's hold
            return
        self._renewing.cancel()
        connection, name = await self._policy._connected(), self._policy.name
        with contextlib.suppress(RLServeError):  # a lease that isn't released expires
            await connection.call("the hold to end", lambda: connection.transport.release(self._key, name), 5)

    def __enter__(self) -> Policy:
        return wait_for(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        wait_for(self.__aexit__())

    async def _take(self, connection: Connection, timeout: float | None) -> None:
        await connection.call("a hold", lambda: connection.transport.hold(self._key, self._policy._lora()), timeout)

    async def _renew(self, connection: Connection) -> None:
        term = connection.info["lease_seconds"]
        while not connection.closed:
            await asyncio.sleep(term / 4)
            try:
                await self._take(connection, term / 2)
            except RLServeError as error:
                log.warning("couldn't renew the hold on %s v%d: %s", self._policy.name, self._policy.version, error)


async def read_request(kind: type[Request], prompts: Any, options: Mapping[str, Any], info: ServiceInfo) -> Request:
    """Validates a caller's arguments. Images and latents are converted off the event loop."""
    values = {"prompts": prompts, **options}

    def read() -> Request:
        if values.get("input_images") is not None:
            with naming("input_images:", "input_images"):
                values["input_images"] = read_images(values["input_images"], info["max_input_pixels"])
        return parse(kind, values)

    has_arrays = values.get("input_images") is not None or values.get("latents") is not None
    request = await _off_the_loop(read) if has_arrays else read()
    if isinstance(request, RolloutRequest) and request.seed is not None and (rank := _rank()):
        # Every rank of a trainer passes `seed=step`, and equal samples on all of them would waste all but one.
        return request.model_copy(update={"seed": int(fingerprint(request.seed, "rank", rank)[:15], 16)})
    return request


async def _off_the_loop(convert: Callable[[], T]) -> T:
    def in_turn() -> T:
        with _converting.get():
            return convert()

    return await asyncio.to_thread(in_turn)


def _rank() -> int:
    """This process's rank in torch.distributed, or the one that its launcher gave it."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _listed(lora: Any) -> list[Any]:
    return list(lora) if isinstance(lora, list | tuple) else [lora]


def _has_lora_requests(lora: Any) -> bool:
    return any(hasattr(each, "lora_int_id") for each in _listed(lora))


async def _stream(
    connection: Connection, request: RolloutRequest, stack: LoraStack, timeout: float | None
) -> AsyncGenerator[Batch, None]:
    """Sends a request for each prompt's group, and gives the groups as they finish. The caller holds the versions."""
    requests = by_group(request)
    repeats = repeat_numbers(requests)
    width = max(2, _STREAM_SAMPLES // len(requests[0].seeds or [0]))

    async def sample(position: int) -> Batch:
        ahead = min(position, width - 1)
        seconds = min(connection.seconds(None) * (1 + ahead), 1e9) if timeout is None else timeout
        group = await connection.sample(requests[position], stack, seconds)
        # The service saw the group alone, so it gets the position and the id that it has in the caller's request.
        group_id = f"{group.group_ids[0].rpartition('-')[0]}-{repeats[position]}"
        return replace(group, positions=torch.full_like(group.positions, position), group_ids=[group_id])

    waiting = list(reversed(range(len(requests))))
    running: list[asyncio.Future[Batch]] = []
    try:
        while waiting or running:
            while waiting and len(running) < width:
                running.append(asyncio.wrap_future(submit(sample(waiting.pop()))))
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            running.remove(finished := next(each for each in running if each.done()))
            yield finished.result()
    finally:
        for each in running:
            if not each.cancel():
                each.exception()  # one failure has been raised, and asyncio needn't report the others


def _iterate(groups: AsyncGenerator[Batch, None]) -> Iterator[Batch]:
    async def following() -> Batch | None:
        return await anext(groups, None)

    async def stop() -> None:
        with contextlib.suppress(RuntimeError):  # an interrupt is ending the generator already
            await groups.aclose()

    try:
        while (batch := wait_for(following())) is not None:
            yield batch
    finally:
        if can_wait():  # otherwise this is the garbage collector, and the loop closes `groups` by itself
            wait_for(stop())

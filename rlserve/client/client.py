"""The client: publish adapters, sample, and manage the service. Each call has a twin named `…_async`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, overload

import torch

from rlserve.client.loop import blocking, wait_for
from rlserve.client.policy import Policy, find_version, hold_version
from rlserve.client.retrying import RetryingTransport
from rlserve.client.sampling.arguments import read_request, read_reward_images
from rlserve.client.sampling.streams import blocking_stream, stream_groups
from rlserve.client.transport import Transport
from rlserve.client.weights.download import download
from rlserve.client.weights.publishing import Publication
from rlserve.client.weights.steps import AsyncItems, run_async, run_blocking
from rlserve.config import REWARD_NAME, parse
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import InvalidRequestError, NotFoundError, RLServeError
from rlserve.lora.manager import adapter_of
from rlserve.lora.table import LayerTable
from rlserve.protocol.messages import Lora, LoraStack, read_stack
from rlserve.protocol.replies import Status
from rlserve.protocol.reward_inputs import RewardRequest
from rlserve.protocol.versions import check_name
from rlserve.waiting import countdown, removal, within


class Client:
    """Made by `rlserve.connect` or `rlserve.launch`. Threads, event loops and forked children may share one."""

    def __init__(
        self, transport: RetryingTransport, stop: Callable[[], object] | None = None, dashboard: str | None = None
    ) -> None:
        self._transport = transport
        self._stop = stop
        self._table = LayerTable.from_json(transport.info["table"])
        self.url: str = transport.info["url"]
        self.model: str = transport.info["model"]
        self.profile: dict[str, Any] = transport.info.get("profile", {})  # the model's family, defaults and limits
        self.dashboard_url = dashboard and f"http://{dashboard}"

    @property
    def _inner(self) -> Transport:
        return self._transport.inner

    @overload
    def publish(self, name: str, source: Any, *, wait: Literal[True] = True, **options: Any) -> Policy: ...
    @overload
    def publish(self, name: str, source: Any, *, wait: Literal[False], **options: Any) -> Future[Policy]: ...
    def publish(self, name: str, source: Any, *, wait: bool = True, **options: Any) -> Policy | Future[Policy]:
        """Makes `source` the newest version of `name`, or fails and changes nothing.

        If the service stops answering after it may have got the weights, the error says that the outcome is unknown.

        `source` is a PEFT model, a diffusers model with an adapter, a path, or a state dict with `config=`. With
        `full=True` it is all of a denoiser's weights: a model, a state dict, a stream of (name, tensor), or a path.
        A `Policy` publishes that version again. The tensors have been copied when this returns. With `wait=False`
        that is all, and the policy comes as a future.
        Further options: `step`, `keep`, `if_version` and `timeout`; for an adapter `partial` and `adapter_name`; for
        full weights `frozen` and `durable`.
        """
        left = countdown(self._transport.seconds(options.pop("timeout", None)))
        publication = Publication(self._transport, self._table, name, source, left, **options)
        self._transport.publishes.wait_for_room(name, left())
        future = run_blocking(publication.begin(wait))
        if wait:
            return future.result()
        self._transport.publishes.follow(name, future)
        return future

    async def publish_async(self, name: str, source: Any, *, timeout: float | None = None, **options: Any) -> Policy:
        """Full weights may also be an async stream. Other tasks run between their buckets, and mustn't change them."""
        left = countdown(self._transport.seconds(timeout))
        stream = AsyncItems(source) if options.get("full") and isinstance(source, AsyncIterable) else None
        publication = Publication(self._transport, self._table, name, stream or source, left, **options)
        try:
            # Files and async streams don't need this thread, as a model does for its collectives and CUDA streams.
            on_thread = bool(stream or (options.get("full") and isinstance(source, str | os.PathLike)))
            steps = run_async(publication.begin(wait=True), on_thread)
            future = await (within(left(), f"the tensors of {name}", steps) if stream else steps)
        finally:
            if stream:
                stream.stop()
        return await asyncio.wrap_future(future)

    async def policy_async(self, name: str, *, version: int | None = None, timeout: float | None = None) -> Policy:
        """The newest version of a name, or an earlier one that is kept or held."""
        return await find_version(self._transport, name, version, timeout)

    policy = blocking(policy_async)

    async def download_async(
        self, name: str, folder: str | os.PathLike[str], *, version: int | None = None, timeout: float | None = None
    ) -> Policy:
        """Copies a version, by default the newest, to a new or empty folder. Gives the version that it took.

        PEFT opens an adapter's folder. Full weights have a subfolder for each denoiser, which diffusers opens.
        """
        left = countdown(self._transport.seconds(timeout))
        return await download(self._transport, self._table, name, Path(folder).expanduser(), version, left)

    download = blocking(download_async)

    async def rollout_async(self, prompts: Any = None, **options: Any) -> Batch:
        """Samples with latents and log-probs.

        `lora` is a name, whose newest version is taken, a `Policy`, a `LoRARequest`, or None for the base model;
        `version`, `min_version` and `scale` go with it. A list of those, or of `{name, version, scale}`, is a stack.
        Further options: `n`, `seed`, `seeds`, `noise_seeds`,
        `steps`, `height`, `width`, `guidance_scale`, `true_cfg_scale`, `negative_prompt`, `max_sequence_length`,
        `flow_shift`, `frames`, `guidance_scale_2`, `input_images`, `input_size`, `sampler`, `noise_level`, `window`,
        `same_noise`, `branches`, `sigmas`, `integer_timesteps`, `latents`, `images`, `means`, `metadata`, `rewards`
        and `timeout`.

        `input_images` has a list of PIL images or uint8 tensors [3, H, W] for each prompt, or one list for all.
        """
        return await self._sample(RolloutRequest, prompts, **options)

    rollout = blocking(rollout_async)

    async def generate_async(self, prompts: Any = None, **options: Any) -> list[Any]:
        """Plain samples, as the diffusers pipeline makes them: a PIL image for each, or a list of a video's frames.

        Each image's `info` has its seed, version and digest, and under `adapters` those of each member of a stack.
        """
        return await asyncio.to_thread((await self._sample(ImageRequest, prompts, **options)).pil)

    generate = blocking(generate_async)

    async def stream_async(
        self, prompts: Any = None, *, lora: Any, timeout: float | None = None, **options: Any
    ) -> AsyncGenerator[Batch, None]:
        """`Policy.stream` for any `lora` of `rollout`, such as a stack. All groups come from the same versions."""
        beside = {key: options.pop(key, None) for key in ("version", "min_version", "scale")}
        request = await read_request(RolloutRequest, prompts, options, self._transport.info)
        left = countdown(self._transport.seconds(timeout))
        async with contextlib.AsyncExitStack() as holds:
            stack = []
            for member in await self._stack(lora, beside, left):
                if member.name is None or member.local_path is not None:
                    raise InvalidRequestError("a stream's adapters need names, and no path: publish them first", "lora")
                held = await hold_version(self._transport, member.name, member.version, holds, left)
                exact = {"version": held.version, "digest": member.digest or held.digest}
                stack.append(member.model_copy(update=exact))
            async with contextlib.aclosing(stream_groups(self._transport, request, tuple(stack), timeout)) as groups:
                async for group in groups:
                    yield group

    def stream(self, prompts: Any = None, *, lora: Any, **options: Any) -> Iterator[Batch]:
        """The blocking twin of `stream_async`."""
        return blocking_stream(self.stream_async(prompts, lora=lora, **options))

    async def _sample(
        self,
        kind: type[ImageRequest],
        prompts: Any,
        *,
        lora: Any = Lora(),  # noqa: B008
        version: int | None = None,
        min_version: int | None = None,
        scale: float | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Batch:
        request = await read_request(kind, prompts, options, self._transport.info)
        left = countdown(self._transport.seconds(timeout))
        stack = await self._stack(lora, {"version": version, "min_version": min_version, "scale": scale}, left)
        return await self._transport.sample(request, stack, left() if _has_requests(lora) else timeout)

    async def _stack(self, lora: Any, beside: dict[str, Any], left: Callable[[], float]) -> LoraStack:
        """Publishes the members that are a `LoRARequest`."""
        members = [each._lora() if isinstance(each, Policy) else each for each in _listed(lora)]
        if _has_requests(lora):
            # Refuse bad arguments before anything is published.
            read_stack([getattr(each, "lora_name", each) for each in members], **beside)
            for place, each in enumerate(members):
                if _has_requests(each):  # read each time, so that new bytes under an old id are noticed
                    members[place] = (await self._add(each, left))._lora()
        return read_stack(members, **beside)

    async def reward_async(
        self, name: str, images: Any, prompts: Any, metadata: Any = None, timeout: float | None = None
    ) -> torch.Tensor:
        """fp32 [N] from one of the service's rewards, with a prompt and optionally a dict of metadata for each image.

        `images` is a uint8 tensor [N, 3, H, W], or a list of PIL images or uint8 tensors [3, H, W] of any sizes.
        Videos are uint8 [N, T, 3, H, W], or a list with a list of frames or a tensor [T, 3, H, W] for each.
        """
        if not (isinstance(name, str) and re.fullmatch(REWARD_NAME, name)):
            raise NotFoundError("give the name of one of the service's rewards, not a spec", "rewards")
        request = parse(RewardRequest, {"prompts": prompts, "metadata": metadata})
        arrays = await read_reward_images(images, self._transport.info)
        request.check_count(len(arrays))
        return torch.tensor(await self._transport.reward(name, arrays, request, timeout), dtype=torch.float32)

    reward = blocking(reward_async)

    async def remove_async(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a name. Running requests and held policies finish."""
        seconds = await self._transport.after_publishes(check_name(name), timeout)
        await self._transport.change(f"{name} to be removed", removal(lambda: self._inner.remove(name)), seconds)

    remove = blocking(remove_async)

    async def pin_async(self, name: str, pinned: bool = True, *, timeout: float | None = None) -> None:
        """Keeps a name's newest version in every replica's cache, or with `pinned=False` stops doing so."""
        seconds = await self._transport.after_publishes(check_name(name), timeout)
        await self._transport.change(f"{name} to be pinned", lambda: self._inner.pin(name, pinned), seconds)

    pin = blocking(pin_async)

    async def status_async(self, *, timeout: float | None = None) -> Status:
        """Replicas, adapters, queue and counters, as `GET /v1/status` gives them."""
        return await self._transport.call("the service's status", self._inner.status, timeout or 60)

    status = blocking(status_async)

    async def sleep_async(self, *, timeout: float | None = None) -> None:
        """Finishes the admitted work and frees the accelerators. Publishing still works; sampling is refused."""
        seconds = self._transport.seconds(timeout)
        await self._transport.change("the service to sleep", lambda: self._inner.sleep(seconds), seconds, grace=3)

    sleep = blocking(sleep_async)

    async def wake_async(self, *, timeout: float | None = None) -> None:
        """Undoes `sleep`."""
        seconds = self._transport.seconds(timeout)
        await self._transport.change("the service to wake", lambda: self._inner.wake(seconds), seconds, grace=3)

    wake = blocking(wake_async)

    async def add_lora_async(self, lora_request: Any, *, timeout: float | None = None) -> bool:
        """vLLM's name for publishing a `LoRARequest`. An id that was in use passes to this adapter."""
        await self._add(lora_request, countdown(self._transport.seconds(timeout)))
        return True

    add_lora = blocking(add_lora_async)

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
        left = countdown(self._transport.seconds(timeout))
        for name in (names := await self._names(lora_id, timeout)):
            with contextlib.suppress(NotFoundError):
                await self.remove_async(name, timeout=left())
        return bool(names)

    remove_lora = blocking(remove_lora_async)

    async def pin_lora_async(self, lora_id: int | str, *, timeout: float | None = None) -> bool:
        """vLLM's name for pinning, by id or by name. Gives whether there is such an adapter."""
        left = countdown(self._transport.seconds(timeout))
        for name in (names := await self._names(lora_id, timeout)):
            await self.pin_async(name, timeout=left())
        return bool(names)

    pin_lora = blocking(pin_lora_async)

    async def list_loras_async(self, *, timeout: float | None = None) -> set[int]:
        """The ids of all adapters. One that was published without an id has one made from its name."""
        return {each["int_id"] for each in (await self.status_async(timeout=timeout))["adapters"]}

    list_loras = blocking(list_loras_async)

    def close(self) -> None:
        """Lets publishes under way end, and fails other calls. If this client launched the service, stops it."""
        if self._transport.closed:
            return
        try:
            self._transport.publishes.close()
        finally:
            self._transport.closed = True
            with contextlib.suppress(RLServeError):
                wait_for(self._transport.close())
            if self._stop is not None:
                self._stop()

    async def close_async(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:  # after Ctrl-C, say, nobody wants to wait for a publish
            self._transport.publishes.cancel()
        self.close()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)


def _listed(lora: Any) -> list[Any]:
    return list(lora) if isinstance(lora, list | tuple) else [lora]


def _has_requests(lora: Any) -> bool:
    return any(hasattr(each, "lora_int_id") for each in _listed(lora))

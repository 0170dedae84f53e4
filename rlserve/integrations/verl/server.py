"""The actor that verl calls: one for a job, however many replicas verl counts. It doesn't import verl."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import time
import uuid
from typing import Any, NamedTuple

import ray
from cachetools import TTLCache
from torch import Tensor

import rlserve
from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.pictures import decode
from rlserve.diffusion.settings import Profile
from rlserve.errors import ConfigError, DeadlineError, InvalidRequestError, UnavailableError
from rlserve.integrations.verl import replies
from rlserve.integrations.verl.job import VerlJob, check_served
from rlserve.integrations.verl.pipelines import OmniPipeline, pipeline_for
from rlserve.waiting import Signal, spawn, within

log = logging.getLogger("rlserve")
INPUT_IMAGES = "rlserve_input_images"  # a reply's extra field, which verl-omni passes on to the reward function
GROUP = "rlserve_group"  # what our reward managers add to a sample's `extra_info`
Sample = tuple[Tensor, str, dict[str, Any], list[str]]  # pixels, prompt, metadata, and the input images as files


def server_name() -> str:
    return f"rlserve-verl-{ray.get_runtime_context().get_job_id()}"


async def ask_server(method: str, *args: Any) -> Any:
    """The server bounds its own waits, and Ray ends the call if the server dies."""
    try:
        server = await asyncio.to_thread(ray.get_actor, server_name())
    except ValueError:
        raise UnavailableError("this job's rlserve server has died, or was never started") from None
    try:
        return await getattr(server, method).remote(*args)
    except ray.exceptions.RayActorError as error:
        raise UnavailableError(f"this job's rlserve server has died: {error}") from None


class PublishTarget(NamedTuple):
    """Where the trainer publishes."""

    service: str  # a URL, or an application's name
    adapter: str
    version: int | None  # the job's last one
    timeout: float
    caller: str
    durable: bool
    deltas: bool


def connect(service: str, timeout: float, caller: str) -> rlserve.Client:
    if "://" in service:
        return rlserve.connect(service, timeout=timeout, caller=caller)
    return rlserve.connect(name=service, timeout=timeout, caller=caller)


class Server:
    def __init__(self, job: VerlJob) -> None:
        self._job = job
        self._timeout = job.options.sync_timeout
        # Ray's job ids repeat from one cluster to the next, and several clusters may attach to one service.
        self._caller = os.environ.get("RLSERVE_CALLER") or f"verl-{uuid.uuid4().hex[:8]}"
        self._starting: asyncio.Task[rlserve.Client] | None = None
        self._version: int | None = None
        self._step: int | None = None
        # Each sample's request id, and the agent loop's own id where verl has replaced that. A group may share either.
        self._running: dict[asyncio.Task[Any], tuple[str, str | None]] = {}
        self._paused = self._rejecting = self._asleep = False
        self._switching = asyncio.Lock()
        self._peft_config: Any = None
        self._sync_step: list[int | None] = []  # the step of a checkpoint engine's sync, once verl has named it
        # By reward and group, the samples so far and their scores. A group that never fills expires.
        self._groups: TTLCache[tuple[str, str], Any] = TTLCache(float("inf"), job.options.timeout)
        self._changed = Signal()

    async def start(self, devices: list[str], driver_call: list[Any]) -> str:
        """Gives the service's URL. `driver_call` holds a call of `wait_forever`, in a list so that Ray passes it on."""
        if self._starting is None:  # every verl replica calls this
            self._starting = spawn(self._open(devices))
            spawn(self._close_when_driver_dies(driver_call[0]))
        return (await asyncio.shield(self._starting)).url

    async def _open(self, devices: list[str]) -> rlserve.Client:
        job = self._job
        if job.options.attach:
            client = await asyncio.to_thread(connect, job.options.attach, self._timeout, self._caller)
            try:
                await self._check_attached(client)
            except BaseException:
                await client.close_async()
                raise
            return client
        os.environ["RLSERVE_CALLER"] = self._caller  # `launch` has no such argument, and this process is the job's
        return await rlserve.launch_async(**{"name": server_name(), **job.serve, **job.placement(devices)})

    async def _check_attached(self, client: rlserve.Client) -> None:
        """Before the job publishes anything to a service that it didn't start."""
        from rlserve.diffusion.models import check_same_weights  # here, since importing diffusers takes seconds

        job, deadline = self._job, time.monotonic() + self._timeout
        status = await client.status_async()
        check_served(job, {each["name"]: each["spec"] for each in status["rewards"]}, client.group_rewards, client.url)
        while status["weights_digest"] is None and time.monotonic() < deadline:  # its first replica is starting
            await asyncio.sleep(1)
            status = await client.status_async()
        await asyncio.to_thread(check_same_weights, status, job.serve["model"])
        for dtype in {each["dtype"] for each in status["replicas"] if "dtype" in each} or {job.serve["dtype"]}:
            self._check_dtypes(dtype, status.get("lora_dtype"))

    def _check_dtypes(self, dtype: str, lora_dtype: str | None) -> None:
        ours = self._job.serve["dtype"]
        # Without a `lora_dtype`, an adapter keeps the float32 in which verl exports it.
        if dtype != ours or (self._job.trains_adapter and (lora_dtype or "float32") != ours):
            raise ConfigError(
                f"the job computes in {ours}, and the attached service has dtype {dtype} and lora_dtype "
                f"{lora_dtype or 'unset'}: start it with --dtype {ours} --lora-dtype {ours}"
            )

    @property
    def _client(self) -> rlserve.Client:
        assert self._starting is not None
        return self._starting.result()

    @functools.cached_property
    def _pipeline(self) -> OmniPipeline:
        return pipeline_for(self._job, Profile(**self._client.profile))

    async def wait_forever(self) -> None:
        """Never returns, so waiting for its result ends only when the process that called it dies."""
        await asyncio.Event().wait()

    async def _close_when_driver_dies(self, driver_call: Any) -> None:
        # Serve applications outlive their job. On a shared cluster this one would keep the GPUs' memory for ever.
        with contextlib.suppress(ray.exceptions.RayError):
            await driver_call
        try:
            await self.close()
        finally:
            ray.kill(ray.get_runtime_context().current_actor)

    async def close(self) -> None:
        """Stops the service, if the job started it."""
        if self._starting is not None:
            await asyncio.wait([self._starting])
            if self._starting.exception() is None:
                await self._client.close_async()

    async def target(self) -> PublishTarget:
        options = self._job.options
        service = options.attach or self._job.serve.get("name", server_name())
        return PublishTarget(
            service, options.adapter, self._version, self._timeout, self._caller, options.durable, options.deltas
        )

    async def synced(self, version: int, step: int | None) -> None:
        self._version, self._step = version, step

    async def generate(
        self,
        request_id: str,
        prompt_ids: Any,
        sampling_params: dict[str, Any],
        session_id: str | None = None,
        **inputs: Any,
    ) -> replies.VerlOutput:
        params = self._pipeline.read_params(sampling_params)
        timeout = self._job.options.timeout
        arguments = self._pipeline.arguments(params, prompt_ids=prompt_ids, **inputs)
        if self._paused and not await self._changed.until(lambda: self._rejecting or not self._paused, timeout):
            raise DeadlineError(f"waited {timeout:g} s for resume_generation after an abort")
        if self._paused:
            return replies.aborted(params, self._step)
        if self._version is None:  # the name may hold an earlier job's weights
            raise UnavailableError("the trainer hasn't synced its weights yet")
        sampling = spawn(
            self._client.rollout_async(
                **arguments, lora=self._job.options.adapter, min_version=self._version, timeout=timeout
            )
        )
        self._running[sampling] = request_id, session_id
        try:
            await asyncio.wait([sampling])
        finally:
            sampling.cancel()  # if this call itself was cancelled
            del self._running[sampling]
        if sampling.cancelled():
            return replies.aborted(params, self._step)
        batch = sampling.result()
        if self._job.options.attach:  # no replica may have been up to ask at the start
            self._check_dtypes(batch.settings.dtype, batch.settings.lora_dtype)
        output = self._pipeline.reply(batch, params)
        if self._job.rewards and (images := arguments.get("input_images")):
            # As files, since verl-omni stacks the tensors of a batch, and input images differ in size.
            output.extra_fields[INPUT_IMAGES] = await asyncio.to_thread(lambda: [each.png for each in images[0]])
        return output

    async def score(self, reward: str, sample: Sample, group: tuple[str, int, int | None] | None) -> dict[str, float]:
        """`group` has the group's id and size, and the sample's place in it if that is known. Validation has none."""
        if reward not in self._client.group_rewards:
            return (await self._score(reward, [sample]))[0]
        if group is None:
            return {reward: (await self._score(other := self._job.options.validation_reward, [sample]))[0][other]}
        name, size, place = group
        samples, whole = self._groups.setdefault((reward, name), ({}, asyncio.Future()))
        samples[place := len(samples) if place is None else place] = sample
        if len(samples) == size:
            self._groups.pop((reward, name), None)
            whole.set_result(spawn(self._score(reward, [samples[i] for i in range(size)])))
        what = f"a whole group for the reward {reward}, but another of its {size} samples has failed or is late"
        scoring = await within(self._job.options.timeout, what, asyncio.shield(whole))
        return (await asyncio.shield(scoring))[place]

    async def _score(self, reward: str, samples: list[Sample]) -> list[dict[str, float]]:
        pixels, prompts, metadata, files = map(list, zip(*samples, strict=True))
        own = await asyncio.to_thread(lambda: [InputImage(decode(file)) for file in files[0]])  # a group shares them
        inputs, timeout = [own] * len(samples) if own else None, self._job.options.timeout
        found = await self._client.reward_outputs_async(reward, pixels, prompts, metadata, inputs, timeout)
        return [{name: values[i].item() for name, values in found.items()} for i in range(len(samples))]

    async def abort_request(self, request_id: str, reset_prefix_cache: bool = True) -> dict[str, Any]:
        """Stops every sample that has this id."""
        stopped = [task.cancel() for task, ids in self._running.items() if request_id in ids]
        return {"aborted": any(stopped), "request_id": request_id}

    async def abort_all_requests(self, reset_prefix_cache: bool = True, reject_request: bool = False) -> dict[str, Any]:
        """Later samples wait for `resume_generation`, or are rejected. The service's other clients carry on."""
        self._paused, self._rejecting = True, reject_request
        self._changed.notify()
        stopped = [request_id for task, (request_id, _) in self._running.items() if task.cancel()]
        return {"aborted_count": len(stopped), "request_ids": stopped}

    async def resume_generation(self) -> None:
        self._paused = self._rejecting = False
        self._changed.notify()

    async def wait_for_requests_to_drain(self) -> None:
        if self._running:
            await asyncio.wait(list(self._running))  # each has its own deadline

    async def sleep(self) -> None:
        if self._job.shares_gpus and self._job.sleeps:
            await self._switch(asleep=True)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self._switch(asleep=False)

    async def _switch(self, asleep: bool) -> None:
        async with self._switching:
            if asleep != self._asleep:
                await (self._client.sleep_async if asleep else self._client.wake_async)(timeout=self._timeout)
                self._asleep = asleep

    async def clear_kv_cache(self) -> None:
        """There is no such cache: what a replica keeps is tied to an adapter's digest."""

    release_kv_cache = resume_kv_cache = stop_profile = clear_kv_cache

    async def start_profile(self, **_: Any) -> None:
        log.warning("verl's profiler doesn't reach rlserve's replicas; see %s/metrics", self._client.url)

    # In a checkpoint engine's sync this actor stands for the receiving workers. No weights come here: it only
    # learns the config and the step, which verl-omni doesn't tell the sender.

    async def collective_rpc(self, method: str, kwargs: dict[str, Any] | None = None) -> None:
        if method != "set_pending_lora_peft_config":
            raise InvalidRequestError(f"rlserve's replicas have no method {method!r}", "method")
        self._peft_config = (kwargs or {}).get("peft_config")

    async def execute_checkpoint_engine(self, method: str, **_: Any) -> None:
        if method == "prepare":
            self._sync_step.clear()

    async def update_weights(self, global_steps: int | None = None) -> None:
        self._sync_step = [global_steps]
        self._changed.notify()

    async def pending_sync(self) -> tuple[Any, int | None]:
        if not await self._changed.until(lambda: bool(self._sync_step), self._timeout):
            raise DeadlineError(f"waited {self._timeout:g} s for verl to name the step of this sync")
        return self._peft_config, self._sync_step[0]

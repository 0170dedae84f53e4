"""The rollout object in each trainer rank. Every rank is handed all the weights, and `sync` publishes them."""

import asyncio
import os
import re
import tempfile
import uuid
from collections.abc import Awaitable
from typing import Any

import torch
import zmq
from torch import Tensor
from verl.utils.device import get_device_id, get_torch_device
from verl.workers.rollout.base import BaseRollout

from rlserve.devices import avoid_cudnn_attention
from rlserve.errors import DeadlineError, InvalidRequestError
from rlserve.integrations.verl import sync
from rlserve.integrations.verl.job import read_job
from rlserve.integrations.verl.plugin import check_version
from rlserve.waiting import in_background


class Rollout(BaseRollout):
    use_shm = True  # both ends of a bucketed transfer are in this process, where CUDA IPC doesn't work

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_version()
        super().__init__(*args, **kwargs)
        self._timeout = read_job(self.config, self.model_config).options.sync_timeout
        sync.skip_unsupported_merge(self.model_config)
        avoid_cudnn_attention()  # this is the trainer's process, which needs the replicas' kernel
        self.rollout_rank = int(os.environ.get("RANK", 0))
        self.is_leader_rank = self.rollout_rank == 0
        self.zmq_handle = f"ipc://{tempfile.gettempdir()}/rlserve-{uuid.uuid4().hex[:12]}.sock"

    async def resume(self, tags: list[str]) -> None:
        """A sync never calls the server's `wake_up`, so this must."""
        if self.is_leader_rank:
            await sync.ask_server("wake_up")

    async def release(self) -> None:
        if self.is_leader_rank:
            await sync.ask_server("sleep")

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        *,
        peft_config: Any = None,
        base_sync_done: bool = True,
        global_steps: int | None = None,
    ) -> None:
        if wire_format != "named_tensors":
            raise InvalidRequestError(
                f"rlserve takes verl's weights as named_tensors, not {wire_format}, and finds their deltas itself: set "
                "actor_rollout_ref.rollout.checkpoint_engine.backend=rlserve, or naive on shared GPUs"
            )
        if peft_config is not None and not base_sync_done:  # an adapter's base, which the replicas have read themselves
            return
        await sync.publish(weights, self.is_leader_rank, peft_config, global_steps)

    def _ensure_server_handle(self) -> bool:
        """After a sync, verl-omni asks for a server to tell the step to. There is none: the publish carries it."""
        return False

    async def _execute_method(
        self, method: str, non_block: bool = False, kwargs: dict[str, Any] | None = None
    ) -> Awaitable[None]:
        """verl-omni's LoRA sync: it calls this, sends the tensors in buckets, and then awaits the result."""
        if method != "update_weights_from_ipc" or not non_block or not kwargs:
            raise InvalidRequestError(f"rlserve can only run update_weights_from_ipc without blocking, not {method}")
        update = kwargs["zmq_update_id"]
        if (named := re.fullmatch(r"step-(?:(\d+)|none)-seq-\d+", update)) is None:
            raise InvalidRequestError(f"can't read a step from {update!r}: this verl-omni is newer than the plug-in")
        received = _receive(f"{self.zmq_handle.removesuffix('.sock')}-update-{update}.sock", self._timeout)

        async def finish() -> None:
            await self.update_weights(
                await received,
                peft_config=kwargs["peft_config"],
                base_sync_done=kwargs["base_sync_done"],
                global_steps=int(named[1]) if named[1] else None,
            )

        return asyncio.create_task(finish())


def _receive(address: str, timeout: float) -> Awaitable[list[tuple[str, Tensor]]]:
    """Starts verl's receiver at once, and on a thread, because its sender blocks the event loop."""
    # The package around this module imports vLLM. The caller has already taken its sender from there.
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver

    receiver = BucketedWeightReceiver(address, torch.device("cpu"), use_shm=True)
    tensors: list[tuple[str, Tensor]] = []

    def copy(bucket: list[tuple[str, Tensor]], *_: Any) -> None:
        tensors.extend((name, tensor.clone()) for name, tensor in bucket)  # the next bucket overwrites this one

    def receive(device: Any) -> list[tuple[str, Tensor]]:
        get_torch_device().set_device(device)  # the receiver synchronises, and a new thread starts on GPU 0
        try:
            receiver.receive_weights(copy)
        except zmq.Again:
            stalled = f"waited {timeout:g} s for verl's weight transfer, after {len(tensors)} tensors"
            raise DeadlineError(stalled) from None
        return tensors

    # verl's sender and receiver have no timeout. Their sockets come from this context, so set one on it for now.
    context, limit = zmq.Context.instance(), int(timeout * 1000)
    defaults = context.sockopts
    context.sockopts = defaults | {zmq.RCVTIMEO: limit, zmq.SNDTIMEO: limit, zmq.LINGER: limit}
    received = asyncio.wrap_future(in_background(receive, get_device_id()))
    received.add_done_callback(lambda _: setattr(context, "sockopts", defaults))
    return received

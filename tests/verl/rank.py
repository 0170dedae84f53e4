"""A trainer rank that syncs as verl's and verl-omni's workers do, with verl's own parts. It is given its weights."""

import asyncio
from datetime import timedelta

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.fsdp_utils import merged_lora_context, normalize_peft_param_name
from verl.workers.rollout import get_rollout_class
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

everywhere = register(dispatch_mode=Dispatch.ONE_TO_ALL)


class Rank(Worker):
    @everywhere
    def configure(self, config, model_config):
        self.rollout = get_rollout_class(config.name, config.mode)(config, model_config, None)
        self.engine = CheckpointEngineRegistry.new("rlserve", bucket_size=1, is_master=self.rank == 0)
        self.sequence = 0

    @everywhere
    def hold(self, tensors, peft_config, path):
        self.tensors, self.peft_config, self.path = tensors, peft_config, path

    @everywhere
    def shard(self, model, dies_after=None):
        """From now on the weights are this model's, under FSDP2. An adapter is merged into them."""
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
        for module in (*model.transformer_blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (self.world_size,)))
        self.model, self.dies_after, self.path = model, dies_after, "whole"

    def _export(self):
        if self.path != "whole":
            yield from self.tensors.items()
            return
        with merged_lora_context(self.model, backup_adapters=True):
            for index, (name, tensor) in enumerate(normalize_peft_param_name(self.model.state_dict()).items()):
                if index == self.dies_after:
                    raise RuntimeError("the export broke")
                if isinstance(tensor, DTensor):
                    tensor = tensor.full_tensor().to(torch.bfloat16, non_blocking=True)
                yield f"transformer.{name}", tensor

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, **options):
        return getattr(self.engine, method)(**options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="naive"):
        if mode != "naive":
            return await self.engine.send_weights(self._export())
        await self.rollout.resume(tags=["weights"])
        if self.path == "whole":
            await self.rollout.update_weights(self._export(), peft_config=None, global_steps=global_steps)
        elif self.path == "direct":
            given = {"peft_config": self.peft_config, "global_steps": global_steps}
            await self.rollout.update_weights(iter([("proj_out.weight", torch.ones(1))]), base_sync_done=False, **given)
            await self.rollout.update_weights(iter(self.tensors.items()), base_sync_done=True, **given)
        else:
            await self._in_buckets(global_steps)
        await self.rollout.resume(tags=["kv_cache"])

    async def _in_buckets(self, step):
        self.sequence += 1
        update = f"step-{step}-seq-{self.sequence}"
        options = {"peft_config": self.peft_config, "base_sync_done": True, "zmq_update_id": update}
        done = await self.rollout._execute_method("update_weights_from_ipc", non_block=True, kwargs=options)
        address = self.rollout.zmq_handle.replace(".sock", f"-update-{update}.sock")
        sender = BucketedWeightSender(address, use_shm=self.rollout.use_shm)
        sender.bucket_size = 2048  # so that the toy adapter fills the one buffer several times

        async def weights():
            for i, item in enumerate(self.tensors.items()):
                if self.path == "stalled" and i == 10:
                    await asyncio.wait([done])
                yield item

        try:
            if self.path != "silent":
                await sender.async_send_weights(weights())
        finally:
            await done
        if self.rollout.rollout_rank == 0 and self.rollout._ensure_server_handle():
            await self.rollout.server_handle.set_global_steps.remote(step)

"""What lets verl and verl-omni run without a GPU and without vLLM. verl loads it from VERL_USE_EXTERNAL_MODULES."""

import importlib.machinery
import os
import sys
import types
from pathlib import Path

import torch
import verl
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform

os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # the key that the FSDP engines are registered under


class HostAsDevice:
    """`torch.cpu`, with the memory counters that verl expects of a device."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "mem_get_info":
            return lambda *_: (0, 0)
        if name == "get_device_name":
            return lambda *_: "CPU"
        return getattr(torch.cpu, name, lambda *_: 0)


class Cpu(PlatformCUDA):
    """It still books Ray's GPUs, as a real job does."""

    device_name = "cpu"
    device_module = HostAsDevice()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False

    def nothing(self, *_):
        return None

    set_device = synchronize = empty_cache = set_allocator_settings = manual_seed = manual_seed_all = nothing


set_platform(Cpu())


def skip_package_init():
    """The bucketed sender needs no vLLM, but the package around it does."""
    package = types.ModuleType("verl.workers.rollout.vllm_rollout")
    package.__path__ = [str(Path(verl.__file__).parent / "workers/rollout/vllm_rollout")]
    sys.modules[package.__name__] = package


def plain_gloo():
    start = torch.distributed.init_process_group

    def init_process_group(backend=None, **options):
        return start("gloo", **options)  # verl asks for "cpu:gloo,cpu:gloo"

    torch.distributed.init_process_group = init_process_group


class WithoutVllmOmni:
    """Gives verl-omni empty stand-ins for its vLLM-Omni pipelines."""

    def find_spec(self, name, path, target=None):
        if name.startswith("verl_omni.") and name.endswith("omni_rollout_adapter"):
            return importlib.machinery.ModuleSpec(name, self)
        if name == "verl.utils.chat_template" and importlib.machinery.PathFinder.find_spec(name, path) is None:
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if module.__name__ == "verl.utils.chat_template":
            restore_chat_template(module)
            return

        def stand_in(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {})

        module.__getattr__ = stand_in
        if ".qwen_image_diffusion_nft." in module.__name__:
            module.__all__ = ["QwenImageDiffusionNFTPipeline"]  # its package takes this with a star


def restore_chat_template(module):
    """verl 0.9.1 moved the function and dropped the method that verl-omni's agent loop calls."""
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase
    from verl.utils.tokenizer.chat_template import apply_chat_template

    async def tokenize(loop, messages, images=None, **_):
        if loop.processor is None:
            return list(apply_chat_template(loop.tokenizer, messages))
        text = apply_chat_template(loop.processor, messages, tokenize=False)
        return list(loop.processor(text=[text], images=images).input_ids[0])

    module.apply_chat_template, AgentLoopBase.apply_chat_template = apply_chat_template, tokenize


skip_package_init()
plain_gloo()
sys.meta_path.insert(0, WithoutVllmOmni())

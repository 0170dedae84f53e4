"""vLLM-Omni's own manager on its own SD3 transformer: one timed sync for each line on standard input."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm.lora.lora_model
import vllm.platforms
from safetensors.torch import load_file, save_file
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.lora.request import LoRARequest
from vllm_omni.diffusion.lora.manager import DiffusionLoRAManager
from vllm_omni.diffusion.models.sd3 import sd3_transformer

# What it needs to run on a CPU. A sync never calls attention, whose back ends have no CPU path.
vllm.lora.lora_model.PIN_MEMORY = False
vllm.platforms.current_platform.device_type = "cpu"
type(vllm.platforms.current_platform).check_and_update_config = lambda *_: None
sd3_transformer.Attention = torch.nn.Identity

folder = Path(sys.argv[1])
with set_current_vllm_config(VllmConfig()), torch.no_grad():
    init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
    initialize_model_parallel(1, backend="gloo")
    config = SimpleNamespace(**json.loads((folder / "transformer/config.json").read_text()))
    model = sd3_transformer.SD3Transformer2DModel(SimpleNamespace(tf_model_config=config, parallel_config=None))
    model.load_weights(load_file(next((folder / "transformer").glob("*.safetensors"))).items())
    pipeline = torch.nn.ModuleDict({"transformer": model.to(torch.bfloat16)})
    manager = DiffusionLoRAManager(pipeline, torch.device("cpu"), torch.bfloat16)
    weights = {key: tensor.clone() for key, tensor in load_file(folder / "adapter/adapter_model.safetensors").items()}
    request = LoRARequest("policy", 1, str(folder / "adapter"))
    for _ in sys.stdin:
        began = time.perf_counter()
        save_file(weights, folder / "adapter/adapter_model.safetensors")
        manager.remove_adapter(1)
        manager.add_adapter(request)
        manager.set_active_adapter(request)
        print("seconds", time.perf_counter() - began, flush=True)

"""A trainer's program: job.py RAY_ADDRESS MODEL ADAPTER OPTIONS RESULTS. The family is installed on its PYTHONPATH."""

import json
import os
import sys

import ray
import torch
from diffusers import SD3Transformer2DModel
from peft import PeftModel

import rlserve

address, folder, adapter, options, results = sys.argv[1:]
options = json.loads(options)
model = PeftModel.from_pretrained(SD3Transformer2DModel.from_pretrained(folder, subfolder="transformer"), adapter)

ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}})
with rlserve.launch(folder, name="outside", route_prefix="/outside", port=0, threads=1) as client:
    policy = client.publish("policy", model.eval())
    policy.generate("a red fox", seed=4, **options)[0].save(f"{results}/image.png")
    batch = policy.rollout("a red fox", n=2, seed=0, window=[0, 2], **options)

fields = {name: getattr(batch, name) for name in ("latents", "next_latents", "step_indices", "log_probs")}
scored = torch.stack([rlserve.score(model, batch, j).log_prob.detach() for j in range(2)], dim=1)
torch.save(fields | {"scored": scored, "family": batch.settings.family}, f"{results}/rollout.pt")

# DanceGRPO on FLUX.1-dev, after finetune_flux_grpo_8gpus_lora.sh in github.com/XueZeyue/DanceGRPO. Never run on the
# real model. It differs in: the prompts, FLUX's own shift by resolution (2.2 at this size) for a fixed 3, a
# deterministic last step, and minibatches that mix the groups.
#
# Its reward, HPS v2.1, isn't built in. Start a scoring server for it on another GPU (see docs/reference/rewards.md), or
# give your own function: reward=path/to/file.py:function.
#
# Weights take 32.0 GiB in the replica and 24.4 GiB in the trainer, side by side, of an 80 GB GPU.
model: black-forest-labs/FLUX.1-dev
reward: "http://127.0.0.1:8080/score#reward=hpsv2"
prompts: prompts.txt
steps: 300
seed: 42
dtype: bfloat16

service:
  max_batch_size: 4

lora:
  rank: 128
  alpha: 256
  targets: [to_q, to_k, to_v, to_out.0]

rollout:
  groups: 16
  n: 12
  steps: 12
  height: 720
  width: 720
  guidance_scale: 3.5
  sampler: dance_sde
  noise_level: 0.3
  same_noise: true

update:
  learning_rate: 3.0e-4
  clip_range: 1.0e-4
  minibatches: 2
  micro_batch_size: 1
  step_fraction: 0.6
  gradient_checkpointing: true

grid:
  steps: 50

# DiffusionNFT on SD3.5-medium, after `sd3_pickscore` in github.com/NVlabs/DiffusionNFT. Never run on the real model.
# It differs in: the prompts (Pick-a-Pic's there), bfloat16 for float16, Euler steps for DPM-Solver's, the trained
# noise levels drawn for each micro-batch instead of each sample, an EMA without warm-up, and a fixed length.
#
# Weights take 15.2 GiB in the replica and 4.9 GiB in the trainer, side by side, of a 40 GB GPU.
# PickScore adds 3.7 GiB to the trainer.
model: stabilityai/stable-diffusion-3.5-medium
algorithm: nft
reward: pickscore
prompts: prompts.txt
steps: 1000
seed: 42
dtype: bfloat16

service:
  max_batch_size: 8

lora:
  rank: 32
  alpha: 64
  targets: [attn.to_q, attn.to_k, attn.to_v, attn.to_out.0,
            attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.to_add_out]

rollout:
  groups: 48
  n: 24
  steps: 10
  height: 512
  width: 512
  guidance_scale: 1.0
  max_sequence_length: 128

update:
  learning_rate: 3.0e-4
  advantage_std: batch
  kl: 1.0e-4
  micro_batch_size: 9
  step_fraction: 0.9
  gradient_checkpointing: true

nft:
  beta: 1.0
  decay_rate: 0.001
  max_decay: 0.5

ema:
  decay: 0.9

grid:
  steps: 40

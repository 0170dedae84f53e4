# Flow-GRPO on both denoisers of Wan 2.2 A14B with an adapter, on a Ray cluster of 16 GPUs. Never run on the real model.
# It follows no published recipe: the settings are an untuned starting point. Every node must see the run's folder.
#
# `rlserve check` calculates that it fits 16 GPUs of 80 GB. The trainer is sharded, each replica is spread over four
# GPUs, and nothing moves between the phases.
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
reward: pickscore
prompts: prompts.txt
steps: 500
seed: 42
dtype: bfloat16
ranks: 16

service:
  address: auto
  parallel: {weights: 4}
  max_batch_size: 2

lora:
  rank: 32
  alpha: 64
  targets: [to_q, to_k, to_v, to_out.0]

rollout:
  groups: 16
  n: 8
  steps: 20
  height: 480
  width: 832
  frames: 33
  guidance_scale: 4.0
  guidance_scale_2: 3.0
  flow_shift: 3.0
  sampler: sde
  noise_level: 0.7
  window: [1, 4, 7, 10]  # two steps of each denoiser
  same_noise: true  # a group shares its steps up to the first trained one
  draft: true  # fewer steps after the window, which only the reward sees

update:
  learning_rate: 1.0e-4
  clip_range: 1.0e-3
  minibatches: 2
  micro_batch_size: 1
  gradient_checkpointing: true

grid:
  images: 4
  steps: 40

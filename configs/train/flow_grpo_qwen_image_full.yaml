# Flow-GRPO on all of Qwen-Image's denoiser, on one machine of 8 GPUs. Never run on the real model. It has the settings
# of flow_grpo_qwen_image.yaml with a lower learning rate, which is untuned.
#
# `rlserve check` calculates that it fits 8 GPUs of 80 GB. The trainer is sharded, and takes turns with a replica on
# each GPU. It also says how much host memory that needs.
model: Qwen/Qwen-Image
reward: pickscore
prompts: prompts.txt
steps: 1000
seed: 42
dtype: bfloat16
ranks: 8
full: true
durable: false  # or the service would write 38 GiB to its disk at every step

service:
  max_batch_size: 8

rollout:
  groups: 32
  n: 16
  steps: 10
  height: 512
  width: 512
  true_cfg_scale: 4.0
  negative_prompt: " "
  sampler: sde
  noise_level: 1.2
  window_schedule: {kind: random, size: 2, stop: 5}
  same_noise: true  # a group shares its steps up to the first trained one
  draft: true  # fewer steps after the window, which only the reward sees

update:
  learning_rate: 1.0e-5
  clip_range: 1.0e-4
  advantage_std: batch
  minibatches: 2
  micro_batch_size: 4
  gradient_checkpointing: true

grid:
  steps: 50

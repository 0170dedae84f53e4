# Flow-GRPO on FLUX.1 Kontext, which edits each row's image as its prompt says. Never run on the real model. It follows
# no published recipe: the settings are an untuned starting point.
#
# Its reward is EditReward, in UniRL's reward service on another GPU (see docs/reference/rewards.md). That server gets
# each row's image and then the edit. It has run only against a stand-in for that server.
#
# Weights take 31.7 GiB in the replica and 23.3 GiB in the trainer, side by side, of an 80 GB GPU.
model: black-forest-labs/FLUX.1-Kontext-dev
reward: "http://127.0.0.1:8080/score#reward=editreward&metric=edit_following&timeout=300"
prompts: edits/prompts.jsonl
steps: 300
seed: 42
dtype: bfloat16

service:
  max_batch_size: 4

lora:
  rank: 64
  alpha: 128
  targets: [to_q, to_k, to_v, to_out.0]

rollout:
  groups: 16
  n: 12
  steps: 10
  height: 512
  width: 512
  input_size: keep  # auto takes images of any size, and scales each to a million pixels
  guidance_scale: 2.5
  sampler: sde
  noise_level: 0.9
  window_schedule: {kind: random, size: 2, stop: 5}
  same_noise: true  # a group shares its steps up to the first trained one
  draft: true  # fewer steps after the window, which only the reward sees

update:
  learning_rate: 3.0e-4
  clip_range: 1.0e-4
  minibatches: 2
  micro_batch_size: 2
  gradient_checkpointing: true

grid:
  steps: 28

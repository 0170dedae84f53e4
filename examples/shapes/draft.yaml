# GRPO teaches the model to paint each prompt's shape in blue. It trains two of ten guided steps, and shared noise and
# draft steps make that cheap.
model: ./model
algorithm: grpo
reward: pictures.py:in_blue
prompts: train.jsonl
steps: 20
dtype: float32

service:
  gpus_per_replica: 0
  max_batch_size: 64
  dashboard: false

lora:
  rank: 8
  alpha: 16
  targets: [to_q, to_k, to_v, to_out.0, add_k_proj, add_v_proj, norm1.linear]

rollout:
  groups: 8
  n: 8
  steps: 10
  window: [2, 3]
  same_noise: true
  draft: true
  guidance_scale: 3.0
  max_sequence_length: 1

update:
  learning_rate: 0.004
  weight_decay: 1.5  # without it, the adapter grows until the pictures fall apart
  micro_batch_size: 64

ema:
  decay: 0.8

evaluation:
  prompts: held_out.jsonl
  every: 20
  n: 8

# DiffusionART teaches the model beside this file to follow its prompts, on two CPU cores.
model: ./model
algorithm: art
reward: pictures.py:follows_prompt
prompts: train.jsonl
steps: 50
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
  steps: 4
  window: [0, 1]
  guidance_scale: 1
  max_sequence_length: 1

update:
  learning_rate: 0.002
  schedule: cosine
  weight_decay: 1.5
  micro_batch_size: 64

art:
  max_drift: 0.0001  # this small model takes a far higher rate than the paper's

ema:
  decay: 0.8

evaluation:
  prompts: held_out.jsonl
  every: 25
  n: 16

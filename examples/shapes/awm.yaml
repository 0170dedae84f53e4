# Advantage Weighted Matching teaches the model beside this file to follow its prompts, on two CPU cores.
model: ./model
algorithm: awm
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
  groups: 16
  n: 4
  steps: 4
  guidance_scale: 1
  max_sequence_length: 1

update:
  learning_rate: 0.002
  micro_batch_size: 64
  minibatches: 2
  noise_steps: [0, 1]

awm:
  weighting: ghuber
  ema_kl: 1

ema:
  decay: 0.3

evaluation:
  prompts: held_out.jsonl
  every: 10
  n: 16

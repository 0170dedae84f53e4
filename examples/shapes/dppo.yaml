# Flow-DPPO, an algorithm from a file outside the package, teaches the model beside this file to follow its prompts.
model: ./model
algorithm: ../dppo.py:FlowDppo
reward: pictures.py:follows_prompt
prompts: train.jsonl
steps: 40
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
  n: 8
  steps: 5
  guidance_scale: 1
  max_sequence_length: 1

update:
  learning_rate: 0.003
  weight_decay: 1.5  # without it, the adapter grows until the pictures fall apart
  micro_batch_size: 64
  minibatches: 2  # the mask acts once the weights have left those that sampled

dppo:
  max_kl: 0.001

ema:
  decay: 0.7

evaluation:
  prompts: held_out.jsonl
  every: 10
  n: 16

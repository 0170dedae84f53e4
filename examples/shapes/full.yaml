# GRPO on all the weights of the model beside this file, with a frozen copy of them for the KL, on two CPU cores.
model: ./model
algorithm: grpo
full: true
durable: false  # the service keeps each step's weights in memory only
reward: pictures.py:follows_prompt
prompts: train.jsonl
steps: 50
dtype: float32

service:
  gpus_per_replica: 0
  max_batch_size: 64
  dashboard: false

rollout:
  groups: 8
  n: 8
  steps: 5
  guidance_scale: 1
  max_sequence_length: 1

update:
  learning_rate: 0.0007
  kl: 0.05
  micro_batch_size: 64

ema:
  decay: 0.8

evaluation:
  prompts: held_out.jsonl
  every: 10
  n: 16

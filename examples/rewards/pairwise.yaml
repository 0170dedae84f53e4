# A reward that compares the images of a group, on the small model of ../shapes. It runs on two CPU cores.
model: ../shapes/model
reward:
  wins: {spec: "pairwise.py:win_rate", per_group: true}
prompts: ../shapes/train.jsonl
steps: 10
dtype: float32

service:
  gpus_per_replica: 0
  dashboard: false

lora:
  rank: 8
  alpha: 16

rollout:
  groups: 4
  n: 8
  steps: 5
  guidance_scale: 1
  max_sequence_length: 1

update:
  learning_rate: 0.003

evaluation:
  prompts: ../shapes/held_out.jsonl
  reward: pairwise.py:redness
  every: 5

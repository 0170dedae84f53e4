# A reward that reads the image that was edited. Never run on the real model: its settings are an untuned starting point.
model: black-forest-labs/FLUX.1-Kontext-dev
reward:
  bright: edit.py:brighter
prompts: edit.jsonl
steps: 100

rollout:
  groups: 2
  n: 8
  steps: 10
  height: 512
  width: 512
  input_size: keep
  guidance_scale: 2.5

update:
  micro_batch_size: 2
  gradient_checkpointing: true

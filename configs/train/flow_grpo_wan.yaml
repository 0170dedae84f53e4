# Flow-GRPO on Wan 2.1, with the video size and steps of `general_ocr_wan2_1` in github.com/yifan123/flow_grpo. Never
# run on the real model. It differs in: the prompts and the reward (OCR there), the batch, no KL, and trees over three
# recorded steps with draft steps, where that trains nearly all 20. Those choices are untuned.
#
# Weights take 13.8 GiB in the replica and 3.0 GiB in the trainer, side by side, of a 40 GB GPU.
# PickScore adds 3.7 GiB to the trainer.
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
reward: pickscore
prompts: prompts.txt
steps: 500
seed: 42
dtype: bfloat16

service:
  max_batch_size: 4

lora:
  rank: 32
  alpha: 64
  targets: [to_q, to_k, to_v, to_out.0]

rollout:
  groups: 8
  steps: 20
  height: 240
  width: 416
  frames: 33
  guidance_scale: 4.5
  sampler: sde
  noise_level: 0.7
  window: [1, 3, 5]
  branches: [2, 2, 2]
  draft: true  # fewer steps after the window, which only the reward sees

update:
  learning_rate: 1.0e-4
  clip_range: 1.0e-3
  minibatches: 2
  micro_batch_size: 2
  gradient_checkpointing: true

grid:
  images: 4
  steps: 50

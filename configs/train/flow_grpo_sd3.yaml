# Flow-GRPO on SD3.5-medium, after `pickscore_sd3` in github.com/yifan123/flow_grpo. Never run on the real model.
# It differs in: the prompts (Pick-a-Pic's there), bfloat16 for float16, an EMA that moves once for each training step,
# a deterministic last step, gradients through both branches of the guidance, and a fixed length.
# Like that recipe it trains nine of its ten steps. For a far cheaper step, add the overrides
#   "rollout.window=[2, 3]" rollout.same_noise=true rollout.draft=true
#
# Weights take 15.2 GiB in the replica and 4.9 GiB in the trainer, side by side, of a 40 GB GPU.
# PickScore adds 3.7 GiB to the trainer.
model: stabilityai/stable-diffusion-3.5-medium
reward: pickscore
prompts: prompts.txt
steps: 1000
seed: 42
dtype: bfloat16

service:
  max_batch_size: 8

lora:
  rank: 32
  alpha: 64
  targets: [attn.to_q, attn.to_k, attn.to_v, attn.to_out.0,
            attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.to_add_out]

rollout:
  groups: 48
  n: 24
  steps: 10
  height: 512
  width: 512
  guidance_scale: 4.5
  max_sequence_length: 128
  sampler: sde
  noise_level: 0.7

update:
  learning_rate: 3.0e-4
  clip_range: 1.0e-4
  advantage_std: batch
  kl: 0.01
  minibatches: 2
  micro_batch_size: 8  # as in the replica, since a GPU may round differently for another size
  gradient_checkpointing: true  # without it, these 8 samples with guidance keep about 36 GiB of activations

ema:
  decay: 0.9

grid:
  steps: 40

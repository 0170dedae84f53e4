# Flow-GRPO on Qwen-Image with an adapter, on one machine of 8 GPUs: flow_grpo_qwen_image.yaml with every GPU at work
# in both phases. Never run on the real model.
#
# `rlserve check` calculates that it fits 8 GPUs of 80 GB. The trainer is sharded, each replica is spread over two
# GPUs, and nothing moves between the phases.
model: Qwen/Qwen-Image
reward: pickscore
prompts: prompts.txt
steps: 1000
seed: 42
dtype: bfloat16
ranks: 8

service:
  parallel: {weights: 2}
  max_batch_size: 16

lora:
  rank: 64
  alpha: 128
  targets: [attn.to_q, attn.to_k, attn.to_v, attn.to_out.0,
            attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.to_add_out,
            img_mlp.net.0.proj, img_mlp.net.2, txt_mlp.net.0.proj, txt_mlp.net.2]

rollout:
  groups: 32
  n: 16
  steps: 10
  height: 512
  width: 512
  true_cfg_scale: 4.0
  negative_prompt: " "
  sampler: sde
  noise_level: 1.2
  window_schedule: {kind: random, size: 2, stop: 5}
  same_noise: true  # a group shares its steps up to the first trained one
  draft: true  # fewer steps after the window, which only the reward sees

update:
  learning_rate: 3.0e-4
  clip_range: 1.0e-4
  advantage_std: batch
  minibatches: 2
  micro_batch_size: 4
  gradient_checkpointing: true

grid:
  steps: 50

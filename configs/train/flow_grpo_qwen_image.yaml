# Flow-GRPO on Qwen-Image, after `pickscore_qwenimage` in github.com/yifan123/flow_grpo. Never run on the real model.
# It differs in: the prompts (Pick-a-Pic's there), a whole model on each rank instead of FSDP, one random window for
# each group, shared noise, draft steps, and a fixed length.
#
# Weights take 55.3 GiB in the replica and 44.4 GiB in the trainer, each of an 80 GB GPU of its own:
#   CUDA_VISIBLE_DEVICES=0 rlserve serve Qwen/Qwen-Image
#   CUDA_VISIBLE_DEVICES=1 rlserve train configs/train/flow_grpo_qwen_image.yaml
# PickScore adds 3.7 GiB to the trainer. flow_grpo_qwen_image_8gpus.yaml is the same job for 8 GPUs.
model: Qwen/Qwen-Image
reward: pickscore
prompts: prompts.txt
steps: 1000
seed: 42
dtype: bfloat16

connect: http://127.0.0.1:8000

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

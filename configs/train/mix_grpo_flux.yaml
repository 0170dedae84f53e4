# MixGRPO on FLUX.1-dev, after finetune_flux_grpo_MixGRPO.sh in github.com/Tencent-Hunyuan/MixGRPO. Never run on the
# real model. It differs in: an adapter (DanceGRPO's, with its learning rate) where that trains every weight at 1e-5,
# the prompts, FLUX's own shift by resolution (2.2 at this size) for a fixed 3, minibatches that mix the groups,
# and draft steps.
#
# Its rewards come from a scoring server on another GPU (see docs/reference/rewards.md), since HPS v2.1 and
# ImageReward aren't built in. Use the names that your server has for them.
#
# Weights take 32.0 GiB in the replica and 24.4 GiB in the trainer, side by side, of an 80 GB GPU.
model: black-forest-labs/FLUX.1-dev
reward:
  hps: "http://127.0.0.1:8080/score#reward=hpsv2"
  image_reward: "http://127.0.0.1:8080/score#reward=imagereward"
  pickscore: "http://127.0.0.1:8080/score#reward=pickscore"
prompts: prompts.txt
steps: 300
seed: 714
dtype: bfloat16

service:
  max_batch_size: 4

lora:
  rank: 128
  alpha: 256
  targets: [to_q, to_k, to_v, to_out.0]

rollout:
  groups: 32
  n: 12
  steps: 25
  height: 720
  width: 720
  guidance_scale: 3.5
  sampler: sde
  noise_level: 0.7
  window_schedule: {kind: sliding, size: 4, every: 25, stride: 1}
  same_noise: true  # a group shares its steps up to the first trained one
  draft: true  # fewer steps after the window, which only the reward sees

update:
  learning_rate: 3.0e-4
  clip_range: 1.0e-4
  normalize_rewards: separately
  minibatches: 4
  micro_batch_size: 1
  gradient_checkpointing: true

grid:
  steps: 50

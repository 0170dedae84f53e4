# DDPO on Stable Diffusion 1.5, after `compressibility` in github.com/kvablack/ddpo-pytorch. Never run on the real
# model. It differs in: SD 1.5 for 1.4, the prompts (ImageNet's animals there), advantages within groups of 8 for a
# running mean per prompt, bfloat16 for float16, and a deterministic last step.
#
# Weights take 2.6 GiB in the replica and 1.6 GiB in the trainer, side by side, of a 24 GB GPU.
model: stable-diffusion-v1-5/stable-diffusion-v1-5
reward: compressibility
prompts: prompts.txt
steps: 100
seed: 42
dtype: bfloat16

service:
  max_batch_size: 8

lora:
  rank: 4
  alpha: 4
  targets: [to_q, to_k, to_v, to_out.0]

rollout:
  groups: 32
  n: 8
  steps: 50
  guidance_scale: 5.0
  sampler: ddim
  noise_level: 1.0

update:
  learning_rate: 3.0e-4
  clip_range: 1.0e-4
  minibatches: 4
  micro_batch_size: 4

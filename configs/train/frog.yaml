# A pretrained CIFAR-10 model learns to draw frogs, with SigLIP as the reward, on two CPU cores.
# `examples/frog.py` then compares the model before and after, also by a classifier that the run never saw.
model: google/ddpm-cifar10-32
reward: clip:google/siglip-base-patch16-224
prompts: frog.txt  # the model is unconditional, so only the reward reads this
steps: 24
dtype: float32

service:
  replicas: 2
  gpus_per_replica: 0  # so that it runs on a machine with a single GPU too
  dashboard: false

lora:
  rank: 4
  alpha: 4
  targets: [time_emb_proj, to_q, to_k, to_v, to_out.0]

rollout:
  groups: 2
  steps: 5
  sampler: ddim
  noise_level: 1.0
  # A group's 8 samples part at one step, between timesteps 600 and 200, where an object takes shape. They share all
  # that comes before it, and one forward pass in the update.
  branches: [8]
  window_schedule: {kind: random, size: 1, start: 1, stop: 3}
  # There are no draft steps, since only two or three steps follow, and SigLIP needs a finished picture.

update:
  learning_rate: 0.005

checkpoint:
  every: 4

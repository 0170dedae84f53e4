# A pretrained CIFAR-10 model learns to make images that are small as JPEGs, on two CPU cores.
model: google/ddpm-cifar10-32
reward: compressibility
steps: 8
dtype: float32

service:
  replicas: 2
  gpus_per_replica: 0  # so that it runs on a machine with a single GPU too

lora:
  rank: 4
  alpha: 4
  targets: [time_emb_proj, to_q, to_k, to_v, to_out.0]

rollout:
  groups: 2
  n: 8
  steps: 5
  sampler: ddim
  noise_level: 1.0
  window: [0, 1]
  same_noise: true  # there are no draft steps, since they would blur the fine detail that this reward measures

update:
  learning_rate: 0.01

grid:
  images: 8

checkpoint:
  every: 1

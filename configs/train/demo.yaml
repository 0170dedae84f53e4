# A pretrained CIFAR-10 model learns to paint red, on two CPU cores. `scripts/demo` runs this.
model: google/ddpm-cifar10-32
reward: color:red
steps: 6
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
  window: [0, 1]  # colour is settled in the noisiest steps
  same_noise: true  # there are no draft steps, since they would save only one step of these five

update:
  learning_rate: 0.01

grid:
  images: 8

checkpoint:
  every: 1

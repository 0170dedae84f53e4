model: model
reward: color:red
prompts: prompts.txt
steps: 2
seed: 3
dtype: float32
name: trained
lora: {rank: 2, alpha: 4, targets: [to_v, proj_out]}
rollout: {groups: 2, n: 4, steps: 3, guidance_scale: 1, max_sequence_length: 8, same_noise: true}
update: {learning_rate: 0.01}
grid: {images: 2}
checkpoint: {every: 1}

model: ../../stored/model
full: true
reward: color:red
prompts: ../../stored/prompts.txt
steps: 2
seed: 3
dtype: float32
name: full
rollout: {groups: 2, n: 4, steps: 3, guidance_scale: 1, max_sequence_length: 8, same_noise: true}
update: {learning_rate: 0.001}
grid: {images: 2}
checkpoint: {every: 1, keep: 1}

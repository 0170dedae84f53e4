model: ../../stored/model
algorithm: nft
reward: color:red
prompts: ../../stored/prompts.txt
steps: 2
seed: 3
dtype: float32
name: nft
lora: {rank: 2, alpha: 4, targets: [to_v, proj_out]}
rollout: {groups: 2, n: 4, steps: 3, guidance_scale: 1, max_sequence_length: 8}
update: {learning_rate: 0.01}
ema: {decay: 0.5}
grid: {images: 2}
checkpoint: {every: 1, keep: 1}

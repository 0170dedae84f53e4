# DiffusionNFT on Qwen-Image: deterministic samples from the slowly moving adapter named old, and no log-probs.
#
# For eight 80 GB GPUs and 768 GiB of host memory. A GPU holds a replica's 53.7 GiB of weights while it samples, the
# trainer's shard of 9.5 GiB while it trains, and both during a sync. Whichever rests is in host memory: 430 GiB of
# replicas, and 76 GiB of shards.
defaults: [qwen_image_mix_grpo, _self_]

actor_rollout_ref:
  model:
    algorithm: diffusion_nft
    model_type: diffusion_nft_model
    policy_state_adapters: [default, old]
  actor:
    diffusion_loss: {loss_mode: diffusion_nft}
    # The frozen adapter named old takes the model's dtype, and bfloat16 would round its slow movement away.
    fsdp_config: {model_dtype: fp32}
  rollout:
    rollout_adapter: old
    calculate_log_probs: false
    pipeline: {true_cfg_scale: 1.0}
    algo: {noise_level: 0.0}
algorithm:
  trainer_type: direct_preference
  adv_estimator: diffusion_nft
trainer:
  n_gpus_per_node: 8

# DiffusionNFT on Qwen-Image: deterministic samples from the slowly moving adapter named old, and no log-probs.
defaults: [qwen_image_mix_grpo, _self_]

actor_rollout_ref:
  model:
    algorithm: diffusion_nft
    model_type: diffusion_nft_model
    policy_state_adapters: [default, old]
  actor:
    diffusion_loss: {loss_mode: diffusion_nft}
  rollout:
    rollout_adapter: old
    calculate_log_probs: false
    pipeline: {true_cfg_scale: 1.0}
    algo: {noise_level: 0.0}
algorithm:
  trainer_type: direct_preference
  adv_estimator: diffusion_nft

# MixGRPO on Qwen-Image. The data set's prompts are chats with Qwen-Image's system message, and have a negative_prompt.
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  model:
    path: Qwen/Qwen-Image
    algorithm: mix_grpo
    custom_chat_template: null
    extra_tokenizers: null
  actor:
    diffusion_loss: {loss_mode: flow_grpo}
  rollout:
    max_prompt_embed_length: null
    pipeline: {guidance_scale: null, true_cfg_scale: 4.0}
    algo: {sample_strategy: progressive, iters_per_group: 25}
algorithm:
  adv_estimator: flow_grpo
trainer:
  n_gpus_per_node: 8

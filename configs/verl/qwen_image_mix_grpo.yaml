# MixGRPO on Qwen-Image. The data set's prompts are chats with Qwen-Image's system message, and have a negative_prompt.
#
# For four 80 GB GPUs and 384 GiB of host memory. A GPU holds a replica's 53.7 GiB of weights while it samples, the
# trainer's shard of 9.5 GiB while it trains, and both during a sync. Whichever rests is in host memory: 215 GiB of
# replicas, and 38 GiB of shards. Each further GPU takes another 54 GiB there.
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  model:
    path: Qwen/Qwen-Image
    algorithm: mix_grpo
    custom_chat_template: null
    extra_tokenizers: null
    lora_dtype: float32 # or the adapter is bfloat16 like the model, which rounds small updates away
  actor:
    diffusion_loss: {loss_mode: flow_grpo}
    fsdp_config: {model_dtype: bfloat16, param_offload: true, optimizer_offload: true}
  rollout:
    max_prompt_embed_length: null
    pipeline: {guidance_scale: null, true_cfg_scale: 4.0}
    algo: {sample_strategy: progressive, iters_per_group: 25}
algorithm:
  adv_estimator: flow_grpo
trainer:
  n_gpus_per_node: 4

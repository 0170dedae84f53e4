# DanceGRPO on FLUX.1-dev. It needs a verl-omni that has pipelines/flux_dance_grpo.
#
# For eight 80 GB GPUs and 512 GiB of host memory. A GPU holds a replica's 31.4 GiB of weights while it samples.
# While the trainer works, the replicas sleep in 251 GiB of host memory.
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  model:
    path: black-forest-labs/FLUX.1-dev
    algorithm: dance_grpo
    extra_tokenizers:
      t5: {path: tokenizer_2}
    lora_dtype: float32 # or the adapter is bfloat16 like the model, which rounds small updates away
    fsdp_layer_prefixes: [transformer_blocks., single_transformer_blocks.]
  actor:
    diffusion_loss: {loss_mode: dance_grpo}
    fsdp_config: {model_dtype: bfloat16, param_offload: true, optimizer_offload: true}
    ppo_micro_batch_size_per_gpu: 4
  rollout:
    max_prompt_embed_length: null
    pipeline: {height: 720, width: 720, num_inference_steps: 16, guidance_scale: 3.5}
    algo: {sde_type: dance_sde, noise_level: 0.3, sde_window_size: null, sde_window_range: null}
    val_kwargs:
      algo: {noise_level: 0.0}
algorithm:
  adv_estimator: dance_grpo
trainer:
  n_gpus_per_node: 8

# DanceGRPO on Wan 2.2's 5B model, from text. The data set has a negative_prompt, and the reward gets videos.
#
# For eight 80 GB GPUs and 384 GiB of host memory. A GPU holds a replica's 22.5 GiB of weights while it samples.
# While the trainer works, the replicas sleep in 180 GiB of host memory.
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  model:
    path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    algorithm: dance_grpo
    custom_chat_template: "{{ messages[-1].content }}</s>" # verl adds no end token of its own
    extra_tokenizers: null
    lora_dtype: float32 # or the adapter is bfloat16 like the model, which rounds small updates away
    target_modules: [to_q, to_k, to_v, to_out.0]
    fsdp_layer_prefixes: [blocks.]
  actor:
    diffusion_loss: {loss_mode: dance_grpo}
    fsdp_config: {model_dtype: bfloat16, param_offload: true, optimizer_offload: true}
    ppo_micro_batch_size_per_gpu: 4
  rollout:
    max_prompt_embed_length: null
    pipeline:
      height: 704
      width: 1280
      num_frames: 8 # gives 9
      max_sequence_length: 512
      guidance_scale: 5.0 # the rollout's
      true_cfg_scale: 5.0 # the trainer's, which must be the same
    algo: {sde_type: dance_sde, noise_level: 1.2}
    val_kwargs:
      algo: {noise_level: 0.0}
algorithm:
  adv_estimator: dance_grpo
trainer:
  n_gpus_per_node: 8

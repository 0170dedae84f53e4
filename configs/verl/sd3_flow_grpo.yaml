# FlowGRPO on SD3.5-medium, with rlserve on the trainer's GPUs. docs/guides/verl-omni.md has the command.
# The other configs here build on this one.
#
# For two 40 GB GPUs. Each holds a replica's 15.2 GiB of weights while it samples, beside 4.6 GiB of the trainer's.
# While the trainer works, the replicas sleep in 30 GiB of host memory.
defaults: [diffusion_trainer, _self_]

actor_rollout_ref:
  model:
    path: stabilityai/stable-diffusion-3.5-medium
    attn_backend: native # the attention that rlserve's replicas use
    custom_chat_template: "{{ messages[-1].content }}"
    extra_tokenizers:
      clip: {path: tokenizer, max_length: 77}
      t5: {path: tokenizer_3, max_length: 256}
    lora_rank: 32
    lora_alpha: 64
    # Not all-linear: verl-omni leaves the layers outside the blocks out of its export.
    target_modules: [to_q, to_k, to_v, to_out.0, add_q_proj, add_k_proj, add_v_proj, to_add_out]
  actor:
    strategy: fsdp2
    optim: {lr: 1.0e-4}
    ppo_mini_batch_size: 8
    ppo_micro_batch_size_per_gpu: 8
  rollout:
    name: rlserve
    n: 8
    seed: 0
    tensor_model_parallel_size: 1
    load_format: safetensors # with dummy, the first sync gathers base weights that nothing needs
    rollout_attn_backend: TORCH_SDPA
    calculate_log_probs: true # for rollout_corr/logprob_abs_diff
    log_prob_micro_batch_size_per_gpu: 8
    max_prompt_embed_length: 333 # CLIP's 77 and T5's 256
    pipeline: {height: 512, width: 512, num_inference_steps: 10, guidance_scale: 4.5, max_sequence_length: 256}
    algo: {sde_type: sde, noise_level: 0.7, sde_window_size: 2, sde_window_range: [0, 5]}

data:
  train_batch_size: 8
trainer:
  logger: [console]
  n_gpus_per_node: 2

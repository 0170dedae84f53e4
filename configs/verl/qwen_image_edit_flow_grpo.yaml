# FlowGRPO on Qwen-Image-Edit-2511. It needs the extra rlserve[edit]. Each row has one image, of the output's aspect
# ratio, and chats with the model's system message in which both prompt and negative_prompt start "Picture 1: <image>".
#
# For eight 80 GB GPUs and 768 GiB of host memory. The weights are as large as those of qwen_image_mix_grpo.
defaults: [qwen_image_mix_grpo, _self_]

actor_rollout_ref:
  model:
    path: Qwen/Qwen-Image-Edit-2511
    algorithm: flow_grpo
  actor:
    ppo_micro_batch_size_per_gpu: 4
  rollout:
    n: 16
    prompt_length: 1024
    pipeline: {num_inference_steps: 12, max_sequence_length: 1024} # an image of 512x512 takes 324 of these tokens
    algo: {sample_strategy: random, sde_window_size: 3, sde_window_range: [0, 6]}
    val_kwargs:
      algo: {noise_level: 0.0}
data:
  max_prompt_length: 1024
trainer:
  n_gpus_per_node: 8

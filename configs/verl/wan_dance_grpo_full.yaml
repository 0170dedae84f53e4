# DanceGRPO on all the weights of Wan 2.2's 5B model, as in verl-omni's own recipe.
#
# For eight 80 GB GPUs and 512 GiB of host memory. A GPU holds a replica's 22.5 GiB of weights while it samples.
# Ray's object store needs 24 GiB, since a sync brings 9.3 GiB while the version before is still served.
defaults: [wan_dance_grpo, _self_]

actor_rollout_ref:
  model: {lora_rank: 0}
  actor:
    optim: {lr: 1.0e-5, weight_decay: 1.0e-4}
    fsdp_config: {model_dtype: fp32} # the recipe has bfloat16, which rounds most updates of this size away
  rollout:
    engine_kwargs:
      rlserve: {durable: false} # verl writes its own checkpoints

# verl-omni's asynchronous trainer (main_diffusion_v1), which samples on other GPUs while it trains.
# The job starts rlserve on two GPUs of its own. With engine_kwargs.rlserve.attach it uses a running service instead.
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  rollout:
    nnodes: 1
    n_gpus_per_node: 2
    checkpoint_engine: {backend: rlserve}
trainer:
  use_v1: true
  v1:
    trainer_mode: separate_async
    separate_async: {parameter_sync_step: 1}

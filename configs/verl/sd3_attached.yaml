# The same job against a service on other GPUs, which stays awake and answers evaluation from the newest adapter:
#   rlserve serve stabilityai/stable-diffusion-3.5-medium --replicas 2 --dtype bfloat16 --lora-dtype bfloat16
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  rollout:
    engine_kwargs:
      rlserve:
        attach: http://127.0.0.1:8000

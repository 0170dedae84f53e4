# FlowGRPO on text rendering, scored by an OCR reward in the job's own service. It needs the extra rlserve[ocr].
# Each row has the text to draw in reward_model.ground_truth, as in verl-omni's OCR data sets.
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  rollout:
    engine_kwargs:
      rlserve:
        serve:
          rewards: {text: ocr}

reward:
  custom_reward_function:
    path: pkg://rlserve.integrations.verl.reward
    name: compute_score
    reward_kwargs: {reward: text}

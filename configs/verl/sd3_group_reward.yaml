# FlowGRPO with a reward that compares the samples of a prompt: each image's share of wins, as in Pref-GRPO.
# Start it in the repository's root, or make the two paths absolute.
defaults: [sd3_flow_grpo, _self_]

actor_rollout_ref:
  rollout:
    engine_kwargs:
      rlserve:
        serve:
          rewards:
            wins: {spec: "examples/rewards/pairwise.py:win_rate", per_group: true}
            redness: examples/rewards/pairwise.py:redness
        validation_reward: redness # validation scores each sample alone

reward:
  reward_manager:
    module: {path: "pkg://rlserve.integrations.verl.reward"} # verl-omni's manager, which also passes on the group
  custom_reward_function:
    path: pkg://rlserve.integrations.verl.reward
    name: compute_score
    reward_kwargs: {reward: wins, outputs: [redness]}

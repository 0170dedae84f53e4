"""Rewards, named by a string: the spec. Importing this package loads no model library, not even torch."""

from rlserve.rewards.registry import absolute_spec, check_spec, load_reward
from rlserve.rewards.reward import Reward
from rlserve.rewards.rows import check_rows
from rlserve.rewards.urls import check_keys, key_variables, redact

__all__ = ["Reward", "absolute_spec", "check_keys", "check_rows", "check_spec", "key_variables", "load_reward"]
__all__ += ["redact"]

"""Rewards, named by a string: the spec. Importing this package loads no model library, not even torch."""

from rlserve.rewards.registry import absolute_spec, check_spec, load_reward
from rlserve.rewards.reward import Reward
from rlserve.rewards.urls import redact

__all__ = ["Reward", "absolute_spec", "check_spec", "load_reward", "redact"]

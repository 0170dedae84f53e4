"""Rewards, named by a string: the spec. Importing this package loads no model library, not even torch."""

# ruff: noqa: F401
from rlserve.rewards.registry import absolute_spec, check_spec, load_reward
from rlserve.rewards.reward import Reward
from rlserve.rewards.rows import check_rows
from rlserve.rewards.urls import check_keys, key_variables, redact

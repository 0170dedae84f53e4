"""The settings of `rlserve train`."""

from rlserve.training.config.job import TrainConfig
from rlserve.training.config.loading import load_config
from rlserve.training.config.sections import LoraSettings, RolloutSettings, UpdateSettings

__all__ = ["LoraSettings", "RolloutSettings", "TrainConfig", "UpdateSettings", "load_config"]

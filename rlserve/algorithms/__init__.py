"""The algorithms of `rlserve train`, and the parts for writing your own. docs/guides/algorithm.md is the guide."""

from rlserve.algorithms.art import Art
from rlserve.algorithms.awm import Awm
from rlserve.algorithms.base import Algorithm, Loss, StepRewards, clipped_loss, sample_mean, with_penalty
from rlserve.algorithms.dpo import Dpo
from rlserve.algorithms.forward import ForwardAlgorithm, Noised, add_noise, generator_for
from rlserve.algorithms.grpo import Grpo
from rlserve.algorithms.guard import GrpoGuard
from rlserve.algorithms.nft import Nft
from rlserve.config import Strict

__all__ = ["Algorithm", "Art", "Awm", "Dpo", "ForwardAlgorithm", "Grpo", "GrpoGuard", "Loss", "Nft", "StepRewards"]
__all__ += ["Noised", "Strict", "add_noise", "clipped_loss", "generator_for", "sample_mean", "with_penalty"]

# The built-in ones, by their names in a config.
ALGORITHMS = {"grpo": Grpo, "guard": GrpoGuard, "nft": Nft, "awm": Awm, "dpo": Dpo, "art": Art}

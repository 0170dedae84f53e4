"""The algorithms of `rlserve train`, and the parts for writing your own. docs/guides/algorithm.md is the guide."""

from rlserve.algorithms.art import Art
from rlserve.algorithms.awm import Awm
from rlserve.algorithms.base import Algorithm, Loss, StepRewards, sample_mean
from rlserve.algorithms.dpo import Dpo
from rlserve.algorithms.forward import ForwardAlgorithm
from rlserve.algorithms.grpo import Grpo
from rlserve.algorithms.guard import GrpoGuard
from rlserve.algorithms.nft import Nft
from rlserve.config import Strict

__all__ = ["Algorithm", "Art", "Awm", "Dpo", "ForwardAlgorithm", "Grpo", "GrpoGuard", "Loss", "Nft", "StepRewards"]
__all__ += ["Strict", "sample_mean"]

# The built-in ones, by their names in a config.
ALGORITHMS = {"grpo": Grpo, "guard": GrpoGuard, "nft": Nft, "awm": Awm, "dpo": Dpo, "art": Art}

"""The built-in algorithms. Each is one file here and one row below, whose key is its name in a config."""

from rlserve.training.algorithms.awm import Awm
from rlserve.training.algorithms.base import Algorithm
from rlserve.training.algorithms.dpo import Dpo
from rlserve.training.algorithms.grpo import Grpo
from rlserve.training.algorithms.guard import GrpoGuard
from rlserve.training.algorithms.nft import Nft

ALGORITHMS: dict[str, type[Algorithm]] = {"grpo": Grpo, "guard": GrpoGuard, "nft": Nft, "awm": Awm, "dpo": Dpo}

"""All that comes before the first step: the checks, the model and the service."""

from rlserve.training.setup.checks import check_job, describe_cut_prompts
from rlserve.training.setup.connection import check_agreement, check_denoisers_train, open_service, parity_batch
from rlserve.training.setup.memory import check_memory
from rlserve.training.setup.model import build_model, read_start

__all__ = [
    "build_model",
    "check_agreement",
    "check_denoisers_train",
    "check_job",
    "check_memory",
    "describe_cut_prompts",
    "open_service",
    "parity_batch",
    "read_start",
]

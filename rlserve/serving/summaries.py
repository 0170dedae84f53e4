"""What a worker tells the ingress about a share. The samples themselves may go straight to the caller."""

from rlserve.config import ServeConfig
from rlserve.diffusion.batch import Batch
from rlserve.protocol.messages import ShareSummary


def summarise(batch: Batch, replica: str, config: ServeConfig) -> ShareSummary:
    return ShareSummary(replica, batch.timings, {name: values.tolist() for name, values in batch.rewards.items()})

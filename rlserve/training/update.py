"""One pass over a rollout, for any algorithm."""

from collections import defaultdict

import torch
from torch import Tensor

import rlserve
from rlserve.training.algorithms.base import Algorithm
from rlserve.training.micro_batches import minibatches
from rlserve.training.ranks import Ranks


def update(
    algorithm: Algorithm, optimizer: torch.optim.Optimizer, batch: rlserve.Batch, advantages: Tensor, ranks: Ranks
) -> dict[str, float]:
    """Takes an optimiser step for each minibatch, and gives the metrics.

    `advantages` are [groups, n], or [groups, n, W] for trees.
    """
    statistics: dict[str, list[Tensor]] = defaultdict(list)
    norms: list[Tensor] = []

    for minibatch in minibatches(algorithm, batch, advantages):
        for micro_batch in minibatch:
            part = batch[micro_batch.rows].to(ranks.device)
            for j in micro_batch.steps:
                loss = algorithm.loss(part, j, micro_batch.advantages.to(ranks.device))
                if loss.values.requires_grad:  # not at a step that a denoiser without an adapter took
                    (loss.values.sum() * micro_batch.repeats / micro_batch.terms).backward()
                for name, values in {"loss": loss.values, **loss.statistics}.items():
                    # After the first optimiser step, a gap would measure that step and not the service.
                    if name != "log_prob_gap" or not norms:
                        # One for each term, so that every rank has equally many to gather.
                        statistics[name].append(values.detach().repeat(micro_batch.repeats))
        norms.append(_optimizer_step(optimizer, algorithm.settings.max_grad_norm, ranks))

    gathered = {name: ranks.gather(torch.cat(values)) for name, values in statistics.items()}
    metrics = {name: float(each.max() if name == "log_prob_gap" else each.mean()) for name, each in gathered.items()}
    return metrics | {"grad_norm": float(torch.stack(norms).mean())}


def _optimizer_step(optimizer: torch.optim.Optimizer, max_grad_norm: float, ranks: Ranks) -> Tensor:
    """Gives the gradient's norm before clipping."""
    parameters = optimizer.param_groups[0]["params"]
    ranks.average_gradients(parameters)
    norm = torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    if not norm.isfinite():
        advice = "lower update.learning_rate, or on a GPU try another attention kernel than cuDNN's"
        raise rlserve.RLServeError(f"the gradient turned NaN or infinite: {advice}")
    optimizer.step()
    optimizer.zero_grad()
    return norm.cpu()

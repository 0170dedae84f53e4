"""One pass over a rollout, for any algorithm."""

from collections import defaultdict

import torch
from torch import Tensor

import rlserve
from rlserve.training.algorithms.base import Algorithm
from rlserve.training.ranks import Ranks


def update(
    algorithm: Algorithm, optimizer: torch.optim.Optimizer, batch: rlserve.Batch, advantages: Tensor, ranks: Ranks
) -> dict[str, float]:
    """Takes an optimiser step for each minibatch, and gives the metrics. `advantages` are [groups, n]."""
    settings = algorithm.settings
    generator = torch.Generator().manual_seed(int(batch.seeds[0]))
    examples = algorithm.examples(advantages)
    micro_batch_size = max(settings.micro_batch_size // examples.shape[1], 1)
    steps = algorithm.steps(batch)
    trained = max(int(len(steps) * settings.step_fraction), 1)
    statistics: dict[str, list[Tensor]] = defaultdict(list)
    norms: list[Tensor] = []

    for minibatch in examples[torch.randperm(len(examples), generator=generator)].tensor_split(settings.minibatches):
        for micro_batch in minibatch.split(micro_batch_size):
            rows = micro_batch.flatten()
            part = batch[rows].to(ranks.device)
            part_advantages = advantages.flatten()[rows].to(ranks.device)
            for index in torch.randperm(len(steps), generator=generator)[:trained].tolist():
                loss = algorithm.loss(part, steps[index], part_advantages)
                (loss.values.sum() / (len(minibatch) * trained)).backward()
                for name, values in {"loss": loss.values, **loss.statistics}.items():
                    # After the first optimiser step, a gap would measure that step and not the service.
                    if name != "log_prob_gap" or not norms:
                        statistics[name].append(values.detach())
        norms.append(_optimizer_step(optimizer, settings.max_grad_norm, ranks))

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
    return norm

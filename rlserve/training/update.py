"""One pass over a rollout, for any algorithm.

The rollout is divided into minibatches, which get an optimiser step each, and those into micro-batches.
"""

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.algorithms.base import Algorithm, Loss
from rlserve.diffusion.families import family_class
from rlserve.diffusion.families.base import conditioning_shapes
from rlserve.diffusion.plan import leaves_per_edge
from rlserve.errors import ConfigError
from rlserve.training.ranks import Ranks
from rlserve.training.score import pass_rules
from rlserve.training.sharding import is_sharded, own_rows


def update(
    algorithm: Algorithm,
    optimizer: torch.optim.Optimizer,
    batch: rlserve.Batch,
    advantages: Tensor,
    ranks: Ranks,
    scored: Tensor | None = None,
    max_gap: float = math.inf,
) -> dict[str, float]:
    """Takes an optimiser step for each minibatch, and gives the metrics.

    `advantages` are [groups, n], or [groups, n, W] for trees. Only the samples that are `scored`, [N], have a loss.
    A mean log-prob gap above `max_gap` is an error, raised before the weights change.
    """
    is_tree = batch.settings.branches is not None
    if scored is None or algorithm.pairs:  # an unscored sample is neither the best nor the worst of its group
        scored = torch.ones(len(batch), dtype=torch.bool)
    scored_share = float(ranks.gather(scored.float()).mean())
    shape = [len(batch.prompts), len(batch) // len(batch.prompts), *[len(batch.settings.branches or ())] * is_tree]
    if list(advantages.shape) != shape or not advantages.isfinite().all():
        raise ConfigError(f"the algorithm's advantages must be finite and of shape {shape}; see to unscored samples")
    batch = algorithm.prepare(batch, advantages)
    if not algorithm.steps(batch):
        raise ConfigError("the algorithm has no step to train at: give it a window, or a method `steps`")
    statistics: dict[str, list[Tensor]] = defaultdict(list)
    norms: list[Tensor] = []
    examples = slice(None, None, 2 if algorithm.pairs else 1)  # a pair's first row stands for both
    # How many micro-batches a tree has depends on the steps that are drawn, so all ranks draw the same.
    seed = ranks.on_first(lambda: int(batch.seeds[0])) if is_tree else None

    for minibatch in minibatches(algorithm, batch, advantages, seed, scored):
        for micro_batch in _in_step(minibatch, algorithm, ranks):
            part, j = batch[micro_batch.rows], micro_batch.j
            # [repeats, examples]: in a tree, a row stands for itself and the samples after it that share its step.
            stands_for = scored[micro_batch.rows + torch.arange(micro_batch.repeats)[:, None]][:, examples]
            trained = _is_trained(algorithm, part, j)[examples].expand_as(stands_for)
            counted = stands_for & trained
            if micro_batch.idle:
                zeros = torch.zeros(counted.shape[1], device=ranks.device)
                loss = Loss(zeros, {name: zeros + value for name, value in algorithm.idle_statistics.items()})
            else:
                loss = algorithm.loss(part.to(ranks.device), j, micro_batch.advantages.to(ranks.device))
                _check_loss(loss, counted.shape[1], bool(trained.any()))
            if loss.values.requires_grad:  # it doesn't if an untrained denoiser took this step
                weights = (counted.sum(dim=0) / scored_share).to(ranks.device)
                ((loss.values * weights).sum() / micro_batch.terms).backward()
            for name, values in {"loss": loss.values, **loss.statistics}.items():
                terms = values.detach().float().expand_as(counted)
                if name != "log_prob_gap":
                    statistics[name].append(terms[counted])
                elif not norms:  # after the first optimiser step, it would measure that step and not the service
                    statistics[name].append(terms[trained])
        if not norms and "log_prob_gap" in statistics:
            gap = float(ranks.gather(torch.cat(statistics["log_prob_gap"])).mean())
            ranks.on_each(partial(_check_gap, gap, max_gap))
        norms.append(_optimizer_step(optimizer, algorithm.settings.max_grad_norm, ranks))

    everyone = ranks.exchange({name: torch.cat(values).cpu() for name, values in statistics.items()})
    joined = {name: torch.cat([each[name] for each in everyone if name in each]) for name in ChainMap(*everyone)}
    metrics = {
        name: each.max() if name == "log_prob_gap" else each.mean() for name, each in joined.items() if len(each)
    }
    return {name: float(each) for name, each in (metrics | {"grad_norm": torch.stack(norms).mean()}).items()}


def _is_trained(algorithm: Algorithm, batch: rlserve.Batch, j: int) -> Tensor:
    """[N]: false where the step is that of a denoiser which the job doesn't train, and so doesn't hold."""
    if not (left_out := pass_rules(algorithm.model).left_out):
        return torch.ones(len(batch), dtype=torch.bool)
    family, timesteps = family_class(batch.settings.family), algorithm.timesteps(batch, j).tolist()
    return torch.tensor([family.denoiser_at(each, batch.settings) not in left_out for each in timesteps])


def _check_loss(loss: Loss, examples: int, trained: bool) -> None:
    """A user's loss of another shape would be broadcast, and one without a gradient would silently train nothing."""
    if not isinstance(loss, Loss) or any(
        each.shape != (examples,) for each in (loss.values, *loss.statistics.values())
    ):
        raise ConfigError(f"the algorithm must give a Loss whose values and statistics all have the shape [{examples}]")
    if trained and not loss.values.requires_grad:
        raise ConfigError("the algorithm's loss has no gradient: is it detached, or computed under no_grad?")


def _check_norm(norm: Tensor) -> None:
    if not norm.isfinite():
        raise rlserve.RLServeError("the gradient turned NaN or infinite: lower update.learning_rate")


def _check_gap(gap: float, max_gap: float) -> None:
    if gap > max_gap:
        raise rlserve.RLServeError(
            f"the trainer's log-probs differ from the service's by {gap:.1e} on average, before any optimiser step. "
            f"That is far above update.clip_range, and the job stops at {max_gap:.1e}. Check that all replicas have "
            "the trainer's model, dtype and kind of device, or start the service with `deterministic`"
        )


def _optimizer_step(optimizer: torch.optim.Optimizer, max_grad_norm: float, ranks: Ranks) -> Tensor:
    """Gives the gradient's norm before clipping."""
    parameters = optimizer.param_groups[0]["params"]
    if not (sharded := is_sharded(parameters[0])):  # FSDP has averaged them already
        ranks.average_gradients(parameters)
    # On sharded tensors, torch's own `clip_grad_norm_` takes a time that grows with the square of their number.
    gradients = [own_rows(each.grad) for each in parameters if each.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients).cpu()
    if sharded:
        norm = ranks.gather(norm[None]).norm()
    ranks.on_each(partial(_check_norm, norm))
    if (scale := max_grad_norm / (norm + 1e-6)) < 1:
        for gradient in gradients:
            gradient.mul_(scale)
    optimizer.step()
    optimizer.zero_grad()
    return norm


class MicroBatch(NamedTuple):
    rows: Tensor  # indices into the rollout
    advantages: Tensor  # one for each row
    j: int  # the step to train these rows at
    terms: int  # how many terms the minibatch's mean loss has: its examples times their trained steps
    repeats: int  # how many of those terms each loss here stands for
    idle: bool  # whether its losses are known to be 0 without a gradient, and so aren't computed


def minibatches(
    algorithm: Algorithm,
    batch: rlserve.Batch,
    advantages: Tensor,
    seed: int | None = None,
    scored: Tensor | None = None,
) -> Iterator[list[MicroBatch]]:
    """`advantages` are [groups, n], or [groups, n, W] for trees. The draws' seed is by default the batch's first."""
    generator = torch.Generator().manual_seed(int(batch.seeds[0]) if seed is None else seed)
    idle, size = _idle_rows(algorithm, advantages, scored), algorithm.settings.micro_batch_size
    # A minibatch is made of examples or of whole trees. `units[i]` holds the batch's rows of the i-th one.
    if branches := batch.settings.branches:
        order = torch.randperm(len(advantages), generator=generator)
        units = torch.arange(len(batch)).view(advantages.shape[:2])[order]
    else:
        units, size = algorithm.examples(advantages, generator), max(size // (1 + algorithm.pairs), 1)

    for some in units.tensor_split(algorithm.settings.minibatches):
        if branches:  # the samples below an edge have one loss at its step, so the first of them stands for all
            below, steps = leaves_per_edge(branches), _draw_steps(algorithm, batch, generator)
            by_step = {j: some.flatten()[:: below[j]].view(-1, branches[j]) for j in steps}
        else:
            by_step = _examples_by_step(algorithm, batch, some.split(size), generator)
        terms = some.numel() * len(steps) if branches else sum(map(len, by_step.values()))
        minibatch = []
        for j, sets in by_step.items():
            values, nothing = (each[:, j] if branches else each for each in (advantages.flatten(0, 1), idle))
            for skipped, part in enumerate(_without_idle(sets, nothing, batch)):
                for rows in _split(part, size, batch):
                    minibatch.append(MicroBatch(rows, values[rows], j, terms, below[j] if branches else 1, skipped > 0))
        yield minibatch


def _idle_rows(algorithm: Algorithm, advantages: Tensor, scored: Tensor | None) -> Tensor:
    """[N], or [N, W] for trees: true where a loss is known to add nothing to the gradient."""
    # A subclass may add terms to the loss, so it doesn't inherit `idle`.
    if "idle" not in vars(type(algorithm)) or (declared := algorithm.idle(advantages)) is None:
        return torch.zeros_like(advantages, dtype=torch.bool).flatten(0, 1)
    idle = declared.expand_as(advantages).flatten(0, 1)
    return idle if scored is None or idle.ndim > 1 else idle | ~scored  # a tree's row may stand for scored samples


def _examples_by_step(
    algorithm: Algorithm, batch: rlserve.Batch, parts: Sequence[Tensor], generator: torch.Generator
) -> dict[int, Tensor]:
    """Draws each part's steps. A step's examples are in the batch's order, which puts siblings in one forward pass."""
    drawn: dict[int, list[Tensor]] = defaultdict(list)
    for examples in parts:
        for j in _draw_steps(algorithm, batch, generator):
            drawn[j].append(examples)
    return {j: (examples := torch.cat(each))[examples[:, 0].argsort()] for j, each in drawn.items()}


def _without_idle(sets: Tensor, idle: Tensor, batch: rlserve.Batch) -> tuple[Tensor, Tensor]:
    """Divides examples, or a tree's sets of siblings, into those to compute and those whose rows are all `idle`.

    One is always computed at each denoising step. That keeps the log-prob gap watched, and it gives the weights
    gradients of zero instead of none, with which the optimiser would skip them.
    """
    computed = ~idle[sets].all(dim=1)
    steps = batch.step_indices[sets[:, 0], :1].sum(dim=1)  # random windows differ in their first step
    for step in steps.unique():
        if not computed[steps == step].any():
            computed[(steps == step).nonzero()[0]] = True
    return sets[computed], sets[~computed]


def _split(sets: Tensor, size: int, batch: rlserve.Batch) -> list[Tensor]:
    """Each micro-batch's rows. Its prompts have one length, or a sharded model would pad them and round differently."""
    shapes = (conditioning_shapes(batch.conditioning[prompt]) for prompt in batch.prompt_index[sets[:, 0]].tolist())
    alike = sets.split([len(list(run)) for _, run in itertools.groupby(shapes)])
    return [each.flatten() for some in alike for each in some.split(size)]


def _in_step(minibatch: list[MicroBatch], algorithm: Algorithm, ranks: Ranks) -> list[MicroBatch]:
    """Every call of a sharded model needs all ranks. So a rank with fewer than others repeats one, with no weight."""
    if pass_rules(algorithm.model).ranks is None:
        return minibatch
    computed = [each for each in minibatch if not each.idle]
    return minibatch + [computed[-1]._replace(repeats=0)] * (max(ranks.exchange(len(computed))) - len(computed))


def _draw_steps(algorithm: Algorithm, batch: rlserve.Batch, generator: torch.Generator) -> list[int]:
    steps, fraction = algorithm.steps(batch), algorithm.settings.step_fraction
    order = torch.randperm(len(steps), generator=generator).tolist()
    return [steps[index] for index in order[: max(int(len(steps) * fraction), 1)]]

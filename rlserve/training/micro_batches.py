"""How a rollout is divided: into minibatches, which get an optimiser step each, and those into micro-batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.diffusion.plan import leaves_per_edge
from rlserve.training.algorithms.base import Algorithm


class MicroBatch(NamedTuple):
    rows: Tensor  # into the rollout
    advantages: Tensor  # one for each row
    steps: list[int]  # the values of `j` to train these rows at, in a forward pass each
    terms: int  # of the minibatch's mean loss: its examples times their trained steps
    repeats: int = 1  # how many of those terms each loss here stands for


def minibatches(algorithm: Algorithm, batch: rlserve.Batch, advantages: Tensor) -> Iterator[list[MicroBatch]]:
    """`advantages` are [groups, n], or [groups, n, W] for trees. The draws depend on the batch's seeds alone."""
    generator = torch.Generator().manual_seed(int(batch.seeds[0]))
    divide = _of_examples if batch.settings.branches is None else _of_trees
    return divide(algorithm, batch, advantages, generator)


def _of_examples(
    algorithm: Algorithm, batch: rlserve.Batch, advantages: Tensor, generator: torch.Generator
) -> Iterator[list[MicroBatch]]:
    settings = algorithm.settings
    examples = algorithm.examples(advantages)
    size = max(settings.micro_batch_size // examples.shape[1], 1)
    for minibatch in examples[torch.randperm(len(examples), generator=generator)].tensor_split(settings.minibatches):
        micro_batches = []
        for some in minibatch.split(size):
            rows = some.flatten()
            steps = _draw_steps(algorithm.steps(batch), settings.step_fraction, generator)
            micro_batches.append(MicroBatch(rows, advantages.flatten()[rows], steps, len(minibatch) * len(steps)))
        yield micro_batches


def _of_trees(
    algorithm: Algorithm, batch: rlserve.Batch, advantages: Tensor, generator: torch.Generator
) -> Iterator[list[MicroBatch]]:
    """The samples below an edge have one loss at its step, so the first of them stands for all.

    A node's children stay in one micro-batch, where `score` gives them a single row of the forward pass.
    """
    settings, branches = algorithm.settings, batch.settings.branches
    assert branches is not None
    trees = torch.arange(len(batch)).view(advantages.shape[:2])
    for minibatch in trees[torch.randperm(len(trees), generator=generator)].tensor_split(settings.minibatches):
        steps = _draw_steps(algorithm.steps(batch), settings.step_fraction, generator)
        terms = minibatch.numel() * len(steps)
        micro_batches = []
        for j in steps:
            below = leaves_per_edge(branches)[j]
            for rows in minibatch.flatten()[::below].split(settings.micro_batch_size * branches[j]):
                micro_batches.append(MicroBatch(rows, advantages.flatten(0, 1)[rows, j], [j], terms, below))
        yield micro_batches


def _draw_steps(steps: Sequence[int], fraction: float, generator: torch.Generator) -> list[int]:
    order = torch.randperm(len(steps), generator=generator).tolist()
    return [steps[index] for index in order[: max(int(len(steps) * fraction), 1)]]

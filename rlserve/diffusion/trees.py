"""Trees: a prompt's samples start from one latent, and part at each recorded step.

With `branches=[2, 3]`, the first recorded step has 2 outcomes and the second has 6, which lead to the samples.
Each outcome is an *edge*. The samples are the *leaves*, numbered from the left, so those below an edge are a run.
"""

import math
from collections.abc import Sequence
from typing import Any


def leaves_per_edge(branches: Sequence[int]) -> list[int]:
    """For each recorded step, how many samples lie below one of its edges."""
    return [math.prod(branches[depth + 1 :]) for depth in range(len(branches))]


def first_leaves(branches: Sequence[int], leaf: int) -> list[int]:
    """For each edge on the way to this leaf, the first leaf below it. That leaf's seed gives the edge its noise."""
    return [leaf - leaf % count for count in leaves_per_edge(branches)]


def edge_numbers(branches: Sequence[int], tree: Any, leaf: Any) -> list[Any]:
    """The edges on the way to a leaf, numbered through all trees and steps. `tree` and `leaf` may be tensors."""
    edges = [math.prod(branches[: depth + 1]) for depth in range(len(branches))]
    return [
        tree * sum(edges) + sum(edges[:depth]) + leaf // count for depth, count in enumerate(leaves_per_edge(branches))
    ]


def state_keys(branches: Sequence[int], window: Sequence[int], leaf: int) -> list[tuple[int, int]]:
    """(step, first leaf) for each latent that this leaf stores. Leaves whose keys are equal have the same latent."""
    owners = [0, *first_leaves(branches, leaf)]
    keys = []
    for depth, step in enumerate(window):
        keys += [(step, owners[depth]), (step + 1, owners[depth + 1])]
    return list(dict.fromkeys(keys))

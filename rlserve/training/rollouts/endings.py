"""Short endings, as in MixGRPO-Flash: the steps after the window are few and long, since only the reward sees them."""

from collections.abc import Sequence


def with_short_ending(sigmas: Sequence[float], kept: int, ending_steps: int) -> list[float]:
    """`sigmas` has each step's noise level. The first `kept` steps stay, with the level that the last one leads to.

    At most `ending_steps` follow them, from evenly spread levels of the same schedule.
    """
    remaining = len(sigmas) - kept
    count = min(ending_steps, remaining)
    return [*sigmas[:kept], *(sigmas[kept + i * remaining // count] for i in range(count))]

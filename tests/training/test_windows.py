import pytest

import rlserve
from rlserve.errors import InvalidRequestError


def test_a_sliding_window_moves_on_and_starts_over():
    windows = [rlserve.sliding_window(i, size=3, within=range(1, 8), every=2, stride=2) for i in range(8)]
    assert windows == [range(first, first + 3) for first in (1, 1, 3, 3, 5, 5, 1, 1)]


def test_a_random_window_reaches_every_place_and_follows_its_seed():
    windows = [rlserve.random_window(seed, size=2, within=range(5)) for seed in range(100)]
    assert set(windows) == {range(first, first + 2) for first in range(4)}
    assert windows == [rlserve.random_window(seed, size=2, within=range(5)) for seed in range(100)]


@pytest.mark.parametrize("helper", [rlserve.sliding_window, rlserve.random_window])
@pytest.mark.parametrize(("size", "within"), [(0, range(4)), (5, range(4)), (1, range(-1, 4)), (1, range(0, 8, 2))])
def test_a_window_that_cannot_fit_is_refused(helper, size, within):
    with pytest.raises(InvalidRequestError):
        helper(0, size=size, within=within)

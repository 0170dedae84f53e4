import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlserve.engine.scheduler import BatchLimit


def run(limit, wanted, fits, batches):
    """The sizes that were tried."""
    sizes = []
    for _ in range(batches):
        sizes.append(limit.cap(wanted))
        (limit.succeeded if sizes[-1] <= fits else limit.failed)(sizes[-1])
    return sizes


@pytest.mark.slow
@given(st.integers(1, 64), st.integers(1, 64))
def test_a_lasting_shortage_wastes_few_batches_and_its_end_is_noticed(wanted, fits):
    limit = BatchLimit()
    sizes = run(limit, wanted, fits, 2000)
    assert sum(size > fits for size in sizes) <= 20
    assert min(sizes) >= max(1, min(wanted, fits) // 2)
    assert run(limit, wanted, wanted, 2200)[-1] == wanted


def test_a_limit_that_has_grown_for_long_still_works():
    limit = BatchLimit()
    limit.failed(8)
    assert run(limit, 8, 8, 20_000)[-1] == 8

"""Choosing the cases of a slow test that CI has the time for."""

import pytest


def some_in_ci(cases, *chosen):
    """For `parametrize`, with values or `pytest.param`s of one value. `scripts/test --all` runs the others too."""
    params = [each if hasattr(each, "marks") else pytest.param(each) for each in cases]
    assert set(chosen) <= {each.values[0] for each in params}
    left_out = pytest.mark.not_in_ci
    return [each if each.values[0] in chosen else each._replace(marks=[*each.marks, left_out]) for each in params]

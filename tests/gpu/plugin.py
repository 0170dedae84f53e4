"""A test marked `cuda` gets a real GPU if torch sees one, and otherwise the simulated one.

`pytest.mark.cuda(real="why")` marks a test that only a real one can run.
"""

import pytest

_SIMULATED = pytest.StashKey[object]()
_NOT_IN_CI = ("test_conformance.py", "test_compiled.py")  # they repeat their CPU cases for every family


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def _is_simulated(item):
    return item.get_closest_marker("cuda") is not None and not _has_gpu()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(_is_simulated, items):
        reasons = [mark.kwargs["real"] for mark in item.iter_markers("cuda") if "real" in mark.kwargs]
        if "cluster" in item.fixturenames:
            reasons.append("replicas on Ray run in processes of their own")
        if reasons:
            item.add_marker(pytest.mark.skip(reason=f"needs a real GPU: {reasons[0]}"))
        if item.path.parent.name != "gpu":  # the simulated GPU takes several times as long as the CPU
            item.add_marker(pytest.mark.slow)
        if item.path.name in _NOT_IN_CI:
            item.add_marker(pytest.mark.not_in_ci)


@pytest.fixture
def gpu(request):
    """The simulated GPU. A fault that the test doesn't take from it fails the test."""
    if _has_gpu():
        pytest.skip("the simulated GPU can't run beside a real one")
    from tests.gpu.simulator import simulated

    with simulated() as device:
        request.node.stash[_SIMULATED] = device
        yield device


@pytest.fixture(autouse=True)
def _gpu_for_cuda_tests(request):
    if _is_simulated(request.node):
        request.getfixturevalue("gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    finally:
        if (device := item.stash.get(_SIMULATED, None)) and device.faults:
            lines = (f"{kind}, {count} times: {place}" for (kind, place), count in device.faults.items())
            pytest.fail("\n".join(["The simulated GPU found:", *lines]), pytrace=False)

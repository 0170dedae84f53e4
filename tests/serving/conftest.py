import pytest

from tests.service import Reference, difference


@pytest.fixture(scope="session")
def references():
    """Three adapters, the second on other layers at another rank. Each gives visibly other images."""
    found = [Reference(1), Reference(2, rank=7, alpha=20, targets=["ff.net.2", "proj_out"]), Reference(3)]
    images = [each.image("a", 1) for each in (Reference(), *found)]
    assert all(difference(one, other) > 10 for i, one in enumerate(images) for other in images[:i])
    return found


@pytest.fixture(scope="session")
def over_http(service):
    import rlserve

    with rlserve.connect(service.url) as client:
        yield client


@pytest.fixture(params=["service", "over_http"])
def client(request, cluster):
    return request.getfixturevalue(request.param)

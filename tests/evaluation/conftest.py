import pytest

from tests.service import Reference


@pytest.fixture(scope="package")
def base():
    return Reference()


@pytest.fixture(scope="package")
def tuned():
    return Reference(seed=1)

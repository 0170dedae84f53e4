import pytest


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    from tests.diffusion.zoo import Zoo

    zoo = Zoo(tmp_path_factory.mktemp("toys"))
    yield zoo
    zoo.close()

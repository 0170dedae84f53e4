import pytest

from tests.rewards.networks import classifier, toy  # noqa: F401


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    from tests import toys

    return toys.save("sd3", tmp_path_factory.mktemp("small"), num_layers=1, dual_attention_layers=())

import shutil

import pytest

from tests.release.reference import STORED


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A copy of stored/, which the tests may change."""
    return shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "stored")


@pytest.fixture(scope="package")
def reopened(launch, stored):
    """A client of a service on the stored state folder. Tests change only names that no other test reads."""
    with launch(stored / "model", state_dir=stored / "state", lora_dirs=[stored / "adapters"]) as client:
        yield client

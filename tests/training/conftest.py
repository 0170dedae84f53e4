import pytest


@pytest.fixture(scope="module")
def client(sd3, tmp_path_factory):
    from tests.local import Local
    from tests.serving.in_process import in_process

    with (
        Local(sd3) as local,
        pytest.MonkeyPatch.context() as patch,
        in_process(tmp_path_factory.mktemp("service"), patch, local.engine, model=str(sd3)) as service,
    ):
        yield service.connect()


@pytest.fixture(scope="module")
def clients(sd3):
    from tests.training.local_service import serving_locally

    with pytest.MonkeyPatch.context() as patch, serving_locally(sd3, patch) as clients:
        yield clients

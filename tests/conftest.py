"""Tests share one private Ray cluster and one service, since each takes many seconds to start."""

import gc
import importlib.util
import itertools
import os
import signal

import pytest
from hypothesis import settings

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.gpu.plugin"]
_numbers = itertools.count()
_EXTRAS = ("torchvision", "torchao", "bitsandbytes")


def pytest_configure(config):
    """The other tests count on a CPU's rounding, and start more replicas than most machines have GPUs."""
    if "cuda" not in config.option.markexpr.replace("not cuda", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_sessionstart():
    """A shell's background jobs ignore Ctrl-C, and some tests send it."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("extras") and not all(map(importlib.util.find_spec, _EXTRAS)):
        pytest.skip("runs in scripts/test-extras")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    """One cluster runs at a time: one process takes all the tests with Ray, and starts the shared cluster last."""

    def turn(item):
        return 2 if "cluster" in item.fixturenames else int("own_ray" in item.keywords)

    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if turn(item) else item.path.name))
        if turn(item):
            item.add_marker(pytest.mark.ray)
            if item.nodeid.startswith("tests/release/"):  # these start services of their own
                item.add_marker(pytest.mark.slow)
    yield
    items.sort(key=turn)


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk all of torch, diffusers and Ray."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def sd3(tmp_path_factory):
    """The folder of a toy SD3."""
    from tests import toys

    return toys.save("sd3", tmp_path_factory.mktemp("sd3"))


@pytest.fixture(scope="session")
def cluster():
    """On loopback, with no calls to outside hosts. Serve listens on a free port."""
    from ray import serve

    from rlserve.serving.launch.cluster import private
    from tests.service import free_port

    with private(dashboard=False, num_cpus=4, object_store_memory=400 << 20):
        serve.start("HeadOnly", {"host": "127.0.0.1", "port": free_port()})
        yield


@pytest.fixture(scope="session")
def launch(cluster):
    """`rlserve.launch` for a further application on the shared cluster."""
    import rlserve

    def launch(model, **settings):
        name = settings.setdefault("name", f"app{next(_numbers)}")
        return rlserve.launch(model, **{"port": 0, "route_prefix": f"/{name}", "threads": 1, **settings})

    return launch


@pytest.fixture(scope="session")
def lora_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="session")
def service(launch, sd3, lora_dir):
    """A client, over the object store, of the toy SD3 on two replicas. Tests leave it awake and unpinned."""
    with launch(sd3, name="rlserve", route_prefix="/", replicas=2, lora_dirs=[lora_dir], lease_seconds=8) as client:
        yield client


@pytest.fixture(scope="session")
def over_http(service):
    import rlserve

    with rlserve.connect(service.url) as client:
        yield client


@pytest.fixture(params=["service", "over_http"])
def client(request, cluster):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def references():
    """Three adapters, the second on other layers at another rank. Each gives visibly other images."""
    from tests.service import Reference, difference

    found = [Reference(1), Reference(2, rank=7, alpha=20, targets=["ff.net.2", "proj_out"]), Reference(3)]
    images = [each.image("a", 1) for each in (Reference(), *found)]
    assert all(difference(one, other) > 10 for i, one in enumerate(images) for other in images[:i])
    return found


@pytest.fixture(scope="session")
def base():
    """diffusers' pipeline of the toy SD3."""
    from tests.service import Reference

    return Reference()


@pytest.fixture(scope="session")
def tuned():
    """The same with an adapter."""
    from tests.service import Reference

    return Reference(seed=1)


@pytest.fixture(scope="module")
def engine(sd3):
    from tests.local import Local

    with Local(sd3) as local:
        yield local.engine


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hugging Face libraries of this process talk to a Hub on loopback, with an empty cache."""
    from huggingface_hub import constants

    from tests.hub import Hub

    with Hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        yield hub


@pytest.fixture
def name():
    """An adapter name that no other test uses."""
    return f"policy-{next(_numbers)}"

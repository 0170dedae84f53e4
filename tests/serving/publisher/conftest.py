"""Fixtures for a toy SD3 that takes full weights in many small buckets. It runs without Ray."""

import copy
import functools
import inspect
from dataclasses import asdict

import pytest

import rlserve
from rlserve.client.connection import wait_for
from rlserve.weights import packing
from tests.diffusion.weights import tune
from tests.service import QUICK, Reference, difference, eventually
from tests.serving.in_process import in_process

BUCKET_BYTES = 48 << 10
# For each new application, pydantic would parse the replies' source file again, dozens of times.
_source_lines = functools.cache(inspect.getsourcelines)


class Tuned(Reference):
    """diffusers' pipeline with other weights throughout its denoiser."""

    def __init__(self, seed):
        super().__init__()
        self.model = tune(self.pipeline.transformer, seed)
        self.expected = self.image("a", 1)

    @property
    def state(self):
        return copy.deepcopy(self.model.state_dict())

    def is_served(self, client, lora):
        return difference(client.generate("a", lora=lora, seed=1, **QUICK)[0], self.expected) <= 1


@pytest.fixture(scope="session")
def tuned():
    found = [Tuned(1), Tuned(2)]
    assert difference(found[0].expected, found[1].expected) > 10
    assert difference(found[0].expected, Reference().image("a", 1)) > 10
    return found


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def served(engine, sd3, settings, tmp_path_factory, monkeypatch):
    """The commands reach it too."""

    def connect(*_, **__):
        client = service.connect(http=True)
        client.profile = asdict(engine.profile)
        return client

    monkeypatch.setattr(inspect, "getsourcelines", _source_lines)
    monkeypatch.setattr(packing, "BUCKET_BYTES", BUCKET_BYTES)
    monkeypatch.setattr(rlserve, "connect", connect, raising=False)
    with in_process(tmp_path_factory.mktemp("service"), monkeypatch, engine, model=str(sd3), **settings) as service:
        yield service


@pytest.fixture(params=["ray", "http"])
def either(request, served):
    with served.connect(http=request.param == "http") as client:
        yield client


@pytest.fixture
def call(served):
    http = served.connect(http=True)._transport._http
    return lambda method, path, **options: wait_for(http.request(method, path, **options))


def holds_only(client, nbytes):
    return eventually(lambda: client.status()["bucket_bytes"] == nbytes, 10)

"""A toy model behind the real routes, gateway and publisher, without Ray."""

import contextlib

import pytest
import torch

from rlserve.client.connection import wait_for
from rlserve.errors import RLServeError
from tests import toys
from tests.local import Local
from tests.serving.in_process import in_process


class ToyService:
    """`policy` is a published adapter, which `pipeline` has too."""

    def __init__(self, service, kind):
        self.service = service
        self.case = toys.cases()[kind]
        self.pipeline = toys.pipeline(kind)
        model = toys.add_lora(self.pipeline.transformer, alpha=40)
        self.policy = service.publish("tuned", {"transformer": model} if "a14b" in kind else model)
        self.clients = {"ray": service.connect(), "http": service.connect(http=True)}
        self.http = self.clients["http"]._transport._http

    def post(self, path, **options):
        reply = wait_for(self.http.post(path, **options))
        if reply.is_error:
            raise RLServeError.from_json(reply.json())
        return reply

    def expected(self, seed, **arguments):
        """What diffusers makes with the adapter."""
        return self.case.call(self.pipeline, generator=torch.Generator().manual_seed(seed), **arguments)


@contextlib.contextmanager
def toy_service(kind, folder):
    """Its limit on pixels refuses a model's usual size, which would take minutes."""
    with (
        pytest.MonkeyPatch.context() as patch,
        Local(toys.save(kind, folder / "model")) as local,
        in_process(folder, patch, local.engine, max_pixels=100 * 100) as service,
    ):
        yield ToyService(service, kind)
        assert service.gateway.admission.queued == {"samples": 0, "bytes": 0}

"""As much of a client as the loop calls, on an engine in this process. Its samples are the same on every run."""

import contextlib
import dataclasses
from concurrent.futures import Future

from rlserve.config import parse
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.errors import AsleepError
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import Scaled
from rlserve.training import loop
from rlserve.weights.packing import pack_full
from rlserve.weights.sources import named_tensors
from rlserve.weights.value import Weights, WholeTensors
from tests.local import Local


def read_full(engine, source, frozen=False):
    table = engine.engine.executor.manager.table.tensors
    buckets = pack_full(named_tensors(source, table, 60), table, frozen)
    return Weights(whole=WholeTensors.of(buckets, full=True))


@dataclasses.dataclass
class LocalPolicy:
    client: object
    adapter: object
    name: str
    version: int
    step: int
    durable: bool = True
    deltas: bool | None = None

    @property
    def digest(self):
        return self.adapter.digest

    def rollout(self, prompts, **options):
        return self.client.rollout(prompts, lora=self, **options)


class LocalClient:
    url = "in this process"
    dashboard_url = None

    def __init__(self, engine):
        self.engine = engine
        self.published = []
        self.requests = []  # each one's policy and options
        self.asleep = False

    def publish(self, name, source, step=None, full=False, frozen=False, durable=True, deltas=None, wait=True, **_):
        version = sum(each.name == name for each in self.published) + 1
        adapter = read_full(self.engine, source, frozen) if full else read_adapter(source)
        self.published.append(LocalPolicy(self, adapter, name, version, step, durable, deltas))
        (future := Future()).set_result(self.published[-1])
        return self.published[-1] if wait else future

    def rollout(self, prompts, lora, **options):
        if self.asleep:
            raise AsleepError("the service is asleep")
        self.requests.append((lora, {"prompts": prompts, **options}))
        if isinstance(lora, list):
            engine, request = self.engine.engine, parse(RolloutRequest, {"prompts": prompts, **options})
            stack = tuple(Scaled(each.adapter, 1.0) for each in lora)
            batch = engine.submit(make_plan(request, engine.profile, self.engine.config), stack).result(600)
            return dataclasses.replace(batch, version=lora[-1].version, step=lora[-1].step)
        batch = self.engine.rollout(prompts, lora=lora and lora.adapter, **options)
        if lora is None:
            return batch
        return dataclasses.replace(batch, name=lora.name, version=lora.version, digest=lora.digest, step=lora.step)

    def stream(self, prompts, lora, **options):
        return self.rollout(prompts, lora, **options).groups()[::-1]  # a service's groups finish in any order

    def policy(self, name):
        return next(each for each in self.published[::-1] if each.name == name)

    def status(self):
        adapters = [{"name": each.name, "version": each.version} for each in self.published[::-1]]
        return {"adapters": adapters, "weights_digest": None, "draft": self.engine.config.draft.model_dump()}

    def sleep(self, timeout=None):
        self.asleep = True

    def wake(self, timeout=None):
        self.asleep = False


@contextlib.contextmanager
def serving_locally(model, patch, **settings):
    """Jobs inside it use a `LocalClient`. Gives the list that each job's client is added to."""
    clients = []
    with Local(model, **settings) as engine:

        def open_service(*_):
            clients.append(LocalClient(engine))
            return contextlib.nullcontext(clients[-1])

        patch.setattr(loop, "open_service", open_service)
        yield clients

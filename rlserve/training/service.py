"""What a job does with its service besides sampling: starting or joining it, and publishing."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import rlserve
from rlserve.algorithms.base import Algorithm
from rlserve.diffusion.models import check_same_weights
from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.protocol.credentials import caller_name, is_loopback
from rlserve.training.config import TrainConfig
from rlserve.training.model import dtype_of
from rlserve.training.ranks import Ranks
from rlserve.training.score import pass_rules
from rlserve.training.sections import POLICY


@contextlib.contextmanager
def open_service(config: TrainConfig, ranks: Ranks) -> Iterator[rlserve.Client]:
    """Every rank gets a client. A service of the job's own is the first rank's, and the others connect to it."""
    with contextlib.ExitStack() as stack:
        own = None

        def launch() -> str:
            nonlocal own
            settings: dict[str, Any] = {"port": 0, "dtype": dtype_of(config)}
            settings |= {"revision": config.revision, "variant": config.variant, **config.service_settings()}
            own = stack.enter_context(rlserve.launch(config.model, **settings))
            return own.url

        address, name = config.connect or ranks.on_first(launch), config.application
        service = config.serve_config()
        if service.address and is_loopback(service.host):  # from another node, only Ray leads there
            address, name = service.address, service.name
        caller = ranks.on_first(caller_name)  # so that the service counts all ranks as one client
        key = config.service.get("api_key")
        client = own or stack.enter_context(rlserve.connect(address, name=name, api_key=key, caller=caller))
        if config.connect:
            ranks.on_first(lambda: _check_weights(config, client.status()))
        yield client


def _check_weights(config: TrainConfig, status: Mapping[str, Any]) -> None:
    """Compares the service's model with the job's. Unlike the parity check, it covers text encoders and VAE too."""
    ours = {"model": config.model, "revision": config.revision, "variant": config.variant}
    same_commit = config.revision is not None and all(status.get(key) == value for key, value in ours.items())
    if status["weights_digest"] and not same_commit:  # the check would download the text encoders
        check_same_weights(status, config.model, config.revision, config.variant)


@dataclass
class WeightSync:
    """Publishes the job's weights: those to sample from, the EMA, a frozen adapter, and the result.

    Every rank calls these methods and gets the same policies. Each sends its own shard of sharded full weights, and
    otherwise the first one sends.
    """

    client: rlserve.Client
    algorithm: Algorithm
    config: TrainConfig
    ranks: Ranks
    under: rlserve.Policy | None = None
    _published: dict[str, rlserve.Policy] = field(default_factory=dict)  # the newest of each name
    _trained: rlserve.Policy | None = None  # the trained weights, if they are on the service
    _sending_ema: Future[rlserve.Policy] | None = None  # on the first rank

    def publish_under(self, adapter: Adapter) -> None:
        """Call it before any other method."""
        self.ranks.on_first(lambda: self.client.publish(self.config.under_name, adapter, keep=1).version)
        self.under = self.client.policy(self.config.under_name)

    def stacked(self, policy: rlserve.Policy) -> Any:
        """The argument `lora=` that samples from `policy`, on top of the frozen adapter if there is one."""
        return policy if self.under is None else [self.under, policy]

    def publish_for_rollouts(self, step: int) -> rlserve.Policy:
        # Rollouts that were started ahead still need their versions, so those are kept.
        keep = self.config.rollout.staleness + 1
        policy = self._publish(self.config.name, step, self.algorithm.sampling_weights, keep)
        self._trained = None if self.algorithm.samples_from_old else policy
        if not self.config.full:  # an EMA of full weights is large, so it is sent only when it is evaluated
            self._publish_ema(step, wait=False)  # last, since the service stores one version at a time
        return policy

    def wait_for_ema(self) -> None:
        """Call it between two calls of `publish_for_rollouts`, which doesn't wait for the EMA to arrive."""
        if self.config.ema and not self.config.full:
            sending, name, self._sending_ema = self._sending_ema, self.config.ema_name, None
            self.ranks.on_first(lambda: sending and self._published.update({name: sending.result()}))
            if not self.ranks.first:
                self._published[name] = self.client.policy(name)

    def publish_result(self, step: int) -> rlserve.Policy:
        """Leaves the trained weights under the job's name, whichever weights sampled."""
        self._publish_ema(step, result=True)
        self._trained = self._publish(self.config.name, step, result=True)
        return self._trained

    def evaluated(self, step: int) -> rlserve.Policy:
        """The EMA if there is one, and otherwise the trained weights."""
        if not self.config.ema:
            return self._trained or self._publish(self.config.scratch_name, step)
        self.wait_for_ema()
        if (ema := self._published.get(self.config.ema_name)) is None or ema.step != step:
            self._publish_ema(step)
        return self._published[self.config.ema_name]

    def _publish_ema(self, step: int, result: bool = False, wait: bool = True) -> None:
        if self.config.ema:
            self._publish(self.config.ema_name, step, self.algorithm.averages["ema"].applied, result=result, wait=wait)

    def _publish(
        self,
        name: str,
        step: int,
        holding: Any = contextlib.nullcontext,
        keep: int = 1,
        result: bool = False,
        wait: bool = True,
    ) -> Any:
        """Publishes the weights that the model has inside `holding()`. With `wait`, it gives their policy."""
        options: dict[str, Any] = {"step": step, "keep": keep, "durable": self.config.durable or result}
        model = self.algorithm.model
        every_rank = bool(self.config.full) and pass_rules(model).ranks is not None
        if self.config.full:  # a denoiser that isn't trained isn't sent
            options |= {"full": True, "frozen": list(pass_rules(model).left_out)}
            options["deltas"] = self.config.deltas and name == self.config.name  # a client compares with one copy
        # This notices another job on the name, and keeps a resumed job from being taken for a late rank.
        previous = self._published.get(name)
        expected = previous.version if previous else self.ranks.on_first(lambda: self._newest_version(name))

        def send() -> None:
            source = model if self.config.full else read_adapter(model, adapter_name=POLICY)
            if not wait and self.ranks.first:
                self._sending_ema = self.client.publish(name, source, **options, if_version=expected, wait=False)
            elif every_rank or self.ranks.first:
                self._published[name] = self.client.publish(name, source, **options, if_version=expected)

        with self.ranks.together(), holding():
            self.ranks.on_each(send)
        if wait and not (every_rank or self.ranks.first):
            self._published[name] = self.client.policy(name)
        return self._published.get(name)

    def _newest_version(self, name: str) -> int:
        return next((each["version"] for each in self.client.status()["adapters"] if each["name"] == name), 0)

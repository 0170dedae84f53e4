"""A job's service, and the checks that need its samples."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import rlserve
from rlserve.diffusion.families import family_class
from rlserve.diffusion.models import check_same_weights
from rlserve.errors import ConfigError
from rlserve.protocol.credentials import caller_name
from rlserve.training.config import TrainConfig
from rlserve.training.ranks import Ranks
from rlserve.training.rollouts.curriculum import Curriculum
from rlserve.training.rollouts.service import JobPolicy
from rlserve.training.setup.model import Denoisers, dtype_of

log = logging.getLogger("rlserve")


@contextlib.contextmanager
def open_service(config: TrainConfig, ranks: Ranks) -> Iterator[rlserve.Client]:
    """Every rank gets a client. A service of the job's own is the first rank's, and the others reach it by HTTP."""
    with contextlib.ExitStack() as stack:
        own = None

        def launch() -> str:
            nonlocal own
            settings: dict[str, Any] = {"port": 0, "dtype": dtype_of(config)}
            settings |= {"revision": config.revision, "variant": config.variant, **config.service_settings()}
            own = stack.enter_context(rlserve.launch(config.model, **settings))
            return own.url

        address, key = config.connect or ranks.on_first(launch), config.service.get("api_key")
        caller = ranks.on_first(caller_name)  # all ranks share one fair part of the service
        client = own or stack.enter_context(
            rlserve.connect(address, name=config.application, api_key=key, caller=caller)
        )
        if config.connect:
            ranks.on_first(lambda: _check_weights(config, client.status()))
        yield client


def _check_weights(config: TrainConfig, status: Mapping[str, Any]) -> None:
    """Log-probs only show another denoiser. This shows other text encoders or another VAE too."""
    ours = {"model": config.model, "revision": config.revision, "variant": config.variant}
    same_commit = config.revision is not None and all(status.get(key) == value for key, value in ours.items())
    if status.get("weights_digest") and not same_commit:  # which spares downloading the text encoders
        check_same_weights(status, config.model, config.revision, config.variant)


def parity_batch(policy: JobPolicy, batch: rlserve.Batch, curriculum: Curriculum, size: int) -> rlserve.Batch:
    """A few samples with log-probs. If the algorithm's rollouts record none, one more is drawn."""
    if batch.log_probs.shape[1]:
        return batch[:size]
    recorded: dict[str, Any] = {"sampler": "sde", "noise_level": 0.7, "window": [0]}
    return policy.rollout(**curriculum.single_sample() | recorded)


def check_agreement(model: Any, batch: rlserve.Batch, max_gap: float) -> None:
    """On a job's first samples. Other weights are an error whatever else differs, and so is a gap above `max_gap`."""
    report = rlserve.check_parity(model, batch)
    causes = " ".join(report.causes.values())
    if report.causes.keys() & {"adapter", "full_weights", "base_weights"}:
        raise ConfigError(f"the service doesn't suit this job: {causes}")
    if report.gap > max_gap:
        raise ConfigError(
            f"the service doesn't suit this job: its log-probs differ from the trainer's by {report.gap:.1e}, "
            f"and this algorithm and clip range allow {max_gap:.1e}. Likely cause: {causes}"
        )
    if not report:
        log.warning("%s", report)


def check_denoisers_train(model: Denoisers, sample: rlserve.Batch, config: TrainConfig) -> None:
    """A denoiser learns only at the steps that it takes. `sample` has the rollouts' full schedule."""
    family = family_class(sample.settings.family)
    taken_by = [family.denoiser_at(timestep, sample.settings) for timestep in sample.schedule.timesteps]
    reached = {taken_by[step] for step in config.trained_steps}
    for name in model.trained:
        if name not in reached:
            steps = [step for step, each in enumerate(taken_by) if each == name]
            problem = f"{name} takes the steps {steps} and the job trains at {list(config.trained_steps)}"
            if reached.isdisjoint(model.trained):
                section, setting = ("full", "full") if config.full else ("lora", "lora.denoisers")
                raise ConfigError(f"{problem}, so nothing would be learnt: change those, or {setting}", section)
            log.warning("%s, so it stays as it is", problem)

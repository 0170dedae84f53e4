"""The service's `defaults`."""

import pytest

from rlserve.config import ServeConfig
from rlserve.diffusion.models import inspect_model
from rlserve.diffusion.plan import with_defaults
from rlserve.errors import ConfigError
from tests import toys
from tests.diffusion.zoo import levels, reference
from tests.local import Local

TURBO = {"steps": 2, "guidance_scale": 1, "max_sequence_length": 8}


def test_they_stand_in_for_what_a_request_leaves_out(sd3):
    with Local(sd3, defaults=TURBO | {"sampler": "cps", "noise_level": 0.8}) as local:
        assert levels(local.images(["a"], seed=1), reference(toys.pipeline("sd3"), ["a"], 1, **TURBO)) <= 1
        settings = local.rollout("a").settings
        assert (settings.steps, settings.sampler, settings.noise_level) == (2, "cps", 0.8)
        settings = local.rollout("a", steps=3, sampler="dance_sde").settings
        assert (settings.steps, settings.guidance_scale, settings.noise_level) == (3, 1, 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"num_inference_steps": 4}, "did you mean steps"),
        ({"true_cfg_scale": 4}, "but not true_cfg_scale"),
        ({"seed": 4}, "but not seed"),
        ({"steps": 0}, "steps"),
        ({"height": 30}, "multiples of 4"),
        ({"sampler": "ddim"}, "doesn't suit"),
    ],
)
def test_those_that_would_fail_every_request_stop_the_start(sd3, defaults, message):
    with pytest.raises(ConfigError, match=f"defaults.*{message}"):
        with_defaults(inspect_model(str(sd3))[0], ServeConfig(model=str(sd3), defaults=defaults))

"""The service's `defaults`: sampling settings that take the place of the pipeline's own."""

from dataclasses import replace

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.settings import Profile
from rlserve.errors import ConfigError, InvalidRequestError, TooLargeError

_OF_ROLLOUTS = ("sampler", "noise_level")


def with_defaults(profile: Profile, config: ServeConfig) -> Profile:
    """The profile as callers see it. Defaults that would fail every request are refused here, at start-up."""
    if not config.defaults:
        return profile
    request = parse(RolloutRequest, config.defaults, "defaults")
    allowed = [*profile.defaults, *_OF_ROLLOUTS]
    if others := [name for name in config.defaults if name not in allowed]:
        raise ConfigError(f"defaults: {profile.family} takes {', '.join(allowed)}, but not {others[0]}", "defaults")
    values = request.model_dump(include=set(config.defaults), exclude_none=True)
    if values.keys() & _OF_ROLLOUTS:
        trial: ImageRequest = RolloutRequest(prompts=[""], window=[], **values)
    else:
        trial = ImageRequest(prompts=[""], **values)
    try:
        make_plan(trial, replace(profile, min_input_images=0, mixes_inputs=True), config)
    except (InvalidRequestError, TooLargeError) as error:
        raise ConfigError(f"defaults: {error}", "defaults") from None
    sampling = {name: values.pop(name) for name in _OF_ROLLOUTS if name in values}
    return replace(profile, defaults=profile.defaults | values, rollout_defaults=sampling)

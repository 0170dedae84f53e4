"""Plans for a made-up model, where no model is loaded."""

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.diffusion.settings import Profile

PROFILE = Profile(
    "Toy", "flow", {"height": 32, "width": 32, "steps": 5, "guidance_scale": 7.0}, size_multiple=8, max_side=8192
)


def plan(prompts="a", kind=RolloutRequest, profile=PROFILE, **options):
    return make_plan(parse(kind, {"prompts": prompts, **options}), profile, ServeConfig(model="toy"))

"""Every scheduler that a family accepts, against the pipeline with that scheduler."""

import copy

import diffusers
import numpy as np
import pytest
import torch

from rlserve.diffusion.samplers import Schedule
from rlserve.engine.executor import check_scheduler
from rlserve.errors import ConfigError, InvalidRequestError
from tests import toys
from tests.diffusion.zoo import DDIM, FLOW, Zoo, levels, options
from tests.local import Local

pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")  # diffusers' use of NumPy

STEPS = 4
KARRAS, TRAILING = {"use_karras_sigmas": True}, {"timestep_spacing": "trailing"}
LINSPACE, ZERO_SNR = {"timestep_spacing": "linspace"}, {"rescale_betas_zero_snr": True}
FLOW_SIGMAS = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 2.0}
V = {"prediction_type": "v_prediction"}
EDM = {"sigma_min": 0.002, "sigma_max": 80.0}
NO_SAMPLER = "plain images only"

# The scheduler, changes to the toy's config, and the refusal that a rollout gets, if any.
DISCRETE = [
    *(
        (name, {}, None)
        for name in (
            *("DDIM", "DDIMParallel", "DDPM", "DDPMParallel", "LCM", "TCD", "LMSDiscrete", "SASolver"),
            *("EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete"),
            *("DPMSolverMultistep", "DPMSolverSinglestep", "DPMSolverSDE", "DEISMultistep", "UniPCMultistep"),
        )
    ),
    ("PNDM", {"skip_prk_steps": True}, None),
    ("PNDM", {"skip_prk_steps": False}, None),
    ("DDIM", LINSPACE, None),
    ("DDIM", TRAILING | ZERO_SNR | V, None),
    ("DDIM", TRAILING | ZERO_SNR, "v_prediction"),
    ("DDIM", {"thresholding": True}, "thresholding"),
    ("EulerDiscrete", KARRAS, None),
    ("EulerDiscrete", LINSPACE, None),
    ("EulerDiscrete", TRAILING | ZERO_SNR | V, None),
    ("EulerDiscrete", {"use_exponential_sigmas": True}, None),
    ("EulerDiscrete", {"use_beta_sigmas": True}, None),
    ("EulerDiscrete", {"timestep_type": "continuous"} | V, "timestep_type"),
    ("EulerAncestralDiscrete", TRAILING, None),
    ("HeunDiscrete", KARRAS, None),
    ("DPMSolverMultistep", KARRAS | {"algorithm_type": "sde-dpmsolver++"}, None),
    ("DPMSolverMultistep", FLOW_SIGMAS, "flow_prediction"),
    ("EDMEuler", EDM, NO_SAMPLER),
    ("EDMDPMSolverMultistep", EDM, NO_SAMPLER),
]
FLOWING = [
    ("FlowMatchEulerDiscrete", {"use_dynamic_shifting": False, "shift": 1.67}, None),
    ("FlowMatchEulerDiscrete", {"use_dynamic_shifting": True}, None),
    ("FlowMatchEulerDiscrete", {"use_dynamic_shifting": True, "time_shift_type": "linear"}, None),
    ("FlowMatchEulerDiscrete", {"shift_terminal": 0.1}, None),
    ("FlowMatchEulerDiscrete", KARRAS, None),
    ("FlowMatchEulerDiscrete", {"use_exponential_sigmas": True}, None),
    ("FlowMatchEulerDiscrete", {"stochastic_sampling": True}, None),
    ("FlowMatchEulerDiscrete", {"invert_sigmas": True}, NO_SAMPLER),
    ("FlowMatchHeunDiscrete", {}, NO_SAMPLER),
    ("FlowMatchLCM", {}, NO_SAMPLER),
    ("DPMSolverMultistep", FLOW_SIGMAS, NO_SAMPLER),
    ("UniPCMultistep", FLOW_SIGMAS, NO_SAMPLER),
]
CASES = [
    pytest.param(
        kind,
        name,
        changes,
        refusal,
        id="-".join([kind, name, *changes]),
        marks=[] if kind in ("sdxl", "sd3") and not name.startswith("KDPM2") else pytest.mark.slow,
    )
    for kinds, rows in ((DDIM, DISCRETE), (FLOW, FLOWING))
    for kind in kinds
    for name, changes, refusal in rows
]


@pytest.fixture(scope="module")
def swap(tmp_path_factory):
    """Gives a family's engine and a pipeline of its own, both with another scheduler."""
    zoo, pipes = Zoo(tmp_path_factory.mktemp("toys")), {}

    def swap(kind, name, changes):
        if kind not in pipes:
            pipe = toys.pipeline(kind)
            pipes[kind] = pipe, dict(pipe.scheduler.config, _use_default_values=[])
        (pipe, config), local = pipes[kind], zoo.engine(kind)
        try:
            pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(config | changes)
        except ImportError:
            pytest.skip("this scheduler needs scipy or torchsde")
        local.family.pipeline.scheduler = copy.deepcopy(pipe.scheduler)
        local.engine.profile = local.family.profile()
        local.engine.executor._schedule.cache_clear()
        return local, pipe

    yield swap
    zoo.close()


def call(pipe, kind, seed):
    """The pipeline's image. Some pipelines leave a step's noise to the global generator, so that one is the seeded."""
    arguments = {} if kind == "unet" else options(kind, False, prompt="a cat")
    arguments.pop("steps", None)
    pipe.scheduler.noise_sampler_seed = seed
    with torch.random.fork_rng(devices=[]):
        image = pipe(num_inference_steps=STEPS, generator=torch.manual_seed(seed), **arguments).images[0]
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name", "changes", "refusal"), CASES)
def test_images_are_the_pipelines_and_rollouts_keep_its_timesteps(swap, kind, name, changes, refusal):
    local, pipe = swap(kind, name, changes)
    case = options(kind, False, steps=STEPS, seeds=[3])
    try:
        expected = call(pipe, kind, 3)
    except (TypeError, ValueError, AssertionError):
        if kind in FLOW:  # the pipeline can't set this scheduler's timesteps
            with pytest.raises(ConfigError, match=f"can't run with this model's {name}"):
                check_scheduler(local.family, local.engine.profile)
            return
        assert kind == "unet"  # its pipeline passes a generator, whether or not the scheduler takes one
        expected = None

    if kind == "unet" and pipe.scheduler.init_noise_sigma != 1:
        with pytest.raises(InvalidRequestError, match="doesn't scale latents"):
            local.images("a cat", **case)
    elif expected is not None:
        assert levels(local.images("a cat", **case), expected) <= 1

    if refusal:
        with pytest.raises(InvalidRequestError, match=refusal):
            local.rollout("a cat", **case)
        return
    seen, predict = [], local.family.predict
    local.family.predict = lambda model, x, t, *rest: seen.append(t.item()) or predict(model, x, t, *rest)
    try:
        batch = local.rollout("a cat", **case)
    finally:
        del local.family.predict
    own = pipe.scheduler.timesteps.tolist()
    assert seen[:-1] == batch.timesteps[0].tolist()
    if len(own) == STEPS:
        assert seen == own
    else:  # it calls the model more than once in a step
        assert len(set(seen)) == STEPS and set(seen) <= set(own) and (seen[0], seen[-1]) == (own[0], own[-1])
    if name == "FlowMatchEulerDiscrete" and not changes.get("stochastic_sampling"):
        assert levels(local.rollout("a cat", window=[], **case).images, expected) <= 1
    if name == "EulerDiscrete":  # the same noise levels as DDIM's, on another scale
        sigmas = [(1 / alpha - 1) ** 0.5 for alpha in batch.schedule.alphas]
        assert sigmas == pytest.approx(pipe.scheduler.sigmas[:-1].tolist(), rel=0.02)


def test_lcm_rolls_out_on_its_own_timesteps_and_refuses_too_many(swap):
    local, _ = swap("sdxl", "LCM", {})
    assert local.rollout("a", **options("sdxl", steps=4)).schedule.timesteps == [999, 759, 499, 259]
    with pytest.raises(InvalidRequestError, match="can't take steps=51"):
        local.images("a", **options("sdxl", steps=51))


@pytest.mark.parametrize("name", ["PNDM", "EulerDiscrete"])
@pytest.mark.parametrize("steps", [1, 2, 7, 50])
def test_the_shipped_schedulers_roll_out_as_ddim_does(name, steps):
    """With the configs of SD 1.5 and SDXL."""
    config = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    config |= {"set_alpha_to_one": False, "skip_prk_steps": True, "clip_sample": False, "timestep_spacing": "leading"}
    own, ddim = (getattr(diffusers, f"{each}Scheduler").from_config(config) for each in (name, "DDIM"))
    own.set_timesteps(steps)
    ddim.set_timesteps(steps)
    schedule = Schedule.of(own, "ddim", steps)
    assert repr(schedule.timesteps) == repr(ddim.timesteps.tolist())  # as integers
    assert schedule.alphas == ddim.alphas_cumprod[ddim.timesteps].tolist()
    assert schedule.next_alphas == [*schedule.alphas[1:], ddim.final_alpha_cumprod.item()]


def test_a_scheduler_that_the_pipeline_cant_call_is_refused_at_start_up(tmp_path):
    pipe = toys.pipeline("flux")
    pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
    pipe.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="FluxPipeline can't run with this model's FlowMatchHeun"):
        Local(tmp_path)

"""What a new setting, a second denoiser and a second adapter rely on in the engine."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from peft import LoraConfig

from rlserve.cli import main
from rlserve.diffusion.families import common
from rlserve.diffusion.families.sd3 import SD3
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.settings import ImageOptions, RolloutOptions, Sampling, Settings, option
from rlserve.engine import executor
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import Scaled
from rlserve.serving.http.openai import ImageBody, VideoBody
from rlserve.training.sections import RolloutSettings
from tests.local import Local, watch
from tests.service import QUICK, Reference, difference


def plan_of(local, **options):
    return make_plan(ImageRequest(prompts="a", seed=1, **QUICK | options), local.engine.profile, local.config)


@pytest.mark.slow
@pytest.mark.parametrize(("marks", "rows"), [({}, [1] * 6), ({"rows_may_differ": True}, [2] * 3)])
def test_a_new_setting_splits_batches_unless_it_is_marked(sd3, monkeypatch, marks, rows):
    @dataclass(frozen=True)
    class NewSampling(Sampling):
        sharpness: float = option("New.", 0.0, **marks)

    @dataclass(frozen=True)
    class NewSettings(NewSampling, Settings):
        pass

    monkeypatch.setattr(executor, "Settings", NewSettings)
    with Local(sd3) as local:
        sizes, plan = watch(local), plan_of(local)
        with local.together():
            samplings = [NewSampling(**vars(plan.sampling), sharpness=value) for value in (1, 2)]
            futures = [local.engine.submit(replace(plan, sampling=each)) for each in samplings]
        assert [future.result(60).settings.sharpness for future in futures] == [1, 2]
    assert sizes == rows


def test_every_declared_setting_reaches_every_way_in(capsys):
    assert (
        RolloutOptions.model_fields.keys() <= RolloutRequest.model_fields.keys() & RolloutSettings.model_fields.keys()
    )
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    flags = capsys.readouterr().out
    for name in ImageOptions.model_fields.keys() - {"height", "width"}:  # those are one size
        assert f"--{name.replace('_', '-')} " in flags
        value = {"input_size": "keep", "vae_use_tiling": True}.get(name, 7)
        kind = VideoBody if name == "vae_use_tiling" else ImageBody  # only a model of videos has it
        body = kind(prompt="a", **{"num_inference_steps" if name == "steps" else name: value})
        assert getattr(body.request(), name) == value


@pytest.mark.slow
def test_each_step_runs_on_the_denoiser_that_the_family_names(sd3):
    reference = Reference()
    pipe, late = reference.pipeline, copy.deepcopy(reference.pipeline.transformer)
    late.proj_out.weight.data *= -1
    early = pipe.transformer.forward
    pipe.transformer.forward = lambda **inputs: (early if inputs["timestep"][0] > 800 else late)(**inputs)

    class TwoDenoisers(SD3):
        denoisers = property(lambda self: {"early": self.denoiser, "late": late})

        def denoiser_at(self, timestep, settings):
            return "early" if timestep > 800 else "late"

    with Local(sd3) as local:
        local.family.__class__ = TwoDenoisers
        with local.together():  # at their second step, these are on opposite sides
            futures = {steps: local.engine.submit(plan_of(local, steps=steps)) for steps in (3, 8)}
        for steps, future in futures.items():
            assert difference(future.result(60).pil()[0], reference.image("a", 1, steps)) <= 1
            assert difference(future.result().pil()[0], Reference().image("a", 1, steps)) > 10


def test_a_family_with_its_own_predict_gets_the_default_guidance():
    calls, latents, timesteps = [], torch.ones(1, 1), torch.ones(1)
    settings = Settings("Own", height=8, width=8, steps=1, guidance_scale=3.0)

    def forward(x, t, rows):
        calls.append([row["prompt_embeds"].item() for row in rows])
        return x * t[:, None] * common.stack(rows, "prompt_embeds", x)

    plain = {"prompt_embeds": torch.tensor([5.0])}
    guided = plain | {"negative_prompt_embeds": torch.tensor([2.0])}
    assert [common.guided(forward, latents, timesteps, [row], settings).item() for row in (plain, guided)] == [5, 11]
    assert calls == [[5], [2, 5]]


@pytest.mark.slow
def test_a_stack_gives_what_peft_does_with_both_adapters_active(sd3):
    both, second = Reference(1), Reference(2)
    stack = tuple(Scaled(read_adapter(each.model), 1.0) for each in (both, second))
    both.model.add_adapter("second", LoraConfig(**second.model.peft_config["default"].to_dict()))
    weights = {key.replace(".default.", ".second."): value for key, value in second.model.state_dict().items()}
    both.model.load_state_dict(weights, strict=False)
    both.model.base_model.set_adapter(["default", "second"])
    with Local(sd3) as local:
        with local.together():
            stacked, single = (local.engine.submit(plan_of(local), each) for each in (stack, stack[1:]))
        assert difference(stacked.result(60).pil()[0], both.image("a", 1)) <= 1
        assert difference(single.result(60).pil()[0], second.image("a", 1)) <= 1
        assert difference(stacked.result().pil()[0], single.result().pil()[0]) > 10

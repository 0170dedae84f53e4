import copy
import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest, by_group
from rlserve.diffusion.settings import Inputs
from rlserve.errors import InvalidRequestError, TooLargeError
from tests.diffusion.plans import PROFILE, plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 36}, "multiples of 8"),
        ({"sampler": "ddim"}, "use sde, cps, dance_sde"),
        ({"sampler": "cps", "noise_level": 2}, "from 0 to 1"),
        ({"window": [5]}, "from 0 to 4"),
        ({"window": [-1]}, "from 0 to 4"),
        ({"window": [1, 1]}, "distinct"),
        ({"window": [[0], [1]]}, "one a prompt"),
        ({"prompts": ["a", "b"], "window": [[0], [1, 2]]}, "same number"),
        ({"noise_level": 0, "window": [0], "branches": [2]}, "all be equal"),
        ({"n": 3, "seeds": [1, 2]}, "2 seeds for 1 prompts × n=3"),
        ({"seed": 1, "seeds": [1]}, "not both"),
        ({"seed": 2**63}, "seed"),
        ({"seeds": [1, 2**32 + 1]}, "bit 32"),
        ({"n": 2, "same_noise": True, "noise_seeds": [1, 2]}, "conflicts"),
        ({"kind": ImageRequest, "seed": 2**63 - 1, "n": 2}, "overflows"),
        ({"kind": ImageRequest, "window": [0]}, "window: unknown setting"),
        ({"guidance": 3}, "guidance: unknown setting"),
        ({"guidance_scale": float("nan")}, "finite"),
        ({"true_cfg_scale": 3}, "has no true_cfg_scale"),
        ({"steps": 1001}, "between 1 and 1000"),
        ({"prompts": None}, "needs a prompt"),
        ({"prompts": []}, "prompts"),
        ({"prompts": "\ud800"}, "prompts"),
        ({"profile": replace(PROFILE, schedule=None)}, "needs a family"),
    ],
)
def test_what_cant_work_is_refused_with_the_valid_choices(options, message):
    with pytest.raises(InvalidRequestError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"n": 10**12}, "max_samples"),
        ({"height": 8192, "width": 8192}, "max_pixels"),
        ({"prompts": "a" * 40_000}, "max_prompt_length"),
        ({"n": 4096, "steps": 50, "height": 1024, "width": 1024}, "max_trajectory_bytes"),
        (
            {"prompts": list(map(str, range(4096))), "profile": replace(PROFILE, prompt_bytes=4 << 20)},
            "max_trajectory_bytes",
        ),
    ],
)
def test_limits_name_their_setting(options, limit):
    with pytest.raises(TooLargeError, match=limit):
        plan(**options)


def test_arguments_may_be_tensors_and_ranges_and_are_left_alone():
    arguments = {"prompts": [[1, 2], {"t5": [3]}], "window": [[3, 1], [0, 2]], "negative_prompt": ["x", "y"]}
    before = copy.deepcopy(arguments)
    made = plan(**arguments, seeds=torch.arange(4))
    assert arguments == before
    assert [(each.group.window, each.seed) for each in made.samples] == [
        ((1, 3), 0),
        ((1, 3), 1),
        ((0, 2), 2),
        ((0, 2), 3),
    ]
    assert plan(torch.tensor([4, 5]), window=range(2)).samples[0].group[1:] == (Inputs([4, 5], None), (0, 1), {})


@given(
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4), st.integers(1, 4), st.integers(0, 2**63 - 2), st.booleans()
)
def test_seeds_are_distinct_and_survive_a_split_by_group(prompts, n, seed, same_noise):
    options = {"n": n, "same_noise": same_noise}
    whole, following = plan(prompts, seed=seed, **options), plan(prompts, seed=seed + 1, **options)
    assert len({each.seed for each in whole.samples + following.samples}) == 2 * len(prompts) * n
    assert len({each.noise_seed for each in whole.samples}) == len(prompts) * (1 if same_noise else n)
    assert len({each.group.id for each in whole.samples}) == len(prompts)
    requests = by_group(parse(RolloutRequest, {"prompts": prompts, "seed": seed, **options}))
    assert [each for r in requests for each in make_plan(r, PROFILE, ServeConfig(model="toy")).samples] == whole.samples


@pytest.mark.parametrize("options", [{"prompts": "long", "n": 64}, {"prompts": ["a"] * 64, "negative_prompt": "long"}])
def test_a_prompt_that_many_samples_share_is_not_encoded_for_each(monkeypatch, options):
    encoded, dumps = [], json.dumps
    monkeypatch.setattr(json, "dumps", lambda value, **more: encoded.append(value) or dumps(value, **more))
    assert len(plan(seed=0, **options)) == 64
    assert 1 <= encoded.count("long") <= 2

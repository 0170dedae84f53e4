"""A wrong setting or argument is explained in the user's own terms."""

import re

import pytest

from rlserve.config import ServeConfig, Strict, parse
from rlserve.diffusion.request import RolloutRequest
from rlserve.errors import InvalidRequestError
from rlserve.serving.http.openai import ImageBody
from rlserve.serving.http.sampling import RolloutBody
from rlserve.training.config import TrainConfig

INTERNALS = (
    r"function-|constrained-|\w\[|\.\[|\.(str|int|float|bool)\b|instance of|after validation|Value error|pydantic"
)


def subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *subclasses(child))]


MODELS = sorted({each for each in subclasses(Strict) if each.__module__.startswith("rlserve.")}, key=repr)


def refusal(kind, values):
    with pytest.raises(InvalidRequestError) as caught:
        parse(kind, values)
    return caught.value.message


@pytest.mark.parametrize(
    ("kind", "values", "where", "meant"),
    [
        (TrainConfig, {"update": {"learing_rate": 1}}, "update.learing_rate", "learning_rate"),
        (TrainConfig, {"update": {"lr": 1}}, "update.lr", "learning_rate"),
        (TrainConfig, {"rollout": {"num_inference_steps": 1}}, "rollout.num_inference_steps", "steps"),
        (ServeConfig, {"replicsa": 1}, "replicsa", "replicas"),
        (RolloutBody, {"lora": {"verison": 1}}, "lora.verison", "version"),
        (ImageBody, {"steps": 1}, "steps", "num_inference_steps"),
        (ImageBody, {"height": 1}, "height", "size"),
        (ImageBody, {"extra_params": {"shift": 1}}, "extra_params.shift", "flow_shift"),
    ],
)
def test_an_unknown_setting_gets_the_nearest_name_at_its_own_level(kind, values, where, meant):
    assert f"{where}: unknown setting (did you mean {meant}?)" in refusal(kind, values)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("num_inference_steps", "steps"),
        ("num_images_per_prompt", "n"),
        ("prompt", "prompts"),
        ("generator", "seed"),
        ("joint_attention_kwargs", "scale"),
        ("negative_prompts", "negative_prompt"),
        ("min_verison", "min_version"),
        ("callback_on_step_end", None),
    ],
)
def test_an_argument_of_diffusers_gets_our_name_for_it(given, meant):
    with pytest.raises(InvalidRequestError) as caught:
        parse(RolloutRequest, {given: 1})
    assert caught.value.message == f"{given}: unknown setting" + (f" (did you mean {meant}?)" if meant else "")
    assert caught.value.param == given


@pytest.mark.parametrize("prompt", [{"prompt": "a fox"}, [{"role": "user", "content": "a fox"}], b"a fox", 1.5])
def test_a_wrong_prompt_is_told_what_a_prompt_is(prompt):
    with pytest.raises(InvalidRequestError) as caught:
        parse(RolloutRequest, {"prompts": prompt})
    assert caught.value.message == (
        "prompts.0: a prompt is text, a list of token ids, or a dict with such a list for each text encoder"
    )


@pytest.mark.parametrize("kind", MODELS, ids=lambda kind: kind.__name__)
def test_no_field_of_any_model_shows_the_internals_of_pydantic(kind):
    messages = []
    for name in kind.model_fields:
        for value in (1.5, "?", [], [[None]], {"x": None}, [{"x": [None]}]):
            try:
                parse(kind, {name: value})
            except InvalidRequestError as error:
                messages.append(error.message)
    assert messages
    class_names = "|".join(rf"\b{each.__name__}\b" for each in MODELS)
    assert [each for each in messages if re.search(f"{INTERNALS}|{class_names}", each)] == []

"""With every algorithm, every setting of a job either changes what the job does, or is refused.

A new setting fails the first test until it has a row in `CASES`.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import rlserve
from rlserve.algorithms import ALGORITHMS
from rlserve.config import parse
from rlserve.diffusion.models import inspect_model
from rlserve.errors import ConfigError, RewardError
from rlserve.rewards.kinds.pixels import color
from rlserve.training import loop
from rlserve.training.config import TrainConfig, _with_value
from rlserve.training.model import build_model
from tests import toys
from tests.loading import load_denoiser
from tests.local import Local
from tests.training.jobs import leaves, metrics, weights, write_rows
from tests.training.local_service import LocalClient

ALL = tuple(ALGORITHMS)
RECORDED, FORWARD, WEIGHTED = ("grpo", "guard"), ("nft", "awm", "dpo"), ("grpo", "guard", "nft", "awm")
WINDOWED = (*RECORDED, "art")
# "@name" is a file or folder of the `files` fixture.
BASE = {
    "model": "@sd3",
    "reward": "color:red",
    "prompts": "@prompts.jsonl",
    "steps": 2,
    "rollout.groups": 2,
    "rollout.n": 3,
    "rollout.steps": 3,
    "rollout.height": 16,
    "rollout.width": 16,
    "rollout.guidance_scale": 2,
    "rollout.max_sequence_length": 8,
    "update.learning_rate": 0.02,
    "grid.images": 1,
}
SLIDING = {"rollout.steps": 4, "rollout.window_schedule": {"kind": "sliding", "size": 1, "every": 1}}
HELD_OUT = {"evaluation.prompts": "@prompts.jsonl"}
VIDEO = {"model": "@wan-a14b", "rollout.frames": 5, "rollout.steps": 4, "rollout.groups": 1}
DECLINING = {"reward": f"{__name__}:declining"}


@dataclasses.dataclass(frozen=True)
class Case:
    value: object
    takers: tuple = ALL  # the other algorithms refuse it
    beside: dict = dataclasses.field(default_factory=dict)  # what it needs in order to matter
    changes: str = "weights"  # a key of what `run` gives


CASES = {
    "model": Case("@other"),
    "revision": Case("v2", ()),  # of a folder. test_base_model.py has a Hub model's
    "variant": Case("fp16", beside={"model": "@variants"}),
    "algorithm": Case("the next"),
    "reward": Case("color:blue"),
    "max_unscored": Case(0.5, beside=DECLINING, changes="error"),
    "allow_changed_reward": Case(True, beside={"reward": "@edited.py:score"}, changes="error"),
    "steps": Case(1),
    "prompts": Case("@others.jsonl"),
    "seed": Case(1),
    "dtype": Case("bfloat16", beside={"service.deterministic": True}),
    "name": Case("mine", changes="published"),
    "full": Case(True, changes="files"),
    "durable": Case(False, beside={"full": True}, changes="published"),
    "deltas": Case(False, beside={"full": True}, changes="published"),
    "service": Case({"max_batch_size": 1}, changes="service"),
    "connect": Case("auto", changes="service"),
    "application": Case("second", beside={"connect": "auto"}, changes="service"),
    "sleep": Case(True, changes="sleeps"),
    "ranks": Case(1, changes="nothing"),
    "shard": Case(True, changes="nothing"),
    "trackers": Case(["tensorboard"], changes="files"),
    "lora.rank": Case(2),
    "lora.alpha": Case(8),
    "lora.targets": Case(["to_v"]),
    "lora.modules_to_save": Case(["proj_out"]),
    "lora.init": Case("kaiming"),
    "lora.denoisers": Case(["transformer"], beside=VIDEO),
    "lora.start_from": Case("@adapter"),
    "lora.under": Case("@adapter"),
    "rollout.height": Case(8),
    "rollout.width": Case(8),
    "rollout.steps": Case(2),
    "rollout.guidance_scale": Case(1),
    "rollout.true_cfg_scale": Case(3, beside={"model": "@flux"}),
    "rollout.max_sequence_length": Case(4),
    "rollout.flow_shift": Case(1),
    "rollout.sampler": Case("dance_sde", RECORDED),
    "rollout.noise_level": Case(0.3, RECORDED),
    "rollout.same_noise": Case(True, RECORDED),
    "rollout.frames": Case(1, beside=VIDEO),
    "rollout.guidance_scale_2": Case(5, beside=VIDEO),
    # These two need large images to matter. SD3 refuses them, which shows that they reach the request.
    "rollout.input_size": Case("keep", ()),
    "rollout.vae_use_tiling": Case(True, ()),
    "rollout.branches": Case([3, 1], RECORDED),
    "rollout.sigmas": Case([0.9, 0.5, 0.2]),
    "rollout.integer_timesteps": Case(True, RECORDED, {"rollout.sigmas": [0.9009, 0.5009, 0.2009]}),
    "rollout.groups": Case(1),
    "rollout.n": Case(2),
    "rollout.window": Case([0], WINDOWED),
    "rollout.window_schedule.kind": Case(
        "random", WINDOWED, SLIDING | {"rollout.window_schedule": {"kind": "sliding", "size": 1}}
    ),
    "rollout.window_schedule.size": Case(2, WINDOWED, SLIDING),
    "rollout.window_schedule.start": Case(1, WINDOWED, SLIDING),
    "rollout.window_schedule.stop": Case(1, WINDOWED, SLIDING),
    "rollout.window_schedule.every": Case(2, WINDOWED, SLIDING),
    "rollout.window_schedule.stride": Case(2, WINDOWED, SLIDING),
    "rollout.ending_steps": Case(1, RECORDED, SLIDING),
    "rollout.draft": Case(True, RECORDED, SLIDING),
    "rollout.staleness": Case(1, ("grpo", "guard", "nft", "dpo", "art")),
    "rollout.refill": Case(2, beside={"reward": f"{__name__}:only_owls", "rollout.groups": 1}),
    "rollout.negative_prompt": Case("dull"),
    "update.optimizer.kind": Case("rmsprop"),
    "update.schedule.kind": Case("linear"),
    "update.schedule.warmup": Case(2),
    "update.learning_rate": Case(0.01),
    "update.weight_decay": Case(1),
    "update.max_grad_norm": Case(1e-7),
    # Ratios leave 1 only after an optimiser step.
    "update.clip_range": Case(10, ("grpo", "guard", "awm"), {"update.minibatches": 2, "update.clip_range": 1e-5}),
    "update.max_advantage": Case(0.5, WEIGHTED),
    "update.advantage_std": Case("batch", WEIGHTED),
    "update.normalize_rewards": Case("separately", beside={"reward": {"a": "color:red", "b": f"{__name__}:large"}}),
    "update.kl": Case(100, WEIGHTED),
    "update.minibatches": Case(2, beside={"update.minibatches": 1}),
    "update.micro_batch_size": Case(2, changes="passes"),
    "update.step_fraction": Case(0.5, (*WEIGHTED, "art")),
    "update.noise_steps": Case([1], ("nft", "awm")),
    "update.guidance_scale": Case(1, FORWARD),
    "update.compile": Case(False, changes="nothing"),  # test_savings.py compiles
    "update.gradient_checkpointing": Case(True, changes="passes"),
    "nft.beta": Case(5, ("nft",), {"update.minibatches": 2}),
    "nft.decay_rate": Case(0.5, ("nft",)),
    "nft.decay_delay": Case(1, ("nft",), {"nft.decay_rate": 0.5}),
    "nft.max_decay": Case(0.1, ("nft",), {"nft.decay_rate": 0.5}),
    "awm.weighting": Case("t2", ("awm",)),
    "awm.ema_kl": Case(100, ("awm",), {"ema": {}}),
    "dpo.beta": Case(1, ("dpo",)),
    "dpo.draws": Case(2, ("dpo",)),
    "dpo.logit_mean": Case(2, ("dpo",)),
    "dpo.reference_every": Case(1, ("dpo",)),
    "art.max_drift": Case(1e6, ("art",), {"art.max_drift": 1e-12}),
    "ema.decay": Case(0.5, beside={"ema": {}}, changes="published"),
    "ema.name": Case("mine", beside={"ema": {}}, changes="published"),
    "evaluation.prompts": Case("@others.jsonl", beside=HELD_OUT, changes="evaluations"),
    "evaluation.reward": Case("color:blue", beside=HELD_OUT, changes="evaluations"),
    "evaluation.every": Case(1, beside=HELD_OUT, changes="evaluations"),
    "evaluation.n": Case(2, beside=HELD_OUT, changes="evaluations"),
    "evaluation.steps": Case(2, beside=HELD_OUT, changes="evaluations"),
    "grid.images": Case(2, changes="grid"),
    "grid.steps": Case(2, changes="grid"),
    "checkpoint.every": Case(1, changes="files"),
    "checkpoint.keep": Case(1, beside={"checkpoint.every": 1}, changes="files"),
}


def declining(images, prompts):
    return [None, *color(images, prompts, 0).tolist()[1:]]


def only_owls(images, prompts):
    return color(images, prompts, 0) * ("owl" in prompts[0])


def large(images, prompts):
    """It outweighs the red reward in their sum, and not once each is normalised."""
    return color(images, prompts, 0) * -100 + color(images, prompts, 2) * 30


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Gives the path of a file or folder by name, and makes it at the first use."""
    folder = tmp_path_factory.mktemp("files")

    @functools.cache
    def make(name):
        path = folder / name
        if name.endswith(".jsonl"):
            write_rows(path, {"prompt": f"{name[0]} fox"}, {"prompt": f"{name[0]} owl"})
        elif name == "edited.py:score":
            (folder / "edited.py").write_text(
                "from rlserve.rewards import load_reward\nscore = load_reward('color:red')"
            )
        elif name == "adapter":
            toys.add_lora(load_denoiser(make("sd3"), torch.float32)).save_pretrained(path)
        elif name in ("other", "variants"):
            [file] = (shutil.copytree(make("sd3"), path) / "transformer").glob("*.safetensors")
            others = {key: 1.5 * value for key, value in load_file(file).items()}
            save_file(others, file if name == "other" else file.with_suffix(".fp16.safetensors"), {"format": "pt"})
        else:
            toys.save(name, path)
        return str(path)

    return make


@pytest.fixture(scope="module")
def run(files, tmp_path_factory):
    """Runs a job, given as JSON, and gives all that it did. Engines in this process stand in for services."""
    seen = {}

    class Client(LocalClient, contextlib.AbstractContextManager):
        def __exit__(self, *_):
            seen["published"] = [(each.name, each.digest, each.durable, each.deltas) for each in self.published]

        def sleep(self):
            seen["sleeps"] += 1

    @functools.cache
    def engine(model, **settings):
        return stack.enter_context(Local(model, **settings))

    def launch(model, **settings):
        seen["service"] = settings
        return Client(engine(model, **settings))

    def connect(address, name, **_):
        seen["service"] = address, name
        return Client(engine(files("sd3")))

    def build_watched(*args):
        model, optimizer = build_model(*args)
        layer = next(each for name, each in model.named_modules() if name.endswith("to_q"))
        layer.register_forward_pre_hook(lambda _, inputs: seen["passes"].append(len(inputs[0])))
        return model, optimizer

    @functools.cache
    def run(text):
        values, out = {}, tmp_path_factory.mktemp("out")
        for name, value in json.loads(text).items():
            is_file = isinstance(value, str) and value.startswith("@")
            values = _with_value(values, name.split("."), files(value[1:]) if is_file else value)
        config = parse(TrainConfig, values)
        seen.update(sleeps=0, passes=[])
        resumes_edited = "edited.py" in str(config.reward)
        if resumes_edited:
            loop.train(config.model_copy(update={"steps": 1}), out)
            with open(config.reward.rpartition(":")[0], "a") as file:
                file.write("\nedited = True")
        try:
            loop.train(config, out)
        except (RewardError, ConfigError) as error:
            if isinstance(error, ConfigError) and not resumes_edited:
                raise
            return {"error": str(error)}
        with Image.open(out / "before_after.png") as grid:
            return seen | {
                "error": None,
                "weights": weights(out),
                "files": {path.relative_to(out) for path in out.rglob("*")},
                "evaluations": config.evaluation and [each["reward"] for each in metrics(out, "evaluation.jsonl")],
                "grid": grid.tobytes(),
            }

    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rlserve, "launch", launch, raising=False)
        patch.setattr(rlserve, "connect", connect, raising=False)
        patch.setattr(loop, "build_model", build_watched)
        # These take half of a small job's time, and no setting is about them.
        patch.setattr(loop, "describe_cut_prompts", lambda *_: [])
        patch.setattr("rlserve.training.reports.plot_rewards", lambda *_: None)
        inspected = functools.cache(inspect_model)
        for module in ("preflight", "model", "run"):
            patch.setattr(f"rlserve.training.{module}.inspect_model", inspected)
        yield run


def pairs(taken):
    return [(name, each) for name, each in itertools.product(CASES, ALL) if (each in CASES[name].takers) == taken]


def test_every_setting_has_a_case():
    assert set(CASES) == {name for name, _ in leaves(TrainConfig)}


def test_an_algorithm_refuses_the_settings_that_it_does_not_take(run):
    for name, algorithm in pairs(taken=False):
        values = BASE | {"algorithm": algorithm} | CASES[name].beside | {name: CASES[name].value}
        with pytest.raises(ConfigError, match="|".join({*name.split("."), "window_schedule"} - {"rollout", "update"})):
            run(json.dumps(values))
            pytest.fail(f"{algorithm} took {name}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        pytest.param(name, each, marks=[] if each == CASES[name].takers[0] else pytest.mark.not_in_ci)
        for name, each in pairs(taken=True)
    ],
)
def test_a_setting_that_is_taken_changes_the_job(run, name, algorithm):
    case = CASES[name]
    values = BASE | {"algorithm": algorithm} | case.beside
    value = ALL[(ALL.index(algorithm) + 1) % len(ALL)] if name == "algorithm" else case.value
    if case.changes == "nothing":  # on one rank. test_sharding.py has several
        assert torch.equal(*(run(json.dumps(each))["weights"] for each in (values, values | {name: value})))
        return
    before, after = (run(json.dumps(each))[case.changes] for each in (values, values | {name: value}))
    if case.changes == "weights":  # by more than rounding: an optimiser step moves a weight by 0.02
        assert before.shape != after.shape or (before - after).abs().max() > 1e-3
    else:
        assert before != after

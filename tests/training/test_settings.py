"""Configs, what each step samples, and all that is refused before a service starts."""

import pytest

import rlserve
from rlserve.algorithms import ALGORITHMS
from rlserve.errors import ConfigError
from rlserve.training.config import TrainConfig, load_config
from rlserve.training.curriculum import Curriculum
from rlserve.training.loop import train
from tests import toys
from tests.training.jobs import SHAPES, SHIPPED, job, leaves


@pytest.mark.parametrize("path", sorted([*SHIPPED.glob("*.yaml"), *SHAPES.glob("*.yaml")]), ids=lambda path: path.stem)
def test_a_shipped_config_parses_from_any_directory(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(path)
    assert len(Curriculum(config).rollout(0)["seeds"]) == config.rollout.groups * config.rollout.n


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"update": {"lr": 1}}, "update.lr: unknown setting"),
        ({"service": {"replica": 2}}, "service: replica: unknown setting"),
        ({"service": {"dtype": "float32"}}, "at the top"),
        ({"service": {"replicas": 2}, "connect": "auto"}, "not both"),
        ({"reward": "colour"}, "is no reward"),
        ({"prompts": None}, "needs a file of prompts"),
        ({"prompts": "no-such-file.txt"}, "can't read"),
        ({"lora": {"targets": ["to_q", "to_kk"]}}, "to_kk"),
        ({"rollout": {"n": 1}}, "rollout.n"),
        ({"rollout": {"sampler": "ddim"}}, "doesn't suit"),
        ({"rollout": {"height": 33}}, "multiples of"),
        ({"rollout": {"window": [3]}}, "from 0 to 2"),
        ({"rollout": {"window_schedule": {"kind": "sliding", "size": 3}}}, "doesn't fit"),
        ({"update": {"minibatches": 9}}, "only 8 samples"),
        ({"rollout": {"branches": [2, 3]}}, "n is 4, but branches make 6"),
        ({"rollout": {"branches": [1, 4]}}, "the first must be at least 2"),
        ({"rollout": {"branches": [4]}}, "1 entries, but the window has 2"),
        ({"rollout": {"branches": [2, 2]}, "update": {"minibatches": 3}}, "only 2 trees"),
        ({"algorithm": "nft", "rollout": {"branches": [2, 2]}}, "rollout.branches: nft doesn't use"),
        ({"algorithm": "dpo", "rollout": {"window": [0], "ending_steps": 1}}, "dpo doesn't use"),
        ({"rollout": {"ending_steps": 1}}, "shortens nothing: the window leaves 1 of the 3"),
        ({"rollout": {"ending_steps": 1, "window_schedule": {"kind": "random", "size": 1}}}, "window_schedule.stop"),
        ({"rollout": {"sigmas": [1, 0.5]}}, "steps is 3, but sigmas make 2"),
        ({"rollout": {"sigmas": [1, 0.2, 0.5]}}, "must fall"),
        ({"rollout": {"frames": 5}}, "has no frames"),
        ({"lora": {"denoisers": ["transformer_2"]}}, "only one denoiser"),
        ({"grid": {"steps": 5000}}, "grid: steps"),
        ({"algorithm": "ppo"}, "algorithm: .*'nft'"),
        ({"algorithm": "nft"}, "all one image"),
        ({"algorithm": "nft", "rollout": {"window": [0]}}, "rollout.window: nft doesn't use"),
        ({"algorithm": "nft", "update": {"clip_range": 1e-4}}, "update.clip_range: nft doesn't use"),
        ({"algorithm": "dpo", "update": {"kl": 1}}, "update.kl: dpo doesn't use"),
        ({"nft": {}}, "nft: grpo doesn't use"),
        ({"update": {"guidance_scale": 1}}, "grpo doesn't use"),
        ({"algorithm": "guard", "rollout": {"sampler": "cps"}}, "needs the sampler sde"),
        ({"algorithm": "dpo", "rollout": {"same_noise": False}, "update": {"minibatches": 3}}, "only 2 pairs"),
        ({"algorithm": "nft", "rollout": {"same_noise": False}, "update": {"noise_steps": [3]}}, "from 0 to 2"),
        ({"algorithm": "nft", "rollout": {"same_noise": False}, "update": {"guidance_scale": 4}}, "without guidance"),
        ({"algorithm": "awm", "rollout": {"same_noise": False}, "awm": {"ema_kl": 1}}, "needs an EMA"),
        ({"algorithm": "awm", "rollout": {"same_noise": False, "staleness": 1}}, "can't sample ahead"),
        ({"sleep": True, "rollout": {"staleness": 1}}, "can't sleep"),
        ({"ema": {"name": "policy"}}, "must differ"),
        ({"evaluation": {"every": 1}}, "evaluation.prompts: .* needs a file"),
        ({"lora": {"start_from": "folder"}}, "start_from decides alpha"),
        ({"reward": {"a": {"weight": 1}}}, "reward.a needs a spec"),
        ({"reward": {"a": {"spec": "color:red", "weight": 0}}}, "every weight is 0"),
        ({"reward": {"a": {"spec": "color:red", "wieght": 2}}}, "reward.a.wieght: unknown setting"),
        ({"reward": {"a": {"spec": "color:red", "gpus": 1}}, "connect": "auto"}, "a service that the job starts"),
    ],
)
def test_a_bad_job_is_refused_before_a_service_starts(sd3, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(rlserve, "launch", lambda *_, **__: pytest.fail("a service was started"), raising=False)
    with pytest.raises(ConfigError, match=message):
        train(job(sd3, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_only_grpo_takes_a_model_that_is_no_flow_model(tmp_path, monkeypatch):
    monkeypatch.setattr(rlserve, "launch", lambda *_, **__: pytest.fail("a service was started"), raising=False)
    model = toys.save("unet", tmp_path / "model")
    for algorithm in ("guard", "nft", "awm", "dpo"):
        with pytest.raises(ConfigError, match=f"{algorithm} needs a flow model"):
            train(TrainConfig(model=str(model), reward="color:red", steps=1, algorithm=algorithm), tmp_path / "out")
    short = {"window": [0], "ending_steps": 2}
    with pytest.raises(ConfigError, match="ending_steps needs a flow model"):
        train(TrainConfig(model=str(model), reward="color:red", steps=1, rollout=short), tmp_path / "out")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_declares_settings_that_exist_and_gets_its_section_and_defaults(name):
    algorithm, config = ALGORITHMS[name], job("model", algorithm=name, rollout={"same_noise": False})
    assert {*algorithm.reads} <= {
        each for setting, _ in leaves(TrainConfig) for each in (setting, setting.rpartition(".")[0])
    }
    assert config.algorithm_section == (algorithm.section_class and algorithm.section_class())
    for setting, default in algorithm.update_defaults.items():
        assert getattr(config.update, setting) == default and setting not in config.update.model_fields_set


def test_every_prompt_comes_once_in_a_pass_and_no_seed_twice():
    curriculum = Curriculum(job("model"))
    count = len(curriculum.rows)
    steps = [curriculum.rollout(step) for step in range(count)]
    prompts = [prompt for step in steps for prompt in step["prompts"]]
    assert sorted(prompts[:count]) == sorted(prompts[count:]) == sorted(row.prompt for row in curriculum.rows)
    assert prompts[:count] != prompts[count:]
    assert len({seed for step in steps for seed in step["seeds"]}) == count * 8
    assert Curriculum(job("model")).rollout(count - 1) == steps[-1]


def test_ranks_share_out_the_very_same_groups():
    rollout = {"groups": 4, "steps": 20, "window_schedule": {"kind": "random", "size": 2}}
    curriculum = Curriculum(job("model", rollout=rollout))

    def groups(options):
        return set(zip(options["prompts"], options["window"], options["seeds"][::4], strict=True))

    assert groups(curriculum.rollout(3)) == groups(curriculum.rollout(3, [0, 2])) | groups(
        curriculum.rollout(3, [1, 3])
    )


def test_a_sliding_window_follows_the_step():
    curriculum = Curriculum(job("model", rollout={"window_schedule": {"kind": "sliding", "size": 1, "every": 2}}))
    assert [list(curriculum.rollout(step)["window"]) for step in range(5)] == [[0], [0], [1], [1], [0]]

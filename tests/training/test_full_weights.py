"""Jobs that train full weights, or modules beside an adapter. An engine in this process serves them."""

import json
import shutil

import pytest
import torch
from diffusers import SD3Transformer2DModel, WanTransformer3DModel
from peft import PeftModel
from safetensors.torch import load_file

import rlserve
from rlserve.algorithms import ALGORITHMS
from rlserve.errors import ConfigError, RewardError, StorageError
from rlserve.training.loop import train
from rlserve.training.model import build_model
from rlserve.training.rollouts import RewardMix
from rlserve.training.weight_copies import masters
from tests import toys
from tests.loading import load_denoiser
from tests.tiers import some_in_ci
from tests.training.jobs import EXTRAS, SMALL, fail_in_update, job, merged, metrics, untimed, write_rows
from tests.training.local_service import read_full, serving_locally

pytestmark = pytest.mark.slow
NOT_IN_CI = [pytest.mark.slow, pytest.mark.not_in_ci]
CPU = torch.device("cpu")
MODULES = {"lora": {"targets": ["to_v"], "modules_to_save": ["proj_out"]}}


@pytest.fixture
def full(sd3, clients):
    return lambda **changes: job(sd3, **merged(SMALL | {"full": True}, changes))


def fail_in_rollout(patch, step):
    sample, calls = RewardMix.sample, []

    def failing(*args):
        calls.append(None)
        if len(calls) == step:
            raise RewardError("no answer")
        return sample(*args)

    patch.setattr(RewardMix, "sample", failing)


def assert_resumes_exactly(config, folder):
    whole, parts = folder / "whole", folder / "parts"
    train(config, whole)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RewardError):
        fail_in_rollout(patch, config.steps)
        train(config, parts)
    [checkpoint] = (parts / "checkpoints").iterdir()
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    assert (record["format"], record["step"]) == (4, config.steps - 1)
    train(config, parts)
    assert untimed(metrics(parts)) == untimed(metrics(whole))
    files = [path.relative_to(whole) for path in whole.glob("checkpoints/*/**/*.safetensors")]
    assert files and all((parts / file).read_bytes() == (whole / file).read_bytes() for file in files)
    assert all(each["grad_norm"] > 0 for each in metrics(whole))
    return whole


@pytest.mark.parametrize("algorithm", some_in_ci(EXTRAS, "grpo"))
def test_a_resumed_run_equals_an_unbroken_one(full, algorithm, tmp_path):
    update = {"minibatches": 2} | ({} if algorithm in ("dpo", "art") else {"kl": 0.1})
    config = full(algorithm=algorithm, **merged({"steps": 3, "ema": {}, "update": update}, EXTRAS[algorithm]))
    records = metrics(assert_resumes_exactly(config, tmp_path))
    assert all(each.get("log_prob_gap", 0) <= 1e-5 and each.get("kl", 1) > 0 for each in records)


def test_diffusers_opens_the_result_and_the_best_checkpoint(sd3, full, clients, tmp_path):
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "a fox"})}
    train(full(ema={"decay": 0.5}, evaluation=evaluation, durable=False), out := tmp_path / "out")
    client, result = clients[-1], json.loads((out / "result.json").read_text())

    def digest(folder):
        return read_full(client.engine, SD3Transformer2DModel.from_pretrained(folder, subfolder="transformer")).digest

    policies, emas = ([each for each in client.published if each.name == name] for name in ("policy", "policy-ema"))
    assert digest(out / "weights") == result["digest"] == policies[-1].digest != policies[0].digest == digest(sd3)
    assert digest(out / "ema") == emas[-1].digest != result["digest"]
    assert digest(out / result["best"] / "ema") in [each["digest"] for each in metrics(out, "evaluation.jsonl")]
    assert [each.durable for each in policies] == [False, False, True]
    assert [each.step for each in emas] == [0, 2]  # only when it was evaluated


def test_the_reference_is_the_base_model_and_is_made_only_when_needed(sd3, full, clients):
    def algorithm(**changes):
        config = full(**changes)
        return ALGORITHMS[config.algorithm](config, build_model(config, CPU)[0])

    assert not algorithm()._reference and not algorithm(algorithm="dpo", dpo={"reference_every": 2})._reference
    base = load_denoiser(str(sd3), torch.float32)
    for each in (algorithm(update={"kl": 0.1}), algorithm(algorithm="dpo")):
        for parameter in each.model.parameters():
            parameter.data += 1
        with each.reference():
            assert all(map(torch.equal, each.model.parameters(), base.parameters()))
        assert not any(map(torch.equal, each.model.parameters(), base.parameters()))


def test_a_failure_after_the_optimiser_has_stepped_saves_no_mixed_checkpoint(full, tmp_path, caplog):
    config = full(steps=4, checkpoint={"every": 2})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_in_update(patch, 4)
        train(config, tmp_path)
    [checkpoint] = (tmp_path / "checkpoints").iterdir()
    assert checkpoint.name == "step-000002" and "steps since the last checkpoint are lost" in caplog.text
    shard = checkpoint / "transformer" / "diffusion_pytorch_model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\1\1\1")
    with pytest.raises(StorageError, match="don't match their checksum"):
        train(config, tmp_path)
    shutil.rmtree(checkpoint / "transformer")
    with pytest.raises(StorageError, match="damaged"):
        train(config, tmp_path)


def test_masters_keep_updates_that_bfloat16_rounds_away(sd3):
    """Against plain AdamW on a float32 copy, with gradients that don't depend on the weights."""
    config = job(sd3, full=True, dtype="bfloat16", update={"learning_rate": 1e-5})
    model, optimizer = build_model(config, CPU)
    plain = load_denoiser(str(sd3), torch.bfloat16).float().requires_grad_()
    pairs = [(model, optimizer), (plain, torch.optim.AdamW(plain.parameters(), lr=1e-5, weight_decay=1e-4))]
    for each, its_optimizer in pairs * 3:
        for weight in (256, 1):  # a sum that bfloat16 can't hold
            (weight * sum(parameter.sum() for parameter in each.parameters())).backward()
        assert all((master.grad == 257).all() for master in masters(each).values())
        its_optimizer.step()
        its_optimizer.zero_grad()
    for master, parameter, expected in zip(
        masters(model).values(), model.parameters(), plain.parameters(), strict=True
    ):
        assert torch.equal(master, expected) and torch.equal(parameter, expected.bfloat16())


@pytest.mark.parametrize("trained", [{"full": True}, MODULES])
def test_bfloat16_has_the_rollouts_log_probs_and_resumes_exactly(sd3, trained, tmp_path, monkeypatch):
    config = job(sd3, **SMALL, **trained, steps=3, dtype="bfloat16", ema={})
    with serving_locally(sd3, monkeypatch, dtype="bfloat16", deterministic=True) as clients:
        out = assert_resumes_exactly(config, tmp_path)
    assert [each["log_prob_gap"] for each in metrics(out)] == [0, 0, 0]
    assert len({each.digest for each in clients[0].published if each.name == "policy"}) == 4


def test_peft_opens_an_adapter_with_its_trained_modules(sd3, clients, tmp_path):
    train(job(sd3, **SMALL, **MODULES, update={"kl": 0.1}), tmp_path)
    assert [each["kl"] > 0 for each in metrics(tmp_path)] == [False, True]
    base = load_denoiser(str(sd3), torch.float32)
    before = base.proj_out.weight.clone()
    trained = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert not torch.equal(trained.proj_out.weight, before)
    assert rlserve.check_parity(trained, clients[-1].published[-1].rollout("a fox", steps=2, max_sequence_length=8))
    values = job(sd3).model_dump(exclude_unset=True) | {"lora": {"start_from": tmp_path / "adapter"}}
    with pytest.raises(ConfigError, match="start_from: it replaces whole tensors"):
        train(type(job(sd3))(**values), tmp_path / "next")


@pytest.mark.parametrize("chosen", [pytest.param(True, marks=NOT_IN_CI), ["transformer_2"]])
def test_two_denoisers(chosen, tmp_path, monkeypatch, caplog):
    wan = toys.save("wan-a14b", tmp_path / "wan")
    rollout = {"groups": 1, "n": 2, "steps": 4, "height": 16, "width": 16, "frames": 5, "same_noise": False}
    config = job(wan, full=chosen, rollout=rollout, update={"kl": 0.1}, grid={"images": 1})
    with serving_locally(wan, monkeypatch):
        out = assert_resumes_exactly(config, tmp_path)
    names = ["transformer", "transformer_2"] if chosen is True else chosen
    assert sorted(path.name for path in (out / "weights").iterdir()) == names
    for name in names:
        trained, base = (WanTransformer3DModel.from_pretrained(at, subfolder=name) for at in (out / "weights", wan))
        assert not torch.equal(trained.proj_out.weight, base.proj_out.weight)
    assert all(each["log_prob_gap"] <= 1e-5 for each in metrics(out)) and "differ" not in caplog.text


@pytest.mark.parametrize("algorithm", ["grpo", pytest.param("dpo", marks=NOT_IN_CI)])
def test_a_denoiser_that_is_not_trained_is_not_loaded(algorithm, tmp_path, monkeypatch):
    """A micro-batch has steps of both denoisers. The trained one gets the gradient that it has beside the other."""
    wan = toys.save("wan-a14b", tmp_path / "wan")
    rollout = {"n": 2, "steps": 5, "height": 16, "width": 16, "frames": 5, "flow_shift": 2.0, "same_noise": False}
    options = {"steps": 1, "algorithm": algorithm, "update": {"max_grad_norm": 1e9}, "grid": {"images": 1}}
    if algorithm == "grpo":
        options |= {"rollout": rollout | {"window_schedule": {"kind": "random", "size": 2}}}
    else:
        options |= {"rollout": rollout, "dpo": {"draws": 4, "logit_mean": 1}}
    one, both = (job(wan, full=chosen, **options) for chosen in (["transformer_2"], True))
    assert list(build_model(one, CPU)[0]) == ["transformer_2"]
    with serving_locally(wan, monkeypatch):
        for name, config in {"one": one, "both": both}.items():
            train(config, tmp_path / name)
        found, expected = (load_file(next(tmp_path.glob(f"{name}/*/*/optimizer*"))) for name in ("one", "both"))
        assert 0 < len(found) == len(expected) / 2 and metrics(tmp_path / "one")[0].get("log_prob_gap", 0) <= 1e-5
        torch.testing.assert_close(found, {key: expected[key] for key in found}, rtol=1e-4, atol=1e-9)
        shutil.copy(tmp_path / "both" / "model.json", tmp_path / "one")  # earlier releases noted both denoisers
        train(one.model_copy(update={"steps": 2}), tmp_path / "one")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"full": True, "lora": {"rank": 4}}, "lora.rank: full weights have no adapter"),
        ({"durable": False}, "durable: this setting is for full weights"),
        ({"full": ["transformer"]}, "only one denoiser, so write true"),
        ({"full": ["vae"]}, "full.0: .*transformer_2"),
        ({"lora": {"modules_to_save": ["proj_ou"]}}, "no module with weights has a name that ends in 'proj_ou'"),
    ],
)
def test_settings_that_dont_apply_are_refused(sd3, changes, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(job(sd3, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_full_weights_have_their_own_default_learning_rate():
    values = {"model": "model", "reward": "color:red", "steps": 1, "update": {"kl": 1}}
    rates = [type(job("model"))(**values, full=full).update.learning_rate for full in (False, True)]
    assert rates == [3e-4, 1e-5]


@pytest.mark.cuda
def test_bfloat16_on_a_gpu(sd3, tmp_path, monkeypatch):
    config = job(sd3, **SMALL, full=True, dtype="bfloat16", ema={}, update={"kl": 0.1}, sleep=False)
    with serving_locally(sd3, monkeypatch, device="cuda", dtype="bfloat16", deterministic=True):
        train(config, tmp_path)
        train(config.model_copy(update={"steps": 3}), tmp_path)
    assert all(each["log_prob_gap"] <= 1e-5 and each["grad_norm"] > 0 for each in metrics(tmp_path))

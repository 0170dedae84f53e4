"""The memory plan against what real runs hold, what it decides, and `rlserve check JOB.yaml`."""

import functools
import re
import shlex

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import CLIPConfig, CLIPModel

from rlserve.cli import main
from rlserve.config import GiB
from rlserve.errors import ConfigError, RewardError
from rlserve.rewards.kinds.networks import network_bytes
from rlserve.training import activations, memory
from rlserve.training.config import TrainConfig, load_config
from rlserve.training.memory import USABLE, Layout, choose_layout
from rlserve.training.model import build_model
from rlserve.training.turns import trainer_tensors
from tests import toys
from tests.diffusion import architectures, zoo
from tests.training import several
from tests.training.jobs import ON_SEVERAL_GPUS, SHIPPED, job, merged, metrics, settings, weights, write_rows
from tests.training.planning import NOTHING_CACHED, checked, failing_away, planner, storage_bytes, taking_turns, total

CUDA = torch.device("cuda")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return toys.save("sd3", tmp_path_factory.mktemp("small"), num_layers=1, dual_attention_layers=())


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A planner of full weights, with enough blocks for sharding to save memory."""
    model = toys.save("sd3", tmp_path_factory.mktemp("deep"), num_layers=8, dual_attention_layers=())
    return planner(job(model, full=True, service=NOTHING_CACHED))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"full": True, "dtype": "float32", "update": {"kl": 0.1}},
        {"full": True, "dtype": "bfloat16", "update": {"kl": 0.1}, "ema": {}},
        {"dtype": "bfloat16", "algorithm": "nft", "rollout": {"same_noise": False}, "ema": {}},
        {"dtype": "bfloat16", "lora": {"targets": ["to_v"], "modules_to_save": ["proj_out"]}},
    ],
)
def test_the_plan_counts_what_a_rank_holds(small, changes):
    config = job(small, **changes)
    model, optimizer = build_model(config, torch.device("cpu"))
    algorithm = config.algorithm_class(config, model)
    sum(each.sum() for each in model.parameters() if each.requires_grad).backward()
    gradients = storage_bytes(each.grad for each in optimizer.param_groups[0]["params"])
    optimizer.step()
    phases = planner(config).plan(config, 1, GiB, activations=False).phases
    held = storage_bytes(each for each in trainer_tensors(algorithm, optimizer) if each.ndim)  # not AdamW's counters
    assert total(phases["sampling"], "trainer") == held
    assert phases["update"]["trainer: gradients"] == gradients


@pytest.mark.slow
def test_each_layout_is_chosen_only_once_all_cheaper_ones_no_longer_fit(small, full):
    config, chosen = job(small, full=True, service=NOTHING_CACHED), []
    gpu_bytes = GiB
    while (plan := full.plan(config, 2, gpu_bytes)).fits(gpu_bytes):
        chosen.append(plan.layout)
        gpu_bytes = (plan.peak - 1) / USABLE
    assert chosen[:2] == [Layout(), Layout(shards=True)] and chosen[-1].sleeps
    assert chosen == sorted(chosen, key=lambda each: (each.sleeps, each.leaves, each.shards))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "roomy", "tight"),
    [
        ({}, False, True),
        ({"sleep": False}, False, False),
        ({"sleep": True}, True, True),
        ({"service": {"gpus_per_replica": 0}}, False, False),
        ({"service": {"address": "auto"}}, False, False),
        ({"service": {"address": "auto"}, "ranks": 1}, False, True),
        ({"connect": "auto"}, False, False),
        ({"connect": "auto", "sleep": True}, True, True),
        ({"rollout": {"staleness": 1}}, False, False),
    ],
)
def test_a_service_sleeps_if_it_shares_a_gpu_that_is_too_small_for_both(small, changes, roomy, tight):
    config = job(small, full=True, **changes)
    plans = planner(config)
    layouts = [plans.plan(config, 1, size, activations=False).layout for size in (GiB, 1)]
    assert [each.sleeps for each in layouts] == [roomy, tight]
    assert not any(each.shards or (config.connect and each.leaves) for each in layouts)


@pytest.mark.parametrize("shard", [True, False])
def test_a_given_shard_is_followed(small, full, shard):
    config = job(small, full=True, shard=shard)
    assert [full.plan(config, 2, size).layout.shards for size in (GiB, 1)] == [shard, shard]
    assert choose_layout(config, None, None, 2, torch.device("cpu")) == (Layout(shards=shard), None)


@pytest.mark.slow
def test_a_job_is_refused_if_its_weights_do_not_fit_and_warned_if_its_activations_may_not(
    small, full, monkeypatch, caplog
):
    config = job(small, full=True, service=NOTHING_CACHED)
    needed = full.plan(config, 1, 1, activations=False).peak
    monkeypatch.setattr(memory, "Planner", lambda *_: full)
    monkeypatch.setattr("rlserve.devices.total_bytes", lambda _: needed - 1)
    with pytest.raises(ConfigError, match=r"needs .* before activations, and its GPU has"):
        choose_layout(config, None, None, 1, CUDA)
    monkeypatch.setattr("rlserve.devices.total_bytes", lambda _: needed)
    assert choose_layout(config, None, None, 1, CUDA)[0].sleeps and "may run out of memory" in caplog.text


@pytest.mark.slow
def test_a_model_that_needs_values_to_run_still_trains_and_is_not_said_to_fit(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(activations.Sample, "_predict", lambda *_: torch.empty((), device="meta").item())
    monkeypatch.setattr("rlserve.devices.total_bytes", lambda _: GiB)
    config = job(small)
    layout, _ = choose_layout(config, checked(config), None, 1, CUDA)
    assert layout.sleeps
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings(small)))
    assert main(["check", str(tmp_path / "job.yaml")]) == 1
    assert "can't be measured on the meta device" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [*zoo.FAMILIES, *zoo.MORE_FAMILIES])
@pytest.mark.slow
@pytest.mark.not_in_ci
def test_every_family_can_be_measured(kind, tmp_path):
    options = zoo.options(kind)
    names = [str(tmp_path / f"{index}.png") for index, _ in enumerate(options.get("input_images", [[]])[0])]
    for name, image in zip(names, options.pop("input_images", [[]])[0], strict=True):
        image.save(name)
    prompts = write_rows(tmp_path / "rows.jsonl", {"prompt": "a fox"} | ({"images": names} if names else {}))
    values = settings(toys.save(kind, tmp_path / "model"), prompts=prompts, full=True) | {"rollout": options}
    config = TrainConfig(**values)
    if kind.startswith("qwen21"):  # its shapes depend on the values of its prompt's mask
        with pytest.raises(memory.UnmeasuredError):
            planner(config).plan(config, 1, GiB)
        return
    update = planner(config).plan(config, 1, 1000 * GiB).phases["update"]
    assert update["trainer: activations"] > 0 and update["replica: activations"] > 0


def test_a_rewards_network_is_counted_from_its_config(tmp_path):
    """PickScore is CLIP ViT-H/14."""
    text = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    vision = text | {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "patch_size": 14}
    config = CLIPConfig(text_config=text, vision_config=vision, projection_dim=1024)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        size = sum(each.nbytes for each in CLIPModel(config).parameters())
    assert [network_bytes(spec) for spec in ("pickscore", f"clip:{tmp_path}", "color:red")] == [size, size, 0]


@pytest.fixture
def check(small, tmp_path, capsys):
    """Runs `rlserve check` on a job whose model has no weights. Gives the exit code and the output."""
    folder = toys.save("sd3", tmp_path / "model", num_layers=1, dual_attention_layers=())
    for file in folder.glob("*/*.safetensors"):
        file.unlink()
    rollout = {"height": 64, "width": 64}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings(folder, rollout=rollout, service=NOTHING_CACHED)))

    def check(*arguments):
        code = main(["check", str(tmp_path / "job.yaml"), *arguments])
        return code, "".join(capsys.readouterr())

    return check


@pytest.mark.slow
def test_check_gives_both_phases_and_advice_that_works(check):
    code, said = check()
    assert code == 0 and "nothing moves" in said and re.search(r"^on each GPU +sampling +update$", said, re.MULTILINE)
    room = ["--gpu-memory", str(float(re.search(r"it needs ([\d.]+) MiB", said)[1]) / 1024 / 3)]
    code, said = check(*room, "sleep=false")
    assert code == 1 and "won't fit" in said and "It would fit with " in said, said
    advice = shlex.split(said.partition("It would fit with ")[2])
    kept = [] if "sleep=null" in advice else ["sleep=false"]
    assert check(*room, *kept, *advice)[0] == 0
    assert check(*room, *kept, *advice[:-1])[0] == 1
    code, said = check("--gpu-memory", "1e-6")
    assert code == 1 and "a smaller rollout.height" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "0"], "--gpus is 0"),
        (["--gpu-memory", "0"], "--gpu-memory is 0"),
        (["--gpus", "1", "ranks=2"], "set ranks=1"),
        (["--gpus", "3"], "rollout.groups"),
        (["--dtype", "float32"], "write dtype=VALUE"),
        (["lora.targets=[nothing]"], "lora.targets"),
        (["ranks=2", "service.parallel.sequence=2"], "no plan"),
    ],
)
def test_check_refuses_what_would_not_start(check, arguments, message):
    code, said = check(*arguments)
    assert code == 1 and message in said


@pytest.mark.parametrize("arguments", [[], ["adapter"], ["--model", "m", "--gpus", "2"], ["a", "b", "--model", "m"]])
def test_check_says_what_it_takes(arguments, capsys):
    assert main(["check", *arguments]) == 1 and "training config" in capsys.readouterr().err


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return functools.cache(lambda model: architectures.save(model, tmp_path_factory.mktemp("configs")))


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.parametrize(
    ("stem", "gpus", "layout"),
    [
        ("flow_grpo_qwen_image_8gpus", 8, Layout(shards=True)),
        ("flow_grpo_qwen_image_full", 8, Layout(True, True, True)),
        ("flow_grpo_wan_a14b", 16, Layout(shards=True)),
    ],
)
def test_a_shipped_config_fits_the_gpus_that_it_names(real, stem, gpus, layout, capsys):
    path = SHIPPED / f"{stem}.yaml"
    assert f"fits {gpus} GPUs of 80 GB" in path.read_text()
    model = real(load_config(path).model)
    assert main(["check", str(path), f"model={model}", "--gpus", str(gpus), "--gpu-memory", str(80e9 / GiB)]) == 0
    assert layout.describe() in capsys.readouterr().out


@pytest.fixture(scope="module")
def two_ranks():
    with several.RankPool(2) as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.parametrize("stem", ON_SEVERAL_GPUS)
def test_a_shipped_config_runs_two_sharded_steps_on_a_toy(two_ranks, stem, tmp_path):
    kind = ON_SEVERAL_GPUS[stem]
    shipped = load_config(SHIPPED / f"{stem}.yaml").model_dump(exclude_unset=True, exclude={"service"})
    rollout = {"groups": 2, "n": 2, "height": 16, "width": 16, "max_sequence_length": 16}
    rollout |= {"frames": 5} if "wan" in kind else {}
    changes = {"model": str(toys.save(kind, tmp_path / "model")), "steps": 2, "reward": "color:red", "ranks": 2}
    changes |= {"shard": True, "grid": {"images": 1, "steps": 2}, "rollout": rollout}
    two_ranks.run(several.train, TrainConfig(**merged(shipped, changes)), tmp_path / "run")
    assert [(each["log_prob_gap"], each["grad_norm"] > 0) for each in metrics(tmp_path / "run")] == [(0, True)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=pytest.mark.not_in_ci)])
def test_a_sharded_trainer_holds_what_is_planned_and_learns_the_same_if_it_leaves(two_ranks, small, whole, tmp_path):
    """The ranks are CPU processes, whose storages are emptied and refilled as a GPU's are."""
    rollout, update = {"n": 2, "steps": 2}, {"kl": 0.1}
    config = job(small, full=whole, shard=True, ema={}, rollout=rollout, update=update, grid={"images": 1})
    two_ranks.run(several.train, config, tmp_path / "stays")
    fault = functools.partial(taking_turns, Layout(shards=True, sleeps=True, leaves=True), tmp_path / "sizes")
    two_ranks.run(several.train, config, tmp_path / "leaves", fault)
    assert torch.equal(weights(tmp_path / "leaves"), weights(tmp_path / "stays"))
    assert all(each["grad_norm"] > 0 for each in metrics(tmp_path / "leaves"))
    held, left = map(int, (tmp_path / "sizes").read_text().split())
    planned = total(planner(config).plan(config, 2, GiB, activations=False).phases["sampling"], "trainer")
    assert left == 0 and planned == pytest.approx(held, rel=0.01)


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_sharded_full_weights_come_back_to_be_saved_when_one_ranks_reward_fails(small, tmp_path):
    config = job(small, full=True, shard=True, rollout={"n": 2, "steps": 2}, grid={"images": 1})
    with several.RankPool(2) as pool:
        errors = pool.outcomes(several.train, config, tmp_path / "run", functools.partial(failing_away, tmp_path / "x"))
    assert isinstance(errors[1], RewardError) and "no answer" in str(errors[0])
    files = (tmp_path / "run" / "checkpoints" / "step-000001").glob("transformer/*.safetensors")
    saved = {key: tensor for file in files for key, tensor in load_file(file).items()}
    base = load_file(next(small.glob("transformer/*.safetensors")))
    assert 0 < max((saved[key] - base[key]).abs().max() for key in base) < 2 * config.update.learning_rate

"""A replica of several ranks, on CPU processes over gloo. A replica of one rank is the reference."""

import contextlib
import gc
import json
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.loading.checkpoint import Checkpoint
from rlserve.diffusion.models import check_parallel
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.engine import Meeting, load_engine
from rlserve.errors import ConfigError, SampleError, TooLargeError, UnavailableError
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.diffusion import zoo
from tests.diffusion.parity import assert_no_gap, trainer
from tests.diffusion.weights import as_deltas, full, submit, tune
from tests.engine.faults import Faults
from tests.gpu.driving import settle
from tests.loading import load_denoiser
from tests.local import Local
from tests.service import eventually
from tests.spread import Ranks, Spread

CASE = zoo.options("flux", guided=False, steps=2, max_sequence_length=7)  # two ranks can't split 7 tokens evenly
ROLLOUT = CASE | {"n": 2, "seed": 3, "window": [0], "images": False, "means": True}
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
SPLITS = ["weights", "sequence"]


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return toys.save("flux", tmp_path_factory.mktemp("flux"))


@pytest.fixture(scope="module")
def faults():
    faults = Faults()
    with faults.install(0):
        yield faults


@pytest.fixture(scope="module")
def two(faults):
    with contextlib.closing(Ranks(2, faults.install)) as ranks:
        yield ranks


@pytest.fixture
def ranks(two):
    yield two
    two.stop()


def rollout(local, stack=(), prompts="a", **changes):
    eventually(lambda: local.engine.idle)  # so that the last request's adapters may leave the cache
    return submit(local, RolloutRequest, prompts, stack, **ROLLOUT | changes).result(120)


def same(batch, expected):
    return torch.equal(batch.final_latents, expected.final_latents) and torch.equal(batch.log_probs, expected.log_probs)


def stacks_for(folder):
    """The base, DoRA, full weights under it, a stack of three, two deltas, and the base again."""
    dora = read_adapter(trainer(folder, use_dora=True, targets="all-linear"))
    lora = read_adapter(trainer(folder, seed=1))
    tuned = [full(tune(load_denoiser(str(folder), torch.bfloat16), seed)) for seed in (1, 2)]
    _, *deltas = ([each] for each, _ in as_deltas(load_denoiser(str(folder), torch.bfloat16), 3))
    return [[], [dora], [tuned[0], dora], [tuned[1], (lora, 0.5), dora], *deltas, []]


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_adapters_full_weights_and_sleep_keep_one_ranks_bits(flux, ranks, split):
    settings = {"dtype": "bfloat16", "deterministic": True, "max_cpu_loras": 3}
    spread, stacks = Spread(ranks, flux, parallel={split: 2}, **settings), stacks_for(flux)
    ranks.start(spread.config, asleep=True)
    with Local(flux, **settings) as alone:
        expected = [rollout(alone, stack) for stack in stacks]
        draft = rollout(alone, stacks[-1], **(as_draft := {"steps": 4, "window": [0], "draft": True}))
    assert len({float(batch.final_latents.sum()) for batch in expected}) == 6
    spread.engine.wake()
    for stack, batch in zip(stacks, expected, strict=True):
        made = rollout(spread, stack)
        assert same(made, batch) and made.base_checksum == batch.base_checksum
        if len(stack) == 3:
            eventually(lambda: spread.engine.idle)
            spread.engine.sleep()
            spread.engine.wake()
            assert same(rollout(spread, stack), batch)
    counts = spread.engine.counts
    assert counts["forward_rows"] == 2 * counts["forward_passes"]  # so the second rank made every second sample
    assert same(rollout(spread, stacks[-1], **as_draft), draft)
    assert all(isinstance(each, bytes) for each in spread.manager.replacer.originals.kept.values())  # no copies
    assert ranks.stop() == [None]


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.parametrize("split", SPLITS)
def test_on_simulated_gpus_the_ranks_leave_them_to_sleep(flux, gpu, ranks, split):
    spread, model = Spread(ranks, flux, parallel={split: 2}, max_batch_size=1), trainer(flux, "cuda", seed=1)
    stack = [full(tune(load_denoiser(str(flux), torch.bfloat16), 1)), read_adapter(trainer(flux, seed=1))]
    ranks.start(spread.config, "cuda", asleep=True)
    spread.engine.wake()
    tuned = rollout(spread, stack)
    settle(spread)
    spread.engine.sleep()
    spread.engine.wake()
    assert same(rollout(spread, stack), tuned)
    for sample in rollout(spread, stack[1:]).split(1):
        assert_no_gap(model, sample)
    assert not spread.engine.fallbacks and ranks.stop() == [None]


@pytest.mark.slow
def test_a_rank_holds_its_part_and_other_weights_read_as_nan(flux, ranks):
    spread = Spread(ranks, flux, parallel={"weights": 2}, offload="text_encoders")
    own = dict(load_denoiser(str(flux), torch.float32).named_parameters())
    held = {name for name, each in spread.family.denoiser.named_parameters() if torch.equal(each, own[name])}
    assert all(each.isnan().all() for name, each in spread.family.denoiser.named_parameters() if name not in held)
    resident = sum(each.untyped_storage().nbytes() for each in spread.family.denoiser.parameters())
    assert 0 < resident < 0.55 * sum(each.nbytes for each in own.values())
    with Local(flux) as alone:
        made, expected = (rollout(each, n=3) for each in (spread, alone))
    torch.testing.assert_close(made.final_latents, expected.final_latents)
    assert (made.base_checksum, made.rounded_checksums) == (expected.base_checksum, expected.rounded_checksums)


@pytest.mark.slow
def test_tokens_are_split_only_in_steps_that_are_not_recorded(flux, ranks):
    spread = Spread(ranks, flux, parallel={"sequence": 2}, dtype="bfloat16", max_batch_size=1)
    model = trainer(flux)
    batch = rollout(spread, [read_adapter(model)], steps=4, window=[1, 2])
    assert (spread.engine.counts["split_passes"], spread.engine.counts["forward_passes"]) == (2, 4)
    for sample in batch.split(1):
        assert_no_gap(model, sample)


@pytest.mark.slow
def test_split_tokens_give_the_pipelines_images_and_too_few_are_not_split(flux, ranks):
    spread, pipe = Spread(ranks, flux, parallel={"sequence": 2}), toys.pipeline("flux")
    model = zoo.adapt(pipe)
    for length in (7, 1):
        case = CASE | {"max_sequence_length": length}
        images = spread.images(zoo.PROMPTS, lora=model, seed=5, **case)
        assert zoo.levels(images, zoo.reference(pipe, zoo.PROMPTS, 5, **case)) <= 1
        assert spread.engine.counts["split_passes"] == 2
        assert len(spread.engine.fallbacks) == (length == 1)


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_an_error_on_either_rank_leaves_the_ranks_in_step(flux, ranks, faults, split, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    spread = Spread(ranks, flux, parallel={split: 2})
    plain = CASE | {"n": 2, "seed": 1, "steps": 1}
    expected = spread.images("a", **plain)
    for length, (rank, kind) in enumerate([(0, "memory"), (1, "memory"), (0, "error"), (1, "error")], start=8):
        case = plain | {"max_sequence_length": length}  # the scheduler limits each batch shape by itself
        clean = spread.images("a", **case)
        faults.arm(rank, kind)
        assert zoo.levels(spread.images("a", **case), clean) <= 1 and not faults.left
        assert not faults.activations  # or the smaller batches would have had less memory
    # With sharded weights, a single sample runs on the first rank alone.
    for rank, kind, error in [(int(split == "sequence"), "memory", TooLargeError), (0, "error", SampleError)]:
        faults.arm(rank, kind, times=100)
        with pytest.raises(error):
            spread.images("a", **plain | {"n": 1})
    faults.arm(0, "error", times=0)
    assert spread.engine.failure is None and torch.equal(spread.images("a", **plain), expected)


@pytest.mark.slow
def test_an_idle_rank_does_not_spin(flux, ranks):
    spread = Spread(ranks, flux, parallel={"weights": 2})
    expected, follower = rollout(spread), psutil.Process(ranks.processes[0].pid)
    before = sum(follower.cpu_times()[:2])
    time.sleep(2)
    assert sum(follower.cpu_times()[:2]) - before < 0.5
    assert same(rollout(spread), expected)


@pytest.mark.slow
def test_ranks_with_other_files_or_a_failed_load_are_refused(flux, ranks, tmp_path):
    other = toys.save("flux", tmp_path / "other")
    config, theirs = (ServeConfig(model=str(each), parallel={"weights": 2}) for each in (flux, other))
    tensors = {name: tensor + 1 for name, tensor in load_file(other / WEIGHTS).items()}
    save_file(tensors, other / WEIGHTS)
    with pytest.raises(ConfigError, match="ranks 0 and 1 of this replica differ in the denoiser's weights"):
        ranks.start(config, followers_config=theirs)
    del tensors["proj_out.bias"]
    save_file(tensors, other / WEIGHTS)
    with pytest.raises(ConfigError, match=r"lacks 1 weights: \['proj_out.bias'\]"):
        ranks.start(config, followers_config=theirs)
    assert ranks.stop() == [None]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["weights", "sequence"])
@pytest.mark.parametrize("kind", ["hang", "death"])
@pytest.mark.not_in_ci
def test_a_lost_rank_fails_the_engine_and_its_requests(flux, faults, split, kind):
    with contextlib.closing(Ranks(2, faults.install)) as ranks:
        spread = Spread(ranks, flux, parallel={split: 2}, stall_timeout=5)
        spread.images("a", **CASE)
        time.sleep(6 if kind == "hang" else 0)  # an idle rank outlasts the deadline
        assert spread.images("a", n=2, **CASE).shape[0] == 2
        faults.arm(1, kind)
        futures = [submit(spread, ImageRequest, "a", n=2, **CASE) for _ in range(2)]
        for future in futures:
            assert isinstance(future.exception(60), UnavailableError)
        assert "ranks lost each other" in spread.engine.failure
        ranks.processes[0].kill()
        ranks.processes[0].join()


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.parametrize(("kind", "split"), [("sd3", "weights"), ("qwen", "sequence")])
def test_four_ranks_and_the_loss_of_one(tmp_path, kind, split):
    folder = toys.save(kind, tmp_path, num_attention_heads=4)
    lora = read_adapter(zoo.adapt(zoo.load(folder)))
    options = zoo.options(kind, n=3, seed=1, window=[1], images=False, lora=lora)
    with Local(folder) as alone:
        expected = alone.rollout(zoo.PROMPTS, **options)
    with contextlib.closing(Ranks(4)) as ranks:
        spread = Spread(ranks, folder, parallel={split: 4})
        made = spread.rollout(zoo.PROMPTS, **options)
        torch.testing.assert_close(made.final_latents, expected.final_latents, atol=1e-4, rtol=1e-4)
        assert made.base_checksum == expected.base_checksum and not spread.engine.fallbacks
        ranks.processes[1].kill()
        ranks.processes[1].join()
        with pytest.raises(UnavailableError, match="ranks lost each other"):
            spread.rollout(zoo.PROMPTS, **options)
        first, second, third = ranks.stop()
        assert second == "dead" and "lost each other" in first and "lost each other" in third


@pytest.mark.parametrize(("kind", "dtype"), [("wan", torch.bfloat16), ("unet", torch.float32)])
def test_a_denoiser_that_is_read_tensor_by_tensor_is_the_one_that_diffusers_loads(tmp_path, kind, dtype):
    checkpoint = Checkpoint(str(toys.save(kind, tmp_path)))
    filled = checkpoint.empty_network(checkpoint.denoiser, dtype)
    checkpoint.fill(checkpoint.denoiser, filled, torch.device("cpu"), lambda key: True)
    expected = load_denoiser(str(tmp_path), dtype)
    ours, theirs = (dict([*each.named_parameters(), *each.named_buffers()]) for each in (filled, expected))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": {"weights": 0}}, "parallel.weights: Input should be greater than or equal to 1"),
        ({"parallel": 2}, r"such as \{weights: 2\}"),
        ({"parallel": {"weight": 2}}, "did you mean weights"),
        ({"parallel": {"weights": 2, "sequence": 2}}, r"use \{weights: 4\}"),
        ({"parallel": "weights=2", "compile": True}, "choose compile or parallel"),
        ({"parallel": "sequence=2", "offload": ["text_encoders", "blocks"]}, "offload only text_encoders"),
        ({"parallel": "weights=2", "lora_backend": "distill", "lora_path": "a"}, "use lora_backend peft"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        parse(ServeConfig, {"model": "any", **settings})


@pytest.mark.parametrize(
    ("kind", "parallel", "message"),
    [
        (
            "sd3",
            "sequence=2",
            r"no plan for splitting the tokens of SD3Transformer2DModel: use parallel \{weights: 2\}",
        ),
        ("flux", "sequence=3", "3 ranks can't divide the 2 attention heads .*: use a sequence of 2, or"),
        ("quantised", "weights=2", "is quantised, and parallel needs plain weights"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_from_its_configs(tmp_path, kind, parallel, message):
    folder = toys.save("sd3" if kind == "quantised" else kind, tmp_path)
    (folder / WEIGHTS).unlink()
    if kind == "quantised":
        file = folder / "transformer/config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "torchao"}}))
    with pytest.raises(ConfigError, match=message):
        check_parallel(ServeConfig(model=str(folder), parallel=parallel))


def test_a_rank_that_never_comes_fails_the_start(flux):
    config = ServeConfig(model=str(flux), parallel={"weights": 2}, startup_timeout=0.5)
    meeting = Meeting()
    with pytest.raises(UnavailableError, match="while they met"):
        load_engine(config, "cpu", meeting=meeting.address)

import gc
import shutil
import weakref
from concurrent.futures import wait

import pytest
import torch

from rlserve.diffusion.models import inspect_model
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import InvalidRequestError, RLServeError, UnavailableError
from rlserve.lora.formats import read_adapter
from rlserve.lora.table import LayerTable
from rlserve.training.score import score
from tests import toys
from tests.diffusion import zoo
from tests.diffusion.weights import as_deltas, copy_of, full, holds, submit, tune, with_whole
from tests.loading import load_family
from tests.local import Local
from tests.service import QUICK, Reference, difference, eventually

ONE_STEP = QUICK | {"steps": 1, "height": 16, "width": 16, "guidance_scale": 1}
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def tuned(seed, only=""):
    """A pipeline with other weights, and those as a version."""
    reference = Reference()
    return reference, full(tune(reference.pipeline.transformer, seed, only), only)


def image(local, *stack):
    return submit(local, ImageRequest, "a", stack, seed=5, **QUICK).result(60).pil()[0]


@pytest.fixture(scope="module")
def versions():
    return tuned(1), tuned(2)


@pytest.mark.slow
@pytest.mark.parametrize("device", zoo.DEVICES)
def test_two_full_versions_the_base_and_a_lora_at_once_are_each_right(sd3, versions, device):
    lora = Reference(3)
    cases = [(each, [version]) for each, version in versions] + [(Reference(), []), (lora, [read_adapter(lora.model)])]
    with Local(sd3, device, dtype="float32") as local:
        options = QUICK | {"n": 2, "seed": 1, "same_noise": True, "window": [1]}
        with local.together():
            images = [submit(local, ImageRequest, "a", stack, seed=5, **QUICK) for _, stack in cases]
            rollouts = [submit(local, RolloutRequest, "a", stack, **options) for _, stack in cases]
        wait(images + rollouts, 60)
    models = [reference.pipeline.transformer for reference, _ in cases]
    for (reference, _), model, picture, rollout in zip(cases, models, images, rollouts, strict=True):
        assert difference(picture.result().pil()[0], reference.image("a", 5)) <= 1
        batch = rollout.result()
        with torch.no_grad():
            gaps = [float((score(each, batch, 0).log_prob - batch.log_probs[:, 0]).abs().max()) for each in models]
        assert [gap < 1e-5 for gap in gaps] == [each is model for each in models]
    assert len({future.result().base_checksum for future in rollouts}) == 1
    assert [stamp.full for stamp in rollouts[0].result().adapters] == [True]


@pytest.mark.slow
def test_after_200_changes_the_base_is_as_before_and_was_never_copied_or_moved(local, versions):
    model, replacer = local.family.denoiser, local.manager.replacer
    before, addresses = copy_of(model), [weight.data_ptr() for weight in model.parameters()]
    stacks = [[versions[0][1]], [], [tuned(3, "proj_out")[1]], [versions[1][1]], []]
    for stack in stacks * 40:
        submit(local, RolloutRequest, "a", stack, images=False, sampler="sde", **ONE_STEP | {"steps": 2}).result(60)
    assert local.engine.counts["weight_changes"] == 200 and local.engine.counts["weight_change_seconds"] > 0
    assert holds(model, before) and addresses == [weight.data_ptr() for weight in model.parameters()]
    assert not any(map(torch.is_tensor, replacer.originals.kept.values()))


def test_frozen_tensors_are_the_checkpoints_whatever_ran_before(local, versions):
    reference, version = tuned(3, "transformer_blocks.0.")
    image(local, versions[0][1])
    assert local.engine.usage()["weights"] == versions[0][1].digest
    assert difference(image(local, version), reference.image("a", 5)) <= 1
    image(local)
    assert local.engine.usage()["weights"] is None


@pytest.mark.slow
def test_an_adapter_runs_on_full_weights_and_its_own_tensors_go_over_those(local):
    reference, version = tuned(1)
    model = reference.pipeline.transformer
    head = {f"proj_out.{name}": each for name, each in tune(model.proj_out, 7).state_dict().items()}
    adapter = with_whole(toys.add_lora(model, use_dora=True), head)
    expected = reference.image("a", 5)
    assert difference(image(local, adapter), expected) > 1  # and DoRA's gains are now the base model's
    assert difference(image(local, version, adapter), expected) <= 1
    assert difference(image(local, adapter, version), expected) <= 1
    with pytest.raises(InvalidRequestError, match=r"each replace proj_out\.bias, proj_out\.weight"):
        image(local, adapter, with_whole(Reference(1).model, head))
    assert difference(image(local), Reference().image("a", 5)) <= 1


def test_weights_survive_sleep(local, versions):
    reference, version = versions[0]
    image(local, version)
    local.engine.sleep()
    local.engine.wake()
    assert difference(image(local, version), reference.image("a", 5)) <= 1
    assert local.engine.counts["weight_changes"] == 1
    assert difference(image(local), Reference().image("a", 5)) <= 1


def test_a_dropped_version_is_freed_though_its_values_stay_loaded(local):
    _, version = tuned(1)
    image(local, version)
    digest, buffers = version.digest, [weakref.ref(each.data) for each in version.whole.buckets()]
    gc.disable()
    try:
        del version
        local.engine.cache.discard(digest)
        eventually(lambda: not any(each() is not None for each in buffers), timeout=10)
    finally:
        gc.enable()


def test_a_failure_midway_ends_the_engine(local, versions):
    replacer = local.manager.replacer
    write, written = replacer._write, []

    def failing(name, *rest):
        written.append(name)
        if len(written) == 5:
            raise torch.OutOfMemoryError
        write(name, *rest)

    replacer._write = failing
    with local.together():
        futures = [submit(local, ImageRequest, "a", stack, **QUICK) for stack in ([versions[0][1]], [])]
    for future in futures:
        with pytest.raises(UnavailableError, match="failed to change its weights"):
            future.result(60)
    assert local.engine.failure and not local.engine.counts["forward_passes"]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("damage", ["deleted", "replaced", "overwritten", "cut"])
def test_a_changed_checkpoint_never_gives_wrong_weights(sd3, tmp_path, versions, damage, when):
    file = shutil.copytree(sd3, tmp_path / "model") / WEIGHTS
    stored = file.read_bytes()
    (reference, version), _ = versions
    with Local(tmp_path / "model") as local:
        model = local.family.denoiser
        before = copy_of(model)

        def run(*stack):
            submit(local, ImageRequest, "a", stack, **ONE_STEP).result(60)

        if when == "after":
            run(version)
        if damage in ("deleted", "replaced"):
            file.unlink()
        if damage != "deleted":
            file.write_bytes(stored[:-4000] + (b"" if damage == "cut" else bytes(4000)))
        run(version)
        if when == "after" and damage in ("overwritten", "cut"):
            with pytest.raises(RLServeError, match=r"safetensors was overwritten"):
                run()
            run(version)
            assert holds(model, reference.pipeline.transformer.state_dict())
            file.write_bytes(stored)
        run()
        assert holds(model, before)


def test_only_the_tensors_that_a_distilled_adapter_changed_are_copied(sd3, tmp_path, versions):
    Reference(1, targets=["proj_out"]).model.save_pretrained(tmp_path)
    with Local(sd3, lora_path=tmp_path, lora_backend="distill", dtype="bfloat16") as local:
        model, manager = local.family.denoiser, local.manager
        before = copy_of(model)
        image(local, full(versions[0][0].pipeline.transformer, table=manager.table))
        assert not holds(model, before)
        image(local)
        copies = filter(torch.is_tensor, manager.replacer.originals.kept.values())
        assert holds(model, before) and sum(each.nbytes for each in copies) == model.proj_out.weight.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*zoo.FAMILIES, *zoo.MORE_FAMILIES])
def test_the_table_from_configs_is_that_of_the_loaded_model(kind, tmp_path):
    folder = str(toys.save(kind, tmp_path / kind))
    table = inspect_model(folder)[1].tensors
    for dtype in ("bfloat16", "float32"):
        loaded = LayerTable.of(load_family(folder, getattr(torch, dtype), "cpu").pipeline).tensors
        assert list(table.cast(dtype).tensors.items()) == list(loaded.tensors.items())
        assert table.integers == loaded.integers


def test_weights_are_loaded_ahead_only_once_running_work_has_ended(sd3):
    (first, _), (second, state) = as_deltas(Reference().pipeline.transformer, 2)
    with Local(sd3) as local:
        engine, expected = local.engine, image(local, first)
        running = submit(local, ImageRequest, "a", [first], seed=5, **QUICK)
        engine.load_when_idle(second)
        assert difference(running.result(60).pil()[0], expected) == 0
        eventually(lambda: engine.idle)
        assert holds(engine.executor.family.denoiser, state) and engine.counts["weight_changes"] == 2
        image(local, second)
        assert engine.counts["weight_changes"] == 2

"""Several adapters on one sample, and whole tensors under each way of running the model. PEFT is the reference."""

import pytest
import torch
from torch._dynamo.utils import counters

from rlserve.diffusion.request import ImageRequest, RolloutRequest
from tests import toys
from tests.diffusion import zoo
from tests.diffusion.parity import assert_no_gap
from tests.diffusion.weights import full, submit, tune
from tests.engine.tape import CASE
from tests.loading import load_denoiser
from tests.local import Local
from tests.lora.applied import MEMBERS, stacked
from tests.service import eventually


def rollout(local, stack, **changes):
    eventually(lambda: local.engine.idle and not local.engine._decoder.busy)
    return submit(local, RolloutRequest, "a", stack, **CASE | changes).result(600)


@pytest.mark.slow
def test_stacks_share_a_pass_with_other_rows_and_equal_peft(sd3):
    pipes = [toys.pipeline("sd3") for _ in range(3)]
    stacks = [stacked(pipes[0].transformer)[0], stacked(pipes[1].transformer, MEMBERS[::-1])[0], []]
    with Local(sd3, max_batch_size=4) as local:
        with local.together():
            futures = [submit(local, ImageRequest, "a", stack, seed=5, **zoo.options("sd3")) for stack in stacks]
        images = [future.result(60).pixels for future in futures]
        assert local.engine.counts["forward_passes"] == zoo.STEPS
    for pipe, image in zip(pipes, images, strict=True):
        assert zoo.levels(image, zoo.reference(pipe, ["a"], 5, **zoo.options("sd3"))) <= 1
    assert zoo.levels(images[0], images[2]) > 1


@pytest.mark.slow
@pytest.mark.parametrize("device", zoo.DEVICES)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.not_in_ci])])
def test_a_stack_on_changing_weights_keeps_the_trainers_bits_its_graph_and_its_code(sd3, recorder, device, compile):
    torch.compiler.reset()
    base = load_denoiser(str(sd3), torch.bfloat16).to(device)
    stack, model = stacked(base)
    own = {name.replace(".base_layer", ""): each for name, each in base.named_parameters() if "lora_" not in name}
    settings = {"compile": compile, "cuda_graphs": True, "deterministic": True}
    with Local(sd3, device, dtype="bfloat16", **settings) as local:
        counts, seen = local.engine.counts, []
        for seed in (1, 2, 3):
            tuned = tune(load_denoiser(str(sd3), torch.bfloat16), seed)
            for name, weight in tuned.named_parameters():
                own[name].data.copy_(weight)
            assert_no_gap(model, rollout(local, [full(tuned), *stack], steps=4, window=[0, 1, 2, 3]))
            seen.append((counts["graph_replays"], counters["stats"]["unique_graphs"]))
        assert local.engine.fallbacks == ()
    assert seen[2][0] - seen[1][0] == 4 and seen[0][1] == seen[2][1]
    assert device != "cpu" or recorder.captures == 1


@pytest.mark.slow
@pytest.mark.parametrize("device", zoo.DEVICES)
@pytest.mark.parametrize(
    ("kind", "offload"),
    [
        ("sd15", ()),
        pytest.param("chroma", ("blocks",), marks=pytest.mark.not_in_ci),  # it has no family
        ("wan-a14b", ("idle_denoiser",)),
        pytest.param(
            "qwen21", (), marks=[pytest.mark.extras, pytest.mark.not_in_ci]
        ),  # it keeps the denoiser's work on a prompt
    ],
)
def test_full_weights_on_other_kinds_of_model(kind, offload, device, tmp_path):
    folder, chosen = toys.save(kind, tmp_path), zoo.options(kind)
    base, tuned = zoo.load(folder, device=device), zoo.load(folder, device=device)
    names = [name for name in ("unet", "transformer", "transformer_2") if name in tuned.components]
    both = torch.nn.ModuleDict({name: tune(getattr(tuned, name), seed) for seed, name in enumerate(names)})
    with Local(folder, device, dtype="float32", offload=offload) as local:
        version = full(both, table=local.manager.table)
        with local.together():
            futures = [submit(local, ImageRequest, "a", stack, seed=5, **chosen) for stack in ([version], [])]
        batches = [future.result(120) for future in futures]
        assert not any(map(torch.is_tensor, local.manager.replacer.originals.kept.values()))
    for pipe, batch in zip((tuned, base), batches, strict=True):
        assert zoo.levels(batch.pixels, zoo.reference(pipe, ["a"], 5, kind=kind, **chosen)) <= 1
        assert min(batch.timings.values()) > 0
    assert zoo.levels(batches[0].pixels, batches[1].pixels) > 1

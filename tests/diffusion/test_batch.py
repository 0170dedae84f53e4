import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlserve import Batch
from rlserve.config import parse
from rlserve.diffusion.batch import from_bytes
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.errors import InvalidRequestError
from rlserve.protocol.messages import Packed, pack, unpack
from tests.local import Local, to_bytes
from tests.service import QUICK

PROMPTS = ["a", "bb", "a"]
OPTIONS = QUICK | {"steps": 6, "n": 2, "seed": 0, "window": [[0, 1, 2], [0, 2, 4], [1, 2, 4]]}
TENSORS = ["images", "latents", "next_latents", "final_latents", "log_probs", "step_indices", "timesteps"]
TENSORS += ["seeds", "noise_seeds", "positions"]


@pytest.fixture(scope="module")
def local(sd3):
    with Local(sd3) as local:
        yield local


@pytest.fixture(scope="module")
def batch(local):
    return local.rollout(PROMPTS, **OPTIONS)


def assert_rows(part, whole, rows):
    for name in TENSORS:
        assert torch.equal(getattr(part, name), getattr(whole, name)[rows]), name
    for ours, theirs in zip(part.prompt_index.tolist(), whole.prompt_index[rows].tolist(), strict=True):
        assert part.prompts[ours] == whole.prompts[theirs]
        torch.testing.assert_close(part.conditioning[ours], whole.conditioning[theirs], rtol=0, atol=0)
    assert len(part.prompts) == len(part.conditioning) == len(set(whole.prompt_index[rows].tolist()))
    assert (part.settings, part.schedule) == (whole.settings, whole.schedule)


def test_shapes_and_what_is_stored_once(local, batch):
    assert batch.images.shape == (6, 3, 32, 32)
    assert batch.latents.shape == batch.next_latents.shape == (6, 3, 4, 16, 16)
    torch.testing.assert_close(batch.timesteps, 1000 * batch.sigmas[batch.step_indices])
    assert batch.conditioning[0]["negative_prompt_embeds"] is batch.conditioning[1]["negative_prompt_embeds"]
    assert torch.equal(batch.next_latents[4:, 0], batch.latents[4:, 1])
    assert not torch.equal(batch.next_latents[4:, 1], batch.latents[4:, 2])
    run = local.rollout("a", **QUICK)
    assert run.latents.untyped_storage().nbytes() == 3 * run.final_latents.nbytes
    assert run.latents[:, 1].data_ptr() == run.next_latents[:, 0].data_ptr()


@pytest.mark.slow
@given(st.lists(st.integers(-6, 5), max_size=8), st.slices(6), st.lists(st.booleans(), min_size=6, max_size=6))
def test_indexing_keeps_everything_aligned(batch, rows, part, mask):
    assert_rows(batch[rows], batch, rows)
    assert_rows(batch[part], batch, list(range(6))[part])
    assert_rows(batch[torch.tensor(mask)], batch, torch.tensor(mask))


@pytest.mark.parametrize("size", [1, 3, 4, 9])
def test_split_and_concat_undo_each_other(batch, size):
    assert_rows(Batch.concat(batch.split(size)), batch, slice(None))
    assert_rows(unpack([pack(each) for each in batch.split(size)]), batch, slice(None))


def test_which_prompts_were_truncated_survives_indexing_joining_and_saving(batch):
    cut = replace(batch, truncated=[False, True, False])
    assert cut[2:].truncated == [True, False]
    assert Batch.concat(cut.split(3)).truncated == from_bytes(to_bytes(cut)).truncated == cut.truncated
    header, buffers = pack(cut)
    del header["truncated"]  # as in an older file
    assert unpack([Packed(header, buffers)]).truncated == [False] * 3


def test_a_joined_batch_names_the_kernels_of_all_its_replicas(batch):
    old, new = (replace(batch, kernels={"torch": each, "triton": "3.7"}) for each in ("2.12.0", "2.13.0"))
    joined = Batch.concat([Batch.concat([new, old]), new])
    assert from_bytes(to_bytes(joined)).kernels == {"torch": "2.12.0 or 2.13.0", "triton": "3.7"}


def test_equal_prompts_stay_separate_groups(batch):
    for p, group in enumerate(batch.groups()):
        assert_rows(group, batch, [2 * p, 2 * p + 1])
    assert_rows(batch[-1], batch, [5])
    assert batch.to("meta").conditioning[0]["prompt_embeds"].is_meta


def test_positions_name_the_requests_prompts_in_every_part(local, batch):
    assert [part.positions.tolist() for part in batch.split(2)] == [[0, 0], [1, 1], [2, 2]]
    assert from_bytes(to_bytes(batch[3:])).positions.tolist() == [1, 2, 2]
    plan = make_plan(parse(RolloutRequest, {"prompts": PROMPTS, **OPTIONS}), local.engine.profile, local.config)
    assert local.engine.submit(plan[3:5]).result(60).positions.tolist() == [1, 2]  # one replica's share


def test_a_batch_built_without_positions_takes_its_prompt_index(batch):
    built = Batch(**{name: value for name, value in vars(batch[2:]).items() if name != "positions"})
    assert from_bytes(to_bytes(built))[2:].positions.tolist() == [1, 1]


def test_batches_of_other_settings_dont_join(local, batch):
    with pytest.raises(InvalidRequestError, match="noise_level differs"):
        Batch.concat([batch, local.rollout(PROMPTS, **OPTIONS, noise_level=0.5)])


def test_a_saved_batch_opens_whole_and_a_damaged_one_says_so(batch, tmp_path):
    batch.save(path := tmp_path / "batch.safetensors")
    loaded, data = Batch.load(path), path.read_bytes()
    for damaged, message in [
        (data[:-5], "isn't a whole rlserve batch"),
        (b"", "isn't a whole rlserve batch"),
        (safetensors.torch.save({"x": torch.ones(1)}), "isn't a whole rlserve batch"),
        (data.replace(b'format\\": 4', b'format\\": 9'), "format 9"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(InvalidRequestError, match=message):
            Batch.load(path)
    assert_rows(loaded, batch, slice(None))


@pytest.mark.parametrize("format", [1, 2, 3])
def test_an_earlier_format_opens(tmp_path, format):
    """Spelled out, so that no change to the writer can hide a change to the reader."""
    header = {
        "format": format,
        "settings": {"family": "StableDiffusion3Pipeline", "height": 8, "width": 8, "steps": 2, "sampler": "sde"},
        "schedule": {"timesteps": [1000.0, 500.0], "sigmas": [1.0, 0.5, 0.0]},
        "conditioning": [{"prompt_embeds": "conditioning.0"}],
        **{"prompts": ["a"], "negative_prompts": [None], "group_ids": ["g"]},
        **{"name": "policy", "version": 3, "digest": "d", "step": 2},
    }
    tensors = {name: torch.tensor([0]) for name in ("seeds", "noise_seeds", "prompt_index")} | {
        "states": torch.tensor([[[1.0], [2.0]]]),
        "final_latents": torch.ones(1, 1),
        "log_probs": torch.ones(1, 1),
        "step_indices": torch.tensor([[0]]),
        "conditioning.0": torch.ones(2),
    }
    safetensors.torch.save_file(tensors, tmp_path / "old", {"rlserve.batch": json.dumps(header)})
    old = Batch.load(tmp_path / "old")
    assert (old.latents.item(), old.next_latents.item(), old.timesteps.item(), old.version) == (1, 2, 1000, 3)
    assert old.positions.tolist() == [0]

    for part in (header, header["settings"], header["schedule"]):
        part["added_later"] = 1
    safetensors.torch.save_file(tensors, tmp_path / "newer", {"rlserve.batch": json.dumps(header)})
    assert Batch.load(tmp_path / "newer").settings == old.settings


def test_an_empty_window_without_images_keeps_only_the_final_latents(local):
    bare = from_bytes(to_bytes(local.rollout("a", n=2, window=[], images=False, **QUICK)))
    assert (bare.images, bare.latents.shape[:2], bare.final_latents.shape) == (None, (2, 0), (2, 4, 16, 16))
    assert len(unpack([pack(bare)])[1]) == 1

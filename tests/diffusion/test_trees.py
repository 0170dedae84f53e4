"""Trees, and schedules and latents given outright, against flat rollouts and the diffusers pipeline."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from rlserve.diffusion.batch import Batch, edge_numbers
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest, by_group
from rlserve.errors import InvalidRequestError
from rlserve.protocol.messages import pack, unpack
from rlserve.serving.dispatch.dispatcher import cut
from tests import toys
from tests.diffusion.zoo import levels
from tests.local import Local

SMALL = {"height": 16, "width": 16, "max_sequence_length": 8, "guidance_scale": 1.0, "images": False}
TREE = {"steps": 10, "window": [1, 3, 5, 7], "branches": [2, 2, 2, 2], "seed": 3, **SMALL}
BRANCHES = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def local(sd3):
    with Local(sd3, deterministic=True) as local:
        yield local


@pytest.fixture(scope="module")
def tree(local):
    return local.rollout(["a", "b"], **TREE, means=True)


def assert_same(first, second):
    for name in ("final_latents", "latents", "next_latents", "log_probs", "seeds"):
        assert torch.equal(getattr(first, name), getattr(second, name)), name


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 16])
def test_a_shared_step_runs_once(sd3, size):
    with Local(sd3, max_batch_size=size) as local:
        local.rollout("a", **TREE)
        assert local.engine.counts["forward_rows"] == 62
        local.rollout("b", **TREE | {"branches": None, "n": 16, "same_noise": True})
        assert local.engine.counts["forward_rows"] == 62 + 130


@pytest.mark.slow
def test_samples_share_a_step_exactly_where_their_nodes_are_equal(tree):
    assert len(tree) == 32 and tree.settings.branches == (2, 2, 2, 2)
    assert tree.nodes.unique().tolist() == list(range(2 * 30))
    for j in range(4):
        after = tree.next_latents[:, j].flatten(1)
        assert torch.equal((after[:, None] == after).all(dim=2), tree.nodes[:, j, None] == tree.nodes[:, j])


def test_a_shared_latent_is_stored_once(tree, tmp_path):
    assert len(tree.states) == 2 * (1 + 2 + 2 + 4 + 4 + 8 + 8 + 16)
    assert len(tree[:2].states) == 7 + 2
    tree.save(tmp_path / "tree")
    for again in (Batch.load(tmp_path / "tree"), unpack([pack(each) for each in tree.groups()])):
        assert_same(again, tree)
        assert torch.equal(again.nodes, tree.nodes) and again.settings == tree.settings
        assert len(again.states) == len(tree.states)
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    shuffled = Batch.concat(tree[order].split(5))
    assert torch.equal(shuffled.latents, tree.latents[order]) and torch.equal(shuffled.nodes, tree.nodes[order])


def test_each_child_has_its_own_unit_gaussian(tree):
    model, noises = toys.pipeline("sd3").transformer, []
    for j in range(4):
        with torch.no_grad():
            scored = rlserve.score(model, tree, j)
        assert torch.equal(scored.log_prob, tree.log_probs[:, j]) and torch.equal(scored.mean, tree.means[:, j])
        noises.append(((tree.next_latents[:, j] - scored.mean) / scored.std)[:: 8 >> j].flatten(1))
    noise = torch.cat([*noises, tree.latents[::16, 0].flatten(1)])
    error = 5 / math.sqrt(noise.shape[1])
    assert (noise @ noise.T / noise.shape[1] - torch.eye(62)).abs().max() < error
    assert noise.mean(dim=1).abs().max() < error


def test_the_trainer_runs_a_shared_step_once(sd3):
    model, rows = toys.pipeline("sd3").transformer, []
    model.register_forward_pre_hook(lambda _, __, inputs: rows.append(len(inputs["hidden_states"])), with_kwargs=True)
    with Local(sd3) as local:
        tree = local.rollout("a", **TREE)
    for j in (0, 1, 2, -1):
        torch.testing.assert_close(rlserve.score(model, tree, j).log_prob, tree.log_probs[:, j], atol=1e-5, rtol=0)
    assert rows == [1, 2, 4, 8]


def test_a_tree_that_parts_only_once_is_a_group_with_the_same_noise(local):
    flat = local.rollout("a", **TREE | {"branches": None, "n": 3, "same_noise": True})
    tree = local.rollout("a", **TREE | {"branches": [3, 1, 1, 1]})
    assert_same(tree, flat)
    rewards = torch.tensor([1.0, 5.0, 2.0])
    grpo = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)
    torch.testing.assert_close(rlserve.tree_advantages(tree, rewards), grpo[:, None].expand(3, 4))


@pytest.mark.slow
def test_a_tree_is_the_same_however_it_is_spread(local, tree):
    request = RolloutRequest(prompts=["a", "b"], **TREE)
    plan = make_plan(request, local.engine.profile, local.config)
    assert_same(Batch.concat(local.engine.submit(plan[i : i + 11]).result(60) for i in (0, 11, 22)), tree)
    alone = make_plan(by_group(request)[1], local.engine.profile, local.config)
    assert_same(local.engine.submit(alone).result(60), tree[16:])
    assert [cut(plan[start:], usual=8, portion=11) for start in (0, 16)] == [16, 16]


@pytest.mark.slow
def test_a_draft_tree_has_the_full_ones_steps_however_it_is_spread(local):
    options = TREE | {"window": [1, 3], "branches": [2, 2]}
    full, draft = (local.rollout("a", draft=each, **options) for each in (False, True))
    assert torch.equal(draft.next_latents, full.next_latents) and torch.equal(draft.log_probs, full.log_probs)
    plan = make_plan(RolloutRequest(prompts=["a"], draft=True, **options), local.engine.profile, local.config)
    assert_same(Batch.concat(local.engine.submit(plan[i : i + 3]).result(60) for i in (0, 3)), draft)


def test_an_advantage_holds_only_what_its_step_changed(tree):
    rewards = (torch.arange(32) // 4 % 2).float() + 10 * tree.prompt_index  # decided at the second recorded step
    advantages = rlserve.tree_advantages(tree, rewards)
    assert not advantages[:, [0, 2, 3]].any()
    torch.testing.assert_close(advantages[:, 1], 2 * (rewards % 10) - 1, atol=1e-3, rtol=0)
    torch.testing.assert_close(rlserve.tree_advantages(tree[::-1], rewards.flip(0)), advantages.flip(0))
    for wrong in (rewards[1:], rewards / 0):
        with pytest.raises(InvalidRequestError, match="32 finite numbers"):
            rlserve.tree_advantages(tree, wrong)


@given(BRANCHES)
def test_edges_are_equal_where_the_paths_to_two_leaves_are(branches):
    paths = torch.cartesian_prod(*map(torch.arange, branches)).reshape(-1, len(branches))
    nodes = torch.stack(edge_numbers(branches, 0, torch.arange(len(paths))), dim=1)
    assert torch.equal(nodes[:, None] == nodes, (paths[:, None] == paths).cumprod(dim=2).bool())
    assert nodes.unique().tolist() == list(range(nodes.max() + 1))


def test_sigmas_and_latents_give_the_pipelines_image(local):
    pipe, sigmas = toys.pipeline("sd3"), [0.9, 0.8, 0.75, 0.3]
    pipe.scheduler = type(pipe.scheduler)(shift=1.0)
    shape = local.rollout("a", steps=1, **SMALL).final_latents.shape[1:]
    latents = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    sizes = {key: value for key, value in SMALL.items() if key != "images"}
    expected = pipe(["a", "a"], sigmas=sigmas, latents=latents, output_type="pt", **sizes).images
    for schedule in (sigmas, torch.tensor([*sigmas, 0.0])):
        batch = local.rollout("a", n=2, sigmas=schedule, latents=latents, window=[], **sizes)
        assert levels(batch.images, (expected * 255).round()) <= 1
        assert torch.equal(batch.sigmas, pipe.scheduler.sigmas) and batch.settings.steps == 4


def test_a_rollout_can_be_continued_from_one_of_its_latents(local):
    whole = local.rollout("a", steps=6, window=[1], **SMALL)
    ending = local.rollout("a", sigmas=whole.sigmas[2:], latents=whole.next_latents[:, 0], window=[], **SMALL)
    torch.testing.assert_close(ending.final_latents, whole.final_latents)


def test_samples_with_one_seed_and_other_latents_share_nothing(local):
    first = local.rollout("a", steps=3, window=[0], same_noise=True, seed=0, **SMALL)
    run = partial(local.rollout, "a", steps=3, window=[0], same_noise=True, seed=0, **SMALL)
    assert_same(run(latents=first.latents[:, 0]), first)
    assert torch.equal(run(latents=-first.latents[:, 0]).latents, -first.latents)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"branches": [2, 2], "window": [1]}, "2 entries, but the window has 1"),
        ({"branches": [2], "window": []}, "window has 0"),
        ({"branches": [2, 2], "n": 8}, "n is 8, but branches make 4"),
        ({"branches": [2, 0]}, "at least 1"),
        ({"branches": [-2, -2]}, "at least 1"),
        ({"branches": []}, "branches"),
        ({"branches": [2, 1], "seeds": [1, 1]}, "seeds of a tree must differ"),
        ({"branches": [2, 1], "seeds": [1, 2, 3]}, "3 seeds"),
        ({"branches": [2, 1], "noise_seeds": [1, 2]}, "noise_seeds that differ"),
        ({"branches": [2, 1], "latents": torch.arange(8.0).view(2, 4)}, "latents that differ"),
        ({"sigmas": [1, 0.5, 0.5]}, "must fall"),
        ({"sigmas": [1, 0.5, 0.5 - 1e-12]}, "must fall"),
        ({"sigmas": [0.2, 0.5, 1]}, "must fall"),
        ({"sigmas": [1e300, 0.5, 0.1]}, "must fall"),
        ({"sigmas": [1, 0.5, -0.1]}, "must fall"),
        ({"sigmas": [1, math.nan, 0.1]}, "finite"),
        ({"sigmas": [1, 0.5]}, "steps is 3, but sigmas make 2"),
        ({"sigmas": [0]}, "0 steps"),
        ({"sigmas": [1, 0.5, 0.1], "flow_shift": 2}, "flow_shift would do nothing"),
        ({"latents": torch.zeros(1, 4, 3, 3)}, r"shape \[4, 3, 3\]; at this size the model's is \["),
        ({"latents": torch.zeros(3, 4)}, "3 rows"),
        ({"latents": torch.full((1, 4), math.inf)}, "NaN or infinity"),
        ({"latents": torch.zeros(1, 4), "noise_seeds": [1]}, "not both"),
        ({"latents": torch.zeros(1, 4, dtype=torch.uint8)}, "float tensor"),
        ({"latents": {"shape": [1, 4], "data": "AAAA"}}, "3 bytes"),
    ],
)
def test_refused_before_any_work(local, options, message):
    before = local.engine.counts["forward_passes"]
    with pytest.raises(InvalidRequestError, match=message):
        local.submit(RolloutRequest, "a", steps=3, **SMALL, **options)
    assert local.engine.counts["forward_passes"] == before


def test_every_batch_has_the_newest_format_and_all_its_settings(local, tree):
    for batch in (local.rollout("a", steps=2, **SMALL), tree, local.rollout("a", sigmas=[1, 0.5], **SMALL)):
        header = pack(batch).header
        assert header["format"] == 4 and header["settings"] == vars(batch.settings)

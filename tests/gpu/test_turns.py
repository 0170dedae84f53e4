"""The memory plan against a run's measured peaks, and a job on a GPU that can't hold both trainer and replica."""

import contextlib
import gc
import itertools
import math

import pytest
import torch

from rlserve.config import GiB
from rlserve.errors import RewardError
from rlserve.training import loop, turns
from rlserve.training.memory import USABLE, Layout
from rlserve.training.model import build_model
from rlserve.training.ranks import Ranks
from rlserve.training.update import update
from tests import toys
from tests.gpu.driving import settle
from tests.local import Local
from tests.training.jobs import job, merged, metrics, untimed, weights, write_rows
from tests.training.local_service import LocalClient
from tests.training.planning import NOTHING_CACHED, checked, planner

pytestmark = pytest.mark.cuda
RARELY = [pytest.mark.slow, pytest.mark.not_in_ci]


def peak_of(work):
    """The most bytes that `work` adds to the device's."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param("sd3", {"rollout": {"guidance_scale": 3}}, marks=pytest.mark.slow),
        pytest.param("sd3", {"update": {"gradient_checkpointing": True, "kl": 0.1}}, marks=RARELY),
        pytest.param("flux", {"full": True, "rollout": {"true_cfg_scale": 3}}, marks=RARELY),
        pytest.param("wan", {"rollout": {"frames": 5, "guidance_scale": 3}}, marks=RARELY),
    ],
)
def test_the_planned_activations_are_the_peaks_of_a_run(gpu, kind, changes, tmp_path):
    """The simulated GPU counts the tensors of a run with real values, through the engine and the trainer's update."""
    sizes = {"dtype": "bfloat16", "rollout": {"groups": 1, "n": 4, "steps": 2, "height": 32, "width": 32}}
    sizes["rollout"]["same_noise"] = False
    config = job(toys.save(kind, tmp_path), **merged(sizes, changes), service=NOTHING_CACHED)
    planned = planner(config).plan(config, 1, GiB).phases["update"]
    options = {key: value for key, value in checked(config).rollout(0).items() if key != "metadata"}
    with Local(config.model, "cuda", dtype="bfloat16", **NOTHING_CACHED) as replica:
        batch = replica.rollout(**options, images=False)  # the loop drops the pixels too
        settle(replica)
        family, latents = replica.family, batch.final_latents.cuda()
        rows = [{key: value.cuda() for key, value in batch.conditioning[0].items()}] * 4
        times = batch.timesteps[:, 0].cuda()
        with torch.no_grad():
            forward = peak_of(lambda: family.predict(family.denoiser, latents, times, rows, batch.settings))
            decode = peak_of(lambda: family.decode(latents, batch.settings))
    model, optimizer = build_model(config, torch.device("cuda"))
    # The plan is for a full micro-batch, and the update would skip a sample with an advantage of 0.
    algorithm, advantages = config.algorithm_class(config, model), torch.tensor([[1.0, -1.0, 2.0, 0.5]])
    with Ranks() as ranks:
        update(algorithm, optimizer, batch, advantages, ranks)  # which makes the optimiser's state
        trained = peak_of(lambda: update(algorithm, optimizer, batch, advantages, ranks))
    assert planned["replica: activations"] == pytest.approx(forward, rel=0.1)
    assert planned["replica: decoding"] == pytest.approx(decode, rel=0.1)
    # The sum can be higher, since the gradients aren't all there yet when the activations peak.
    assert 0.9 * trained <= planned["trainer: activations"] + planned["trainer: gradients"] <= 1.15 * trained


def test_tensors_leave_through_pinned_memory_and_come_back_with_their_views(gpu, monkeypatch):
    monkeypatch.setattr(turns, "_CHUNK_BYTES", 256)  # so that tensors share chunks, and span several
    tensors = [torch.randn(size, device="cuda").to(dtype) for size in (3, 500, 7) for dtype in (torch.bfloat16, float)]
    view, on_host = tensors[2][10:20], torch.ones(3)
    expected = [each.cpu() for each in tensors]
    copy = turns.HostCopy(view.device)
    for _ in range(2):
        copy.take([*tensors, view, tensors[0], on_host])
        assert torch.cuda.memory_allocated() == 0 and on_host.sum() == 3
        copy.restore()
        assert all(torch.equal(each.cpu(), before) for each, before in zip(tensors, expected, strict=True))
        view += 1
        expected[2][10:20] += 1
    assert all(each.is_pinned() for each in copy._chunks)
    assert sum(map(len, copy._chunks)) < sum(each.nbytes for each in tensors) + 256


@pytest.fixture
def service(monkeypatch):
    """A job's service loads its replica when the job opens it, and really sleeps. Gives the bytes at each wake."""
    left_at_wake = []

    @contextlib.contextmanager
    def open_service(config, ranks):
        with Local(config.model, "cuda", dtype=config.dtype, deterministic=True, cuda_graphs=False) as engine:
            yield LocalClient(engine)
            settle(engine)
            engine.engine.sleep()

    def sleep(client, timeout=None):
        settle(client.engine)
        client.engine.engine.sleep()
        client.asleep = True

    def wake(client, timeout=None):
        left_at_wake.append(torch.cuda.memory_allocated())
        client.engine.engine.wake()
        client.asleep = False

    monkeypatch.setattr(loop, "open_service", open_service)
    monkeypatch.setattr(LocalClient, "sleep", sleep)
    monkeypatch.setattr(LocalClient, "wake", wake)
    return left_at_wake


def small_job(model, **changes):
    """Its trainer and its replica each take far more for weights than for activations."""
    rollout = {"groups": 1, "n": 2, "steps": 2, "height": 8, "width": 8}
    values = {"full": True, "ema": {}, "update": {"kl": 0.1, "micro_batch_size": 1}, "rollout": rollout}
    values |= {"grid": {"images": 1}, "service": NOTHING_CACHED | {"deterministic": True}}
    return job(model, **merged(values, changes))


@pytest.mark.slow
def test_a_job_takes_turns_on_a_gpu_that_is_too_small_for_both_and_learns_the_same(gpu, small, service, tmp_path):
    prompts = write_rows(tmp_path / "held_out.jsonl", {"prompt": "a fox"})
    config = small_job(small, evaluation={"prompts": prompts})
    loop.train(config, tmp_path / "roomy")
    assert not service
    needed_together = gpu.memory.peak
    smallest = planner(config).plan(config, 1, 1)
    gc.collect()
    gpu.memory.limit = math.ceil(smallest.peak / USABLE)
    assert smallest.layout.leaves and gpu.memory.limit < needed_together
    loop.train(config, tmp_path / "tight")
    assert service and not any(service)
    assert untimed(metrics(tmp_path / "tight")) == untimed(metrics(tmp_path / "roomy"))
    assert torch.equal(weights(tmp_path / "tight"), weights(tmp_path / "roomy"))


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_full_weights_come_back_to_be_saved_when_sampling_fails(gpu, small, service, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "choose_layout", lambda *_: (Layout(sleeps=True, leaves=True), None))
    loop.train(small_job(small, dtype="bfloat16"), tmp_path / "whole")
    score, calls = loop.RewardMix.score, itertools.count()

    def failing(*args):
        if next(calls) == 1:
            raise RewardError("no answer")
        return score(*args)

    monkeypatch.setattr(loop.RewardMix, "score", failing)
    with pytest.raises(RewardError, match="no answer"):
        loop.train(small_job(small, dtype="bfloat16"), tmp_path / "resumed")
    assert (tmp_path / "resumed" / "checkpoints" / "step-000001").is_dir()
    loop.train(small_job(small, dtype="bfloat16"), tmp_path / "resumed")
    assert torch.equal(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))

"""`score` and `check_parity` on two real ranks. The batches come from a service that was given the unsharded models."""

import datetime
import os
import sys
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

import rlserve
from tests import toys
from tests.training.denoisers import OPTIONS, denoiser, nudge


def full(sd3):
    return denoiser(sd3, 0).requires_grad_()


def lora(sd3):
    return toys.add_lora(denoiser(sd3))


def lora_on_full(sd3):
    return toys.add_lora(denoiser(sd3, 0))


def fsdp(model):
    policy = CustomPolicy(lambda module: module in model.transformer_blocks)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=True)


def flat_fsdp(model):
    """As verl does it: a flat parameter is trained as a whole, so each of an adapter's factors gets its own."""
    factors = [module for name, module in model.named_modules() if name.endswith(("lora_A.default", "lora_B.default"))]
    policy = CustomPolicy(lambda module: module in [*model.transformer_blocks, *factors])
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy)


def fsdp2(model):
    for module in [*model.transformer_blocks, model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def check_steps(trainer, wrap, batch, trained, cause):
    model = wrap(trainer())
    report = rlserve.check_parity(model, batch)
    assert report, str(report)

    # The check leaves a model that can be trained, and a step that isn't published shows.
    log_prob = rlserve.score(model, batch, 0).log_prob
    torch.testing.assert_close(log_prob, batch.log_probs[:, 0], rtol=0, atol=1e-5)
    log_prob.sum().backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1).step()
    assert rlserve.check_parity(model, batch).cause == cause

    report = rlserve.check_parity(wrap(nudge(trainer(), trained, 1e-7)), batch)
    assert report.gap <= 1e-5 and report.cause == cause, str(report)


def check_a_gap_on_one_rank(model, batch):
    """Looking for its cause takes further forward passes, which a sharded model can't make alone."""
    rank = dist.get_rank()
    report = rlserve.check_parity(model, replace(batch, log_probs=batch.log_probs + rank * 1e-2))
    assert report.cause == [None, "model"][rank], str(report)
    assert rlserve.check_parity(model, batch)


def check_own_code_that_is_wrong_on_one_rank(model, batch):
    noisier = replace(batch.settings, noise_level=batch.settings.noise_level + 0.1 * dist.get_rank())
    report = rlserve.check_parity(
        model, batch, log_prob=lambda part, j: rlserve.score(model, replace(part, settings=noisier), j).log_prob
    )
    assert list(report.causes) == [[], ["schedule"]][dist.get_rank()], str(report)


def check_an_adapter_that_the_batch_lacks(model, wrap, batch):
    """Only its last value is not zero, so one rank alone holds all that it does."""
    factors = [each for name, each in model.named_parameters() if "lora_B" in name]
    for factor in factors:
        factor.data.zero_()
    factors[0].data[-1, -1] = 50
    report = rlserve.check_parity(wrap(model), batch, tolerance=1e-7)
    assert report.cause == "adapter" and "has an adapter enabled" in str(report), str(report)


def rank_main(rank, sd3, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torch.distributed.fsdp")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2, timeout=timeout)
    batches = {file.stem: rlserve.Batch.load(file)[[rank]] for file in folder.glob("*.batch")}
    for wrap in DistributedDataParallel, fsdp, flat_fsdp, fsdp2:
        print(wrap.__name__, flush=True)
        check_steps(lambda: full(sd3), wrap, batches["full"], "proj_out", "full_weights")
        check_steps(lambda: lora(sd3), wrap, batches["lora"], "lora_B", "adapter")
        check_steps(lambda: lora_on_full(sd3), wrap, batches["stack"], "lora_B", "adapter")
        check_a_gap_on_one_rank(wrap(full(sd3)), batches["full"])
        check_a_gap_on_one_rank(wrap(lora(sd3)), batches["lora"])
        check_an_adapter_that_the_batch_lacks(lora(sd3), wrap, batches["base"])
    for wrap in fsdp, fsdp2:
        check_own_code_that_is_wrong_on_one_rank(wrap(lora(sd3)), batches["lora"])
    dist.destroy_process_group()


@pytest.mark.slow
def test_every_rank_gets_the_verdict_of_the_unsharded_model(sd3, client, tmp_path):
    tuned, policy = client.publish("tuned", full(sd3), full=True), client.publish("policy", lora(sd3))
    for name, weights in {"base": None, "full": tuned, "lora": policy, "stack": [tuned, policy]}.items():
        client.rollout("a fox", lora=weights, **OPTIONS).save(tmp_path / f"{name}.batch")
    torch.multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(rank_main, (sd3, tmp_path), 2, start_method="forkserver")

"""verl's own worker group, server manager, checkpoint manager and bucketed sender, on two ranks, against Ray Serve.

One service serves the whole module, since each takes long to start: the last tests take it over and then stop it.
"""

import asyncio
import copy

import httpx
import pytest
import ray
import torch
from omegaconf import OmegaConf
from peft import get_peft_model_state_dict
from ray import serve

import rlserve
from rlserve import errors
from rlserve.integrations.verl import to_dataproto
from rlserve.integrations.verl.server import server_name
from tests import toys
from tests.service import QUICK, Reference, decoded, difference, eventually
from tests.verl.jobs import PARAMS, model_config, tokens, trained
from tests.verl.reward import redness

pytestmark = pytest.mark.own_ray
PLAIN = {"noise_level": 0.0, "logprobs": False, "num_inference_steps": 3, "guidance_scale": 7.0}
ENDLESS = {"num_inference_steps": 1000, "height": 128, "width": 128}
PROMPT = tokens(toys.pipeline("sd3"), "a fox")


class Job:
    """The driver's side of a job."""

    def __init__(self, ranks, model, separate=False, **options):
        from verl.checkpoint_engine import CheckpointEngineManager
        from verl.utils.config import omega_conf_to_dataclass
        from verl.workers.rollout.llm_server import LLMServerManager

        rollout = {
            "_target_": "verl.workers.config.RolloutConfig",
            "name": "rlserve",
            "dtype": "float32",
            "nnodes": int(separate),
            "n_gpus_per_node": 2,
            "tensor_model_parallel_size": 1,
            "data_parallel_size": 1,
            "pipeline_model_parallel_size": 1,
            "disable_log_stats": True,
            "engine_kwargs": {"rlserve": options},
            "checkpoint_engine": {"_target_": "verl.workers.config.CheckpointEngineConfig"},
            "disaggregation": {"_target_": "verl.workers.config.DisaggregationConfig", "enabled": False},
            "prometheus": {"_target_": "verl.workers.config.PrometheusConfig", "enable": False},
        }
        rollout["checkpoint_engine"]["backend"] = "rlserve" if separate else "naive"
        described = {"_target_": "builtins.dict", **model_config(model)}
        config = OmegaConf.create({"actor_rollout_ref": {"rollout": rollout, "model": described}})
        self.ranks, self.config = ranks, config.actor_rollout_ref
        self.rollout = omega_conf_to_dataclass(self.config.rollout)
        ranks.configure(self.rollout, self.config.model)
        servers = LLMServerManager.create(config, None if separate else ranks)
        self.manager = CheckpointEngineManager(self.rollout.checkpoint_engine, ranks, servers.get_replicas())
        self.client, self.server = servers.get_client(), servers.server_handles[0]
        self.url = "http://" + servers.server_addresses[0].partition("#")[0]

    def sync(self, model, step, path="buckets", change=None):
        tensors, config = get_peft_model_state_dict(model), model.peft_config["default"].to_dict()
        if path != "direct":
            tensors = {key.replace("base_model.model.", "transformer."): value for key, value in tensors.items()}
        self.ranks.hold(change(tensors) if change else tensors, config, path)
        if path == "engine":  # as verl-omni's manager does
            ray.get(self.server.collective_rpc.remote("set_pending_lora_peft_config", kwargs={"peft_config": config}))
        self.manager.update_weights(step)

    def sync_whole(self, model, step, dies_after=None):
        self.ranks.shard(model, dies_after)
        ray.get(self.server.collective_rpc.remote("set_pending_lora_peft_config", kwargs={"peft_config": None}))
        self.manager.update_weights(step)

    def check_whole(self, model, step):
        """The log-probs are the trainer's, closer than its weights in bf16 would give."""
        with rlserve.connect(self.url) as client:
            batch = client.rollout("a fox", lora="policy", n=2, seed=0, **QUICK)
        assert self.generate().extra_fields["global_steps"] == step

        def gap(denoiser):
            return (rlserve.score(denoiser, batch, 0).log_prob - batch.log_probs[:, 0]).abs().max()

        assert gap(model) <= 1e-5 < gap(copy.deepcopy(model).bfloat16().float())

    def generate(self, **changes):
        return asyncio.run(self.client.generate("id", sampling_params=PARAMS | changes, **PROMPT))

    def start(self, request_id, session_id=None, **changes):
        ids = {"request_id": request_id, "session_id": session_id}
        return self.server.generate.remote(**ids, sampling_params=PARAMS | changes, **PROMPT)

    def get(self, path):
        return httpx.get(self.url + path, timeout=60, trust_env=False).json()

    def check(self, reference, step):
        """verl and HTTP both get what diffusers and PEFT make with the trainer's adapter."""
        expected, output = reference.image("a fox", PARAMS["seed"]), self.generate(**PLAIN)
        assert output.extra_fields["global_steps"] == step
        assert difference(output.diffusion_output.permute(1, 2, 0), expected) <= 1
        body = {"prompt": "a fox", "seed": PARAMS["seed"], "num_inference_steps": 3, "lora": {"name": "policy"}}
        body["extra_params"] = {"max_sequence_length": 16}
        answer = httpx.post(f"{self.url}/v1/images/generations", json=body, timeout=60, trust_env=False).json()
        assert difference(decoded(answer["data"][0]), expected) <= 1


@pytest.fixture(scope="module")
def ranks(gpu_cluster):
    from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

    from tests.verl.rank import Rank

    pool = RayResourcePool([2], use_gpu=True, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(Rank)), device_name="cpu")


@pytest.fixture(scope="module")
def job(ranks, sd3):
    return Job(ranks, sd3, serve={"threads": 1})


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.parametrize("separate", [False, True], ids=["shared", "own"])
def test_one_replica_on_both_gpus(ranks, sd3, separate):
    """This comes first, since a Ray job has one server at a time."""
    settings = {"threads": 1, "parallel": {"weights": 2}} | ({"gpus_per_replica": 0} if separate else {})
    job = Job(ranks, sd3, separate, serve=settings)
    try:
        [replica] = job.get("/v1/replicas")["data"]
        assert (replica["parallel"], len(replica["further_ranks"])) == ({"weights": 2}, 1)
        job.manager.sleep_replicas()
        assert job.get("/v1/status")["mode"] == ("awake" if separate else "asleep")
        job.sync((reference := Reference(seed=1)).model, 1, "engine" if separate else "buckets")
        job.check(reference, 1)
        job.manager.sleep_replicas()
        job.sync_whole(model := trained(0), 2)
        job.check_whole(model, 2)
    finally:
        ray.get(job.server.close.remote())
        ray.kill(job.server)
        eventually(lambda: server_name() not in ray.util.list_named_actors())


def test_replicas_sit_beside_the_ranks_that_hold_every_gpu(job):
    assert not ray.available_resources().get("GPU")
    assert len(job.get("/v1/replicas")["data"]) == 2
    with pytest.raises(errors.UnavailableError, match="hasn't synced"):
        job.generate()


def test_syncs_in_verls_order(job):
    for step, path in enumerate(["direct", "buckets", "buckets"]):
        job.manager.sleep_replicas()
        assert {each["state"] for each in job.get("/v1/replicas")["data"]} == {"asleep"}
        reference = Reference(seed=step)
        job.sync(reference.model, step, path)
        newest = job.get("/v1/adapters/policy")
        assert (newest["version"], newest["step"]) == (step + 1, step)  # one version from both ranks
        job.check(reference, step)


def without_a_layer(tensors):
    return {key: value for key, value in tensors.items() if "1.attn.to_q" not in key}


@pytest.mark.parametrize("path", ["direct", "buckets"])
def test_a_bad_export_is_refused_and_changes_nothing(job, path):
    job.sync((good := Reference(seed=3)).model, 3, path)
    for change, words in [
        (without_a_layer, r"1\.attn\.to_q.*model\.target_modules"),
        (lambda _: {"proj_out.weight": torch.ones(4)}, "proj_out.weight with an adapter"),
        (lambda _: {}, "peft<0.21"),
    ]:
        with pytest.raises(errors.AdapterError, match=words):
            job.sync(Reference(seed=4).model, 4, path, change)
    job.check(good, 3)


def test_an_adapters_saved_modules_are_carried_or_missed(job):
    reference = Reference(seed=3, modules_to_save=["proj_out"])
    reference.pipeline.transformer.proj_out.modules_to_save["default"].weight.data *= 2
    job.sync(reference.model, 4)
    job.check(reference, 4)
    with pytest.raises(errors.AdapterError, match="proj_out"):  # as verl-omni exports a layer outside the blocks
        job.sync(reference.model, 5, change=lambda tensors: {k: v for k, v in tensors.items() if "lora_" in k})
    job.check(reference, 4)


def with_adapter(seed):
    return toys.add_lora(toys.pipeline("sd3").transformer, seed=seed).base_model.model


def test_full_and_merged_weights_on_shared_gpus(job):
    first = job.get("/v1/adapters/policy").get("version", 0)
    for step, model in enumerate([trained(0), with_adapter(1)], 1):
        job.manager.sleep_replicas()
        job.sync_whole(model, step)
        newest = job.get("/v1/adapters/policy")
        assert (newest["version"], newest["full"], newest["durable"]) == (first + step, True, True)
        job.check_whole(model, step)


def test_a_failed_transfer_changes_nothing_and_leaves_no_rank_waiting(job):
    job.sync_whole(good := trained(1), 3)
    diverged, incomplete = trained(2), trained(2)
    next(diverged.parameters()).data.fill_(torch.nan)  # rank 0 fails with all the collectives still to come
    del incomplete.proj_out
    with pytest.raises(errors.AdapterError, match="NaN"):
        job.sync_whole(diverged, 4)
    with pytest.raises(errors.AdapterError, match=r"proj_out.*whole denoiser"):
        job.sync_whole(incomplete, 4)
    with pytest.raises(RuntimeError, match="export broke"):
        job.sync_whole(trained(2), 4, dies_after=20)
    job.check_whole(good, 3)
    job.sync_whole(better := trained(3), 4)
    job.check_whole(better, 4)


def test_abort(job):
    job.sync(Reference(seed=5).model, 5)
    one, others = job.start("one", **ENDLESS), [job.start("other", seed=i, **ENDLESS) for i in range(3)]
    eventually(lambda: job.get("/v1/status")["queued"]["samples"] == 4)
    assert ray.get(job.server.abort_request.remote("one"))["aborted"]
    assert ray.get(one).stop_reason == "aborted"
    job.manager.abort_replicas()
    assert {each.stop_reason for each in ray.get(others)} == {"aborted"}
    eventually(lambda: job.get("/v1/status")["queued"]["samples"] == 0)

    held = job.start("held")
    job.sync(Reference(seed=6).model, 6)
    job.manager.resume_generation_replicas()
    assert ray.get(held).extra_fields["global_steps"] == 6

    ray.get(job.server.abort_all_requests.remote(reject_request=True))
    assert job.generate().stop_reason == "aborted"
    job.manager.resume_generation_replicas()


def test_a_group_may_share_its_id(job):
    job.sync(Reference(seed=5).model, 5)
    first, second = ray.get([job.start("group", "session", seed=seed) for seed in (1, 2)])
    assert not torch.equal(first.diffusion_output, second.diffusion_output)

    ids = [("group", None), ("group", None), ("own-1", "session"), ("own-2", "session")]
    samples = [job.start(*each, seed=seed, **ENDLESS) for seed, each in enumerate(ids)]
    for shared, members, queued in (("group", samples[:2], 4), ("session", samples[2:], 2)):
        eventually(lambda queued=queued: job.get("/v1/status")["queued"]["samples"] == queued)
        assert ray.get(job.server.abort_request.remote(shared))["aborted"]
        assert [each.stop_reason for each in ray.get(members)] == ["aborted"] * 2
    eventually(lambda: job.get("/v1/status")["queued"]["samples"] == 0)


def test_the_other_calls_that_verl_makes(job):
    job.sync((reference := Reference(seed=7)).model, 7)
    job.manager.sleep_replicas()
    with pytest.raises(errors.AsleepError):
        job.generate()
    for name in ("wake_up", "release_kv_cache", "resume_kv_cache", "clear_kv_cache", "start_profile", "stop_profile"):
        asyncio.run(getattr(job.manager.replicas[1], name)())
    job.check(reference, 7)
    with pytest.raises(errors.InvalidRequestError, match="top_k"):
        job.generate(top_k=5)


def test_verls_grpo_advantage_trains_a_model(job):
    from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

    model = toys.add_lora(toys.pipeline("sd3").transformer, targets=["proj_out", "norm_out.linear"])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.03)
    small = {"steps": 3, "height": 8, "width": 8, "max_sequence_length": 4, "guidance_scale": 1.0}
    with rlserve.connect(job.url) as client:

        def reward():
            batch = client.publish("own-loop", model).rollout("a", n=32, seed=99, noise_level=0, window=[], **small)
            return torch.tensor(redness(batch.images))

        before = reward()
        for step in range(12):
            policy = client.publish("own-loop", model, step=step)
            batch = policy.rollout(["a", "b"], n=16, seed=step, same_noise=True, **small)
            data = to_dataproto(batch, redness(batch.images))
            advantages, _ = compute_grpo_outcome_advantage(
                data.batch["token_level_rewards"], data.batch["response_mask"], data.non_tensor_batch["uid"]
            )
            log_probs = torch.stack([rlserve.score(model, batch, j).log_prob for j in range(2)], dim=1)
            assert (log_probs - data.batch["rollout_log_probs"]).abs().max() <= 1e-5
            optimizer.zero_grad()
            (-advantages * (log_probs - data.batch["rollout_log_probs"]).exp()).mean().backward()
            optimizer.step()
        after = reward()
    print(f"reward: {before.mean():.3f} to {after.mean():.3f}")
    assert after.mean() > before.mean() + before.std()


@pytest.mark.parametrize("path", ["silent", "stalled"])
def test_a_stalled_transfer_fails_with_its_cause(job, path):
    from verl.workers.config import RolloutConfig

    hasty = RolloutConfig(name="rlserve", engine_kwargs={"rlserve": {"sync_timeout": 0.5}})
    job.ranks.configure(hasty, job.config.model)
    try:
        with pytest.raises(errors.DeadlineError, match=r"0\.5 s for verl's weight transfer"):
            job.sync(Reference(seed=8).model, 8, path)
    finally:
        job.ranks.configure(job.rollout, job.config.model)


@pytest.fixture(scope="module")
def attached(job, sd3):
    """A second job, for which the first one's service is simply a running service."""
    ray.kill(job.server)
    eventually(lambda: server_name() not in ray.util.list_named_actors())
    with pytest.raises(errors.UnavailableError, match="server has died"):
        job.sync(Reference(seed=9).model, 9)
    return Job(job.ranks, sd3, separate=True, attach=job.url, timeout=8, durable=False)


def test_a_job_on_separate_gpus_syncs_through_the_checkpoint_engine(attached):
    first = attached.get("/v1/adapters/policy").get("version", 0)
    for step in range(2):
        attached.sync((reference := Reference(seed=10 + step)).model, step, "engine")
        attached.manager.sleep_replicas()  # the service isn't this job's to put to sleep
        attached.check(reference, step)
        assert attached.get("/v1/adapters/policy")["version"] == first + step + 1


def test_full_and_merged_weights_on_separate_gpus(attached):
    for step, model in enumerate([trained(4), with_adapter(5)]):
        attached.sync_whole(model, step)
        attached.check_whole(model, step)
        assert not attached.get("/v1/adapters/policy")["durable"]


def test_another_job_on_the_same_name_and_then_a_dead_service(attached):
    attached.sync(Reference(seed=12).model, 2, "engine")
    with rlserve.connect(attached.url) as client:
        client.publish("policy", Reference(seed=13).model)
    with pytest.raises(errors.ConflictError, match="another job"):
        attached.sync(Reference(seed=14).model, 3, "engine")

    attached.manager.resume_generation_replicas()
    serve.shutdown()
    with pytest.raises(errors.DeadlineError, match="can't reach rlserve"):
        attached.generate()

"""The update's savings give the gradient of the plain update, and the loop's overlaps change no result."""

import contextlib
import dataclasses
import threading

import pytest
import torch
from peft import PeftModel
from torch.nn.utils import parameters_to_vector

import rlserve
from rlserve.algorithms import ALGORITHMS, Dpo, Grpo
from rlserve.config import Draft
from rlserve.errors import ConfigError, StorageError
from rlserve.training import checkpoints, loop, rollouts
from rlserve.training.model import build_model
from rlserve.training.ranks import Ranks
from rlserve.training.update import minibatches, update
from tests.local import Local
from tests.training.jobs import job, metrics, untimed, weights
from tests.training.local_service import LocalClient, serving_locally

SMALL = {"height": 16, "width": 16, "max_sequence_length": 8, "guidance_scale": 3, "steps": 4}
ADVANTAGES = torch.tensor([[1.0, 0, -1.5, 0.5], [0, 0, 0, 0]])


@pytest.fixture(scope="module")
def batch(sd3):
    with Local(sd3) as engine:
        options = {"n": 4, "seed": 0, "window": [1, 2], "same_noise": True, "means": True, "images": False}
        return engine.rollout(["a fox", "a jay"], **options, **SMALL)


def trained_a_little(sd3, algorithm="grpo", **settings):
    rollout = SMALL | {"same_noise": algorithm in ("grpo", "guard")}
    config = job(sd3, algorithm=algorithm, rollout=rollout, update={"max_grad_norm": 1e9} | settings)
    model, optimizer = build_model(config, torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    for each in optimizer.param_groups[0]["params"]:
        each.data += 0.02 * torch.randn(each.shape, generator=generator)
    return config, model


def gradient_of_update(algorithm, batch, advantages=ADVANTAGES):
    """With the update's metrics, and the rows of its forward passes: those with gradients, and those without."""
    trained, rows = [each for each in algorithm.model.parameters() if each.requires_grad], {True: 0, False: 0}

    def count(_, __, inputs):
        rows[torch.is_grad_enabled()] += len(inputs["hidden_states"]) // 2  # guidance doubles them

    optimizer, gradients = torch.optim.SGD(trained, lr=0), []
    optimizer.register_step_pre_hook(lambda *_: gradients.append(parameters_to_vector(each.grad for each in trained)))
    with algorithm.model.get_base_model().register_forward_pre_hook(count, with_kwargs=True):
        found = update(algorithm, optimizer, batch, advantages, Ranks())
    return gradients[0], found, (rows[True], rows[False])


@pytest.mark.parametrize(
    ("name", "settings", "rows"),
    [
        ("grpo", {"clip_range": 1}, (1 + 3, 0)),  # in place of 16
        ("grpo", {"clip_range": 1, "kl": 0.5}, (2 + 8, 2 + 8)),
        ("guard", {"clip_range": 1, "micro_batch_size": 2}, (2 + 3, 0)),
        pytest.param("awm", {"noise_steps": [1, 2]}, (3 + 3, 0), marks=pytest.mark.slow),
        pytest.param("art", {"minibatches": 1}, (4 + 4, 0), marks=pytest.mark.slow),
    ],
)
def test_the_savings_give_the_gradient_of_each_sample_by_itself(sd3, batch, name, settings, rows):
    algorithm = ALGORITHMS[name](*trained_a_little(sd3, name, **settings))
    prepared, advantages = algorithm.prepare(batch, ADVANTAGES), ADVANTAGES.flatten()
    examples, steps = algorithm.examples(ADVANTAGES, torch.Generator()), algorithm.steps(batch)
    losses = [algorithm.loss(prepared[each], j, advantages[each]).values for each in examples for j in steps]
    plain = torch.cat(losses).mean()
    trained = [each for each in algorithm.model.parameters() if each.requires_grad]
    expected = parameters_to_vector(torch.autograd.grad(plain, trained))

    gradient, found, counted = gradient_of_update(algorithm, batch)
    assert counted == rows
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert found["loss"] == pytest.approx(plain.item(), rel=1e-3, abs=1e-7)


def test_without_any_advantage_the_gap_is_still_taken_and_the_optimiser_gets_zeros(sd3, batch):
    gradient, found, counted = gradient_of_update(Grpo(*trained_a_little(sd3)), batch, torch.zeros(2, 4))
    assert counted == (2, 0) and not gradient.any() and found["log_prob_gap"] > 0


def test_dpo_skips_its_ties_and_still_counts_them(sd3, batch):
    class EveryPair(Dpo):
        pass

    skipping, plain = (gradient_of_update(kind(*trained_a_little(sd3, "dpo")), batch) for kind in (Dpo, EveryPair))
    assert (skipping[2], plain[2]) == ((2, 2), (4, 4))
    assert (skipping[0] - plain[0]).norm() < 1e-4 * plain[0].norm()
    assert skipping[1]["tie_fraction"] == plain[1]["tie_fraction"] == 0.5


def test_siblings_gradients_add_up_to_the_same_bits_every_time(batch):
    """From 32,768 values, torch's indexing would add them up on several threads, in any order."""
    generator, rows = torch.Generator().manual_seed(0), torch.zeros(16, dtype=torch.int64)
    states = torch.randn(1, batch.states.shape[1], 4, 64, 64, generator=generator)[rows]
    siblings = dataclasses.replace(batch[rows], states=states)
    pulls, shift = torch.randn(16, 4, 64, 64, generator=generator), torch.zeros(4, 64, 64, requires_grad=True)

    def gradient():
        scored = rlserve.score(lambda hidden_states, **_: (hidden_states + shift,), siblings, 0)
        return tuple(torch.autograd.grad((scored.prediction * pulls).sum(), shift)[0].flatten().tolist())

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert len({gradient() for _ in range(20)}) == 1
    finally:
        torch.set_num_threads(threads)


def test_a_micro_batch_has_prompts_of_one_length_since_a_sharded_model_would_pad_them(sd3, batch):
    algorithm, (first, second) = Grpo(*trained_a_little(sd3, micro_batch_size=3)), batch.conditioning
    ragged = dataclasses.replace(batch, conditioning=[first, second | {"prompt_embeds": second["prompt_embeds"][1:]}])
    for given, expected in ((batch, [[0, 1, 2], [3, 4, 5], [6, 7]]), (ragged, [[0, 1, 2], [3], [4, 5, 6], [7]])):
        [minibatch] = minibatches(algorithm, given, torch.ones(2, 4))
        assert [each.rows.tolist() for each in minibatch if each.j == 0] == expected


def test_the_reference_is_pefts_model_without_its_adapter(sd3, batch):
    model, _ = build_model(job(sd3, lora={"modules_to_save": ["norm_out"]}), torch.device("cpu"))
    for each in model.parameters():
        each.data += 0.02 * each.requires_grad

    def prediction(inside=contextlib.nullcontext):
        with inside():
            return rlserve.score(model, batch[:1], 0).prediction

    trained, ours = prediction(), prediction(model.disable_adapter)
    assert torch.equal(prediction(), trained) and not torch.equal(ours, trained)
    assert torch.equal(ours, prediction(lambda: PeftModel.disable_adapter(model)))


def test_a_subclass_is_given_every_sample(sd3, batch):
    class Pulled(Grpo):
        def policy_loss(self, batch, j, scored, advantages):
            return super().policy_loss(batch, j, scored, advantages + 1)

    gradient, _, counted = gradient_of_update(Pulled(*trained_a_little(sd3)), batch, torch.zeros(2, 4))
    assert counted == (2 + 8, 0) and gradient.any()


def test_siblings_whose_latents_differ_by_rounding_get_passes_of_their_own(sd3, batch):
    _, model = trained_a_little(sd3)
    group = batch[[0, 1, 2]]
    group.states[2, 0] += 0.01
    alone = torch.cat([rlserve.score(model, each, 0).prediction for each in group.split(1)])
    torch.testing.assert_close(rlserve.score(model, group, 0).prediction, alone, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_compiled_blocks_give_the_eager_log_probs_and_gradient(sd3, batch):
    eager, compiled = (Grpo(*trained_a_little(sd3, compile=each, clip_range=1)) for each in (False, True))
    assert torch.equal(*(rlserve.score(each.model, batch, 1).log_prob for each in (eager, compiled)))
    expected, gradient = (gradient_of_update(each, batch)[0] for each in (eager, compiled))
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert set(compiled.model.exact_blocks.exact.values()) == {True}


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_a_job_whose_service_compiles_trains_on_compiled_blocks(sd3, clients, tmp_path, monkeypatch):
    models = []
    monkeypatch.setattr(loop, "build_model", lambda *args: models.append(build_model(*args)) or models[-1])
    common = {"rollout": SMALL | {"window": [0, 1]}, "update": {"kl": 0.1, "gradient_checkpointing": True}}
    for name, service in {"eager": {}, "compiled": {"compile": True}}.items():
        loop.train(job(sd3, service=service, **common), tmp_path / name)
    assert set(models[1][0].exact_blocks.exact.values()) == {True}
    for eager, compiled in zip(metrics(tmp_path / "eager"), metrics(tmp_path / "compiled"), strict=True):
        assert compiled["log_prob_gap"] <= 1e-5 and compiled["grad_norm"] == pytest.approx(eager["grad_norm"], rel=1e-2)


@pytest.mark.slow
def test_blocks_that_compile_to_other_bits_run_eagerly(sd3, batch, monkeypatch, caplog):
    def wrong(forward, **_):
        return lambda *args, **kwargs: [each if each is None else each + 1e-3 for each in forward(*args, **kwargs)]

    monkeypatch.setattr(torch, "compile", wrong)
    settings = {"clip_range": 1, "gradient_checkpointing": True}
    eager, compiled = (Grpo(*trained_a_little(sd3, compile=each, **settings)) for each in (False, True))
    assert torch.equal(*(gradient_of_update(each, batch)[0] for each in (eager, compiled)))
    assert caplog.text.count("other bits") == 1


@pytest.fixture
def evaluated(sd3, tmp_path):
    (tmp_path / "held_out.txt").write_text("a fox\n")
    evaluation = {"prompts": str(tmp_path / "held_out.txt"), "every": 1}
    rollout = SMALL | {"groups": 1, "window": [0], "draft": True}
    common = {"steps": 3, "rollout": rollout, "evaluation": evaluation, "ema": {}, "checkpoint": {"every": 1}}
    return lambda **changes: job(sd3, **common | changes)


@pytest.mark.slow
def test_an_evaluation_runs_beside_the_update_with_the_same_result(evaluated, clients, tmp_path, monkeypatch):
    loop.train(evaluated(sleep=True), tmp_path / "in turn")
    sampled, updates, stream, plain = threading.Semaphore(0), [], LocalClient.stream, loop.update

    def noting(self, *args, **options):
        if options.get("held_out") and threading.current_thread() is not threading.main_thread():
            sampled.release()
        return stream(self, *args, **options)

    def waiting(*args):
        updates.append(sampled.acquire(timeout=30) if updates else None)
        return plain(*args)

    monkeypatch.setattr(LocalClient, "stream", noting)
    monkeypatch.setattr(loop, "update", waiting)
    loop.train(evaluated(), tmp_path / "beside")
    assert updates == [None, True, True]
    first, second = tmp_path / "in turn", tmp_path / "beside"
    assert untimed(metrics(first, "evaluation.jsonl")) == untimed(metrics(second, "evaluation.jsonl"))
    assert torch.equal(weights(first), weights(second))
    best = [[file.read_bytes() for file in out.glob("best/*/checkpoint.json")] for out in (first, second)]
    assert best[0] == best[1] != []
    drafts = {(bool(each["window"]), each.get("draft", False)) for _, each in clients[1].requests}
    assert drafts == {(True, True), (False, False)}  # never an evaluation or the grid


class Drafting(Grpo):
    @classmethod
    def rollout_options(cls, config, step):
        return {"draft": True}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", f"{__name__}:Drafting"])
def test_a_run_of_drafts_resumes_only_on_a_service_with_the_same_draft(sd3, clients, algorithm, tmp_path, monkeypatch):
    def train(steps, out):
        rollout = SMALL | {"groups": 1, "window": [0], "draft": algorithm == "grpo"}
        loop.train(job(sd3, algorithm=algorithm, rollout=rollout, steps=steps), tmp_path / out)

    train(1, "resumed")
    with monkeypatch.context() as patch:
        engine = clients[0].engine
        patch.setattr(engine, "config", engine.config.model_copy(update={"draft": Draft(stride=3)}))
        with pytest.raises(ConfigError, match=r"service\.draft\.stride was 2, now 3"):
            train(2, "resumed")
    assert (tmp_path / "resumed" / "result.json").exists()
    train(2, "resumed")
    train(2, "whole")
    assert torch.equal(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))


@pytest.mark.slow
def test_an_evaluation_too_large_for_memory_waits_for_the_update(evaluated, clients, tmp_path, monkeypatch):
    config, threads, stream = evaluated(steps=2), set(), LocalClient.stream

    def noting(*args, **options):
        threads.add(threading.current_thread())
        return stream(*args, **options)

    monkeypatch.setattr(LocalClient, "stream", noting)
    monkeypatch.setattr(rollouts, "_FETCHED_BYTES", config.evaluation.n * 3 * 16 * 16 - 1)
    loop.train(config, tmp_path / "out")
    assert threads == {threading.main_thread()} and len(metrics(tmp_path / "out", "evaluation.jsonl")) == 3
    assert [each.name for each in clients[-1].published[:2]] == [config.name, config.ema_name]  # the rollout's is first


@pytest.mark.slow
def test_a_job_trains_under_its_services_autocast_with_no_gap(sd3, tmp_path, monkeypatch):
    service = {"autocast": "bfloat16", "deterministic": True}
    update = {"gradient_checkpointing": True, "kl": 0.01}
    with serving_locally(sd3, monkeypatch, dtype="bfloat16", **service):
        loop.train(job(sd3, dtype="bfloat16", service=service, update=update, steps=2), tmp_path)
    assert [(each["log_prob_gap"], each["grad_norm"] > 0) for each in metrics(tmp_path)] == [(0, True)] * 2
    assert weights(tmp_path).dtype == torch.float32


def test_a_setting_that_is_switched_off_is_no_setting_that_the_algorithm_ignores():
    assert job("model", algorithm="art", rollout={"same_noise": False, "draft": False}).algorithm == "art"
    with pytest.raises(ConfigError, match="art doesn't use this setting"):
        job("model", algorithm="art", rollout={"same_noise": False, "draft": True})


@pytest.mark.slow
def test_a_checkpoint_that_fails_on_its_thread_stops_the_job(evaluated, clients, tmp_path, monkeypatch):
    save = checkpoints.Snapshot.save

    def full_disk(self, *args, **notes):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(28, "No space left on device")
        save(self, *args, **notes)

    monkeypatch.setattr(checkpoints.Snapshot, "save", full_disk)
    with pytest.raises(StorageError, match="No space left"):
        loop.train(evaluated(), tmp_path / "out")
    assert list(checkpoints.saved(tmp_path / "out" / "checkpoints")) == [1] == [len(metrics(tmp_path / "out"))]


def test_a_job_that_compiles_makes_room_for_its_rank():
    large = {"lora": {"rank": 128}}
    assert job("model", service={"compile": True}, **large).serve_config().max_lora_rank == 128
    with pytest.raises(ConfigError, match="max_lora_rank is below"):
        job("model", service={"compile": True, "max_lora_rank": 64}, **large)

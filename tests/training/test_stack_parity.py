"""`score` and `check_parity` on stacks, full weights and whole tensors, against PEFT with the same active adapters."""

import pytest
import torch
from peft import LoraConfig

import rlserve
from tests import toys
from tests.training.denoisers import OPTIONS, denoiser, nudge


def set_scale(model, name, scale):
    for layer in model.modules():
        if hasattr(layer, "lora_B"):
            layer.set_scale(name, scale)


def stacked(sd3):
    """PEFT's names differ from the service's: the policy is "default"."""
    model = toys.add_lora(denoiser(sd3))
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model.add_adapter("fast", LoraConfig(r=2, lora_alpha=3, target_modules=["to_v", "proj_out"]))
    model.base_model.set_adapter(["fast", "default"])
    return nudge(model, "lora_B.fast", 0.2).eval()


@pytest.fixture(scope="module")
def stack(sd3, client):
    """Lightning at 0.7 under the policy."""
    for name, adapter in {"lightning": "fast", "policy": "default"}.items():
        client.publish(name, stacked(sd3), adapter_name=adapter)
    return client.rollout("a fox", lora=[{"name": "lightning", "scale": 0.7}, "policy"], **OPTIONS)


@pytest.fixture
def model(sd3):
    set_scale(model := stacked(sd3), "fast", 0.7)
    return model


def problem(model, batch, cause="adapter"):
    report = rlserve.check_parity(model, batch)
    assert list(report.causes) == [cause], report
    return report.causes[cause]


@pytest.mark.slow
def test_a_trainer_with_the_same_stack_gets_its_log_probs(model, stack):
    assert rlserve.check_parity(model, stack)
    scored = rlserve.score(model, stack, 0)
    torch.testing.assert_close(scored.log_prob, stack.log_probs[:, 0], rtol=0, atol=1e-5)


def test_a_member_at_another_scale(model, stack):
    for scale in (1, 0.3):
        set_scale(model, "fast", scale)
        said = problem(model, stack)
        assert said == f"lightning v1 was sampled with scale=0.7, and the model's adapter 'fast' has scale {scale}."


def test_an_inactive_member_and_an_active_stranger(client, model, stack):
    alone = client.rollout("a fox", lora="policy", **OPTIONS)
    assert problem(model, alone) == "the model's adapter 'fast' is active, and the batch is without it."
    model.set_adapter("default")
    assert problem(model, stack) == "lightning v1 is the model's adapter 'fast', which isn't active."
    assert rlserve.check_parity(model, alone)


def test_a_missing_member(sd3, stack):
    said = problem(toys.add_lora(denoiser(sd3)), stack)
    assert "lightning v1, which is missing" in said and "policy" not in said


@pytest.mark.parametrize(
    ("adapter", "stale", "fine"), [("default", "policy", "lightning"), ("fast", "lightning", "policy")]
)
def test_a_stale_member_fails_even_inside_the_tolerance(model, stack, adapter, stale, fine):
    said = problem(nudge(model, f"lora_B.{adapter}", 1e-7), stack)
    assert f"{stale} v1" in said and f"{adapter!r} holds other weights" in said and fine not in said


def test_full_weights(sd3, client):
    model = denoiser(sd3, 0).requires_grad_()
    batch = client.publish("tuned", model, full=True).rollout("a fox", **OPTIONS)
    assert rlserve.check_parity(model, batch)
    assert rlserve.check_parity(denoiser(sd3, 0), batch)
    assert "tuned v1" in problem(denoiser(sd3), batch, "full_weights")
    assert "the model has an adapter enabled" in problem(toys.add_lora(denoiser(sd3, 0)), batch)
    assert problem(model, client.rollout("a fox", lora=None, **OPTIONS), "base_weights")
    report = rlserve.check_parity(nudge(model, "proj_out", 1e-7), batch)
    assert report.gap <= 1e-5 and report.cause == "full_weights"


def test_full_weights_with_frozen_tensors(sd3, client):
    model = nudge(denoiser(sd3), "proj_out", 0.1)
    trained = dict(model.proj_out.requires_grad_().named_parameters("proj_out"))
    batch = client.publish("head", trained, full=True, frozen=True).rollout("a fox", **OPTIONS)
    model.proj_out.register_forward_hook(lambda _, __, out: out * 1.1)  # a gap, so that the digest counts
    assert problem(model, batch, "model")
    assert "head v1" in problem(nudge(model, "proj_out", 0.1), batch, "full_weights")


@pytest.mark.slow
@pytest.mark.parametrize("modules_to_save", [None, ["proj_out"]])
def test_an_adapter_on_full_weights(sd3, client, modules_to_save):
    def trainer(seed):
        model = toys.add_lora(denoiser(sd3, seed), modules_to_save=modules_to_save)
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.data.copy_(torch.linspace(-0.2, 0.2, parameter.numel()).view_as(parameter))
        return model

    lora = [client.publish("under", denoiser(sd3, 1), full=True), client.publish("over", trainer(1))]
    batch = client.rollout("a fox", lora=lora, **OPTIONS)
    assert rlserve.check_parity(trainer(1), batch)
    assert "under v" in problem(trainer(2), batch, "full_weights")
    assert "over v" in problem(nudge(trainer(1), "lora_B", 0.1), batch)


@pytest.mark.slow
def test_a_frozen_adapter_on_weights_that_are_being_trained(sd3, client):
    model = toys.add_lora(denoiser(sd3))
    over = client.publish("frozen", model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" not in name)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step():
        sum(each.sum() for each in model.parameters()).backward()
        optimizer.step()

    step()
    base = {key.replace(".base_layer", ""): each for key, each in model.state_dict().items() if "lora_" not in key}
    batch = client.rollout("a fox", lora=[client.publish("trained", base, full=True), over], **OPTIONS)
    assert rlserve.check_parity(model, batch)
    step()
    assert "trained v1" in problem(model, batch, "full_weights")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "part"), [({"modules_to_save": ["proj_out"]}, "modules_to_save"), ({"bias": "all"}, ".bias")]
)
def test_an_adapters_whole_tensors_are_not_other_base_weights(sd3, client, config, part):
    model = nudge(toys.add_lora(denoiser(sd3), **config), part, 0.05)
    batch = client.publish("whole", model).rollout("a fox", **OPTIONS)
    assert rlserve.check_parity(model, batch)
    with model.proj_out.register_forward_hook(lambda _, __, out: out * 1.1):
        assert problem(model, batch, "model")
    if "modules_to_save" in config:
        assert problem(nudge(model, "context_embedder", 0.1), batch, "base_weights")
        nudge(model, "context_embedder", -0.1)
    assert "whole v" in rlserve.check_parity(nudge(model, part, 0.05), batch).causes["adapter"]

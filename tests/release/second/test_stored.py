"""What users stored with the second release opens whole, and goes on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import SD3Transformer2DModel
from peft import PeftModel
from safetensors.torch import load_file

import rlserve
from rlserve.cli import main
from rlserve.errors import GoneError
from tests.release.reference import QUICK, STORED, Reference, difference

SECOND = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """A copy of stored/, with the first release's model where its runs expect it."""
    root = tmp_path_factory.mktemp("releases")
    shutil.copytree(STORED, root / "stored")
    return shutil.copytree(SECOND, root / "second" / "stored")


@pytest.fixture(scope="module")
def reopened(launch, second):
    with launch(second.parents[1] / "stored" / "model", state_dir=second / "state") as client:
        yield client


def with_weights(folder):
    reference = Reference()
    reference.model.load_state_dict(SD3Transformer2DModel.from_pretrained(folder, subfolder="transformer").state_dict())
    return reference


def with_stack():
    """The saved tree's stack: `tuned` version 2, `style` at half strength, and `policy`."""
    reference = with_weights(SECOND / "weights" / "tuned-2")
    model = PeftModel.from_pretrained(reference.model, STORED / "adapters" / "style", "style", is_trainable=True)
    model.load_adapter(STORED / "adapters" / "policy-3", "policy", is_trainable=True)
    model.base_model.set_adapter(["style", "policy"])
    for layer in model.modules():
        if "style" in getattr(layer, "scaling", ()):
            layer.set_scale("style", 0.5)
    reference.model = model.eval()
    return reference


def released_digest(name, version):
    kept = json.loads((SECOND / "state" / "adapters" / name / "index.json").read_text())["kept"]
    return next(each["digest"] for each in kept if each["version"] == version)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def flattened(folder):
    [file] = [*folder.glob("adapter_model.safetensors"), *folder.glob("transformer/*.safetensors")]
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def test_a_saved_tree_of_a_stack_opens_and_scores(tmp_path):
    rlserve.Batch.load(SECOND / "tree.safetensors").save(tmp_path / "again.safetensors")
    reference = with_stack()
    options = {"steps": 5, "guidance_scale": 3.0, "max_sequence_length": 8, "negative_prompt": "blurry"}
    for path in (SECOND / "tree.safetensors", tmp_path / "again.safetensors"):
        tree = rlserve.Batch.load(path)
        assert [(each.name, each.version, each.scale, each.step, each.full) for each in tree.adapters] == [
            ("tuned", 2, 1.0, 20, True),
            ("style", 1, 0.5, None, False),
            ("policy", 1, 1.0, 30, False),
        ]
        assert all(each.digest == released_digest(each.name, each.version) for each in tree.adapters)
        assert (tree.prompts, tree.metadata) == (["a red fox", "a blue jay"], [{"legs": 4}, {"legs": 2}])
        assert tree.step_indices.tolist() == [[1, 3]] * 8
        assert tree.nodes.T.tolist() == [[0, 0, 1, 1, 6, 6, 7, 7], [2, 3, 4, 5, 8, 9, 10, 11]]
        assert tree.extras["doubled"].tolist() == [0] * 4 + [2] * 4
        red, green, blue = (tree.images / 255).mean(dim=(2, 3)).T
        torch.testing.assert_close(tree.rewards["red"], red - (green + blue) / 2)
        assert tree.rewards["small"].tolist() == pytest.approx(
            [-0.860, -0.864, -0.861, -0.863, -0.867, -0.875, -0.860, -0.854]
        )

        samples = zip(tree.prompt_index, tree.latents, tree.next_latents, tree.step_indices, strict=True)
        expected = torch.stack([reference.log_probs(tree.prompts[p], *sample, **options) for p, *sample in samples])
        assert (tree.log_probs - expected).abs().max() <= 1e-5
        for j in range(2):
            scored = rlserve.score(reference.model, tree, j)
            assert (scored.log_prob - expected[:, j]).abs().max() <= 1e-5
            torch.testing.assert_close(scored.mean, tree.means[:, j], atol=1e-4, rtol=0)
        assert rlserve.check_parity(reference.model, tree)
        assert rlserve.tree_advantages(tree, tree.rewards["red"]).shape == (8, 2)
        assert torch.equal(rlserve.Batch.concat(tree.groups()).latents, tree.latents)


def test_a_state_folder_serves_its_full_weights_and_takes_more(reopened, tmp_path):
    expected = {v: with_weights(SECOND / "weights" / f"tuned-{v}").image("a red fox", 1, **QUICK) for v in (1, 2)}
    assert difference(expected[1], expected[2]) > 10
    for version in (1, 2):
        policy = reopened.policy("tuned", version=version)
        assert (policy.full, policy.step, policy.digest) == (True, 10 * version, released_digest("tuned", version))
        assert difference(policy.generate("a red fox", seed=1, **QUICK)[0], expected[version]) <= 1

    stack = [{"name": "tuned", "version": 2}, {"name": "style", "scale": 0.5}, "policy"]
    [image] = reopened.generate("a red fox", lora=stack, seed=1, **QUICK)
    assert difference(image, with_stack().image("a red fox", 1, **QUICK)) <= 1
    reopened.download("tuned", tmp_path / "first", version=1)
    assert difference(with_weights(tmp_path / "first").image("a red fox", 1, **QUICK), expected[1]) == 0

    policy = reopened.publish("tuned", SECOND / "weights" / "tuned-1", full=True, step=30)
    assert (policy.version, policy.digest) == (3, released_digest("tuned", 1))
    assert difference(policy.generate("a red fox", seed=1, **QUICK)[0], expected[1]) <= 1


def test_a_version_that_was_only_in_memory_is_gone_and_its_number_stays_used(reopened):
    with pytest.raises(GoneError):
        reopened.generate("a red fox", lora="fleeting", **QUICK)
    assert reopened.publish("fleeting", SECOND / "weights" / "tuned-2", full=True).version == 2


@pytest.mark.parametrize(
    ("run", "outputs"), [("nft", {"adapter": "nft", "ema": "nft-ema"}), ("full", {"weights": "full"})]
)
def test_a_training_run_goes_on_from_its_checkpoint(reopened, second, monkeypatch, run, outputs):
    monkeypatch.chdir(second)
    config, out = second / f"{run}.yaml", second / run
    config.write_text(config.read_text().replace("steps: 2\n", "steps: 3\n") + f"connect: {reopened.url}\n")
    assert main(["train", str(config), "--out", str(out)]) == 0

    *earlier, last = lines(out / "metrics.jsonl")
    assert earlier == lines(SECOND / run / "metrics.jsonl")
    assert last["step"] == 3
    assert last.keys() >= earlier[0].keys()
    # The release's own third step. Without the stored optimiser state and averages, the update would be far from it.
    for output, name in outputs.items():
        expected = flattened(SECOND / "third_step" / name)
        update = expected - flattened(SECOND / run / output)
        assert (flattened(out / output) - expected).norm() <= 0.05 * update.norm()

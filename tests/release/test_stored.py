"""What users stored with release 0.1.0 opens whole, and goes on."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import rlserve
from rlserve.cli import main
from rlserve.errors import GoneError, NotFoundError
from rlserve.lora.formats import read_adapter
from tests.release.reference import QUICK, STORED, Reference, difference

PROMPTS = ["a red fox", "a blue jay"]


def released_digest(name, version):
    kept = json.loads((STORED / "state" / "adapters" / name / "index.json").read_text())["kept"]
    return next(each["digest"] for each in kept if each["version"] == version)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_stored_adapters_give_different_images():
    """Otherwise the other tests couldn't tell a wrong version from the right one."""
    names = [None, "policy-1", "policy-2", "policy-3", "policy-4", "style"]
    images = [Reference(name).image("a red fox", 1, **QUICK) for name in names]
    assert min(difference(one, other) for i, one in enumerate(images) for other in images[:i]) > 10


@pytest.mark.parametrize(("folder", "name", "version"), [("policy-3", "policy", 3), ("style", "style", 1)])
def test_an_adapter_keeps_its_digest(folder, name, version):
    assert read_adapter(STORED / "adapters" / folder).digest == released_digest(name, version)


def test_a_saved_batch_opens_and_scores(stored, tmp_path):
    rlserve.Batch.load(stored / "batch.safetensors").save(tmp_path / "again.safetensors")
    reference = Reference("policy-3")
    options = {"steps": 6, "guidance_scale": 3.0, "max_sequence_length": 8}
    for path in (stored / "batch.safetensors", tmp_path / "again.safetensors"):
        batch = rlserve.Batch.load(path)
        assert (batch.name, batch.version, batch.step, batch.digest) == ("policy", 3, 30, released_digest("policy", 3))
        assert (batch.prompts, batch.negative_prompts) == (PROMPTS, ["blurry"] * 2)
        assert batch.prompt_index.tolist() == [0, 0, 1, 1]
        assert batch.seeds.tolist() == batch.noise_seeds.tolist() == [11, 12, 13, 14]
        assert batch.step_indices.tolist() == [[0, 2, 3]] * 2 + [[1, 2, 3]] * 2
        for name, value in (options | {"height": 16, "width": 24, "sampler": "sde", "noise_level": 0.7}).items():
            assert getattr(batch.settings, name) == value

        samples = zip(batch.prompt_index, batch.latents, batch.next_latents, batch.step_indices, strict=True)
        expected = torch.stack(
            [reference.log_probs(PROMPTS[p], *sample, negative_prompt="blurry", **options) for p, *sample in samples]
        )
        scored = torch.stack([rlserve.score(reference.model, batch, j).log_prob for j in range(3)], dim=1)
        assert (batch.log_probs - expected).abs().max() <= 1e-5
        assert (scored - expected).abs().max() <= 1e-5
        assert scored.requires_grad
        assert rlserve.check_parity(reference.model, batch)

        scheduler, vae = reference.pipeline.scheduler, reference.pipeline.vae
        torch.testing.assert_close(batch.sigmas, scheduler.sigmas)
        torch.testing.assert_close(batch.timesteps, scheduler.timesteps[batch.step_indices])
        with torch.no_grad():
            pixels = vae.decode(batch.final_latents / vae.config.scaling_factor + vae.config.shift_factor).sample
        for image, decoded in zip(batch.pil(), reference.pipeline.image_processor.postprocess(pixels), strict=True):
            assert difference(image, decoded) <= 1


def test_a_saved_batch_splits_and_joins(stored):
    batch = rlserve.Batch.load(stored / "batch.safetensors")
    assert [group.prompts for group in batch.groups()] == [[prompt] for prompt in PROMPTS]
    assert batch[3].prompts == ["a blue jay"]
    joined = rlserve.Batch.concat(batch.to("cpu").split(3))
    assert joined.prompts == PROMPTS
    for name in ("images", "latents", "next_latents", "log_probs", "prompt_index", "seeds"):
        assert torch.equal(getattr(joined, name), getattr(batch, name))


def test_a_saved_batch_names_other_weights(stored):
    report = rlserve.check_parity(Reference("policy-2").model, rlserve.Batch.load(stored / "batch.safetensors"))
    assert (report.ok, report.cause) == (False, "adapter")


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_state_folder_serves_its_kept_versions(reopened, version):
    policy = reopened.policy("policy", version=version)
    assert (policy.step, policy.digest) == (10 * version, released_digest("policy", version))
    expected = Reference(f"policy-{version}").image("a red fox", 1, **QUICK)
    assert difference(policy.generate("a red fox", seed=1, **QUICK)[0], expected) <= 1


def test_a_state_folder_keeps_its_pin_and_id(reopened):
    adapters = {each["name"]: each for each in reopened.status()["adapters"]}
    assert (adapters["style"]["pinned"], adapters["style"]["int_id"]) == (True, 7)
    assert not adapters["policy"]["pinned"]
    image = reopened.generate("a red fox", lora="style", seed=1, **QUICK)[0]
    assert difference(image, Reference("style").image("a red fox", 1, **QUICK)) <= 1


def test_a_state_folder_never_reuses_a_version(reopened, stored):
    with pytest.raises(GoneError):
        reopened.policy("policy", version=1)
    with pytest.raises(NotFoundError):
        reopened.policy("removed")
    assert reopened.publish("removed", stored / "adapters" / "policy-1").version == 3


def test_a_state_folder_takes_further_versions(reopened, stored):
    """`ahead` has versions 1 and 2, and keeps two."""
    assert reopened.publish("ahead", stored / "adapters" / "policy-2", step=2).version == 2  # a retry
    assert reopened.publish("ahead", stored / "adapters" / "policy-3", step=3, if_version=2).version == 3
    assert next(each for each in reopened.status()["adapters"] if each["name"] == "ahead")["versions"] == [2, 3]


def test_an_evaluation_goes_on_with_the_versions_it_began_with(reopened, stored):
    out = stored / "evaluation"
    for file in (out / "run.json", out / "index.html"):
        file.write_text(file.read_text().replace("@MODEL@", str(stored / "model")))
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in out.glob("*/*.png")}
    assert len(before) == 7
    flags = (
        "--lora policy@2 --lora policy -n 2 --seed 5 --steps 3 --max-sequence-length 8 --guidance-scale 2 "
        "--size 24x16 --reward color:red --batch-size 2"
    )
    places = ["--prompts", str(stored / "prompts.txt"), "--out", str(out), "--url", reopened.url]
    assert main(["generate", *flags.split(), *places]) == 0

    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in before} == before
    records = {record["file"]: record for record in lines(out / "results.jsonl")}
    assert len(records) == 12
    for column, version in {"base": None, "policy@2": 2, "policy@3": 3}.items():
        reference = Reference(version and f"policy-{version}")
        stamp = ("policy", version, released_digest("policy", version)) if version else (None, None, None)
        for i in range(4):
            record = records[f"{column}/{i // 2:05d}-{i % 2}.png"]
            assert (record["prompt"], record["seed"]) == (PROMPTS[i // 2], 5 + i)
            assert (record["lora"], record["version"], record["digest"]) == stamp
            assert -1 <= record["reward"] <= 1
            with Image.open(out / record["file"]) as image:
                assert difference(image, reference.image(PROMPTS[i // 2], 5 + i, width=24, height=16, **QUICK)) <= 1
    assert (out / "index.html").is_file()


def weights(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[key].flatten() for key in sorted(tensors)])


def test_a_training_run_goes_on_from_its_checkpoint(reopened, stored, monkeypatch):
    monkeypatch.chdir(stored)  # the run names its model by a relative path
    config, out = stored / "train.yaml", stored / "run"
    config.write_text(config.read_text().replace("steps: 2\n", "steps: 3\n") + f"connect: {reopened.url}\n")
    assert main(["train", str(config), "--out", str(out)]) == 0

    *earlier, last = lines(out / "metrics.jsonl")
    assert earlier == lines(STORED / "run" / "metrics.jsonl")
    assert last.keys() >= earlier[0].keys()
    assert last["step"] == 3
    assert last["log_prob_gap"] <= 1e-5
    # The release's own third step. With other samples, or a new optimiser, the update would be far from it.
    expected = weights(STORED / "adapters" / "trained-3")
    update = expected - weights(STORED / "run" / "adapter")
    assert (weights(out / "adapter") - expected).norm() <= 0.05 * update.norm()

    result, policy = json.loads((out / "result.json").read_text()), reopened.policy("trained")
    assert result.keys() >= json.loads((STORED / "run" / "result.json").read_text()).keys()
    assert (result["steps"], result["digest"]) == (3, policy.digest)
    image = policy.generate("a red fox", seed=1, **QUICK)[0]
    assert difference(image, Reference(out / "adapter").image("a red fox", 1, **QUICK)) <= 1

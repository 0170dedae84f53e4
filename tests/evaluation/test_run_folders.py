"""`rlserve generate` on the folders of `rlserve train`, with the real client and publisher but no Ray."""

import io
import json
import shutil
from dataclasses import asdict

import diffusers
import pytest
import torch
from peft import PeftModel
from PIL import Image

import rlserve
from rlserve.cli import main
from rlserve.errors import UnavailableError
from rlserve.training import loop, tensor_files
from tests import toys
from tests.checkout import ROOT
from tests.evaluation.results import records
from tests.local import Local
from tests.service import difference, free_port
from tests.serving.in_process import in_process
from tests.training import several
from tests.training.jobs import SMALL, job
from tests.training.local_service import serving_locally

STORED, SECOND = ROOT / "tests/release/stored", ROOT / "tests/release/second/stored"
MODEL = STORED / "model"
AS_TRAINED = {"num_inference_steps": 3, "guidance_scale": 1, "max_sequence_length": 8}


@pytest.fixture
def serve(tmp_path, monkeypatch, request):
    """Starts the service that the command finds."""

    def serve(model=MODEL):
        local = Local(model)
        request.addfinalizer(local.engine.close)
        running = in_process(tmp_path, monkeypatch, local.engine, model=str(model))
        service = running.__enter__()
        request.addfinalizer(lambda: running.__exit__(None, None, None))

        def connect(_=None):
            client = service.connect()
            client.model, client.profile = str(model), asdict(local.engine.profile)
            return client

        monkeypatch.setattr("rlserve.cli.options.connect", connect)
        return connect

    return serve


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RLSERVE_URL", raising=False)
    return lambda *words: main(["generate", "a fox", "--out", "out", *map(str, words)])


def expected(weights=None, model=MODEL, **options):
    """The image of diffusers and PEFT."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(model)
    if weights and (weights / "transformer").exists():
        pipe.transformer = type(pipe.transformer).from_pretrained(weights / "transformer")
    elif weights:
        PeftModel.from_pretrained(pipe.transformer, weights)
    return pipe("a fox", generator=torch.Generator().manual_seed(0), **AS_TRAINED | options).images[0]


def images(tmp_path):
    return [Image.open(tmp_path / "out" / each["file"]).convert("RGB") for each in records(tmp_path / "out")]


@pytest.mark.slow
def test_a_runs_folder_gives_its_newest_checkpoint_at_its_settings(serve, generate, tmp_path):
    connect, newest = serve(), STORED / "run/checkpoints/step-000002"
    assert generate("--lora", STORED / "run") == 0
    base, trained = images(tmp_path)
    assert difference(base, expected()) <= 1 and difference(trained, expected(newest)) <= 1 < difference(base, trained)
    record = records(tmp_path / "out")[1]
    assert (record["lora"], record["version"]) == (str(newest), None)
    assert record["digest"] == json.loads((newest / "checkpoint.json").read_text())["digest"]
    assert connect().status()["adapters"] == []


@pytest.mark.slow
def test_checkpoints_of_every_format(serve, generate, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_FILE_BYTES", 20_000)  # several files with an index, as several ranks write
    with serving_locally(MODEL, monkeypatch):
        loop.train(job(MODEL, steps=1, full=True, rollout={"n": 2}, ema={}, grid={"images": 1}), tmp_path / "full")
    sharded = tmp_path / "full/checkpoints/step-000001"
    assert len(list(sharded.glob("transformer/*.safetensors"))) > 1
    folders = [STORED / "run/checkpoints/step-000001", SECOND / "nft/checkpoints/step-000002"]
    folders += [SECOND / "full/checkpoints/step-000002", sharded]
    assert [json.loads((each / "checkpoint.json").read_text())["format"] for each in folders][:3] == [1, 2, 3]
    folders += [folders[1] / "ema", sharded / "ema", tmp_path / "full/weights"]
    serve()
    assert generate("--no-base", *(f"--lora={each}" for each in folders)) == 0
    for image, folder in zip(images(tmp_path), folders, strict=True):
        assert difference(image, expected(folder)) <= 1
    assert len({each["digest"] for each in records(tmp_path / "out")}) == 6


@pytest.mark.slow
def test_a_folder_resumes_only_with_the_weights_that_it_began_with(serve, generate, tmp_path, capsys):
    serve()
    shutil.copytree(STORED / "run/adapter", folder := tmp_path / "my <b> #1")
    words = "--lora", folder.name, "--no-base", "-n", 2, "--steps", 2, "--max-sequence-length", 8
    assert generate(*words) == 0
    assert "./my &lt;b&gt; #1" in (tmp_path / "out/index.html").read_text()
    kept, lost = (tmp_path / "out" / each["file"] for each in records(tmp_path / "out"))
    inode, before = kept.stat().st_ino, lost.read_bytes()
    lost.unlink()
    assert generate(*words) == 0
    assert kept.stat().st_ino == inode and difference(Image.open(lost), Image.open(io.BytesIO(before))) <= 1
    shutil.copytree(STORED / "run/checkpoints/step-000001", folder, dirs_exist_ok=True)
    assert generate(*words) == 1
    assert "holds other weights" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_the_first_releases_evaluation_resumes(serve, tmp_path):
    client, out = serve()(), shutil.copytree(STORED / "evaluation", tmp_path / "out")
    for version in (1, 2, 3):
        client.publish("policy", STORED / f"adapters/policy-{version}", keep=2)
    (out / "run.json").write_text((out / "run.json").read_text().replace("@MODEL@", str(MODEL)))
    before = {path: path.read_bytes() for path in out.glob("*/*.png")}
    words = "--lora policy@2 --lora policy -n 2 --seed 5 --steps 3 --max-sequence-length 8 --guidance-scale 2"
    words += " --size 24x16 --reward color:red"
    assert main(["generate", *words.split(), "--prompts", str(STORED / "prompts.txt"), "--out", str(out)]) == 0
    assert all(path.read_bytes() == data for path, data in before.items())
    assert [each["version"] for each in records(out)] == [None] * 4 + [2] * 4 + [3] * 4


def changed_run(tmp_path, **settings):
    folder = shutil.copytree(SECOND / "nft", tmp_path / "run")
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | settings))
    return folder


@pytest.mark.slow
def test_flags_override_the_runs_and_settle_their_differences(serve, generate, tmp_path, capsys):
    connect = serve()
    folder = changed_run(tmp_path, **{"evaluation.steps": 5, "rollout.sigmas": [1, 0.5, 0.2]})
    assert generate("--lora", "run", "--lora", STORED / "run") == 1
    assert "the runs differ in steps:" in capsys.readouterr().err
    assert generate("--lora", "run", "--lora", STORED / "run", "--steps", 2, "--no-base") == 0
    assert difference(images(tmp_path)[0], expected(folder / "adapter", num_inference_steps=2)) <= 1

    shutil.rmtree(tmp_path / "out")
    connect().publish("run", STORED / "adapters/style")  # the service's name comes before the folder
    assert generate("--lora", "run", "--no-base", "--steps", 2) == 0
    assert records(tmp_path / "out")[0]["file"] == "run@1/00000-0.png"


@pytest.mark.slow
def test_what_would_give_wrong_images_is_refused(serve, generate, tmp_path, capsys):
    pipe = diffusers.DiffusionPipeline.from_pretrained(MODEL)
    pipe.transformer.proj_out.weight.data *= 1.1
    pipe.save_pretrained(tmp_path / "other")
    serve(tmp_path / "other")
    (tmp_path / "new").mkdir()
    shutil.copy(SECOND / "nft/run.json", tmp_path / "new")
    for words, message in [
        (["--lora", SECOND / "nft"], "other base weights"),
        (["--lora", changed_run(tmp_path, **{"lora.under": "a digest"})], "lora.under"),
        (["--lora", "new"], "no checkpoint yet"),
        (["--lora", "runs/typo"], "no folder or file at runs/typo"),
    ]:
        assert generate(*words) == 1
        assert message in capsys.readouterr().err
    assert main(["generate", "new"]) == 1
    assert "pass --lora new" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*/*.png"))


@pytest.mark.slow
def test_a_service_is_started_only_for_a_run_and_only_if_none_was_named(serve, generate, monkeypatch, capsys):
    def unreachable(_):
        raise UnavailableError("can't reach rlserve")

    connect, started = serve(), []
    monkeypatch.setattr("rlserve.cli.options.connect", unreachable)
    monkeypatch.setattr(rlserve, "launch", lambda **settings: started.append(settings) or connect(), raising=False)
    run = "--lora", SECOND / "nft/adapter"
    for words in [(), (*run, "--lora", "policy"), (*run, "--url", "http://127.0.0.1:1"), (*run, "--reward", "colour")]:
        assert generate(*words) == 1
    assert not started and capsys.readouterr().err.count("can't reach") == 3
    assert generate(*run) == 0
    [settings] = started
    assert (settings["model"], settings["dtype"], settings["port"]) == ("../../stored/model", "float32", 0)


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_runs_that_two_ranks_sharded(serve, generate, sd3, tmp_path):
    jobs = {"full": {"full": True}, "adapter": {"lora": {"modules_to_save": ["norm_out"]}}}
    with several.RankPool(2) as pool:
        for name, trained in jobs.items():
            config = job(sd3, steps=1, shard=True, rollout={"n": 2}, grid={"images": 1}, **trained)
            pool.run(several.train, config, tmp_path / name)
    assert len(list(tmp_path.glob("full/checkpoints/*/transformer/*.safetensors"))) > 1
    serve(sd3)
    assert generate("--lora", "full", "--lora", "adapter") == 0
    base, *trained = images(tmp_path)
    for image, folder in zip(trained, ["full/weights", "adapter/adapter"], strict=True):
        assert difference(image, expected(tmp_path / folder, sd3)) <= 1 < difference(image, base)


@pytest.mark.slow
def test_a_runs_own_sigmas(serve, generate, tmp_path):
    client, sigmas = serve()(), [1, 0.5, 0.2]
    changed_run(tmp_path, **{"rollout.sigmas": sigmas})
    assert generate("--lora", "run") == generate("--lora", "run") == 0
    batch = client.rollout("a fox", seeds=[0], sigmas=sigmas, window=[], guidance_scale=1, max_sequence_length=8)
    assert difference(images(tmp_path)[0], batch.pil()[0]) <= 1 < difference(images(tmp_path)[0], expected())
    shutil.rmtree(tmp_path / "out")
    assert generate("--lora", "run", "--flow-shift", 3) == 0


@pytest.mark.slow
def test_a_row_without_a_negative_prompt_gets_an_empty_one_as_in_the_run(serve, generate, tmp_path):
    serve()
    (tmp_path / "rows.csv").write_text("prompt,negative_prompt\na fox,dull\na jay,\n")
    assert main(["generate", "--prompts", "rows.csv", "--lora", str(STORED / "run"), "--no-base", "--out", "out"]) == 0
    assert [each["negative_prompt"] for each in records(tmp_path / "out")] == ["dull", ""]


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_full_weights_of_one_of_two_denoisers(serve, generate, tmp_path):
    model, pipe = toys.save("wan-a14b", tmp_path / "model"), toys.pipeline("wan-a14b")
    pipe.transformer_2.proj_out.weight.data *= 2
    pipe.transformer_2.save_pretrained(tmp_path / "weights/transformer_2")
    client = serve(model)()
    assert generate("--lora", "weights", "--steps", 3, "--size", "16x16", "--frames", 5) == 0
    published = client.publish("same", {"transformer_2": pipe.transformer_2}, full=True, frozen=["transformer"])
    assert records(tmp_path / "out")[1]["digest"] == published.digest


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.own_ray
def test_without_a_service_an_unconditional_run_gives_the_images_of_its_own_sampler(tmp_path, monkeypatch):
    model, run, out = toys.save("unet", tmp_path / "model"), tmp_path / "run", tmp_path / "out"
    rollout = SMALL["rollout"] | {"guidance_scale": None, "max_sequence_length": None}
    with monkeypatch.context() as patch, serving_locally(model, patch):
        loop.train(job(model, **SMALL | {"rollout": rollout}, prompts=None, lora={"targets": ["to_v"]}), run)
    monkeypatch.delenv("RLSERVE_URL", raising=False)
    monkeypatch.setattr("rlserve.cli.options._LOCAL", f"http://127.0.0.1:{free_port()}")
    assert main(["generate", "--lora", str(run), "-n", "2", "--no-base", "--out", str(out)]) == 0
    with Local(model) as local:
        batch = local.rollout(None, lora=run / "adapter", seeds=[0, 1], steps=2, window=[])
    assert all(difference(*pair) <= 1 for pair in zip(images(tmp_path), batch.pil(), strict=True))

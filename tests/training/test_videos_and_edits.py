"""Jobs on videos, on two denoisers, and on prompt files with input images."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from rlserve.algorithms import ALGORITHMS
from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.pictures import as_array
from rlserve.errors import ConfigError
from rlserve.lora.formats import read_adapter
from rlserve.training import curriculum
from rlserve.training.checkpoints import EXPORT
from rlserve.training.loop import train
from rlserve.training.model import build_model, read_start
from rlserve.training.reports import draw_grid
from rlserve.training.sections import LoraSettings
from tests import toys
from tests.toys.case import picture
from tests.training.jobs import job, merged, metrics, weights
from tests.training.local_service import serving_locally

pytestmark = pytest.mark.slow

# Of these four steps, `transformer` takes the first two.
VIDEO = {"groups": 1, "n": 2, "steps": 4, "height": 16, "width": 16, "frames": 5, "same_noise": False}
EDIT = {"groups": 2, "n": 2, "steps": 2, "height": 16, "width": 16, "input_size": "keep", "same_noise": False}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return toys.save("wan-a14b", tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def kontext(tmp_path_factory):
    return toys.save("kontext", tmp_path_factory.mktemp("kontext"))


@pytest.fixture
def video_job(wan, monkeypatch):
    with serving_locally(wan, monkeypatch):
        yield lambda **changes: job(wan, **merged({"rollout": VIDEO, "grid": {"images": 1}}, changes))


@pytest.fixture
def rows(tmp_path):
    """One prompt on two images of different sizes."""
    (folder := tmp_path / "data").mkdir()
    picture(0, 16, 16).save(folder / "0.png")
    picture(1, 8, 24).save(folder / "1.png")
    (folder / "rows.csv").write_text("prompt,image\nmake it red,0.png\nmake it red,1.png\n")
    return folder / "rows.csv"


@pytest.fixture
def clients(kontext, monkeypatch):
    with serving_locally(kontext, monkeypatch) as clients:
        yield clients


@pytest.fixture
def edit_job(kontext, clients, rows):
    return lambda **changes: job(kontext, **merged({"rollout": EDIT, "prompts": str(rows), "steps": 1}, changes))


def denoisers_in(folder, trained=True):
    """Those whose B has left zero, or all that the adapter has layers for."""
    tensors = load_file(folder / "adapter_model.safetensors")
    keys = [key for key, tensor in tensors.items() if "lora_B" in key and (tensor.any() or not trained)]
    return {"transformer_2" if ".transformer_2." in key else "transformer" for key in keys}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_trains_both_denoisers_of_a_video_model(video_job, tmp_path, algorithm, caplog):
    without_kl = {"dpo": {"dpo": {"draws": 4}}, "art": {}}
    own = without_kl.get(algorithm, {"update": {"kl": 0.1}})
    train(video_job(algorithm=algorithm, **own), tmp_path)
    assert denoisers_in(tmp_path / "adapter") == {"transformer", "transformer_2"}
    assert all(each.get("log_prob_gap", 0) <= 1e-5 for each in metrics(tmp_path))
    assert algorithm in without_kl or metrics(tmp_path)[0]["kl"] == 0 < metrics(tmp_path)[1]["kl"]
    assert "differ" not in caplog.text
    pipe = toys.pipeline("wan-a14b")
    pipe.load_lora_weights(str(tmp_path), "trained", weight_name=EXPORT)
    pipe.load_lora_weights(str(tmp_path / "transformer_2"), "trained", weight_name=EXPORT, load_into_transformer_2=True)
    assert read_adapter(pipe).digest == read_adapter(tmp_path / "adapter").digest


def test_a_job_with_a_denoiser_left_idle_resumes_exactly_and_starts_another(video_job, tmp_path):
    """The window reaches `transformer_2` only in the second step, so the first checkpoint has no moments for it."""
    sliding = {"kind": "sliding", "size": 1, "every": 1, "stride": 2}
    options = {"rollout": {"window_schedule": sliding, "branches": [2], "ending_steps": 1}, "ema": {}}
    train(video_job(steps=3, **options), tmp_path / "whole")
    train(video_job(steps=1, **options), tmp_path / "resumed")
    assert denoisers_in(tmp_path / "resumed" / "adapter") == {"transformer"}
    train(video_job(steps=3, **options), tmp_path / "resumed")
    assert denoisers_in(tmp_path / "resumed" / "ema") == {"transformer", "transformer_2"}
    assert torch.equal(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))
    assert read_adapter(tmp_path / "resumed" / "ema").digest == read_adapter(tmp_path / "whole" / "ema").digest

    config = video_job()
    config = config.model_copy(update={"lora": LoraSettings(start_from=tmp_path / "whole" / "adapter")})
    model, _ = build_model(config, torch.device("cpu"), start := read_start(config))
    assert read_adapter(model).digest == start.digest


@pytest.mark.parametrize(("name", "others_step"), [("transformer", 2), ("transformer_2", 1)])
def test_one_denoiser_alone_can_have_the_adapter(video_job, tmp_path, name, others_step):
    lora = {"denoisers": [name]}
    with pytest.raises(ConfigError, match=f"{name} takes the steps .* nothing would be learnt"):
        train(video_job(lora=lora, rollout={"window": [others_step]}), tmp_path)
    train(video_job(lora=lora), tmp_path)
    assert denoisers_in(tmp_path / "adapter") == denoisers_in(tmp_path / "adapter", trained=False) == {name}
    assert metrics(tmp_path)[-1]["log_prob_gap"] <= 1e-5


def test_a_grid_shows_input_images_and_frames_from_first_to_last(tmp_path):
    video = [Image.new("RGB", (96, 96), (frame, 0, 0)) for frame in range(13)]
    sheet = draw_grid({"After": [video]}, tmp_path / "grid.png", [[Image.new("RGB", (50, 20), "blue")]])
    down = dict.fromkeys(sheet.getpixel((90, y)) for y in range(sheet.height))
    assert list(down) == [(255, 255, 255), (0, 0, 255), (0, 0, 0), (4, 0, 0), (8, 0, 0), (12, 0, 0)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_trains_on_each_rows_own_image(edit_job, clients, rows, tmp_path, algorithm, caplog):
    train(edit_job(algorithm=algorithm), tmp_path / "out")
    [record] = metrics(tmp_path / "out")
    assert record["grad_norm"] > 0 and record.get("log_prob_gap", 0) <= 1e-5 and "differ" not in caplog.text
    expected = {InputImage(as_array(Image.open(rows.parent / f"{i}.png"))).key for i in range(2)}
    assert {image.key for [image] in clients[0].requests[0][1]["input_images"]} == expected
    assert all(options["input_images"] for _, options in clients[0].requests)


def sees_its_row(images, prompts, metadata):
    return [
        float(row["image"][0]) + image.float().mean().item() / 1e4 for image, row in zip(images, metadata, strict=True)
    ]


def test_an_evaluation_loads_its_images_a_request_at_a_time(edit_job, clients, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(curriculum, "_ROWS_WITH_IMAGES", 1)
    train(edit_job(evaluation={"prompts": str(rows)}, reward=f"{__name__}:sees_its_row"), tmp_path / "out")
    assert [len(options["input_images"]) for _, options in clients[0].requests[:3]] == [1, 1, 2]
    assert metrics(tmp_path / "out", "evaluation.jsonl")[0]["reward"] == pytest.approx(0.5, abs=0.03)


def test_a_run_knows_its_images_by_their_pixels(edit_job, rows, tmp_path):
    train(edit_job(), tmp_path / "out")
    moved = shutil.move(rows.parent, tmp_path / "moved") / "rows.csv"
    picture(0, 16, 16).save(moved.parent / "0.png", compress_level=0)
    train(edit_job(steps=2, prompts=str(moved)), tmp_path / "out")
    known = curriculum.ImageFile.of(moved.parent / "0.png")
    picture(2, 16, 16).save(known.path)
    with pytest.raises(ConfigError, match=r"other settings \(prompts.input_images was"):
        train(edit_job(steps=3, prompts=str(moved)), tmp_path / "out")
    with pytest.raises(ConfigError, match="has changed since the job began"):
        known.load()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("missing.png", "missing.png', which is no file"),
        ("cut.png", "can't read the image .*cut.png"),
        ("odd.png", "the row 'the last': .*15"),
        (["0.png", "1.png"], "the row 'the last': .* takes 1 input_images"),
    ],
)
def test_a_bad_row_is_refused_before_a_service_starts(edit_job, clients, rows, tmp_path, images, message):
    (rows.parent / "cut.png").write_bytes((rows.parent / "0.png").read_bytes()[:200])
    picture(0, 15, 16).save(rows.parent / "odd.png")
    records = [{"prompt": "fine", "image": "0.png"}] * 50 + [{"prompt": "the last", "image": images}]
    (path := rows.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, records)))
    for changes in ({"prompts": str(path)}, {"evaluation": {"prompts": str(path)}}):
        with pytest.raises(ConfigError, match=message):
            train(edit_job(**changes), tmp_path / "out")
    assert not clients and not (tmp_path / "out").exists()


def test_wan_5b_trains_on_its_rows_images_and_refuses_a_file_that_lacks_some(rows, tmp_path, monkeypatch):
    model = toys.save("wan-5b", tmp_path / "model")
    rollout = VIDEO | {"steps": 2, "height": 64, "width": 64}
    config = job(model, prompts=str(rows), rollout=rollout, steps=1, grid={"images": 1})
    with serving_locally(model, monkeypatch) as clients:
        train(config, tmp_path / "out")
    assert all(options["input_images"] for _, options in clients[-1].requests)
    assert metrics(tmp_path / "out")[0]["grad_norm"] > 0
    rows.write_text(rows.read_text() + "a fox,\n")
    with pytest.raises(ConfigError, match="'a fox' has no input image while others do"):
        train(config, tmp_path / "mixed")

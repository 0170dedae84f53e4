"""`rlserve generate` with a video model and an edit model, on the engine without Ray."""

import contextlib
import shutil
from dataclasses import asdict

import av
import numpy as np
import pytest
import torch
from PIL import Image

from rlserve.cli import main
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import ConfigError
from rlserve.prompt_columns import input_images_of
from tests import toys
from tests.diffusion.zoo import levels, options, reference
from tests.evaluation.results import records
from tests.local import Local
from tests.toys.case import picture

SMALL = ["--size", "16x16", "--steps", "3", "--max-sequence-length", "48", "--guidance-scale", "3"]


class EngineClient:
    model = "a/model"

    def __init__(self, local):
        self.local = local
        self.profile = asdict(local.engine.profile)

    def generate(self, prompts, lora, **chosen):
        return self.local.submit(ImageRequest, prompts, **chosen).result(60).pil()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:

        def serve(kind):
            client = EngineClient(stack.enter_context(Local(toys.save(kind, tmp_path / kind))))
            monkeypatch.setattr("rlserve.cli.options.connect", lambda _: contextlib.nullcontext(client))
            return client.local.engine

        yield serve


@pytest.mark.slow
def test_videos_are_scored_saved_and_made_again_if_damaged(serve, tmp_path):
    engine, out = serve("wan"), tmp_path / "out"
    words = ["generate", "a fox", "-n", "2", "--frames", "5", "--reward", "color:red", "--out", str(out), *SMALL]
    assert main(words) == 0
    expected = reference(
        toys.pipeline("wan"), ["a fox"] * 2, 0, kind="wan", **options("wan", frames=5, height=16, width=16)
    )
    for record, video in zip(records(out), expected, strict=True):
        assert levels(torch.from_numpy(np.array(Image.open(out / record["file"]))).movedim(-1, 0), video[0]) <= 1
        red, green, blue = (video.float().mean(dim=(0, 2, 3)) / 255).tolist()
        assert record["reward"] == pytest.approx(red - (green + blue) / 2, abs=1e-3)
        with av.open(out / record["video"]) as file:
            assert len(list(file.decode(video=0))) == 5
        assert f'<video src="{record["video"]}"' in (out / "index.html").read_text()
    whole = (out / "base/00000-1.mp4").read_bytes()
    (out / "base/00000-1.mp4").write_bytes(whole[:100])
    assert main(words) == 0
    assert engine.counts["samples"] == 3 and (out / "base/00000-1.mp4").stat().st_size > 100


def test_each_row_is_edited_from_its_own_image(serve, tmp_path, capsys):
    serve("kontext")
    (folder := tmp_path / "my data").mkdir()
    images = [picture(seed) for seed in range(2)]
    images[0].save(folder / "own.png")
    images[1].save(tmp_path / "other.png")
    (folder / "rows.csv").write_text("Prompt,Image\nredder,own.png\nredder,\n")
    out, other = tmp_path / "out", ["--image", str(tmp_path / "other.png")]
    words = ["generate", "--prompts", str(folder / "rows.csv"), "--input-size", "keep", "--out", str(out), *SMALL]
    assert main([*words, *other]) == 0
    pipe = toys.pipeline("kontext")
    for seed, (record, image) in enumerate(zip(records(out), images, strict=True)):
        case = options("kontext", guided=False, input_images=[[image]], input_size="keep", guidance_scale=3.0)
        made = torch.from_numpy(np.array(Image.open(out / record["file"]))).movedim(-1, 0)
        assert levels(made, reference(pipe, ["redder"], seed, kind="kontext", **case)[0]) <= 1
        assert f'src="inputs/0000{seed}-0.jpg"' in (out / "index.html").read_text()
        assert Image.open(out / f"inputs/0000{seed}-0.jpg").size == image.size

    shutil.copy(tmp_path / "other.png", folder / "own.png")
    assert main([*words, *other]) == 1
    assert "differs in input_images" in capsys.readouterr().err
    assert main([*words, *other, *other]) == 1
    assert "prompt 2 has 2 input images" in capsys.readouterr().err


def test_a_model_without_inputs_leaves_those_columns_alone(serve, tmp_path, capsys):
    serve("sd3")
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "image": "no such file"}')
    assert main(["generate", "--prompts", str(rows), "--out", str(tmp_path / "out"), *SMALL]) == 0
    assert main(["generate", "a", "--image", str(rows), "--out", str(tmp_path / "out")]) == 1
    assert "takes no input image" in capsys.readouterr().err


def test_image_columns(tmp_path):
    (a := tmp_path / "a b.png").touch()
    for row in ({"image": " a b.png"}, {"Images ": ["a b.png"]}, {"input_images": '["a b.png"]', "image": "x"}):
        assert input_images_of("row", row, tmp_path) == [a]
    assert input_images_of("row", {"image": str(a)}, tmp_path / "elsewhere") == [a]
    assert input_images_of("row", {"image": ""}, tmp_path) == []
    for value, message in [("b.png", "no file"), ("http://127.0.0.1/a", "no URL"), ({"bytes": ""}, "must be a path")]:
        with pytest.raises(ConfigError, match=f"row: image .*{message}"):
            input_images_of("row", {"image": value}, tmp_path)

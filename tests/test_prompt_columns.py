"""Which of a row's columns are its input images and its negative prompt, in the layouts of other trainers' data."""

import base64
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rlserve import prompt_columns
from rlserve.errors import ConfigError
from rlserve.prompt_columns import input_images_of, negative_prompt_of
from rlserve.training.curriculum import arguments, read_prompt_rows, with_input_images

MEDIA = [{"modality": "image", "role": "condition", "uri": "before.png"}]


def picture(level, kind="PNG"):
    Image.new("RGB", (6, 4), (level,) * 3).save(file := io.BytesIO(), kind, lossless=True)
    return file.getvalue()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name, level in (("before.png", 10), ("after.png", 200)):
        (tmp_path / name).write_bytes(picture(level))
    return tmp_path


def rollout_of(file):
    return arguments(with_input_images(read_prompt_rows(file, None, True), file))


def levels(rollout):
    return [[int(np.median(image.array)) for image in row] for row in rollout["input_images"]]


@pytest.mark.parametrize(
    "row",
    [
        {"image": "after.png", "edit_image": "before.png"},
        {"image": "after.png", "Edit Image": ["before.png"]},
        {"media": MEDIA, "metadata": {"source": "after.png"}},
        {"media_refs": json.dumps(MEDIA)},
        {"source_image": "before.png", "edited_image": "after.png"},
        {"image": "before.png", "reward_reference": "after.png", "media": "oil", "file_name": "absent.png"},
        {"inputImages": "['before.png']", "edit_image": ""},
    ],
)
def test_the_input_is_edited_and_not_the_result(folder, row):
    assert input_images_of("row", row, folder) == [folder / "before.png"]


@pytest.mark.parametrize(
    "row",
    [
        {"photo": "before.png"},
        {"image": "after.png", "before": "before.png"},
        {"input_image": "before.png", "end_image": "after.png"},
        {"edit_image": "before.png", "source_image": "after.png"},
        {"image": "after.png", "scan": {"bytes": base64.urlsafe_b64encode(picture(10)).decode()}},
    ],
)
def test_pictures_that_could_be_the_input_are_named(folder, row):
    with pytest.raises(ConfigError, match=f"among the columns {', '.join(row)}"):
        input_images_of("row", row, folder)


def test_a_run_that_resumes_keeps_the_column_that_it_began_with(folder):
    row = {"image": "before.png", "reference": "after.png"}
    assert input_images_of("row", row, folder, strict=False) == [folder / "before.png"]


@pytest.mark.parametrize("change", [{"modality": "video"}, {"role": "target"}])
def test_other_media_are_refused(folder, change):
    with pytest.raises(ConfigError, match="only images with the role condition"):
        input_images_of("row", {"media": [MEDIA[0] | change]}, folder)


def test_a_model_without_inputs_refuses_pictures_that_are_not_a_rewards(folder):
    for row in ({"image": "absent.jpg"}, {"First Frame": "before.png"}, {"media": MEDIA}):
        with pytest.raises(ConfigError, match=f"pictures under {next(iter(row))}, and toy takes no input image"):
            prompt_columns.refuse_pictures("row", row, folder, "toy")
    harmless = {"reward_image": "before.png", "image": 17, "file_name": "absent.png", "note": "GIF89a", "tags": []}
    prompt_columns.refuse_pictures("row", harmless, folder, "toy")


def test_verl_omnis_parquet_gives_the_instruction_and_the_pictures_inside_it(folder):
    def record(*files):
        tags = "".join(f"Picture {number}: <image>" for number in range(1, len(files) + 1))
        return {
            "prompt": [{"role": "system", "content": "Edit."}, {"role": "user", "content": f"{tags}make it red"}],
            "negative_prompt": [{"role": "user", "content": f"{tags} "}],
            "images": [{"bytes": data} for data in files],
            "extra_info": {"image": "after.png"},
        }

    records = [record(picture(30)), record(picture(128, "JPEG"), picture(50, "WEBP"))]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := folder / "train.parquet")
    rollout = rollout_of(file)
    assert (rollout["prompts"], rollout["negative_prompt"]) == (["make it red"] * 2, [" "] * 2)
    assert levels(rollout) == [[30], [128, 50]]
    [path] = rollout["metadata"][0]["images"]  # small enough to travel, and the same under any home
    assert (folder / "home" / path.removeprefix("~/")).read_bytes() == picture(30)
    assert rollout_of(file)["metadata"] == rollout["metadata"]


def test_a_picture_may_be_a_data_url(folder):
    url = "data:image/png;base64," + base64.b64encode(picture(70)).decode()
    assert input_images_of("row", {"image": url}, folder)[0].read_bytes() == picture(70)


def test_flow_factorys_pictures_are_in_a_folder_beside_the_file(folder):
    (folder / "images").mkdir()
    for name in ("7.png", "before.png"):
        (folder / "images" / name).write_bytes(picture(90))
    (file := folder / "train.jsonl").write_text('{"prompt": "make it red", "image": "7.png"}')
    assert levels(rollout_of(file)) == [[90]]
    with pytest.raises(ConfigError, match=r"may mean .*before\.png or .*images/before\.png"):
        input_images_of("row", {"image": "before.png"}, folder)


@pytest.mark.parametrize(
    "header", ["NEGATIVE_PROMPT", "Negative Prompt", "negative-prompt", "negativePrompt", "Negative"]
)
def test_the_negative_prompts_header_is_matched_as_people_type_it(tmp_path, header):
    (file := tmp_path / "rows.csv").write_text(f"Prompt,{header}\na fox,blurry\n")
    [row] = read_prompt_rows(file, None, True)
    assert (row.negative_prompt, row.metadata) == ("blurry", {header: "blurry"})


def test_a_label_named_negative_is_no_prompt():
    assert negative_prompt_of("row", {"negative": 1}) is None


@given(st.text() | st.text("[]{}'\",:a\\\0 "))
def test_text_in_another_column_is_never_taken_for_a_picture(tmp_path_factory, text):
    assert input_images_of("row", {"note": text}, tmp_path_factory.getbasetemp() / "absent") == []

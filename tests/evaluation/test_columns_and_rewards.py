"""What `rlserve generate` does with a row's other columns, and where it scores."""

import contextlib
import json

import pytest
import torch
from PIL import Image, PngImagePlugin

from rlserve.cli import main
from rlserve.config import parse
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import NotFoundError, RewardError
from rlserve.evaluation.folder import Column, Folder, Task
from rlserve.evaluation.page import render
from tests.rewards.servers import serving
from tests.service import difference

WEIGHT = "tests.evaluation.rewards:weight"
ROWS = [
    {"prompt": "a fox", "negative_prompt": "blur", "weight": 1},
    {"prompt": "a jay", "weight": 2},
    {"prompt": "a cat", "negative_prompt": [{"role": "user", "content": "fog"}], "weight": 3},
]


class RecordingClient:
    model = "a/model"
    group_rewards = ()

    def __init__(self):
        self.profile = {"family": "toy", "negatives": True, "defaults": {}, "constants": {}}
        self.profile |= {"min_input_images": 0, "max_input_images": 0}
        self.negatives, self.true_cfg_scales = {}, {}  # by seed
        self.rewards = ["ocr", "mine", "compressibility"]

    def generate(self, prompts, lora, **options):
        parse(ImageRequest, {"prompts": prompts, **options})
        negatives = options.get("negative_prompt")
        images = []
        for i, seed in enumerate(options["seeds"]):
            self.negatives[seed] = negatives[i] if isinstance(negatives, list) else negatives
            self.true_cfg_scales[seed] = options.get("true_cfg_scale")
            images.append(image := Image.new("RGB", (8, 8)))
            image.info.update(seed=seed, lora=None, version=None, digest=None)
        return images

    def reward_outputs(self, name, images, prompts, metadata, input_images):
        if name not in self.rewards:
            raise NotFoundError(f"the service has {', '.join(self.rewards)}")
        if name == "ocr" and "seed" not in images[0].info:
            raise RewardError("it finds no text in a blank image")
        return {name: torch.tensor([100.0 + row.get("weight", 0) for row in metadata])}


@pytest.fixture
def client(monkeypatch):
    client = RecordingClient()
    monkeypatch.setattr("rlserve.cli.options.connect", lambda _: contextlib.nullcontext(client))
    return client


@pytest.fixture
def generate(tmp_path):
    def run(*words, rows=ROWS):
        (tmp_path / "p.json").write_text(json.dumps(rows))
        return main(["generate", "--prompts", str(tmp_path / "p.json"), "--out", str(tmp_path / "out"), *words])

    return run


def column(tmp_path, key):
    return [json.loads(line).get(key) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]


def with_one_reward(out):
    """Rewrites a folder as rlserve stored it when `generate` took one reward."""
    run = json.loads((out / "run.json").read_text())
    if "rewards" not in (task := run["task"]):
        return
    task |= {"reward": next(iter(task.pop("rewards")), None), "reward_is_served": bool(task.pop("served"))}
    (out / "run.json").write_text(json.dumps(run))
    for path in out.glob("*/*.png"):
        with Image.open(path) as image:
            record, pixels = json.loads(image.info["rlserve"]), image.copy()
        del record["rewards"]
        (chunks := PngImagePlugin.PngInfo()).add_text("rlserve", json.dumps(record))
        pixels.save(path, pnginfo=chunks)


def test_every_reward_scores_every_image(client, generate, tmp_path, capsys):
    assert generate("--reward", WEIGHT, "--reward", "mine") == 0
    assert column(tmp_path, "reward") == [1, 2, 3]
    assert column(tmp_path, "rewards") == [{WEIGHT: weight, "mine": 100 + weight} for weight in (1, 2, 3)]
    assert f"base: 3 images, mean reward 2 ({WEIGHT}), mean reward 102 (mine)" in capsys.readouterr().out
    assert generate("--reward", "mine", "--reward", WEIGHT) == 0
    assert generate("--reward", "mine") == 1
    assert "differs in rewards" in capsys.readouterr().err


def test_named_outputs_reach_the_records_and_the_page_and_survive_a_resume(client, generate, tmp_path, capsys):
    parts = "tests.evaluation.rewards:parts"
    expected = [{parts: 1, f"{parts}/odd": 10}, {parts: 2}, {parts: 3, f"{parts}/odd": 30}]
    assert generate("--reward", parts) == 0
    assert column(tmp_path, "rewards") == expected and column(tmp_path, "reward") == [1, 2, 3]
    assert f"20 ({parts}/odd)" in capsys.readouterr().out
    (tmp_path / "out/base/00000-0.png").unlink()
    assert generate("--reward", "mine", "--reward", parts) == 0
    assert column(tmp_path, "rewards") == [each | {"mine": 100 + each[parts]} for each in expected]
    assert column(tmp_path, "reward") == [101, 102, 103]
    page = (tmp_path / "out/index.html").read_text()
    assert f"{parts}/odd<small>mean output" in page and "<td>102</td><td>2</td><td>20</td>" in page
    assert f"<span>{parts}/odd 30</span>" in page


def test_a_folder_that_kept_only_the_last_reward_gets_the_others(client, generate, tmp_path):
    assert generate("--reward", "mine") == 0
    with_one_reward(tmp_path / "out")
    (tmp_path / "out/base/00001-0.png").unlink()
    client.negatives.clear()
    assert generate("--reward", WEIGHT, "--reward", "mine") == 0
    assert list(client.negatives) == [1]  # the other two weren't made again
    assert column(tmp_path, "rewards") == [{WEIGHT: weight, "mine": 100 + weight} for weight in (1, 2, 3)]
    assert column(tmp_path, "seed") == [0, 1, 2]


@pytest.mark.parametrize(("flags", "scales"), [([], [1, 1, 1]), (["--true-cfg-scale", "4"], [4, 1, 4])])
def test_an_earlier_folder_is_finished_with_the_guidance_that_it_began_with(client, generate, tmp_path, flags, scales):
    client.profile["defaults"] = {"true_cfg_scale": 1.0}
    assert generate(*flags, "-n", "2") == 0
    with_one_reward(tmp_path / "out")
    for path in (tmp_path / "out").glob("base/*-1.png"):
        path.unlink()
    assert generate(*flags, "-n", "2") == 0
    assert [client.true_cfg_scales[seed] for seed in (1, 3, 5)] == scales


@pytest.mark.parametrize("default", [None, "", "dark"])
def test_each_row_has_its_own_negative_prompt_and_metadata(client, generate, tmp_path, default):
    flag = [] if default is None else ["--negative-prompt", default]
    assert generate("-n", "2", "--batch-size", "3", "--reward", WEIGHT, *flag) == 0
    expected = ["blur", "blur", default, default, "fog", "fog"]
    assert client.negatives == dict(enumerate(expected))
    assert column(tmp_path, "negative_prompt") == expected
    assert column(tmp_path, "reward") == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(("reward", "served"), [("mine", True), ("ocr", True), ("compressibility", False)])
def test_which_names_the_service_scores(client, generate, tmp_path, reward, served):
    assert generate("--reward", reward) == 0
    assert (column(tmp_path, "reward") == [101, 102, 103]) == served


def test_mistakes_are_found_before_any_image(client, generate, capsys):
    assert generate("--reward", "mien") == 1
    assert "the service has ocr, mine" in capsys.readouterr().err
    assert generate(rows=[{"prompt": "a", "negative_prompt": 3}]) == 1
    assert "prompt 1: negative_prompt must be text" in capsys.readouterr().err
    assert generate("--reward", "color:red", rows=[{"prompt": "a", "image": "before.png"}]) == 1
    assert "toy takes no input image" in capsys.readouterr().err
    assert not client.negatives


@pytest.mark.parametrize(("change", "named"), [({"negative_prompt": "x"}, "negative_prompts"), ({"a": 1}, "metadata")])
def test_a_run_does_not_resume_with_other_columns(client, generate, capsys, change, named):
    assert generate("--reward", "mine") == generate("--reward", "mine") == 0
    assert generate("--reward", "mine", rows=[row | change for row in ROWS]) == 1
    assert f"differs in {named}" in capsys.readouterr().err


def test_a_run_begun_without_the_columns_is_finished_without_them(client, generate, tmp_path, caplog):
    assert generate("--reward", WEIGHT, rows=[row["prompt"] for row in ROWS]) == 0
    with_one_reward(tmp_path / "out")
    run = json.loads((path := tmp_path / "out/run.json").read_text())
    first_fields = "model", "prompts", "loras", "base", "n", "seed", "reward", "options"
    path.write_text(json.dumps(run | {"task": {key: run["task"][key] for key in first_fields}}))
    for _ in range(2):
        client.negatives.clear()
        (tmp_path / "out/base/00000-0.png").unlink()
        assert generate("--reward", WEIGHT) == 0
        assert client.negatives == {0: None} and column(tmp_path, "reward") == [-1] * 3
    assert "finished without them" in caplog.text


def test_two_urls_that_differ_only_in_their_queries_keep_their_scores_apart():
    task = Task("a/model", ["a"], [], True, 1, 0, [f"http://127.0.0.1:1/score?key={key}" for key in "ab"], {})
    assert list(task.labels.values()) == ["http://127.0.0.1:1/score (1)", "http://127.0.0.1:1/score (2)"]


def test_a_spec_s_credentials_are_neither_stored_nor_shown(tmp_path):
    task = Task("a/model", ["a"], [], True, 1, 0, ["http://me:secret@127.0.0.1:1/score?key=secret"], {})
    Folder(tmp_path, task).begin([Column()])
    for text in ((tmp_path / "run.json").read_text(), render(task, {Column(): {}})):
        assert "127.0.0.1:1/score" in text and "secret" not in text


QUICK = "--steps", "3", "--max-sequence-length", "16"


def test_a_row_s_image_is_the_pipeline_s_with_that_negative_prompt(service, generate, base, tmp_path):
    assert generate("--url", service.url, *QUICK) == 0
    for seed, (row, negative) in enumerate(zip(ROWS, ["blur", None, "fog"], strict=True)):
        with Image.open(tmp_path / "out" / column(tmp_path, "file")[seed]) as image:
            assert difference(image, base.image(row["prompt"], seed, negative_prompt=negative)) <= 1


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_a_real_service_scores_by_name(launch, sd3, generate, tmp_path, capsys):
    with launch(sd3, rewards={"mine": WEIGHT}) as service:
        assert generate("--url", service.url, *QUICK, "--reward", "mien") == 1
        assert "mine" in capsys.readouterr().err
        assert generate("--url", service.url, *QUICK, "--reward", "mine") == 0
    assert column(tmp_path, "reward") == [1, 2, 3]


@pytest.mark.parametrize("first", [[], ["--reward", "tests.evaluation.rewards:group"]])
def test_own_code_gets_whole_groups_and_input_images_also_after_a_resume(client, generate, tmp_path, first):
    client.profile["max_input_images"] = 1
    for width in (5, 7):
        Image.new("RGB", (width, 4)).save(tmp_path / f"{width}.png")
    rows = [{"prompt": "a fox", "image": "5.png"}, {"prompt": "a fox", "image": "7.png"}]
    words, label = ["-n", "3", "--batch-size", "2", "--reward", "color:red"], "tests.evaluation.rewards:group"
    assert generate(*words, *first, rows=rows) == 0
    (tmp_path / "out/base/00001-1.png").unlink()
    assert generate(*words, "--reward", label, rows=rows) == 0
    found = [[each[label + key] for key in ("", "/place", "/width")] for each in column(tmp_path, "rewards")]
    assert found == [[3, place, width] for width in (5, 7) for place in range(3)]


def test_a_scoring_server_gets_one_prompts_images_at_a_time(client, generate):
    def count(_, body):
        return {"results": [{"a": {"b": len(body["requests"])}}] * len(body["requests"])}

    with serving() as server:
        server.answer = count
        assert generate("--reward", server.url, "-n", "3", "--batch-size", "7") == 0
    assert [len(body["requests"]) for _, _, body in server.requests[-3:]] == [3] * 3


def test_a_served_group_reward_gets_whole_groups(client, generate, tmp_path, capsys):
    client.group_rewards = ["mine"]
    client.reward_outputs = lambda name, images, *_: {name: torch.full([len(images)], len(images))}
    assert generate("--reward", "mine") == 1 and "-n must be at least 2" in capsys.readouterr().err
    assert generate("--reward", "mine", "-n", "3", "--batch-size", "7") == 0
    assert column(tmp_path, "reward") == [3] * 9


def test_a_tables_numbers_reach_a_reward_but_a_folder_that_began_with_text_keeps_text(client, tmp_path, capsys):
    seen = []
    client.reward_outputs = lambda name, images, _, rows, *__: seen.extend(rows) or {name: torch.zeros(len(images))}
    (tmp_path / "p.csv").write_text("count,prompt\n3 ,a fox\n,a jay\n")
    words = ["generate", "--prompts", str(tmp_path / "p.csv"), "--reward", "mine", "--out"]
    assert main([*words, str(tmp_path / "new")]) == 0
    assert seen[-2:] == [{"count": 3}, {"count": None}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlserve.prompts._with_numbers", lambda path, rows: rows)
        assert main([*words, str(tmp_path / "old")]) == 0
    (tmp_path / "old/base/00000-0.png").unlink()
    (tmp_path / "p.csv").write_text("count,prompt\n4 ,a fox\n,a jay\n")
    assert main([*words, str(tmp_path / "old")]) == 1 and "differs in metadata" in capsys.readouterr().err
    (tmp_path / "p.csv").write_text("count,prompt\n3 ,a fox\n,a jay\n")
    for row, cell in enumerate(["3 ", ""]):  # the second resume reads the run.json that the first wrote
        (tmp_path / f"old/base/0000{row}-0.png").unlink(missing_ok=True)
        assert main([*words, str(tmp_path / "old")]) == 0
        assert seen[-1] == {"count": cell}

import json

import numpy as np
import pytest
from PIL import Image

from rlserve.cli import main
from rlserve.evaluation.folder import Folder, Task
from rlserve.evaluation.run import evaluate
from tests.evaluation.results import records
from tests.service import QUICK, Reference, difference

MARKUP = '<script>alert(1)</script> & "a jay"'


@pytest.fixture
def generate(service, tmp_path):
    def run(*words):
        out = [] if "--out" in words else ["--out", tmp_path / "out"]
        common = ["--url", service.url, *out, "--steps", "3", "--max-sequence-length", "16"]
        return main(["generate", *map(str, [*common, *words])])

    return run


def test_a_prompt_file_gives_images_records_rewards_and_a_page(service, generate, base, tuned, name, tmp_path, capsys):
    first = service.publish(name, tuned.model, keep=2)
    second = service.publish(name, (later := Reference(seed=2)).model)
    (tmp_path / "p.txt").write_text(f"a fox\n{MARKUP}\n")
    columns = ["--lora", f"{name}@1", "--lora", name]
    assert generate("--prompts", tmp_path / "p.txt", *columns, "-n", 2, "--seed", 5, "--reward", "color:red") == 0

    found = records(out := tmp_path / "out")
    assert [each["seed"] for each in found] == [5, 6, 7, 8] * 3
    assert [each["digest"] for each in found[::4]] == [None, first.digest, second.digest]
    for record, reference in zip(found[3::4], (base, tuned, later), strict=True):
        with Image.open(out / record["file"]) as image:
            assert json.loads(image.info["rlserve"]) == record
            assert difference(image, reference.image(MARKUP, 8)) <= 1
            red, green, blue = np.asarray(image).mean(axis=(0, 1)) / 255
        assert record["reward"] == pytest.approx(red - (green + blue) / 2, abs=1e-5)
    page = (out / "index.html").read_text(encoding="utf-8")
    assert page.count("<img") == 12 and "<script" not in page and "&lt;script&gt;" in page
    printed = capsys.readouterr()
    assert "12 of 12 images" in printed.err and f"{name}@2: 4 images, mean reward" in printed.out


def test_a_run_keeps_its_version_while_the_trainer_publishes(service, tuned, name, tmp_path):
    policy, later = service.publish(name, tuned.model), Reference(seed=2)
    task = Task(service.model, ["a fox", "a jay"], [name], False, 1, 0, [], QUICK)
    evaluate(service, Folder(tmp_path, task), 1, lambda done, _: service.publish(name, later.model, step=done))
    assert [each["digest"] for each in records(tmp_path)] == [policy.digest] * 2


def test_an_interrupted_run_resumes_with_its_own_version(service, generate, tuned, name, tmp_path, capsys):
    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    policy, out = service.publish(name, tuned.model, keep=2), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        evaluate(service, Folder(out, Task(service.model, ["a fox"], [name], False, 3, 0, [], QUICK)), 1, interrupt)
    whole, torn = (out / each["file"] for each in records(out))
    assert "not made yet" in (out / "index.html").read_text(encoding="utf-8")
    inode = whole.stat().st_ino
    torn.write_bytes(torn.read_bytes()[:-100])
    service.publish(name, tuned.model, step=2)

    words = "a fox", "--lora", name, "--no-base", "-n", 3
    assert generate(*words) == 0
    assert [each["version"] for each in records(out)] == [policy.version] * 3
    assert whole.stat().st_ino == inode and difference(Image.open(torn), tuned.image("a fox", 1)) <= 1
    assert generate(*words, "--seed", 1, "--guidance-scale", 2) == 1
    assert "differs in seed, guidance_scale" in capsys.readouterr().err

    service.remove(name)
    assert generate(*words) == 0  # nothing is left to make
    torn.unlink()
    assert generate(*words) == 1
    assert f"began with {name}@1" in capsys.readouterr().err


def test_mistakes_are_named_and_leave_the_folder_usable(generate, tmp_path, capsys):
    for words, message in [
        (["prompts.csv"], "pass --prompts"),
        (["a fox", "--no-base"], "name a --lora"),
        (["a fox", "--lora", "nobody"], "nobody"),
        (["a fox", "--lora", "policy@last"], "NAME@VERSION"),
        (["a fox", "--size", "33x33"], "multiples of"),
        ([], "needs a prompt"),
        (["a fox", "--out", tmp_path], "holds other files"),
    ]:
        assert generate(*words) == 1
        assert message in capsys.readouterr().err
    assert generate("a fox") == 0

"""An edit model and a video model on Ray Serve, over Ray and over HTTP. The rules are tested without Ray."""

import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

import rlserve
from rlserve.videos import to_mp4
from tests import toys
from tests.checkout import ROOT, examples
from tests.media import played
from tests.service import difference
from tests.serving.edits import PHOTOS
from tests.toys.case import picture

pytestmark = pytest.mark.slow
SMALL = {"height": 16, "width": 16, "steps": 3, "max_sequence_length": 16}
TREE = {"prompts": ["a", "a"], "input_images": [[each] for each in PHOTOS], "branches": [2, 2], "window": [0, 1]}


def run_the_docs_example(path, service, folder):
    [example] = [each for each in examples(ROOT / "docs/reference/http.md", "console") if path in each]
    PHOTOS[0].save(folder / "photo.jpg")
    command = example.replace("curl http://127.0.0.1:8000", f"curl --fail-with-body --noproxy '*' {service.url}")
    subprocess.run(command, shell=True, cwd=folder, check=True)


def check_trees(service, **options):
    """Gives one of the four batches, which are equal."""
    batches = []
    with rlserve.connect(service.url) as over_http:
        for client in (service, over_http):
            policy = client.policy("policy")
            groups = sorted(policy.stream(**TREE, seed=0, **options), key=lambda group: group.positions[0])
            batches += [policy.rollout(**TREE, seed=0, **options), rlserve.Batch.concat(groups)]
            if "rewards" in options:
                scores = client.reward("red", batches[-1].videos, ["a"] * 8)
                assert torch.allclose(scores, batches[-1].rewards["red"], atol=1e-6)
    first = batches[0]
    assert first.input_digests[0] != first.input_digests[1]
    for batch in batches:
        assert (batch.group_ids, batch.nodes.tolist()) == (first.group_ids, first.nodes.tolist())
        assert difference(batch.pixels, first.pixels) <= 1
        assert torch.allclose(batch.log_probs, first.log_probs, atol=1e-5)
    return first


@pytest.mark.not_in_ci
def test_an_edit_model(launch, tmp_path):
    pipeline = toys.pipeline("kontext")
    settings = {"defaults": SMALL | {"input_size": "keep"}, "max_body_bytes": 100_000}
    with launch(toys.save("kontext", tmp_path / "model"), **settings) as service:
        service.publish("policy", model := toys.add_lora(pipeline.transformer, alpha=40))
        batch = check_trees(service, sigmas=[0.9, 0.6, 0.2])
        assert torch.allclose(rlserve.score(model, batch, 0).log_prob, batch.log_probs[:, 0], atol=1e-5)
        run_the_docs_example("/v1/images/edits", service, tmp_path)
        with rlserve.connect(service.url) as client, pytest.raises(rlserve.errors.TooLargeError, match="Send fewer"):
            client.generate("a", input_images=[[picture(0, 1024, 1024)]])
    arguments = {"height": 16, "width": 16, "num_inference_steps": 3, "max_sequence_length": 16, "input_size": "keep"}
    photos = [[Image.open(tmp_path / "photo.jpg")]]
    expected = toys.cases()["kontext"].call(
        pipeline, prompt="make it snow", input_images=photos, generator=torch.Generator().manual_seed(0), **arguments
    )
    assert difference(Image.open(tmp_path / "edited.png"), expected) <= 1


@pytest.mark.not_in_ci
def test_a_video_model_with_a_served_reward(launch, tmp_path):
    settings = {"defaults": SMALL | {"frames": 5}, "rewards": {"red": "color:red"}, "cpus_per_replica": 0}
    with launch(toys.save("wan-i2v-a14b", tmp_path / "model"), **settings) as service:
        service.publish("policy", {"transformer": toys.add_lora(toys.pipeline("wan-i2v-a14b").transformer, alpha=40)})
        batch = check_trees(service, rewards=["red"], guidance_scale_2=2)
        assert batch.videos.shape == (8, 5, 3, 16, 16) and len(batch.rewards["red"].unique()) > 1
        run_the_docs_example("/v1/videos/sync", service, tmp_path)
        photos = [[Image.open(tmp_path / "photo.jpg")]]
        [frames] = service.generate("the fox runs", lora="policy", input_images=photos, frames=17, seed=0)
    expected = played(to_mp4(torch.tensor(np.stack(frames)).permute(0, 3, 1, 2)))
    rate, got = played((tmp_path / "video.mp4").read_bytes())
    assert rate == 16 and np.array_equal(got, expected[1])
